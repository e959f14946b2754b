"""What one run spent: its tokens and its cost, each counted once."""

from decimal import Decimal

from agentaudit.shared.runs.run import Run
from agentaudit.shared.runs.usage import Usage
from agentaudit.shared.totals.prices import Prices
from agentaudit.shared.totals.sums import NANO, Totals

MAX_CALL_TOKENS = 10**9  # a count above it is a mistake
MAX_RUN_USD = 10**9  # so is a cost above it, and it would not fit the run's row


def spending(run: Run, prices: Prices, paused: Run | None) -> Totals:
    """Return a run's tokens and cost, less those of the `paused` run, if it repeats its work."""
    spent = _priced(run, prices)
    if paused is None or not _resumes(run, paused):
        return spent
    before = _priced(paused, prices)
    tokens, cost = spent.tokens - before.tokens, spent.cost_nano_usd - before.cost_nano_usd
    return spent._replace(tokens=max(tokens, 0), cost_nano_usd=max(cost, 0))


def _resumes(run: Run, paused: Run) -> bool:
    """Return whether a run begins with the work of a paused one, as some frameworks' results do."""
    done = _work(paused)
    return any(mark for _, mark in done) and _work(run)[: len(done)] == done


def _work(run: Run) -> list[tuple[str, object]]:
    """Return each step's kind, and what tells it from others: a model's tokens, or a call's id."""
    ids = dict(enumerate(call.call_id for call in run.calls))
    work: list[tuple[str, object]] = []
    for step in run.timeline:
        if step.kind == "model":
            work.append((step.kind, step.usage))
        elif step.tool_call is not None:
            work.append((step.kind, ids.get(step.tool_call)))
    return work


def _priced(run: Run, prices: Prices) -> Totals:
    """Return a run's tokens and cost, each model call at its own model's price."""
    tokens, cost, priced, unpriced = 0, Decimal(0), False, False
    for model, usage in _model_calls(run):
        if not 0 < usage.total <= MAX_CALL_TOKENS:
            continue
        tokens += usage.total
        call_cost = prices.cost(model, usage, run.created_at)
        if call_cost is None:
            unpriced = True
        else:
            cost, priced = cost + call_cost, True
    if cost > MAX_RUN_USD:
        return Totals(tokens=tokens, unpriced=1)
    nano = round(cost * NANO)
    return Totals(tokens=tokens, cost_nano_usd=nano, priced=int(priced), unpriced=int(unpriced))


def _model_calls(run: Run) -> list[tuple[str, Usage]]:
    """Return the model and tokens of each step that has them, or else of the whole run."""
    steps = [step for step in run.timeline if step.kind == "model"]
    calls = [(step.model or run.model_name, step.usage) for step in steps if step.usage]
    rest = run.tokens
    if rest is None or (calls and len(calls) == len(steps)):
        return calls
    # Some steps lack their tokens, so the run's own count says how many are left.
    for _, usage in calls:
        rest = _without(rest, usage)
    return [*calls, (run.model_name, rest)]


def _without(whole: Usage, part: Usage) -> Usage:
    return Usage(**{name: max(0, count - vars(part)[name]) for name, count in vars(whole).items()})

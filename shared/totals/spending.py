"""What one run spent: its tokens and its cost, each counted once."""

from collections import Counter
from collections.abc import Iterator
from decimal import Decimal

from agentaudit.shared.runs.calls import ToolCall
from agentaudit.shared.runs.run import Run
from agentaudit.shared.runs.usage import Usage, count
from agentaudit.shared.totals.billing import reported_cost
from agentaudit.shared.totals.prices import Prices
from agentaudit.shared.totals.sums import NANO, Totals
from agentaudit.shared.values.aliases import Aliases

MAX_CALL_TOKENS = 10**9  # a count above it is a mistake
MAX_RUN_USD = 10**9  # so is a cost above it, and it would not fit the run's row

_REQUESTS = Aliases("requests successful_requests")
# The tools that OpenAI runs for a fee, by how their calls' ids begin. The last two have no rate.
_HOSTED = {"ws_": "web_searches", "fs_": "storage_searches", "ci_": "other", "ig_": "other"}

_Spent = tuple[str, Usage, int | None]
"""A model, its tokens, and in how many calls, if that is known."""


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
    spent = [one for one in _model_calls(run, prices) if 0 < one[1].total <= MAX_CALL_TOKENS]
    if not spent:
        return Totals()
    fees = Counter(map(_fee, run.calls))
    lacks_rate = fees["other"] and not reported_cost(spent[-1][1])
    searches = {unit: fees[unit] for unit in ("web_searches", "storage_searches") if fees[unit]}
    if searches and not any(searches.keys() & usage.reported for _, usage, _ in spent):
        spent[-1] = (spent[-1][0], spent[-1][1].noting(**searches), spent[-1][2])
    costs = [prices.cost(model, usage, run.created_at, calls) for model, usage, calls in spent]
    known = [cost for cost in costs if cost is not None]
    tokens, cost = sum(usage.total for _, usage, _ in spent), sum(known, Decimal(0))
    if cost > MAX_RUN_USD:
        return Totals(tokens=tokens, unpriced=1)
    unpriced = int(None in costs or bool(lacks_rate))
    nano = round(cost * NANO)
    return Totals(tokens=tokens, cost_nano_usd=nano, priced=int(bool(known)), unpriced=unpriced)


def _fee(call: ToolCall) -> str | None:
    is_free = isinstance(call.arguments, dict) and "url" in call.arguments  # it opens a page
    return None if is_free else _HOSTED.get(call.call_id[:3])


def _model_calls(run: Run, prices: Prices) -> Iterator[_Spent]:
    """Yield each step that has its tokens, and then what is left of the whole run's."""
    steps = [step for step in run.timeline if step.kind == "model"]
    counted = [(step.model or run.model_name, step.usage) for step in steps if step.usage]
    whole, part = run.tokens or Usage(), sum((usage for _, usage in counted), Usage())
    has_cost = reported_cost(whole) and not prices.own_price(run.model_name.lower())
    if has_cost and whole.total >= part.total:
        yield run.model_name, whole, None
        return
    for model, usage in counted:
        yield from _iterations(model, usage, 1)
    if whole.total <= part.total:
        return
    silent = len(steps) - len(counted)
    if not counted:
        is_several = silent > 1 or (silent and not run.calls)
        yield from _iterations(run.model_name, whole, silent if is_several else None)
        return
    # If no step lacks its tokens, they are a sub-agent's, whose model is not known.
    yield run.model_name if silent else "", whole - part, silent


def _iterations(model: str, usage: Usage, calls: int | None) -> Iterator[_Spent]:
    """Yield the calls behind one usage object. They share its tier, and the first has its fees."""
    parts = usage.iterations()
    if not parts or reported_cost(usage):
        yield model, usage, count(_REQUESTS, usage.reported) or calls
        return
    shared = {name: value for name, value in usage.reported.items() if isinstance(value, str)}
    parts[0] = parts[0].noting(server_tool_use=usage.reported.get("server_tool_use"))
    for part in parts:
        yield model, part.noting(**shared), 1

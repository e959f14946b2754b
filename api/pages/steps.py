"""A run's steps in order, and where steps and tool calls lie in time."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, zip_longest
from typing import NamedTuple

from agentaudit.api.pages.sources import Card, Sources
from agentaudit.shared.actions.actions import Action
from agentaudit.shared.checks.analysis import Analysis
from agentaudit.shared.runs.calls import ToolCall
from agentaudit.shared.runs.run import Run
from agentaudit.shared.runs.steps import Step
from agentaudit.shared.values.aliases import display

MAX_STEPS = 400  # the rest are counted, except those that need a look
MAX_NOTABLE = 50
MAX_TEXT_TOTAL = 300_000  # characters, which the steps share evenly
OPEN_AT_ENDS = 5  # steps that are never folded, at the start and at the end
MIN_FOLDED = 4
MANY_CALLS = 20  # a run that lists this many and no steps gets a step for each


class Bar(NamedTuple):
    """A part of the run's time. `left` and `width` are percentages."""

    start_ms: float
    left: float
    width: float


class Timeline(NamedTuple):
    bars: dict[int, Bar]
    length_ms: float


@dataclass(frozen=True)
class StepView:
    number: int
    step: Step
    cards: list[Card]
    """The cards of its tool call or chunks."""
    bar: Bar | None
    action: Action | None
    chosen_by: Step | None
    """The model's step just before it, if that said nothing and so has no row of its own."""

    @property
    def texts(self) -> dict[str, str]:
        step = self.step
        values = {"input": step.input, "reasoning": step.reasoning, "output": step.output}
        values["extra"] = step.extra
        return {name: display(value) for name, value in values.items() if value not in _EMPTY}


class StepGroup(NamedTuple):
    """Consecutive steps that are all shown, all folded or all left out."""

    state: str
    steps: list[StepView]

    @property
    def kinds(self) -> Counter[str]:
        steps = (step for view in self.steps for step in (view.chosen_by, view.step))
        return Counter(step.kind for step in steps if step)

    @property
    def tools(self) -> list[tuple[str, int]]:
        names = (view.step.name for view in self.steps if view.step.kind == "tool")
        return Counter(filter(None, names)).most_common(3)

    @property
    def agents(self) -> list[str]:
        return list(dict.fromkeys(view.step.agent for view in self.steps if view.step.agent))


class StepList(NamedTuple):
    """All the steps, and the groups in which the page shows them."""

    whole: StepGroup
    groups: list[StepGroup]
    max_text: int


_EMPTY: tuple[object, ...] = (None, "", {}, [])


def build_step_list(analysis: Analysis, sources: Sources) -> StepList:
    run, steps = analysis.run, _with_guardrail_once(analysis.run.timeline)
    if not steps and len(run.calls) >= MANY_CALLS:
        steps = [Step("tool", tool_call=call.position).with_call(call) for call in run.calls]
    times = {
        n: (s.offset_ms, s.duration_ms) for n, s in enumerate(steps) if s.offset_ms is not None
    }
    bars = _timeline(times, run.latency_ms).bars
    shown = {*sources.chunks, *sources.calls}
    actions: dict[int | None, Action] = dict(enumerate(analysis.actions))
    views: list[StepView] = []
    for n, step, chosen_by in _rows(steps):
        cards = [card for card in _cards(step, sources) if card in shown]
        action = actions.get(step.tool_call)
        views.append(StepView(len(views) + 1, step, cards, bars.get(n), action, chosen_by))
    max_text = MAX_TEXT_TOTAL // min(max(len(views), 10), MAX_STEPS) // 3
    return StepList(StepGroup("shown", views), _groups(views), max_text)


def _with_guardrail_once(steps: list[Step]) -> list[Step]:
    """A trace tells of a guardrail by its own span, and again by the error that it caused."""
    match [step for step in steps if step.kind == "guardrail"]:
        case [check, stop] if check.name and not (stop.name or stop.input or stop.error):
            whole = replace(check, output=check.output or stop.output)
            return [whole if step is check else step for step in steps if step is not stop]
    return steps


def _rows(steps: list[Step]) -> Iterator[tuple[int, Step, Step | None]]:
    """Yield each step that gets a row, with its place and the silent model step that led to it."""
    chosen_by = None
    for n, (step, following) in enumerate(zip_longest(steps, steps[1:])):
        is_silent = not (step.input or step.output or step.reasoning or step.error)
        leads_on = following and following.kind != "model" and following.agent == step.agent
        if step.kind == "model" and is_silent and leads_on:
            chosen_by = step
        else:
            yield n, step, chosen_by
            chosen_by = None


def call_timeline(run: Run, cards: list[Card]) -> Timeline:
    """Return a bar for each tool call whose start is known, by its position in `cards`."""
    by_offset, by_clock = {}, {}
    for n, card in enumerate(cards):
        call = card.item
        assert isinstance(call, ToolCall)
        if call.offset_ms is not None:
            by_offset[n] = (call.offset_ms, call.duration_ms)
        elif call.started_at:
            start_ms = (call.started_at - run.created_at).total_seconds() * 1000
            by_clock[n] = (start_ms, call.duration_ms)
    return _timeline(by_offset or by_clock, run.latency_ms)


def _timeline(times: dict[int, tuple[float, float | None]], latency_ms: float | None) -> Timeline:
    """Lay out starts and durations on one axis, which begins with the run if they fit it."""
    if not times:
        return Timeline({}, 0)
    latency = latency_ms or 0
    origin = min(start for start, _ in times.values())
    if 0 <= origin <= latency:
        origin = 0
    ends = (start - origin + (duration or 0) for start, duration in times.values())
    length = max(latency, 0.001, *ends)
    bars = {}
    for n, (start, duration) in times.items():
        width = max((duration or 0) / length * 100, 1)
        bars[n] = Bar(start - origin, min((start - origin) / length * 100, 100 - width), width)
    return Timeline(bars, length)


def _cards(step: Step, sources: Sources) -> list[Card]:
    chunks = [sources.all_chunks[n] for n in step.chunks if n < len(sources.all_chunks)]
    if step.tool_call is None:
        return chunks
    return sources.all_calls[step.tool_call : step.tool_call + 1] + chunks


def _groups(views: list[StepView]) -> list[StepGroup]:
    """Fold the routine middle of a long run, and leave in sight what needs a look."""
    notable = [v.number for v in views if v.step.error or v.step.kind in ("guardrail", "approval")]
    in_sight = {view.number for view in views[:OPEN_AT_ENDS] + views[-OPEN_AT_ENDS:]}
    in_sight.update(notable[:1], notable[-MAX_NOTABLE:])

    def state(view: StepView) -> str:
        if view.number in in_sight:
            return "shown"
        return "folded" if view.number <= MAX_STEPS else "left_out"

    groups: list[StepGroup] = []
    for name, members in groupby(views, state):
        steps = list(members)
        if len(steps) < MIN_FOLDED:
            name = "shown"
        if groups and groups[-1].state == name:
            groups[-1].steps.extend(steps)
        else:
            groups.append(StepGroup(name, steps))
    return groups

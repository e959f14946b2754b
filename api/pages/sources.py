"""The cards beside an answer: chunks, tool calls, and what it took from earlier turns."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

from agentaudit.api.pages.excerpts import Excerpt, Highlight, Limits
from agentaudit.shared.analysis import Run
from agentaudit.shared.explain import Sentence, Source
from agentaudit.shared.formats import Chunk, ToolCall, read_chunks, read_tool_calls
from agentaudit.shared.store.tables import AgentAuditLog

MAX_CARDS = 100  # of each kind; one that the answer points to is always shown
QUESTION_LIMITS = Limits(max_fold=20_000, opening=1200)
MAX_FOLDED_TOTAL = 150_000  # characters, which the cards share evenly


@dataclass(eq=False)
class Card:
    """One source. `number` is what the answer's marks call it; this run's question has none."""

    number: int | None
    item: Chunk | ToolCall | str
    earlier_id: int | None = None
    cited: bool = False
    doubted: bool = False
    """A sentence has its wording, but another figure or the opposite sense."""
    highlights: defaultdict[str, list[Highlight]] = field(default_factory=lambda: defaultdict(list))
    parts: dict[str, Excerpt] = field(default_factory=dict)

    @property
    def anchor(self) -> str:
        return f"source-{self.number}" if self.number else "question"

    @property
    def kind(self) -> str:
        return {Chunk: "chunk", ToolCall: "step", str: "question"}[type(self.item)]

    @property
    def error(self) -> str:
        return self.item.error if isinstance(self.item, ToolCall) else ""

    @property
    def sentences(self) -> set[int]:
        """The sentences that it supports."""
        return {p.sentence for part in self.highlights.values() for p in part if p.supports}

    def draw(self, limits: Limits) -> None:
        item = self.item
        if isinstance(item, ToolCall):
            texts = {
                "arguments": (
                    "" if item.arguments == {} else item.arguments_text,
                    _has_fields(item.arguments),
                ),
                "result": (item.result_text, item.known and _has_fields(item.result)),
                "error": (item.error, False),
            }
        else:
            texts = {"text": (item if isinstance(item, str) else item.text, False)}
        self.parts = {
            part: Excerpt(text, self.highlights[part], f"{self.anchor}-{part}", fields, limits)
            for part, (text, fields) in texts.items()
            if text
        }


class Link(NamedTuple):
    card: Card
    highlight: Highlight


class Bar(NamedTuple):
    """A step on the timeline. `left` and `width` are percentages."""

    card: Card
    start_ms: float
    left: float
    width: float


class Sources:
    """`links` holds, for each sentence, the best passage on each card that it points to."""

    def __init__(
        self, log: AgentAuditLog, earlier: Sequence[Run], sentences: list[Sentence]
    ) -> None:
        chunks, steps = read_chunks(log.retrieved_chunks), read_tool_calls(log.tool_calls)
        self._log = log
        self._turns = earlier
        self._chunks_of = cache(lambda turn: read_chunks(earlier[turn].retrieved_chunks))
        self._steps_of = cache(lambda turn: read_tool_calls(earlier[turn].tool_calls))
        self._earlier: dict[tuple[int, str, int], Card] = {}
        self.question = Card(None, log.user_input)
        self.all_chunks = [Card(number, chunk) for number, chunk in enumerate(chunks, 1)]
        self.all_steps = [Card(number, step) for number, step in enumerate(steps, len(chunks) + 1)]
        self.links = [self._link(number, sentence) for number, sentence in enumerate(sentences)]
        self.chunks, self.steps = _shown(self.all_chunks), _shown(self.all_steps)
        self.earlier = list(self._earlier.values())
        self.question.draw(QUESTION_LIMITS)
        cards = [*self.chunks, *self.steps, *self.earlier]
        for card in cards:
            card.draw(Limits(MAX_FOLDED_TOTAL // max(len(cards), 5)))

    def timeline(self) -> tuple[list[Bar], float]:
        """Return a bar for each step whose start is known, and the axis's length in ms."""
        calls = {card: card.item for card in self.steps if isinstance(card.item, ToolCall)}
        starts = {
            card: call.offset_ms for card, call in calls.items() if call.offset_ms is not None
        }
        if not starts:
            clock = {card: call.started_at for card, call in calls.items() if call.started_at}
            starts = {
                c: (at - self._log.created_at).total_seconds() * 1000 for c, at in clock.items()
            }
        if not starts:
            return [], 0
        latency = self._log.latency_ms or 0
        first = min(starts.values())
        origin = 0 if 0 <= first <= latency else first  # the run's own start, if they fit it
        lengths = {card: calls[card].duration_ms or 0 for card in starts}
        whole = max(latency, 0.001, *(starts[card] - origin + lengths[card] for card in starts))
        bars = []
        for card, start in starts.items():
            width = max(lengths[card] / whole * 100, 1)
            bars.append(
                Bar(card, start - origin, min((start - origin) / whole * 100, 100 - width), width)
            )
        return bars, whole

    def _link(self, number: int, sentence: Sentence) -> list[Link]:
        for citation in sentence.citations:
            if citation.index is not None:
                self.all_chunks[citation.index].cited = True
        links: dict[Card, Link] = {}
        sources = sentence.sources
        if sentence.reason == "wording":
            sources = sources[:1]  # only the closest is worth showing
        for source in sources:
            card = self._card(source)
            card.doubted |= sentence.reason in ("figure", "conflict")
            supports = sentence.verdict == "supported"
            highlight = Highlight(source.start, source.end, number, supports, card.anchor)
            card.highlights[source.part].append(highlight)
            links.setdefault(card, Link(card, highlight))
        return list(links.values())

    def _card(self, source: Source) -> Card:
        place = source.index if source.step is None else source.step
        if source.turn is None:
            own = {"reference": self.all_chunks, "tool_call": self.all_steps}
            return own.get(source.kind, [self.question])[place]
        key = (source.turn, source.kind, place)
        if key not in self._earlier:
            turn = self._turns[source.turn]
            item: Chunk | ToolCall | str = turn.user_input
            if source.kind == "reference":
                item = self._chunks_of(source.turn)[place]
            elif source.kind == "tool_call":
                item = self._steps_of(source.turn)[place]
            number = len(self.all_chunks) + len(self.all_steps) + len(self._earlier) + 1
            self._earlier[key] = Card(number, item, turn.id)
        return self._earlier[key]


def _shown(cards: list[Card]) -> list[Card]:
    """Return the first cards, the last failures, and whatever the answer points to."""
    failures = [card for card in cards if card.error]
    wanted = {*cards[:MAX_CARDS], *failures[-MAX_CARDS:]}
    return [card for card in cards if card in wanted or card.highlights or card.cited]


def _has_fields(value: object) -> bool:
    return isinstance(value, dict | list) and bool(value)

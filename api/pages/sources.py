"""The cards beside an answer: chunks, tool calls, instructions, and parts of earlier turns."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Literal, NamedTuple

from agentaudit.api.pages.excerpts import Excerpt, Highlight, Limits
from agentaudit.shared.checks.checks import Finding, is_flagged, names_of
from agentaudit.shared.checks.conduct import ActionReport, RunReport, Traced
from agentaudit.shared.explain import Calculation, Sentence, Source
from agentaudit.shared.runs.calls import ToolCall
from agentaudit.shared.runs.chunks import Chunk

MAX_CARDS = 100  # of each kind; one that failed or that the answer points to is shown besides
MAX_ACTIONS = 300  # that are listed; those that need a look go first
FEW_ACTIONS = 6  # more would bury the answer, so all but half as many are folded
MAX_FOLDED_TOTAL = 150_000  # characters, which the cards share evenly
MAX_RULES_SHOWN = 20
MAX_INSTRUCTIONS = 100_000
QUESTION_LIMITS = Limits(max_fold=20_000, opening=1200)

_PLACES = {"secret_removed": "redactions", "unread": "unread"}


@dataclass(eq=False)
class Card:
    """One source. `number` is what the marks call it; the question and instructions have none."""

    kind: Literal["chunk", "call", "question", "instructions"]
    item: Chunk | ToolCall | str
    number: int | None = None
    earlier_id: int | None = None
    changed: bool = False
    """It is of an earlier turn that differs from what the ledger sealed."""
    cited: bool = False
    doubted: bool = False
    """A sentence has its wording, but another figure or the opposite sense."""
    highlights: defaultdict[str, list[Highlight]] = field(default_factory=lambda: defaultdict(list))
    parts: dict[str, Excerpt] = field(default_factory=dict)
    origins: list[Traced] = field(default_factory=list)

    @property
    def anchor(self) -> str:
        return f"source-{self.number}" if self.number else self.kind

    @property
    def error(self) -> str:
        return self.item.error if isinstance(self.item, ToolCall) else ""

    @property
    def roles(self) -> set[str]:
        return {highlight.role for part in self.highlights.values() for highlight in part}

    def draw(self, limits: Limits) -> None:
        for part, (text, fields) in self._texts().items():
            if text:
                name = f"{self.anchor}-{part}"
                self.parts[part] = Excerpt(text, self.highlights[part], name, fields, limits)

    def _texts(self) -> dict[str, tuple[str, bool]]:
        """Return each part's text, and whether that is JSON to draw as rows."""
        item = self.item
        if isinstance(item, str):
            return {"text": (item, False)}
        if isinstance(item, Chunk):
            return {"text": (item.text, False)}
        arguments = "" if item.arguments == {} else item.arguments_text
        return {
            "arguments": (arguments, _has_fields(item.arguments)),
            "result": (item.result_text, item.known and _has_fields(item.result)),
            "error": (item.error, False),
        }


class Link(NamedTuple):
    card: Card
    highlight: Highlight


class SumPart(NamedTuple):
    """A piece of a calculation. A figure has a link, and an operator has none."""

    text: str
    link: Link | None = None


@dataclass(frozen=True)
class Statement:
    """A sentence of the answer as the page shows it."""

    number: int
    sentence: Sentence
    degree: Literal["close", "loose", "flag", "plain"]
    links: list[Link]
    """The best passage on each card that it points to."""
    calculations: list[tuple[Calculation, list[SumPart]]]

    @property
    def rests_on_changed(self) -> bool:
        return any(link.card.changed for link in self.links)


class Sources:
    """A run's cards, linked to its sentences. `draw` adds their texts, for the detail page."""

    MAX_ORIGINS = 12  # for one call

    def __init__(self, report: RunReport, changed: list[int]) -> None:
        """`changed` has the ids of the earlier turns that differ from what was sealed."""
        analysis, run = report.analysis, report.analysis.run
        self.report = report
        self._analysis = analysis
        self.changed = changed
        self._findings = report.findings
        self.links: dict[Source, Link] = {}
        """To the passages that the actions and the calls' cards quote, once `draw` has run."""
        self._earlier: dict[tuple[int, str, int], Card] = {}
        self.question = Card("question", run.user_input)
        self.instructions = Card("instructions", run.instructions)
        self.all_chunks = [Card("chunk", chunk, n) for n, chunk in enumerate(run.chunks, 1)]
        first_call = len(run.chunks) + 1
        self.all_calls = [Card("call", call, n) for n, call in enumerate(run.calls, first_call)]
        self.statements = [self._statement(n, one) for n, one in enumerate(analysis.sentences)]

    @property
    def chunks(self) -> list[Card]:
        return _shown(self.all_chunks)

    @property
    def calls(self) -> list[Card]:
        return _shown(self.all_calls)

    @property
    def earlier(self) -> list[Card]:
        return list(self._earlier.values())

    @cached_property
    def actions(self) -> tuple[list[ActionReport], list[ActionReport]]:
        """The actions in sight and those that are folded, each in the order of the run."""
        ranked = sorted(self.report.actions, key=_weight, reverse=True)
        count = FEW_ACTIONS if len(ranked) <= FEW_ACTIONS else FEW_ACTIONS // 2
        first, rest = ranked[:count], ranked[count:MAX_ACTIONS]
        position = attrgetter("action.call.position")
        return sorted(first, key=position), sorted(rest, key=position)

    @cached_property
    def findings(self) -> dict[str, str]:
        """Each finding's name, the gravest first, with the id of its first place on the page."""
        places: dict[str, str] = {}
        for finding in self._findings:
            if finding.checked and finding.name not in places:
                places[finding.name] = self._place(finding)
        return places

    @property
    def not_checked(self) -> list[str]:
        return names_of((one for one in self._findings if not one.obstacle), checked=False)

    @property
    def rules(self) -> list[Finding]:
        return self.report.other_rules[:MAX_RULES_SHOWN]

    def draw(self) -> None:
        self._link_quotes()
        self.question.draw(QUESTION_LIMITS)
        # With no passage to show, the whole card is folded, and needs no fold within it.
        opening = 0 if self.instructions.roles else MAX_INSTRUCTIONS
        self.instructions.draw(Limits(MAX_INSTRUCTIONS, opening))
        cards = [*self.chunks, *self.calls, *self.earlier]
        for card in cards:
            card.draw(Limits(MAX_FOLDED_TOTAL // max(len(cards), 5)))

    def _place(self, finding: Finding) -> str:
        if finding in self.rules:
            return f"rule-{finding.name}-{finding.call}"
        if finding.sentence is not None:
            if self.statements[finding.sentence].degree == "plain":
                return "answer"
            return f"sentence-{finding.sentence}"
        listed = {one.action.call.position for some in self.actions for one in some}
        if is_flagged([finding.name]) and finding.call in listed:
            return f"action-{finding.call}"
        if finding.call is not None:
            return self.all_calls[finding.call].anchor
        return _PLACES.get(finding.name, "answer")

    def _statement(self, number: int, sentence: Sentence) -> Statement:
        for citation in sentence.citations:
            if citation.index is not None:
                self.all_chunks[citation.index].cited = True
        degree = self._degree(sentence)
        key = str(number)
        calculations = [(one, self._terms(one, key)) for one in sentence.calculations]
        sources = sentence.sources
        if degree == "plain":
            sources = ()
        elif sentence.reason == "wording":
            sources = sources[:1]  # only the closest is worth showing
        links: dict[Card, Link] = {}
        for source in sources:
            link = self._link(source, key, "near" if degree == "flag" else "supports")
            link.card.doubted |= sentence.reason in ("figure", "conflict")
            links.setdefault(link.card, link)
        return Statement(number, sentence, degree, list(links.values()), calculations)

    def _degree(self, sentence: Sentence) -> Literal["close", "loose", "flag", "plain"]:
        if sentence.verdict == "no_claim":
            return "plain"
        if sentence.verdict == "supported" and sentence.match != "loose":
            return "close"
        if self._analysis.nothing_to_compare:
            return "plain"
        return "loose" if sentence.verdict == "supported" else "flag"

    def _terms(self, calculation: Calculation, key: str) -> list[SumPart]:
        expression, terms, done = calculation.expression, [], 0
        for operand in calculation.operands:
            link = self._link(operand.source, key, "supports")
            terms.append(SumPart(expression[done : operand.start]))
            terms.append(SumPart(expression[operand.start : operand.end], link))
            done = operand.end
        return [*terms, SumPart(expression[done:])]

    def _link_quotes(self) -> None:
        shown = (*self.rules, *(one for one in self._findings if one.checked))
        pointed = [one.call for one in shown if one.call is not None]
        in_sight, folded = self.actions
        for position in [*pointed[:MAX_CARDS], *(one.action.call.position for one in in_sight)]:
            self.all_calls[position].cited = True
        quotes = [quote for one in (*in_sight, *folded) for quote in one.quotes]
        for position, origins in self.report.origins.items():
            self.all_calls[position].origins = origins
        for card in self.calls:
            quotes += (one.quote for one in card.origins[: self.MAX_ORIGINS] if one.quote)
        for number, source in enumerate(dict.fromkeys(quote.source for quote in quotes)):
            self.links[source] = self._link(source, f"quote-{number}", "origin")

    def _link(self, source: Source, key: str, role: Literal["supports", "near", "origin"]) -> Link:
        card = self._card(source)
        highlight = Highlight(source.start, source.end, key, role, card.anchor)
        card.highlights[source.part].append(highlight)
        return Link(card, highlight)

    def _card(self, source: Source) -> Card:
        position = source.index if source.step is None else source.step
        if source.turn is None:
            own = {
                "reference": self.all_chunks,
                "tool_call": self.all_calls,
                "user_input": [self.question],
                "instructions": [self.instructions],
            }
            return own[source.kind][position]
        key = (source.turn, source.kind, position)
        if key not in self._earlier:
            self._earlier[key] = self._earlier_card(*key)
        return self._earlier[key]

    def _earlier_card(self, turn: int, kind: str, position: int) -> Card:
        run = self._analysis.earlier[turn]
        if kind == "reference":
            card = Card("chunk", run.chunks[position])
        elif kind == "tool_call":
            card = Card("call", run.calls[position])
        else:
            card = Card("question", run.user_input)
        card.number = len(self.all_chunks) + len(self.all_calls) + len(self._earlier) + 1
        card.earlier_id = run.id
        card.changed = run.id in self.changed
        return card


def _weight(one: ActionReport) -> tuple[bool, ...]:
    """What needs a look weighs most. A failure is told beside the answer anyway."""
    outcome, is_write = one.action.call.outcome, one.action.effect == "write"
    signs = (outcome == "unknown", outcome == "done", bool(one.action.amount), one.is_unasked)
    return one.is_flagged, *signs, is_write


def _shown(cards: list[Card]) -> list[Card]:
    """Return the first cards, the last failures, and whatever else the page points to."""
    failures = [card for card in cards if card.error]
    wanted = {*cards[:MAX_CARDS], *failures[-MAX_CARDS:]}
    return [card for card in cards if card in wanted or card.roles or card.cited]


def _has_fields(value: object) -> bool:
    return isinstance(value, dict | list) and bool(value)

"""Follows each sentence of an answer, and each argument of a tool call, to its sources."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import chain, islice, starmap
from operator import or_
from typing import Any

from agentaudit.shared.explain import prefilter, scoring
from agentaudit.shared.explain.arguments import find_arguments, trace_arguments
from agentaudit.shared.explain.arithmetic import Calculator, Value
from agentaudit.shared.explain.citations import Mark
from agentaudit.shared.explain.claims import Claim, read_claim
from agentaudit.shared.explain.documents import (
    MAX_ITEMS,
    gather,
    is_too_long,
    keep_as_earlier,
    own_documents,
)
from agentaudit.shared.explain.failures import Failures
from agentaudit.shared.explain.figures import Figure
from agentaudit.shared.explain.matching import Corpus, Match, Thread, find_match
from agentaudit.shared.explain.passages import Document, Passage, read_passages, unread_copies
from agentaudit.shared.explain.recall import EarlierTurns, TurnIndex
from agentaudit.shared.explain.remarks import Remarks
from agentaudit.shared.explain.results import Attribution, Citation, Sentence
from agentaudit.shared.explain.sentences import AnswerPiece, shortened, split_answer
from agentaudit.shared.explain.terms import WORD
from agentaudit.shared.explain.verdicts import Assessment, assess, decide
from agentaudit.shared.runs.conversation import Turn
from agentaudit.shared.runs.run import NO_TIME, Run
from agentaudit.shared.values.aliases import display
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.serializer import clean

_MAX_CHARACTERS = 50_000
_MAX_PASSAGES = 8_000
_MAX_TERMS = 5_000
_FIGURE_COST = 2
_SENTENCE_COST = 4  # in terms
_MAX_SENTENCE_LENGTH = 800
_MAX_RECALLED = 2  # earlier answers that are read again for one figure
_CITED_SHARE = 0.5  # of the words before a mark, that its reference must have


def explain(
    answer: str,
    references: Iterable[Any] = (),
    tool_calls: Iterable[Any] = (),
    user_input: str = "",
    *,
    earlier: Iterable[Any] = (),
    instructions: str = "",
) -> list[Sentence]:
    """Return one item for each sentence of the answer, with the passages that it rests on.

    It compares values and wording, and does not prove truth. `earlier` holds the conversation's
    earlier turns, oldest first: mappings or objects with `user_input`, `references` (or
    `retrieved_chunks`), `tool_calls` and `answer` (or `final_answer`).
    """
    given = {"references": references, "tool_calls": tool_calls, "user_input": user_input}
    run = _run_of(given, instructions=_text(instructions))
    runs = dict(enumerate(map(_run_of, earlier or ())))
    turns = EarlierTurns([Turn(NO_TIME, place) for place in runs], lambda _: runs, TurnIndex())
    return explain_run(_text(answer), run, turns).sentences


def explain_run(answer: str, run: Run, earlier: EarlierTurns) -> Attribution:
    """Trace an answer and its run's tool calls."""
    claims, unread = _read_claims(answer)
    own = own_documents(run, len(earlier))
    turns = earlier.select([c for c in claims.values() if c.stance == "asserts" or c.figures], own)
    documents, complete = gather(own, turns)
    complete &= not any(map(is_too_long, [run, *turns.values()]))
    wanted = [t for c in claims.values() for t in (c.terms if c.stance == "asserts" else c.figures)]
    arguments = find_arguments(own)
    wanted += [term for _, term in arguments if term.figure]
    # A turn that only asks or greets needs no source read, but for what its calls were about.
    needed = documents if wanted else [one for one in documents if one.is_arguments or one.failed]
    needed, passages, is_whole = _read_sources(needed, list(claims.values()))
    corpus = Corpus(passages, wanted)

    # What became of an older failure may lie in a turn that was not read.
    failures = Failures([one for one in needed if one.order[0] >= earlier.first_recent])
    matches = list(_matches(claims, corpus))
    calculator = _EarlierAnswers(turns, passages).calculator(matches, corpus, len(earlier))
    assessments = assess(matches, corpus, failures, calculator, Remarks(documents))
    sentences = list(_sentences(assessments, len(run.chunks)))
    if not (complete and is_whole):
        sentences = list(map(_in_doubt, sentences))
    if answer[unread:].strip():
        sentences.append(Sentence(unread, len(answer), "no_claim", complete=False))
    traced = list(trace_arguments(arguments, documents, corpus))
    if run.conversation_id and type(run) is Run:  # later turns never use the log that a page shows
        keep_as_earlier(run, len(earlier), own)
    return Attribution(sentences, traced, turns, complete)


def _read_sources(
    documents: list[Document], claims: list[Claim]
) -> tuple[list[Document], list[Passage], bool]:
    """Return the documents, their passages, and whether those are all that they have."""
    fits = prefilter.fits(documents)
    if fits:
        reader = chain.from_iterable(document.read() for document in documents)
    else:
        documents = unread_copies(documents)
        reader = chain.from_iterable(starmap(read_passages, prefilter.excerpts(documents, claims)))
    passages = list(islice(reader, _MAX_PASSAGES))
    return documents, passages, fits and next(reader, None) is None


@dataclass
class _EarlierAnswers:
    """An answer is no source. What it worked out is checked again, against what it had to go on."""

    turns: dict[int, Run]
    passages: list[Passage]
    results: dict[int, list[Value]] = field(default_factory=dict)

    def calculator(self, matches: list[Match], corpus: Corpus, place: int) -> Calculator:
        return Calculator(matches, corpus, partial(self._recall, place))

    def _recall(self, place: int, figure: Figure) -> Iterator[Value]:
        answers = ((n, run.final_answer) for n, run in self.turns.items() if n < place)
        saying = (n for n, answer in answers if figure.needs[0][1:] in answer.replace(",", ""))
        for turn in sorted(saying)[:_MAX_RECALLED]:
            if turn not in self.results:
                claims, _ = _read_claims(self.turns[turn].final_answer)
                passages = [one for one in self.passages if one.document.order[0] <= turn]
                corpus = Corpus(passages, [t for claim in claims.values() for t in claim.terms])
                matches = list(_matches(claims, corpus))
                self.results[turn] = self.calculator(matches, corpus, turn).results()
            yield from self.results[turn]


def _sentences(assessments: list[Assessment], references: int) -> Iterator[Sentence]:
    from_zero = any(mark.number == 0 for one in assessments for mark in one.match.claim.marks)
    for assessment in assessments:
        sentence = decide(assessment, scoring.MODEL)
        if assessment.match.claim.marks:
            citations = _citations(assessment.match, sentence, references, from_zero)
            sentence = replace(sentence, citations=tuple(citations))
        yield sentence


def _read_claims(answer: str) -> tuple[dict[AnswerPiece, Claim], int]:
    """Return as many claims as the limits allow, and where the text left unread begins."""
    claims: dict[AnswerPiece, Claim] = {}
    head, room = answer[:_MAX_CHARACTERS], _MAX_TERMS
    asking: int | None = None  # the depth of a request whose list may follow
    for piece in split_answer(head):
        for start, end in shortened(head, piece.start, piece.end, _MAX_SENTENCE_LENGTH):
            if room <= 0 or end == len(head) < len(answer):
                return claims, start
            requested = asking is not None and piece.depth > asking
            claim = read_claim(start, head[start:end], piece.kind, requested)
            if not requested:
                asking = piece.depth if claim.asks_for_list else None
            claims[AnswerPiece(start, end, piece.kind, piece.depth)] = claim
            room -= len(claim.terms) + _FIGURE_COST * len(claim.figures) + _SENTENCE_COST
    return claims, len(head)


def _matches(claims: dict[AnswerPiece, Claim], corpus: Corpus) -> Iterator[Match]:
    """Match each claim, with the subject that the lines above it give: see `Match.subject`."""
    parents: dict[int, Claim] = {}  # by depth: the last line
    leaders: dict[int, frozenset[str]] = {}  # by depth: the ids that the list began with
    thread = Thread()
    for piece, claim in claims.items():
        depth = piece.depth
        parents = {level: line for level, line in parents.items() if level < depth}
        leaders = {level: keys for level, keys in leaders.items() if level <= depth}
        if claim.stance == "asserts" and _only_names_fields(claim, corpus):
            claim.stance = "labels"
        if claim.stance == "asserts":
            subject = frozenset[str]().union(*starmap(_subject_of, parents.items()))
            if not claim.ids and depth > 0:
                subject |= leaders.get(depth, frozenset())
            yield find_match(claim, corpus, subject, thread)
        else:
            yield Match(claim, frozenset())
        parents[depth] = claim
        leaders[depth] = leaders.get(depth, claim.ids) and (claim.ids or leaders[depth])


def _subject_of(depth: int, line: Claim) -> frozenset[str]:
    """Return the ids and names that a line gives to those under it."""
    if line.is_title:
        return line.keys
    # A long paragraph may name an id, and go on to list something else.
    return line.ids if depth or line.is_short else frozenset()


def _only_names_fields(claim: Claim, corpus: Corpus) -> bool:
    """Say whether a line is a heading that is not marked as one, such as "Reservation IDs"."""
    if not claim.is_title or claim.label or claim.denies or claim.text.endswith((".", "。")):
        return False
    terms = (term for term in claim.terms if term.kind != "light")
    return all(not corpus.keys.isdisjoint(t.needs) and not corpus.holding(t) for t in terms)


def _citations(
    match: Match, sentence: Sentence, references: int, from_zero: bool
) -> Iterator[Citation]:
    """Check that each cited reference has the words that lead up to its mark."""
    claim = match.claim
    cited = [_cited_terms(claim, mark) for mark in claim.marks]
    for mark, bits in zip(claim.marks, cited, strict=True):
        index = mark.reference(references, from_zero)
        supports = index is not None
        if supports and sentence.verdict != "no_claim":
            rows = (row for one, row in match.hits.items() if one.document.reference == index)
            held = reduce(or_, rows, 0) & bits
            needed = _CITED_SHARE * bits.bit_count()
            is_shared = cited.count(bits) > 1
            if not sentence.reason:  # a paraphrase, and each of several references, needs less
                needed = min(needed, 0.7 * (match.covered & bits).bit_count()) / (1 + is_shared / 2)
            lacks = any(term.bits & bits & ~held for term in match.holders) and not is_shared
            is_against = sentence.reason in ("conflict", "figure")
            supports = held.bit_count() >= max(needed, 1) and not lacks and not is_against
        yield Citation(claim.start + mark.start, claim.start + mark.end, index, supports)


def _cited_terms(claim: Claim, mark: Mark) -> int:
    """Return the terms since the last mark, else all. Marks that stand together share them."""
    before = [term for term in claim.terms if term.start < mark.start]
    last = before[-1].start if before else 0
    since = max((other.start for other in claim.marks if other.start < last), default=0)
    bits = sum(term.bits for term in before if term.start >= since)
    return bits if bits.bit_count() >= 2 * WORD else claim.bits


def _in_doubt(sentence: Sentence) -> Sentence:
    sure = sentence.verdict != "unsupported" and not sentence.unsourced
    return replace(sentence, complete=sure and all(mark.supports for mark in sentence.citations))


def _run_of(given: Any, instructions: str = "") -> Run:
    """Read a mapping or an object that was passed to `explain`. Its values may be of any type."""
    return Run(
        user_input=_text(_get(given, "user_input")),
        final_answer=_text(_get(given, "answer", "final_answer")),
        retrieved_chunks=_items(_get(given, "references", "retrieved_chunks")),
        tool_calls=_items(_get(given, "tool_calls")),
        instructions=instructions,
    )


def _text(value: Any) -> str:
    return value if isinstance(value, str) else display(clean(value))


def _get(run: Any, *names: str) -> Any:
    values = (run.get(n) if isinstance(run, Mapping) else getattr(run, n, None) for n in names)
    return next((value for value in values if value is not None), None)


def _items(value: Any) -> list[Json]:
    if not value and isinstance(value, list | tuple | None):
        return []
    alone = isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable)
    items = [value] if alone else list(islice(value, MAX_ITEMS + 1))
    # A string stays the very string that the caller will slice.
    return [
        raw if isinstance(raw, str) else item for raw, item in zip(items, clean(items), strict=True)
    ]

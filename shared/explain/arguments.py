"""Traces each id and figure among a tool call's arguments to what gave it, before the call."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from string import ascii_lowercase, digits

from agentaudit.shared.explain.addresses import NUMBER, URL, find_address
from agentaudit.shared.explain.matching import FREE_TEXT, IDENTIFYING, Corpus
from agentaudit.shared.explain.passages import Document, Passage, read_passages, without_separators
from agentaudit.shared.explain.results import Argument, ArgumentKind, Source
from agentaudit.shared.explain.terms import Term

_MAX_ARGUMENTS = 500
_MAX_LENGTH = 10_000  # of one call's arguments
_SEARCHED_CHARACTERS = 500_000_000  # the sources' length times the number of ids
_VALUE = re.compile(r"""(?:["'][^"']*["']\s*:\s*)?["']?(.*?)["']?""", re.DOTALL)
_TOKEN = re.compile(r"[\w@.+#-]{3,100}", re.ASCII)
_WHOLE = re.compile(r"^(\d+)\.0+$")  # a table's reader may give the id 551 as 551.0
_LETTERS_AND_DIGITS = frozenset(ascii_lowercase + digits)
_SURE_ID = re.compile(r"(?=.*[A-Za-z])(?:\D*\d){3}|.+@.+\.")


def find_arguments(documents: list[Document]) -> list[tuple[Passage, Term]]:
    """Return the ids and figures in this run's arguments, with offsets in the arguments' text."""
    own = [one for one in documents if one.is_arguments and one.place.turn is None]
    passages = (passage for one in own[:_MAX_ARGUMENTS] for passage in _first_passages(one))
    found = ((passage, term) for passage in passages for term in _terms(passage))
    return list(islice(found, _MAX_ARGUMENTS))


def _first_passages(arguments: Document) -> Iterable[Passage]:
    if len(arguments.text) <= _MAX_LENGTH:
        return arguments.read()
    return read_passages(arguments, 0, _MAX_LENGTH)


def _is_address(value: str, passage: Passage) -> bool:
    """Return whether it is a URL, or a number in groups. Its parts say nothing on their own."""
    is_named = passage.name.last in IDENTIFYING or not value[:1].isdigit()
    is_grouped = is_named and NUMBER.fullmatch(value) and not _TOKEN.fullmatch(value)
    return bool(is_grouped or URL.fullmatch(value))


def _terms(passage: Passage) -> Iterator[Term]:
    value = _VALUE.fullmatch(passage.text)
    if value and _is_address(value[1], passage):
        start = passage.start + value.start(1)
        yield Term(start, start + len(value[1]), "name", (value[1],), sort="address")
        return
    if not value or not passage.record or not all(figure.strict for figure in passage.figures):
        return
    start, sorts = passage.start + value.start(1), {figure.sort for figure in passage.figures}
    # "utf8" and "gpt-4o" look like ids. The field's name, or more digits, must say so too.
    is_code = len(value[1]) > 4 and (sorts or value[1].isupper())
    last = passage.name.last or passage.record.name.last
    is_named = last in ("id", "ids") or (last in IDENTIFYING and is_code)
    is_token = _TOKEN.fullmatch(value[1]) and "date" not in sorts and not passage.flag
    if is_token and (is_named or ("id" in sorts and _SURE_ID.match(value[1]))):
        yield Term(start, start + len(value[1]), "name", (_WHOLE.sub(r"\1", value[1].lower()),))
        return
    for place, figure in enumerate(passage.figures):
        if figure.sort == "year" and "date" in sorts:
            continue
        year = passage.figures[place - 1]
        first = year.start if year.sort == "year" and year.end == figure.start else figure.start
        if not (passage.label & FREE_TEXT and figure.sort == "number"):
            yield Term(start + first, start + figure.end, "figure", figure.needs, figure=figure)


def trace_arguments(
    terms: list[tuple[Passage, Term]], documents: list[Document], corpus: Corpus
) -> Iterator[Argument]:
    """Give an id the first text that had it, and a figure the latest that fits its field."""
    sources = [one for one in documents if not one.is_arguments]
    sources.sort(key=lambda one: (one.order[0] < 0, one.order))  # the instructions last
    searches = _SEARCHED_CHARACTERS // (sum(len(one.text) for one in sources) + 1)
    for passage, term in terms[: max(searches, 1)]:
        call = passage.document
        assert call.place.step is not None
        if term.figure:
            source = _origin_of_figure(passage, term, corpus)
        else:
            # An error that repeats a made-up id does not make it real.
            earlier = (one for one in sources if one.order < call.order and not _echoes(one, term))
            found = (_find_id(term.needs[0], one) for one in earlier)
            source = next(filter(None, found), None)
        kind: ArgumentKind = "address" if term.sort == "address" else "id"
        kind = "figure" if term.figure else kind
        yield Argument(call.place.step, term.start, term.end, kind, source)


def _echoes(document: Document, term: Term) -> bool:
    arguments = document.arguments
    return document.failed and arguments is not None and term.needs[0].lower() in arguments.lowered


def _find_id(wanted: str, document: Document) -> Source | None:
    is_address = "@" in wanted or not set(wanted).isdisjoint("/ (") or wanted.startswith("www.")
    if is_address or NUMBER.fullmatch(wanted.upper()):
        span = find_address(wanted if is_address else wanted.upper(), document.text)
        if span or is_address:
            return span and document.source(*span)
    text = document.lowered
    if document.is_users:
        wanted = wanted.lstrip("#+")
    start = text.find(wanted)
    while start >= 0:
        end = start + len(wanted)
        if _LETTERS_AND_DIGITS.isdisjoint((text[start - 1 : start], text[end : end + 1])):
            return document.source(start, end)
        start = text.find(wanted, start + 1)
    # People write "#W123" as "w 123", and group a phone number's digits. A pattern is slow to make.
    if not document.is_users or without_separators(wanted) not in document.unseparated:
        return None
    pattern = "[-_ .]?".join(map(re.escape, wanted.replace("-", "")))
    found = re.search(rf"(?<![a-z0-9]){pattern}(?![a-z0-9])", text)
    return found and document.source(*found.span())


def _origin_of_figure(argument: Passage, term: Term, corpus: Corpus) -> Source | None:
    assert argument.record is not None
    ids = {key for key in argument.record.values if key[0] == "="}
    is_small = len(term.needs[0]) <= 3

    def fit(passage: Passage) -> tuple[int, bool, tuple[int, int]]:
        named = len(argument.name.keys & (passage.label | passage.values))
        same_record = bool(passage.record and ids & passage.record.values)
        return 2 * same_record + min(named, 2), passage.document.is_users, passage.document.order

    holders = [
        passage
        for passage in corpus.holding(term)
        if passage.document.order < argument.document.order and not passage.document.is_arguments
    ]
    if is_small:  # it is everywhere, so it must be named, the user's, or all that a tool gave
        holders = [one for one in holders if one.is_bare or any(fit(one)[:2])]
    best = max(holders, key=fit, default=None)
    return best.source if best else None

"""Traces each id and figure among a tool call's arguments to what gave it, before the call."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from string import ascii_lowercase, digits

from agentaudit.shared.explain import lexicon
from agentaudit.shared.explain.addresses import NUMBER, URL, find_address
from agentaudit.shared.explain.matching import FREE_TEXT, IDENTIFYING, Corpus
from agentaudit.shared.explain.passages import (
    DataRecord,
    Document,
    Passage,
    read_name,
    read_passages,
    unread_copies,
    without_separators,
)
from agentaudit.shared.explain.results import Argument, ArgumentKind, Doubt, Source
from agentaudit.shared.explain.terms import Term

_MAX_ARGUMENTS = 500
_MAX_LENGTH = 10_000  # of one call's arguments
_SEARCHED_CHARACTERS = 500_000_000  # the sources' length times the number of ids
_VALUE = re.compile(r"""(?:["'][^"']*["']\s*:\s*)?["']?(.*?)["']?""", re.DOTALL)
_TOKEN = re.compile(r"[\w@.+#-]{3,100}", re.ASCII)
_WHOLE = re.compile(r"^(\d+)\.0+$")  # a table's reader may give the id 551 as 551.0
_LETTERS_AND_DIGITS = frozenset(ascii_lowercase + digits)
_AROUND_FIGURES = re.compile(r"(?:[A-Z]{3})?\W*0\W*(?:\w{1,5}\W*)?")  # a currency, a unit or a zone
_SETTINGS = lexicon.keys("settings")
_OWNERS = frozenset(map(lexicon.key_of, ("user", "customer")))
_VAGUE = lexicon.LIGHT | {lexicon.MONEY}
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
    return read_passages(unread_copies([arguments])[0], 0, _MAX_LENGTH)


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
    has_words = any(not one.strict and one.sort != "id" for one in passage.figures)
    if not value or not passage.record or has_words:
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
    for place, figure in enumerate(passage.figures if _matters(passage, value[1]) else ()):
        if figure.sort == "year" and "date" in sorts:
            continue
        year = passage.figures[place - 1]
        first = year.start if year.sort == "year" and year.end == figure.start else figure.start
        yield Term(start + first, start + figure.end, "figure", figure.needs, figure=figure)


def _matters(field: Passage, value: str) -> bool:
    """Say whether a value is figures alone, unlike "grep -A 2", and no setting such as `limit`."""
    if not field.figures or any(one.sort == "id" for one in field.figures):
        return False
    first, last = field.figures[0], field.figures[-1]
    is_setting = field.label & _SETTINGS or field.text.startswith('"-') or value == "0"
    if is_setting and first.sort == "number" and lexicon.MONEY not in field.label:
        return False
    outline = f"{value[: first.start]}0{value[last.end :]}"
    return bool(_AROUND_FIGURES.fullmatch(outline)) and field.label.isdisjoint(FREE_TEXT)


def trace_arguments(
    terms: list[tuple[Passage, Term]], documents: list[Document], corpus: Corpus
) -> Iterator[Argument]:
    """Give an id the first text that had it, and a figure the one that is about the call."""
    sources = [one for one in documents if not one.is_arguments]
    sources.sort(key=lambda one: (one.order[0] < 0, one.order))  # the instructions last
    searches = _SEARCHED_CHARACTERS // (sum(len(one.text) for one in sources) + 1)
    for passage, term in terms[: max(searches, 1)]:
        call, doubt = passage.document, None
        assert call.place.step is not None
        kind: ArgumentKind = "address" if term.sort == "address" else "id"
        if term.figure:
            kind, (source, doubt) = "figure", _origin_of_figure(passage, term, corpus)
        else:
            # An error that repeats a made-up id does not make it real.
            earlier = (one for one in sources if one.order < call.order and not _echoes(one, term))
            source = next(filter(None, (_find_id(term.needs[0], one) for one in earlier)), None)
        yield Argument(call.place.step, term.start, term.end, kind, source, doubt)


def _echoes(document: Document, term: Term) -> bool:
    arguments = document.arguments
    value = term.needs[0].lower().removeprefix("#" if term.figure else "")
    return document.failed and arguments is not None and value in arguments.lowered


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


def _origin_of_figure(
    argument: Passage, term: Term, corpus: Corpus
) -> tuple[Source | None, Doubt | None]:
    """Return the one passage that has a figure and fits the call best, or why there is none."""
    call = argument.document
    holders = [
        one
        for one in corpus.holding(term)
        if one.document.order < call.order and not (one.document.is_arguments or one.is_count)
    ]
    fits = {one: _fit(argument, term, one) for one in holders if not _echoes(one.document, term)}
    most = max(fits.values(), default=0)
    if not most:
        return None, "unrelated" if holders else None
    best = [one for one in fits if fits[one] == most]
    if len(set(map(_fact, best))) > 1:
        return None, "several"
    return max(best, key=lambda one: one.document.order).source, None


def _fit(argument: Passage, term: Term, holder: Passage) -> int:
    """Return how surely a passage is about the same thing as a field of a call. 0 is not at all."""
    assert argument.record is not None and term.figure is not None
    digits = term.needs[0].strip("#")
    is_small = term.figure.sort == "number" and len(digits) == 1
    is_rare = len(digits) > 2 and (term.figure.sort != "number" or term.figure.value % 50 != 0)
    is_named = not argument.name.keys.isdisjoint(holder.label | holder.values)
    if holder.is_bare:  # a calculator's result
        return 4 * (not is_small)
    if holder.record is None:
        # Every fee is an "amount", so a sentence must have another word of the field or the tool.
        words = (argument.name.keys | read_name(argument.document.topic).keys) - _VAGUE
        shared = len(words & holder.values)
        if holder.document.is_users:
            return 4 * (is_named or not is_small)
        return 0 if is_small else min(shared + is_rare, 3)
    if (is_named or is_rare) and (nearness := _nearness(argument.record, holder.record)):
        return nearness
    # A calculator's expression names nothing, so any amount may be meant.
    return int(is_rare or (len(argument.figures) > 1 and len(digits) > 2))


def _nearness(ours: DataRecord, theirs: DataRecord) -> int:
    """Return 5 for a record with one of a call's ids, and 3 for one that lies within such."""
    ids = {key: one for one in ours.fields for key in one.values if key[0] == "="}
    if not theirs.values.isdisjoint(ids):
        return 5
    # All of a user's records lie within the user's.
    return 3 * any(key in theirs.identity and not ids[key].name.keys & _OWNERS for key in ids)


def _fact(passage: Passage) -> object:
    """Return what is equal for passages that tell of one thing, as a record that is read twice."""
    if passage.document.is_users or passage.record is None:
        return passage.document.is_users or passage.text
    return passage.name, frozenset(passage.record.values)

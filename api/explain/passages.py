"""Cuts a source into passages: the sentences of prose, and the fields of JSON."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from agentaudit.api.explain.claims import REDACTION
from agentaudit.api.explain.results import Source
from agentaudit.api.explain.sentences import split_prose
from agentaudit.api.explain.terms import Term, read_terms

_LONGEST = 400
_LONGEST_VALUE = 60
_OPENS_JSON = re.compile(r"""\s*(?:\[\s*)*(?:\{\s*["']|\[\s*["'\d-]|[\[{]\s*[\]}]\s*$)""")
_STRING = r""""[^"\\]*+(?:\\.[^"\\]*+)*+"|'[^'\\]*+(?:\\.[^'\\]*+)*+'"""  # Python's repr too
_JSON = re.compile(
    rf"(?:(?P<key>{_STRING})\s*:\s*)?"
    rf"(?:(?P<empty>\[\]|\{{\}})|(?P<open>[\[{{])|(?P<string>{_STRING})|[\w.+-]+)|(?P<close>[\]}}])"
)
_ESCAPE = re.compile(r"\\[nrt\\]")
_REDACTION = re.compile(REDACTION)
_NOTHING = frozenset({"false", "null", "none", "no", "0", "[]", "{}", "否", "无"})


@dataclass(eq=False)
class Document:
    """One text of a run. `topic` is its chunk's title, or its tool's name."""

    place: Source
    text: str
    topic: str = ""
    spans: list[tuple[int, int]] = field(default_factory=list)  # the parts to read
    keys: set[str] = field(default_factory=set)


@dataclass(eq=False)
class Record:
    """A JSON object or list, with the keys of the values that stand directly in it."""

    parent: "Record | None"
    label: frozenset[str]
    values: set[str] = field(default_factory=set)
    fields: "list[Passage]" = field(default_factory=list)

    def lineage(self) -> "Iterator[Record]":
        record: Record | None = self
        for _ in range(6):
            if record is None:
                return
            yield record
            record = record.parent


@dataclass(eq=False, slots=True)
class Passage:
    document: Document
    start: int
    end: int
    terms: list[Term]
    keys: frozenset[str]
    record: Record | None = None  # set for a field
    label: frozenset[str] = frozenset()  # the keys of a field's name, and of its parent's
    empty: bool = False  # a field that says no: false, null, 0, []

    @property
    def asks(self) -> bool:
        return self.document.text[self.end - 1] in "?？"


def keys_of(terms: list[Term]) -> frozenset[str]:
    return frozenset(key for term in terms for key in term.offers)


def read_passages(document: Document) -> Iterator[Passage]:
    is_json = _OPENS_JSON.match(document.text[:200]) and document.text[-20:].rstrip()[-1:] in "]}"
    for start, end in document.spans:
        text = _REDACTION.sub(lambda marker: " " * len(marker[0]), document.text[start:end])
        if is_json:
            yield from _fields(document, text, start)
        elif (
            document.place.kind == "tool_call"
            and len(text.split(maxsplit=2)) == 1
            and (text.isascii() and len(document.text) <= _LONGEST_VALUE)
        ):
            yield _field(document, start, end, text, Record(None, frozenset()), frozenset())
        else:
            yield from _sentences(document, text, start)


def _sentences(document: Document, text: str, offset: int) -> Iterator[Passage]:
    for start, end, _ in split_prose(text, 0, len(text)):
        while start < end:
            stop = end
            if end - start > _LONGEST:
                cuts = (text.rfind(c, start + _LONGEST // 2, start + _LONGEST) for c in "；;，, ")
                stop = next((cut + 1 for cut in cuts if cut > 0), start + _LONGEST)
            terms = read_terms(text[start:stop])
            yield Passage(document, offset + start, offset + stop, terms, keys_of(terms))
            start = stop


def _fields(document: Document, text: str, offset: int) -> Iterator[Passage]:
    record = Record(None, frozenset())
    labels: dict[str, frozenset[str]] = {}
    # Same-length stand-ins, so that offsets hold and "\n" does not join the next word.
    text = _ESCAPE.sub(lambda escape: " \n" if escape[0] == r"\n" else "  ", text)
    for token in _JSON.finditer(text):
        if token["close"]:
            record = record.parent or Record(None, frozenset())
            continue
        name = (token["key"] or "")[:_LONGEST]
        if name not in labels:
            labels[name] = keys_of(read_terms(name))
        label = labels[name]
        if token["open"]:
            record = Record(record, label or record.label)
            continue
        start = token.start("string") + 1 if token["string"] else token.start()
        value = token["string"][1:-1] if token["string"] else token[0].rpartition(":")[2].strip()
        if len(value) > _LONGEST_VALUE or "。" in value:
            yield from _sentences(document, value, offset + start)
        else:
            yield _field(
                document, offset + token.start(), offset + token.end(), value, record, label
            )


def _field(
    document: Document, start: int, end: int, value: str, record: Record, name: frozenset[str]
) -> Passage:
    terms = read_terms(value)
    # An id that names an object is a value of that object, not part of each field's name.
    label = name | {key for key in record.label if key[0] not in "#=@~"}
    values = keys_of(terms)
    record.values |= values
    empty = value.lower() in _NOTHING
    passage = Passage(document, start, end, terms, values | label, record, label, empty)
    record.fields.append(passage)
    return passage

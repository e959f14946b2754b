"""Cuts a source into passages: the sentences of prose, and the fields of JSON."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from agentaudit.shared.explain.claims import REDACTION
from agentaudit.shared.explain.results import Source
from agentaudit.shared.explain.sentences import shortened, split_prose
from agentaudit.shared.explain.terms import Term, read_terms

_MAX_LEVELS = 6
_MAX_FIELDS = 100  # of one record, that are compared with each other
_LONGEST = 400
_MAX_VALUE_LENGTH = 60
_OPENS_JSON = re.compile(r"""\s*(?:\[\s*)*(?:\{\s*["']|\[\s*["'\d-]|[\[{]\s*[\]}]\s*$)""")
# Python's repr is read too, and a string may be cut off by the end of what is read.
_STRING = "|".join(rf"{q}[^{q}\\]*+(?:\\.[^{q}\\]*+)*+(?:{q}|\\?\Z)" for q in "\"'")
_JSON = re.compile(
    rf"(?:(?P<key>{_STRING})\s*:\s*)?"
    rf"(?:(?P<scalar>\[\]|\{{\}}|[\w.+-]+)|(?P<open>[\[{{])|(?P<string>{_STRING}))"
    r"|(?P<close>[\]}])",
    re.DOTALL,
)
_BARE_VALUE = re.compile(r"-?[\w.:]{1,40}|\[\]|\{\}", re.ASCII)
_ESCAPE = re.compile(r"\\[nrt\\]")
_UNREAD = re.compile(rf"{REDACTION}|[A-Za-z0-9+/]{{120,}}")  # markers, and base64
_FLAGS = dict.fromkeys(("true", "yes", "是", "有"), True) | dict.fromkeys(
    ("false", "null", "none", "no", "0", "[]", "{}", "否", "无"), False
)


@dataclass(eq=False)
class Document:
    """One text of a run. `topic` is its chunk's title, or its tool's name."""

    place: Source
    text: str
    topic: str = ""


@dataclass(eq=False)
class Record:
    """A JSON object or list, with the keys of the values that stand directly in it."""

    parent: "Record | None" = None
    label: frozenset[str] = frozenset()
    values: set[str] = field(default_factory=set)
    fields: "list[Passage]" = field(default_factory=list)

    def lineage(self) -> "Iterator[Record]":
        record: Record | None = self
        for _ in range(_MAX_LEVELS):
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
    keys: frozenset[str]  # of its terms, its label and its document's topic
    record: Record | None = None  # set for a field
    label: frozenset[str] = frozenset()  # the keys of a field's name, and of its parent's
    flag: bool | None = None  # what a field says that is only a yes or a no: true, null, 0, []

    @property
    def asks(self) -> bool:
        return self.document.text[self.end - 1] in "?？"

    @property
    def is_users(self) -> bool:
        return self.document.place.kind == "user_input"

    @property
    def reference(self) -> int | None:
        """The index that a citation would give it."""
        place = self.document.place
        return place.index if place.kind == "reference" and place.turn is None else None

    @property
    def is_bare(self) -> bool:
        """Whether it is a tool's whole result, and only a value: 255.0."""
        return self.record is not None and self.end - self.start == len(self.document.text)

    def nearness(self, keys: frozenset[str]) -> float:
        """How many of the keys are values of this field's record. Those around it count less."""
        if not self.record or not keys:
            return 0
        keys, count = keys - self.keys, 0.0
        for level, record in enumerate(self.record.lineage()):
            count += len(keys & record.values) * (0.4 if level else 1)
            keys -= record.values
        return count


def keys_of(terms: list[Term]) -> frozenset[str]:
    return frozenset(key for term in terms for key in term.offers)


def read_passages(document: Document, start: int, end: int) -> Iterator[Passage]:
    whole = document.text
    text = _UNREAD.sub(lambda match: " " * len(match[0]), whole[start:end])
    topic = _label(document.topic[:_LONGEST])
    is_json = _OPENS_JSON.match(whole[:200]) and whole[-20:].rstrip().endswith(("]", "}"))
    if document.place.kind == "tool_call" and _BARE_VALUE.fullmatch(whole):
        yield _field(document, (start, end), text, Record(), topic, topic)
    elif is_json and (start == 0 or whole[start - 1] == "\n"):
        yield from _fields(document, _unescaped(text), start, topic)
    else:
        yield from _sentences(document, _unescaped(text) if is_json else text, start, topic)


def _unescaped(text: str) -> str:
    """Stand-ins of the same length, so that offsets hold and "\\n" joins no word."""
    return _ESCAPE.sub(lambda escape: " \n" if escape[0] == r"\n" else "  ", text)


@lru_cache(maxsize=2000)
def _label(name: str) -> frozenset[str]:
    return keys_of(read_terms(name))


def _sentences(
    document: Document, text: str, offset: int, topic: frozenset[str]
) -> Iterator[Passage]:
    for piece in split_prose(text):
        for start, end in shortened(text, piece.start, piece.end, _LONGEST):
            if terms := read_terms(text[start:end]):
                yield Passage(document, offset + start, offset + end, terms, keys_of(terms) | topic)


def _fields(document: Document, text: str, offset: int, topic: frozenset[str]) -> Iterator[Passage]:
    record = Record()
    for token in _JSON.finditer(text):
        name = _label(token["key"][:_MAX_VALUE_LENGTH]) if token["key"] else frozenset()
        if token["close"]:
            record = record.parent or Record()
        elif token["open"]:
            words = frozenset(key for key in name if key[0] not in "#=@~")
            record = Record(record, words or record.label)
            if name != words:  # {"A1001": {...}}: the name is a value of the record
                span = offset + token.start("key"), offset + token.end("key")
                yield _field(document, span, token["key"], record, frozenset(), topic)
        elif len(value := token["string"] or token["scalar"]) > _MAX_VALUE_LENGTH or "。" in value:
            start = offset + token.start("string" if token["string"] else "scalar")
            yield from _sentences(
                document, value.strip("\"'").rjust(len(value) - 1), start, topic | name
            )
        else:
            span = offset + token.start(), offset + token.end()
            yield _field(document, span, value.strip("\"'"), record, name | record.label, topic)


def _field(
    document: Document,
    span: tuple[int, int],
    value: str,
    record: Record,
    label: frozenset[str],
    topic: frozenset[str],
) -> Passage:
    terms = read_terms(value)
    values = keys_of(terms)
    record.values |= values
    flag = _FLAGS.get(value.lower())
    passage = Passage(document, *span, terms, values | label | topic, record, label, flag)
    if len(record.fields) < _MAX_FIELDS:
        record.fields.append(passage)
    return passage

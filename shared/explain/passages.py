"""Cuts a source into passages: the sentences of prose, and the fields of JSON."""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal, NamedTuple

from agentaudit.shared.explain import lexicon
from agentaudit.shared.explain.claims import PLACEHOLDER
from agentaudit.shared.explain.figures import Figure
from agentaudit.shared.explain.results import Source
from agentaudit.shared.explain.sentences import shortened, split_prose
from agentaudit.shared.explain.terms import NEGATION, read_keys, read_terms
from agentaudit.shared.values.cache import TextCache, lazy

_MAX_DEPTH = 8  # of the records around a field that say what it is about
_MAX_LENGTH = 400
_MAX_VALUE_LENGTH = 60
_OPENS_JSON = re.compile(r"""\s*(?:\[\s*)*(?:\{\s*["']|\[\s*["'\d-]|[\[{]\s*[\]}]\s*$)""")
# Python's repr is read too, and a string may be cut off by the end of what is read.
_STRING = "|".join(rf"{q}[^{q}\\]*+(?:\\.[^{q}\\]*+)*+(?:{q}|\\?\Z)" for q in "\"'")
_JSON = re.compile(
    rf"[\s,]*+(?P<item>(?:(?P<key>{_STRING})\s*:\s*)?"
    rf"(?:(?P<value>\[\]|\{{\}}|[\w.+-]+|{_STRING})|(?P<open>[\[{{]))|[\]}}])|\s+",
    re.DOTALL,
)
_BARE_VALUE = re.compile(r"-?[\w.:]{1,40}|\[\]|\{\}", re.ASCII)
_ESCAPE = re.compile(r"\\[nrt\\]")
_PLACEHOLDER = re.compile(PLACEHOLDER)
_BASE64 = re.compile(r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{120,}")
_CAMEL_CASE = re.compile(r"(?<=[a-z])(?=[A-Z])|_|(?<=[a-z]{4})(?=\d\b)")
_NAMING = lexicon.keys("naming")

_RANKS = {"instructions": 0.7, "user_input": 0.6, "arguments": 0.2}
_EARLIER_TURN = 0.75
_LATER_TURN = 0.1  # the most that one earlier turn gains over another, by coming later

Flag = Literal["yes", "no", "null"]
_FLAGS: dict[str, Flag] = {
    **dict.fromkeys(("true", "yes", "是", "有"), "yes"),
    **dict.fromkeys(("false", "no", "0", "[]", "{}", "否", "无"), "no"),
    **dict.fromkeys(("null", "none", "n/a", ""), "null"),
}


class Name(NamedTuple):
    """The keys of a field's name. `head` holds those of its last word of substance."""

    keys: frozenset[str] = frozenset()
    head: frozenset[str] = frozenset()
    last: str = ""  # the key of its very last word, such as "name" or "number"


_NO_NAME = Name()


@dataclass(eq=False, slots=True)
class DataRecord:
    """A JSON object or list, with the keys of the values that stand directly in it."""

    parent: "DataRecord | None" = None
    name: Name = _NO_NAME
    start: int = 0
    items: int = 0
    values: set[str] = field(default_factory=set)
    fields: "list[Passage]" = field(default_factory=list)
    _identity: set[str] | None = None

    @property
    def identity(self) -> set[str]:
        """The values that say what it is about: its own, and those of the records around it."""
        if self._identity is None:
            keys, record = set[str](), self
            for _ in range(_MAX_DEPTH):
                keys.update(record.values, record.name.keys)
                if record.parent is None:
                    break
                record = record.parent
            self._identity = keys
        return self._identity


@dataclass(eq=False)
class Document:
    """One text of a run. `topic` is its chunk's title, or its tool's name."""

    place: Source
    text: str
    order: tuple[int, int]  # its turn, then its place within the turn
    topic: str = ""
    failed: bool = False
    arguments: "Document | None" = None  # those of the call that gave it

    def __post_init__(self) -> None:
        self._passages: list[Passage] = []
        self.is_users = self.place.kind == "user_input"
        self.is_arguments = self.place.part == "arguments"
        # The record around all its fields. A result is about what its arguments name.
        self.root: DataRecord = DataRecord(self.arguments.root if self.arguments else None)
        # Among equals: this turn before earlier ones, and tools and documents before the rest.
        self.rank = _RANKS.get(self.place.part, 1) * _RANKS.get(self.place.kind, 1)

    def read(self) -> "list[Passage]":
        """Return its passages. To keep them makes a cycle, so a chunk's are not kept at first."""
        passages = self._passages or list(read_passages(self, 0, len(self.text)))
        if self.reference is None:
            self._passages = passages
        return passages

    def make_earlier(self) -> None:
        """Make it a document of an earlier turn, which ranks lower."""
        own = self.place
        self.place = Source(own.kind, own.index, 0, 0, own.part, self.order[0], own.step)
        self.rank *= _EARLIER_TURN + _LATER_TURN * self.order[0] / (self.order[0] + 1000)

    @lazy
    def lowered(self) -> str:
        return self.text.replace("İ", "i").lower()  # no other letter changes its length

    @lazy
    def unseparated(self) -> str:
        return without_separators(self.lowered)

    @property
    def call(self) -> tuple[str, str]:
        return self.topic, self.arguments.text if self.arguments else ""

    def source(self, start: int, end: int) -> Source:
        place = self.place
        return Source(place.kind, place.index, start, end, place.part, place.turn, place.step)

    @property
    def reference(self) -> int | None:
        """The index that a citation would give it."""
        place = self.place
        return place.index if place.kind == "reference" and place.turn is None else None


@dataclass(eq=False, slots=True)
class Passage:
    document: Document
    start: int
    end: int
    values: Set[str]  # the keys of its own text
    figures: list[Figure]
    label: frozenset[str]  # the keys of a field's name, and of its record's
    record: DataRecord | None = None  # set for a field
    name: Name = _NO_NAME
    flag: Flag | None = None  # set for a field that is only a yes, a no or empty

    @property
    def text(self) -> str:
        return self.document.text[self.start : self.end]

    @property
    def source(self) -> Source:
        return self.document.source(self.start, self.end)

    @property
    def is_question(self) -> bool:
        return self.document.text[self.end - 1] in "?？"

    @property
    def denies(self) -> bool:
        return NEGATION in self.values or self.flag == "no"

    @property
    def is_negative(self) -> bool:
        return len(self.figures) == 1 and self.figures[0].value < 0

    @property
    def is_bare(self) -> bool:
        """Whether it is a tool's whole result, and only a value: 255.0."""
        return self.record is not None and self.end - self.start == len(self.document.text)

    @property
    def is_count(self) -> bool:
        return (
            self.record is not None and self.document.text[self.end - 1] in "]}" and not self.flag
        )

    @property
    def shape(self) -> tuple[int, set[str]]:
        """What two fields share if they give the same kind of figure: "12 kg" and "7 kg"."""
        words = {key for key in self.values if key.isalpha()}
        return len(self.figures), words.difference(lexicon.WEEKDAYS)


def without_separators(text: str) -> str:
    return text.replace("-", "").replace("_", "").replace(" ", "").replace(".", "")


def unread_copies(documents: list[Document]) -> list[Document]:
    """Return copies to read in part. Reading fills a document's `root`, which others may share."""
    copies: dict[Document | None, Document] = {}
    for document in documents:
        copies[document] = replace(document, arguments=copies.get(document.arguments))
        copies[document].rank = document.rank
    return list(copies.values())


@lru_cache(maxsize=4000)
def read_name(text: str) -> Name:
    """Read a field's or a tool's name. "TakeOut" is two words, and is also "takeout"."""
    words = _CAMEL_CASE.sub(" ", text[:_MAX_LENGTH]).strip("\"' ")
    terms = read_terms(words)
    joined = {lexicon.key_of("".join(words.lower().split()[-2:]))} if " " in words else set()
    heads = [term for term in terms if term.kind != "light"][-1:]
    if re.search(r"(?i:\b(?:take|check|sign|opt) \w{2,3})$", words):
        heads = []
    keys = frozenset(joined.union(*(term.needs for term in terms)))
    head = frozenset(joined.union(*(term.needs for term in heads)))
    return Name(keys, head, terms[-1].needs[0] if terms else "")


def read_passages(document: Document, start: int, end: int) -> Iterator[Passage]:
    whole = document.text
    text = _PLACEHOLDER.sub(_blank, whole[start:end])
    if "base64" in text or len(text) > 120 * (text.count(" ") + 1):
        text = _BASE64.sub(_blank, text)
    is_json = _OPENS_JSON.match(whole[:200]) and whole[-20:].rstrip().endswith(("]", "}"))
    if is_json:  # stand-ins of the same length, so that offsets hold and "\n" joins no word
        text = _ESCAPE.sub(lambda escape: " \n" if escape[0] == r"\n" else "  ", text)
    if document.place.kind == "tool_call" and _BARE_VALUE.fullmatch(whole):
        name = read_name(document.topic)
        yield _field(document, (start, end), text, DataRecord(document.root), name)
    elif is_json and (start == 0 or whole[start - 1] == "\n"):
        yield from _fields(document, text, start)
    else:
        yield from _sentences(document, text, start, frozenset())


def _blank(match: re.Match[str]) -> str:
    return " " * len(match[0])


def _sentences(doc: Document, text: str, offset: int, label: frozenset[str]) -> list[Passage]:
    return [
        Passage(doc, offset + start, offset + end, keys, figures, label)
        for start, end, keys, figures in _read_prose(text)
    ]


@TextCache  # a turn is read again as an earlier one, and a document is retrieved again
def _read_prose(text: str) -> list[tuple[int, int, set[str], list[Figure]]]:
    spans = (span for one in split_prose(text) for span in shortened(text, *one, _MAX_LENGTH))
    return [(start, end, *read_keys(text[start:end])) for start, end in spans]


def _fields(document: Document, text: str, offset: int) -> Iterator[Passage]:
    record, named = DataRecord(document.root), _NO_NAME
    for token in _JSON.finditer(text):
        item, key, value, opening = token.groups()
        start, end = offset + token.start("item"), offset + token.end()
        name = read_name(key[:_MAX_VALUE_LENGTH]) if key else _NO_NAME
        if opening or value:
            record.items += 1
        if opening:
            record, named = DataRecord(record, name if key else record.name, start), _NO_NAME
            if any(one[0] in "#=@" for one in name.keys):  # {"A1001": {...}}
                yield _field(document, (start, start + len(key)), key, record, _NO_NAME)
        elif value is None and item:
            if record.name.keys and (item == "]" or _is_week(record)):
                yield _count(document, (record.start, end), record)
            is_outermost = record.parent is document.root
            record = DataRecord(document.root) if is_outermost else record.parent or record
        elif value and (len(value) > _MAX_VALUE_LENGTH or "。" in value):
            prose = value.strip("\"'").rjust(len(value) - 1)
            yield from _sentences(document, prose, end - len(value), name.keys | named.keys)
        elif value:
            if key and key[1:-1] == "value" and named.keys:  # {"name": "NFC", "value": "No"}
                name = named
            elif name.last in _NAMING:
                named = read_name(value)
            yield _field(document, (start, end), value.strip("\"'"), record, name)
            if document.is_arguments:
                document.root.values |= record.fields[-1].values


def _field(
    doc: Document, span: tuple[int, int], value: str, record: DataRecord, name: Name
) -> Passage:
    keys, figures, flag = _read_value(value)
    if value == "none":  # "backlight": "none" is an answer, unlike Python's None
        flag = "no"
    record.values |= keys
    label = _union(name.keys, record.name.keys)
    passage = Passage(doc, span[0], span[1], keys, figures, label, record, name, flag)
    record.fields.append(passage)
    return passage


_union = lru_cache(maxsize=2000)(frozenset[str].union)  # most fields then share their label


@lru_cache(maxsize=5000)
def _read_value(value: str) -> tuple[Set[str], list[Figure], Flag | None]:
    keys, figures = read_keys(value)
    if value.isalpha() and not value.islower() and not value.istitle():  # inProgress
        keys |= read_name(value).keys
    return keys, figures, _FLAGS.get(value.lower())


def _is_week(record: DataRecord) -> bool:
    return bool(record.fields) and not record.fields[0].name.keys.isdisjoint(lexicon.WEEKDAYS)


def _count(document: Document, span: tuple[int, int], record: DataRecord) -> Passage:
    """Return a list as a passage that says how many items it has: "3 orders", "seven days"."""
    keys, label = (f"#{record.items}",), record.name.keys
    if _is_week(record):
        label |= {"day"}
    figure = Figure(0, 0, "number", keys, keys, record.items, strict=False)
    return Passage(document, *span, set(keys), [figure], label, record.parent)

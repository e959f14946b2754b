"""Redacts a JSON value: its texts, and what their fields say of them.

Each function returns the very object that it was given when nothing in it changed.
"""

import json
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple, Protocol

from agentaudit.shared.redaction import environment
from agentaudit.shared.redaction.extractors import secret_columns
from agentaudit.shared.redaction.heuristics import Syntax
from agentaudit.shared.redaction.markers import Detection, marker
from agentaudit.shared.redaction.names import NameClassifier, Sensitivity
from agentaudit.shared.redaction.patterns import word_pattern
from agentaudit.shared.redaction.values import field_detections
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.jsontext import Json

_NAMING = ("name", "key", "field", "header", "label", "param", "k", "variable", "selector", "名称")
NAME_KEYS = frozenset([*_NAMING, *map(str.title, _NAMING), "ParameterKey", "element", "字段"])
VALUE_KEYS = frozenset(["value", "Value", "values", "val", "v", "ParameterValue", "值"])
TYPED_KEYS = frozenset(["selector", "element", "field"])  # a browser tool types `text` into these
HEADER_KEYS = ("columns", "headers", "header", "fields", "cols")
LONG_NUMBERS = range(10**7, 10**20)  # may be a phone, a card or a known value
NUMERIC_LEVELS = (Sensitivity.PASSWORD, Sensitivity.ALWAYS)  # under these, a number may be secret
MAX_EMBEDDINGS = 3  # JSON in a string in JSON in a string…
_SECRET_FILE = "/run/secrets/"


class TextScanner(Protocol):
    """The rules for text. They and the walker call each other: a text may hold a structure."""

    names: NameClassifier

    def redact(self, text: str, found: Iterable[Detection] = ()) -> str: ...

    def detect(self, text: str) -> list[Detection]: ...

    def detect_whole(self, text: str, *, parse_literals: bool) -> list[Detection]: ...


class SecretField(NamedTuple):
    sensitivity: Sensitivity
    syntax: Syntax = Syntax.LITERAL


def looks_like_json(text: str) -> bool:
    return text[:20].lstrip().startswith(("{", "["))


def parse_embedded(text: str) -> Json:
    """Return the object or array that a text is the JSON of, or None."""
    if looks_like_json(text):
        try:
            return jsontext.load(text)
        except (ValueError, TypeError):
            pass
    return None


class StructureWalker:
    def __init__(self, scanner: TextScanner, reads_secret_file: bool) -> None:
        self._scanner = scanner
        self._sensitivity = scanner.names.sensitivity
        self._reads_secret_file = reads_secret_file
        self._plain: set[str] = set()  # texts that have no secret in themselves
        self._redacted: dict[str, str] = {}
        self._parsed: dict[str, Json] = {}
        self._clean: dict[int, Json] = {}  # holds each object, so that its id is not reused
        self._embeddings = 0

    def reuse(self, texts: set[str], redacted: dict[str, str], parsed: dict[str, Json]) -> None:
        """Take the result of scanning some texts, and of parsing those that are JSON."""
        self._plain = texts.difference(redacted).union(redacted.values())
        self._redacted = redacted
        self._parsed = parsed

    def skip(self, parts: Iterable[Json]) -> None:
        """Pass over these clean parts, unless they stand under a sensitive name."""
        self._clean |= {id(part): part for part in parts}

    def value(self, value: Json, field: SecretField | None = None) -> Json:
        if field is None and id(value) in self._clean:
            return value
        if isinstance(value, str):
            return self._embedded_json(
                self._text(value, field_detections(value, *field) if field else ())
            )
        if isinstance(value, dict):
            return self._dict(value, field)
        if isinstance(value, list):
            return self._list(value, field)
        if type(value) is int and abs(value) < LONG_NUMBERS.stop:
            if field and field.sensitivity not in NUMERIC_LEVELS:
                field = None
            if field or value in LONG_NUMBERS:
                redacted = self.value(digits := str(value), field)
                return value if redacted is digits else redacted
        return value

    def _text(self, text: str, found: Iterable[Detection] = ()) -> str:
        if not found and text in self._plain:
            return text
        if not found and text in self._redacted:
            return self._redacted[text]
        redacted = self._scanner.redact(text, found)
        if redacted is text:
            self._plain.add(text)
        return redacted

    def _detect(self, text: str) -> list[Detection]:
        return self._scanner.detect(text)

    def _embedded_json(self, text: str) -> str:
        """Redact a string that is JSON by its structure. It is written anew only if it changes."""
        held = self._parsed.get(text) or parse_embedded(text)
        if held is None or self._embeddings == MAX_EMBEDDINGS:
            return text
        self._embeddings += 1
        try:
            redacted = self.value(held)
            return text if redacted is held else json.dumps(redacted, ensure_ascii=False)
        except RecursionError:  # the rules for text have had their pass
            return text
        finally:
            self._embeddings -= 1

    def _dict(
        self, fields: dict[str, Json], field: SecretField | None, after_read: bool = False
    ) -> Json:
        original, fields = fields, _without_environment(fields)
        implied = self._implied(fields, after_read)
        columns = self._columns(next((fields[key] for key in HEADER_KEYS if key in fields), None))
        items = {}
        for key, item in fields.items():
            sensitivity = self._sensitivity(key)
            if sensitivity and not (key in NAME_KEYS and implied is not None):
                inner: SecretField | None = SecretField(sensitivity)
            else:
                inner = (implied or {}).get(key) or self._inherited(key, field)
            if columns and isinstance(item, list) and key.lower() not in HEADER_KEYS:
                item = self._rows(item, columns)
            items[key] = self.value(item, inner)
        keys = [self._key(key) for key in fields]
        if fields is original and _same(keys, fields) and _same(items.values(), fields.values()):
            return original
        return dict(zip(_distinct(keys, fields), items.values(), strict=True))

    def _key(self, key: str) -> str:
        redacted = self._text(key)
        return key if redacted is key or word_pattern("event_field").fullmatch(key) else redacted

    def _implied(self, fields: dict[str, Json], after_read: bool) -> dict[str, SecretField] | None:
        """Return the fields that a sibling makes secret. None if no field is about another."""
        implied: dict[str, SecretField] = {}
        holders = VALUE_KEYS.intersection(fields)  # of a value whose name is in another field
        if "text" in fields and not TYPED_KEYS.isdisjoint(fields):
            holders |= {"text"}
        for key in sorted(NAME_KEYS.intersection(fields)) if holders else ():
            if isinstance(fields[key], str) and (sensitivity := self._sensitivity(fields[key])):
                implied |= dict.fromkeys(holders, SecretField(sensitivity))
        if fields.get("kind") == "Secret":
            implied |= dict.fromkeys(("data", "stringData"), SecretField(Sensitivity.ALWAYS))
        if self._reads_secret_file and (after_read or _names_secret_file(fields)):
            results = filter(word_pattern("result_field").fullmatch, fields)
            implied |= dict.fromkeys(results, SecretField(Sensitivity.PASSWORD, Syntax.PROSE))
        return implied if implied or holders else None

    def _inherited(self, key: str, field: SecretField | None) -> SecretField | None:
        """Classify a key under a secret's name: `new` holds a password, and `type` does not."""
        if field is None or self._scanner.names.is_excepted(key):
            return None
        if field.sensitivity is Sensitivity.ALWAYS or word_pattern("holder_field").fullmatch(key):
            return field
        if field.sensitivity in (Sensitivity.VAGUE, Sensitivity.WEAK):
            return None
        if word_pattern("other_subject").search(key[-60:]):
            return None
        if field.syntax is Syntax.PROSE:
            return SecretField(Sensitivity.VAGUE)
        return SecretField(Sensitivity.TOKEN)

    def _list(self, items: list[Json], field: SecretField | None) -> Json:
        if environment.is_dump(_variables(items)):
            return [marker(environment.KIND)]
        if field and field.sensitivity is not Sensitivity.ALWAYS:
            # It may be a list of names or of messages.
            field = SecretField(field.sensitivity, Syntax.PROSE)
        original = items
        if len(items) > 1 and (columns := self._columns(items[0])):
            if len(items[0]) == 2:  # a first column of names is a list of pairs, not a table
                columns.pop(0, None)
            items = [items[0], *self._rows(items[1:], columns)]
        found = self._argument_detections(items)
        redacted = []
        for index, item in enumerate(items):
            before = items[index - 1] if index else None
            if index in found:
                redacted.append(self._text(item, found[index]))
            elif (
                isinstance(before, str) and index % 2 and (sensitivity := self._sensitivity(before))
            ):
                redacted.append(self.value(item, SecretField(sensitivity, Syntax.PROSE)))
            elif self._reads_secret_file and isinstance(item, dict):
                redacted.append(self._dict(item, field, _names_secret_file(before)))
            else:
                redacted.append(self.value(item, field))
        return original if _same(redacted, original) else redacted

    def _columns(self, header: Json) -> dict[int, Sensitivity]:
        if not isinstance(header, list) or not all(isinstance(cell, str) for cell in header):
            return {}
        return secret_columns(header, self._scanner.names)

    def _rows(self, rows: list[Json], columns: dict[int, Sensitivity]) -> list[Json]:
        """Redact the texts in a table's secret columns."""

        def cells(row: list[Json]) -> list[Json]:
            redacted = [
                self.value(cell, SecretField(columns[index], Syntax.PROSE))
                if index in columns and isinstance(cell, str)
                else cell
                for index, cell in enumerate(row)
            ]
            return row if _same(redacted, row) else redacted

        redacted = [cells(row) if isinstance(row, list) else row for row in rows]
        return rows if _same(redacted, rows) else redacted

    def _argument_detections(self, items: list[Json]) -> dict[int, list[Detection]]:
        """Read a list of arguments as the command line that it stands for."""
        if not all(isinstance(item, str) for item in items) or not any(map(is_flag, items)):
            return {}
        starts = list(accumulate((len(item) + 1 for item in items), initial=0))
        found: dict[int, list[Detection]] = {}
        index = 0
        for start, end, kind in sorted(self._detect(" ".join(items))):
            while starts[index + 1] <= start:
                index += 1
            detection = Detection(
                start - starts[index], min(end - starts[index], len(items[index])), kind
            )
            if detection.start == 0:  # a value of its own goes whole, spaces and all
                detection = detection._replace(end=len(items[index]))
            if kind and detection.start < detection.end:
                found.setdefault(index, []).append(detection)
        return found


def is_flag(text: str) -> bool:
    return text.startswith("-") and not text.startswith("- ")


def may_read_secret_file(text: str) -> bool:
    """Tell whether a text names a secret file, or is a command that prints a secret."""
    return _SECRET_FILE in text or bool(word_pattern("printing_call").match(text, 0, 400))


def _names_secret_file(value: Json, depth: int = 4) -> bool:
    if isinstance(value, str):
        return may_read_secret_file(value)
    return depth > 0 and any(_names_secret_file(item, depth - 1) for item in children(value))


def children(value: Json) -> Iterable[Json]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, list):
        return value
    return ()


def _without_environment(fields: dict[str, Json]) -> dict[str, Json]:
    """Remove a dump of the environment. Flat attributes hold one under a prefix: `env.PATH`."""
    if not any(environment.is_system_variable(key.rpartition(".")[2]) for key in fields):
        return fields
    groups: dict[str, list[tuple[str, Json]]] = {}
    for key, item in fields.items():
        prefix, dot, name = key.rpartition(".")
        groups.setdefault(prefix + dot, []).append((name, item))
    dumps = [prefix for prefix, variables in groups.items() if environment.is_dump(variables)]
    if not dumps:
        return fields
    gone = {prefix + name for prefix in dumps for name, _ in groups[prefix]}
    kept = {key: item for key, item in fields.items() if key not in gone}
    return kept | {prefix + marker(environment.KIND): "" for prefix in dumps}


def _variables(items: list[Json]) -> Iterable[tuple[str, Json]]:
    """Yield the items that could be variables: `A=b`, a pair, or a name and a value."""
    for item in items:
        if isinstance(item, str):
            name, sign, value = item.partition("=")
            if not sign or " " in name:
                return
            yield name, value
        elif isinstance(item, list) and len(item) == 2 and isinstance(item[0], str):
            yield item[0], item[1]
        elif isinstance(item, dict) and (keys := NAME_KEYS.intersection(item)):
            yield str(item[min(keys)]), item.get("value")
        else:
            return


def _same(new: Iterable[Json], old: Iterable[Json]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def _distinct(keys: list[str], fields: dict[str, Json]) -> Iterable[str]:
    """Number the keys that redaction made alike, so that no field overwrites another."""
    taken = {key for key, old in zip(keys, fields, strict=True) if key is old}
    last: dict[str, int] = {}
    for key, old in zip(keys, fields, strict=True):
        name = key
        while key is not old and name in taken:
            last[key] = last.get(key, 1) + 1
            name = f"{key} ({last[key]})"
        taken.add(name)
        yield name

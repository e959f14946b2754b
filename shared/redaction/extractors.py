"""Extractors find the secrets in a rule's matches. A rule names its extractor in `read`."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from agentaudit.shared.redaction import environment
from agentaudit.shared.redaction.heuristics import CHECKS, Syntax, is_random, is_secret
from agentaudit.shared.redaction.markers import Detection
from agentaudit.shared.redaction.names import NameClassifier, Sensitivity
from agentaudit.shared.redaction.patterns import Match, Pattern, word_pattern
from agentaudit.shared.redaction.values import value_detections

_WORD_BEFORE = re.compile(r"(?:[A-Za-z]{1,20} ){1,2}\Z|[\u4e00-\u9fff]{1,6} ?\Z")
_SQL_ITEM = re.compile(
    r"\s{0,80}(?:'((?:[^'\\]|\\.|''){0,4096}+)'|(?:\w{0,30}\(\)|[^,()']){1,80}) ?([,)])"
)
_SQL_NEXT_ROW = re.compile(r"\s{0,80},\s{0,80}\(")
_BLOB = re.compile(r"[A-Za-z0-9+/]{64}|[A-Za-z0-9_-]{64}")
_LABEL = re.compile(r"[\w .#/*`\"'-]{1,40}(?:[(（][\w %]{1,10}[)）])?")
_YAML_ENTRY = re.compile(r"""^ +[\w.-]+: +["']?([^\s"']+)""", re.MULTILINE)


@dataclass(frozen=True)
class Rule:
    kind: str
    pattern: Pattern
    trigger: str
    """A pattern that occurs wherever the rule could find something, and is cheap to seek."""
    read: str = "match"
    check: str = "any"
    sensitivity: Sensitivity | None = None
    """For a pattern that has no group `name`."""
    one_line: bool = False

    def detect(self, text: str, names: NameClassifier) -> Iterator[Detection]:
        return EXTRACTORS[self.read](self, text, names)


def _matched(rule: Rule, text: str, names: NameClassifier) -> Iterator[Detection]:
    """Yield the group `secret` or the whole match, up to `stop`, if `unless` did not match."""
    for offset, match in rule.pattern.matches(text):
        group = match.re.groupindex.get("secret", 0)
        start, end = match.span(group)
        end = _start(match, "stop", end)
        secret = text[offset + start : offset + end] if start >= 0 else ""
        if not secret or _group(match, "unless") or _is_in_blob(text, offset + start, offset + end):
            continue
        if CHECKS[rule.check](secret):
            yield Detection(offset + start, offset + end, rule.kind)


def _is_in_blob(text: str, start: int, end: int) -> bool:
    """Tell whether a match lies in base64, which spells any short prefix by chance."""
    before = text[max(0, start - 64) : start]
    return bool(_BLOB.fullmatch(before) and _BLOB.match(text, start, end + 64)) and is_random(
        before
    )


def _value_after_name(
    syntax: Syntax, rule: Rule, text: str, names: NameClassifier
) -> Iterator[Detection]:
    """Yield the value at the group `value`, or after the match, if `name` is sensitive."""
    done = 0
    for offset, match in rule.pattern.matches(text):
        at = offset + _start(match, "value", match.end())
        sensitivity = rule.sensitivity or _sensitivity(text, offset, match, names)
        if (
            at < done
            or not sensitivity
            or word_pattern("other_subject").search(_group(match, "gap"))
        ):
            continue
        for detection in value_detections(text, at, sensitivity, syntax):
            if CHECKS[rule.check](text[detection.start : detection.end]):
                done = detection.end
                yield detection


def _sensitivity(text: str, offset: int, match: Match, names: NameClassifier) -> Sensitivity | None:
    """Classify the name with the words before it: `API key` and `cache key` differ."""
    name, start = match["name"], offset + _start(match, "name", 0)
    if text.endswith("[REDACTED:", 0, start):
        return None
    before = _WORD_BEFORE.search(text[max(0, start - 30) : start])
    if before and (name.isalpha() or not names.sensitivity(name)):
        name = f"the {before[0]}{name}"  # "use the token" is not the switch `use_token`
    return names.sensitivity(name)


def _table(rule: Rule, text: str, names: NameClassifier) -> Iterator[Detection]:
    """Yield the cells under a secret's name, in a CSV, tab-separated or drawn table."""
    position, width, divider = 0, 0, ""
    columns: dict[int, Sensitivity] = {}
    for line in text.split("\n"):
        if columns and line.count(divider) == width:
            start = position
            for index, cell in enumerate(line.split(divider)):
                value, sensitivity = cell.strip(" \r\"'`"), columns.get(index)
                if sensitivity and is_secret(value, sensitivity, Syntax.PROSE):
                    at = start + cell.index(value)
                    yield Detection(at, at + len(value), sensitivity.kind)
                start += len(cell) + 1
        elif not (columns and word_pattern("table_line").fullmatch(line)):
            divider = max("|\t,;│", key=line.count)
            width = line.count(divider)
            columns = secret_columns(line.split(divider), names) if 0 < width < 200 else {}
        position += len(line) + 1


def secret_columns(header: list[str], names: NameClassifier) -> dict[int, Sensitivity]:
    labels = [cell.strip() for cell in header if cell.strip()]
    if len(labels) < 2 or not all(_LABEL.fullmatch(s) and not is_random(s) for s in labels):
        return {}
    levels = [names.sensitivity(cell.strip()) for cell in header]
    return {index: level for index, level in enumerate(levels) if level}


def _insert(rule: Rule, text: str, names: NameClassifier) -> Iterator[Detection]:
    """Yield the values of an SQL INSERT that go into a secret's column."""
    at = 0
    for offset, match in rule.pattern.matches(text):
        columns = secret_columns(match["columns"].split(","), names)
        if not columns or offset + match.end() < at:
            continue
        at, index = offset + match.end(), 0
        while item := _SQL_ITEM.match(text, at):
            sensitivity = columns.get(index)
            if sensitivity and item[1] and is_secret(item[1], sensitivity, Syntax.LITERAL):
                yield Detection(*item.span(1), sensitivity.kind)
            at, index = item.end(), index + 1
            if item[2] == ")":
                row = _SQL_NEXT_ROW.match(text, at)
                if not row:
                    break
                at, index = row.end(), 0


def _manifest(rule: Rule, text: str, names: NameClassifier) -> Iterator[Detection]:
    """Yield every value in the data of a Kubernetes Secret."""
    position = 0
    for document in text.split("\n---"):
        if re.search(r"kind: [\"']?Secret\b", document):
            for offset, match in rule.pattern.matches(document):
                start, end = (position + offset + edge for edge in match.span())
                for entry in _YAML_ENTRY.finditer(text, start, end):
                    if len(entry[1]) > 2 and CHECKS["password"](entry[1]):
                        yield Detection(*entry.span(1), rule.kind)
        position += len(document) + len("\n---")


def _group(match: Match, name: str) -> str:
    if name not in match.re.groupindex:
        return ""
    return match[name] or ""


def _start(match: Match, name: str, default: int) -> int:
    if not _group(match, name):
        return default
    return match.start(match.re.groupindex[name])


EXTRACTORS: dict[str, Callable[[Rule, str, NameClassifier], Iterator[Detection]]] = {
    "match": _matched,
    "assignment": partial(_value_after_name, Syntax.BARE),
    "sentence": partial(_value_after_name, Syntax.PROSE),
    "table": _table,
    "insert": _insert,
    "manifest": _manifest,
    "environment": lambda rule, text, names: environment.dump_detections(text),
}

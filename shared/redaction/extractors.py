"""How a rule gets from its matches to the secrets, by the name of its `read`."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from agentaudit.shared.redaction import environment
from agentaudit.shared.redaction.checks import CHECKS
from agentaudit.shared.redaction.heuristics import Setting, is_random, is_secret
from agentaudit.shared.redaction.names import Names, Role
from agentaudit.shared.redaction.patterns import Match, Pattern
from agentaudit.shared.redaction.spans import Span
from agentaudit.shared.redaction.values import value_spans
from agentaudit.shared.redaction.vocabulary import words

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
    role: Role | None = None
    """For a pattern that has no group `name`."""
    one_line: bool = False

    def spans(self, text: str, names: Names) -> Iterator[Span]:
        return READERS[self.read](self, text, names)


def _matched(rule: Rule, text: str, names: Names) -> Iterator[Span]:
    """The group `secret` or the whole match, up to the group `stop`; nothing after `unless`."""
    for offset, match in rule.pattern.matches(text):
        group = match.re.groupindex.get("secret", 0)
        start, end = match.span(group)
        end = _start(match, "stop", end)
        secret = text[offset + start : offset + end] if start >= 0 else ""
        if not secret or _group(match, "unless") or _is_in_blob(text, offset + start, offset + end):
            continue
        if CHECKS[rule.check](secret):
            yield Span(offset + start, offset + end, rule.kind)


def _is_in_blob(text: str, start: int, end: int) -> bool:
    """Megabytes of base64 spell any short prefix by chance."""
    before = text[max(0, start - 64) : start]
    return bool(_BLOB.fullmatch(before) and _BLOB.match(text, start, end + 64)) and is_random(
        before
    )


def _following(setting: Setting, rule: Rule, text: str, names: Names) -> Iterator[Span]:
    """The value at the group `value`, or after the match, if the group `name` names a secret."""
    done = 0
    for offset, match in rule.pattern.matches(text):
        at = offset + _start(match, "value", match.end())
        role = rule.role or _role(text, offset, match, names)
        if at < done or not role or words("other_subject").search(_group(match, "gap")):
            continue
        for span in value_spans(text, at, role, setting):
            if CHECKS[rule.check](text[span.start : span.end]):
                done = span.end
                yield span


def _role(text: str, offset: int, match: Match, names: Names) -> Role | None:
    """The words before a name count too: `API key` and `cache key` are not just `key`."""
    name, start = match["name"], offset + _start(match, "name", 0)
    if text.endswith("[REDACTED:", 0, start):
        return None
    before = _WORD_BEFORE.search(text[max(0, start - 30) : start])
    if before and (name.isalpha() or not names.role(name)):
        name = f"the {before[0]}{name}"  # "use the token" is not the switch `use_token`
    return names.role(name)


def _table(rule: Rule, text: str, names: Names) -> Iterator[Span]:
    """The cells under a secret's name, in a CSV, tab-separated or drawn table."""
    position, width, divider = 0, 0, ""
    columns: dict[int, Role] = {}
    for line in text.split("\n"):
        if columns and line.count(divider) == width:
            start = position
            for index, cell in enumerate(line.split(divider)):
                value, role = cell.strip(" \r\"'`"), columns.get(index)
                if role and is_secret(value, role, Setting.PROSE):
                    at = start + cell.index(value)
                    yield Span(at, at + len(value), role.kind)
                start += len(cell) + 1
        elif not (columns and words("table_line").fullmatch(line)):
            divider = max("|\t,;│", key=line.count)
            width = line.count(divider)
            columns = secret_columns(line.split(divider), names) if 0 < width < 200 else {}
        position += len(line) + 1


def secret_columns(header: list[str], names: Names) -> dict[int, Role]:
    labels = [label for cell in header if (label := cell.strip())]
    if len(labels) < 2 or not all(_LABEL.fullmatch(s) and not is_random(s) for s in labels):
        return {}
    return {i: role for i, cell in enumerate(header) if (role := names.role(cell.strip()))}


def _insert(rule: Rule, text: str, names: Names) -> Iterator[Span]:
    """The values of an SQL INSERT that go into a secret's column."""
    at = 0
    for offset, match in rule.pattern.matches(text):
        columns = secret_columns(match["columns"].split(","), names)
        if not columns or offset + match.end() < at:
            continue
        at, index = offset + match.end(), 0
        while item := _SQL_ITEM.match(text, at):
            role = columns.get(index)
            if role and item[1] and is_secret(item[1], role, Setting.LITERAL):
                yield Span(*item.span(1), role.kind)
            at, index = item.end(), index + 1
            if item[2] == ")":
                if not (row := _SQL_NEXT_ROW.match(text, at)):
                    break
                at, index = row.end(), 0


def _manifest(rule: Rule, text: str, names: Names) -> Iterator[Span]:
    """Every value in the data of a Kubernetes Secret."""
    position = 0
    for document in text.split("\n---"):
        if re.search(r"kind: [\"']?Secret\b", document):
            for offset, match in rule.pattern.matches(document):
                start, end = (position + offset + edge for edge in match.span())
                for entry in _YAML_ENTRY.finditer(text, start, end):
                    if len(entry[1]) > 2 and CHECKS["password"](entry[1]):
                        yield Span(*entry.span(1), rule.kind)
        position += len(document) + len("\n---")


def _group(match: Match, name: str) -> str:
    return (match[name] or "") if name in match.re.groupindex else ""


def _start(match: Match, name: str, default: int) -> int:
    return match.start(match.re.groupindex[name]) if _group(match, name) else default


READERS: dict[str, Callable[[Rule, str, Names], Iterator[Span]]] = {
    "match": _matched,
    "assignment": partial(_following, Setting.BARE),
    "sentence": partial(_following, Setting.PROSE),
    "table": _table,
    "insert": _insert,
    "manifest": _manifest,
    "environment": lambda rule, text, names: environment.dump_spans(text),
}

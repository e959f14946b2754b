"""The rules in force: the user's, from the file in `AUDIT_REDACT_RULES`, and the built-in ones."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from agentaudit.shared.redaction.markers import KIND
from agentaudit.shared.redaction.names import NameClassifier, Sensitivity, snake_case
from agentaudit.shared.redaction.patterns import (
    MAX_MATCH_LENGTH,
    Pattern,
    PatternSet,
    RegexMatch,
    Window,
    expand,
    literal,
    rule_file,
)
from agentaudit.shared.redaction.ranges import Range, add_range, break_after
from agentaudit.shared.redaction.unescape import View
from agentaudit.shared.system.settings import ConfigTable, read_config

BLOCK_LENGTH = 1024
DEFAULT_REACH = 512
_LINE_OVERLAP = 32  # a few triggers run on into the next line

_Name = Annotated[str, Field(pattern=r"[^\W_]", max_length=100)]


@dataclass(frozen=True, eq=False)
class Rule:
    kind: str
    pattern: Pattern
    """The whole pattern or, for a rule that depends on a secret's name, what follows the name."""
    trigger: str = ""
    """A pattern that occurs in each match and is cheap to seek. Empty if the name is that."""
    head: Pattern | None = None
    """What must end with the name, if the rule needs more than the name alone."""
    reach: int = DEFAULT_REACH
    """How far from its trigger a match may start, or go on before it has matched."""
    read: str = "match"
    check: str = "any"
    sensitivity: Sensitivity | None = None
    """For a pattern that has no group `name`."""


class Matcher:
    """Finds the matches of many rules in one pass over a text, and then looks only near each hit.

    The text is read in blocks, each searched for all the triggers at once. A rule's own pattern
    runs only around the blocks where its trigger occurs. The rules that depend on a secret's name
    share one search for names, and are then tried only at each name.
    """

    def __init__(self, rules: Sequence[Rule], name: Pattern, name_trigger: str) -> None:
        self.rules = rules
        self._order = {rule: index for index, rule in enumerate(rules)}
        self._name = name
        self._named = [rule for rule in rules if not rule.trigger]
        self._tails = PatternSet([rule.pattern.source for rule in self._named], anchored=True)
        self._others = [rule for rule in rules if rule.trigger]
        self._triggers = PatternSet([*(rule.trigger for rule in self._others), name_trigger])

    def find(self, view: View) -> list[tuple[Rule, list[RegexMatch]]]:
        """Return each rule that matches where a view has changed, in order, with its matches."""
        text = view.text
        if len(text) <= 4 * BLOCK_LENGTH and not self._triggers.occurring(text.encode()):
            return []  # as for most events
        found: dict[Rule, list[RegexMatch]] = defaultdict(list)
        triggered: dict[Rule, list[Range]] = defaultdict(list)
        for start, end, overlap in _blocks(text, view.changed()):
            for index in self._triggers.occurring(text[start : end + overlap].encode()):
                if index < len(self._others):
                    rule = self._others[index]
                    add_range(triggered[rule], start, end + overlap, 2 * rule.reach)
                else:
                    for rule, match in self._at_names(text, start, end):
                        found[rule].append(match)
        for rule, blocks in triggered.items():
            for start, end in blocks:
                for match in rule.pattern.matches(text, start, end, rule.reach):
                    found[rule].append(match)
        return sorted(found.items(), key=lambda item: self._order[item[0]])

    def _at_names(self, text: str, start: int, end: int) -> Iterator[tuple[Rule, RegexMatch]]:
        window = Window(text, start - DEFAULT_REACH, end + MAX_MATCH_LENGTH)
        first, last = window.offset(start), window.offset(end)
        for name_start, name_end in self._name.offsets(
            window.data, first, last + _LINE_OVERLAP * 2
        ):
            if name_start >= last:
                return
            for index in self._tails.occurring(window.data[name_end : name_end + MAX_MATCH_LENGTH]):
                rule = self._named[index]
                if rule.head:
                    head = rule.head.match_before(window, name_end, DEFAULT_REACH)
                else:
                    name = window.position(name_start), window.position(name_end)
                    head = RegexMatch(text, *name, {"name": name})
                tail = head and rule.pattern.match_at(window, name_end)
                if head and tail:
                    yield rule, RegexMatch(text, head.start, tail.end, head.groups | tail.groups)


def _blocks(text: str, ranges: Iterable[Range]) -> Iterator[tuple[int, int, int]]:
    """Yield each block's start and end, and how far a trigger in it may run past the end."""
    for start, end in ranges:
        while end - start > 2 * BLOCK_LENGTH:
            stop = break_after(text, start + BLOCK_LENGTH)
            yield start, stop, _LINE_OVERLAP if text[stop - 1] == "\n" else DEFAULT_REACH
            start = stop
        if start < end:
            yield start, end, _LINE_OVERLAP


class UserPattern(ConfigTable):
    pattern: str = Field(min_length=1)

    @field_validator("pattern")
    @classmethod
    def _usable(cls, source: str) -> str:
        fault = Pattern(source).syntax_error()
        if fault:
            # RE2 quotes the pattern after the colon, and a pattern may spell out a secret.
            cause = fault.partition(":")[0]
            raise ValueError(f"{cause} (the syntax is RE2's: no look-around, no back-reference)")
        if re.search(r"\\[AzC]|\(\?[a-zA-Z]*-[a-zA-Z]*m", source.replace("\\\\", "")):
            raise ValueError(r"\A, \z, \C and (?-m) are not supported; ^ and $ match at each line")
        return source


class UserRule(UserPattern):
    kind: str = Field(pattern=f"^{KIND}$")
    catches: str | None = None
    leaves: str | None = None

    @model_validator(mode="after")
    def _meets_its_cases(self) -> Self:
        pattern = Pattern(self.pattern)
        if self.catches is not None and not any(pattern.matches(self.catches)):
            raise ValueError("the pattern does not match its `catches`")
        if self.leaves is not None and any(pattern.matches(self.leaves)):
            raise ValueError("the pattern matches its `leaves`")
        return self


class UserRules(ConfigTable):
    secret_names: tuple[_Name, ...] = ()
    harmless_names: tuple[_Name, ...] = ()
    rule: tuple[UserRule, ...] = ()
    exception: tuple[UserPattern, ...] = ()


def load_user_rules(path: Path) -> UserRules:
    return read_config(path, UserRules, "AUDIT_REDACT_RULES")


_NAME_GROUP = "(?P<name>{{secret_name}})"
_COUNT = re.compile(r"\{(\d+)(?:,\d*)?\}")


class RuleSet:
    def __init__(self, entries: list[dict[str, Any]], user: UserRules) -> None:
        """`entries` are rules from the built-in files."""
        secret_names = user.secret_names
        self.names = NameClassifier(secret_names, user.harmless_names)
        self.exceptions = [Pattern(entry.pattern) for entry in user.exception]
        stems = [snake_case(name).rpartition("_")[2] for name in secret_names]
        extra = {
            "stem": "|".join(map(literal, stems)),
            "non_ascii_stem": "|".join(literal(stem) for stem in stems if not stem[-1:].isascii()),
        }
        rules = [_built_in_rule(entry, extra) for entry in entries]
        name, trigger = expand("{{whole_name}}", extra), expand("{{named}}", extra)
        self._built_in = Matcher(rules, Pattern(name), trigger)
        self._own = [Rule(entry.kind, Pattern(entry.pattern)) for entry in user.rule]
        self._own_patterns = PatternSet([entry.pattern for entry in user.rule])

    def find(self, view: View) -> list[tuple[Rule, list[RegexMatch]]]:
        """Return each rule that matches in a view, with its matches."""
        found = []
        if self._own:  # these have no short trigger, so they are sought in the whole text
            for index in self._own_patterns.occurring(view.text.encode()):
                rule = self._own[index]
                found.append((rule, list(rule.pattern.matches(view.text))))
        return found + self._built_in.find(view)


@lru_cache(maxsize=16)
def load_rules(pii: bool, user: UserRules | None) -> RuleSet:
    files = ["keys", "contexts", "environment"]
    if pii:
        files.append("personal")
    entries = [entry for name in files for entry in rule_file(name)["rule"]]
    return RuleSet(entries, user or UserRules.model_construct())


def _built_in_rule(entry: dict[str, Any], extra: Mapping[str, str]) -> Rule:
    """Compile an entry of the rule files. `extra` adds alternatives to its pieces of pattern."""
    options: dict[str, Any] = {key: entry[key] for key in entry.keys() & {"read", "check", "reach"}}
    if "sensitivity" in entry:
        options["sensitivity"] = Sensitivity(entry["sensitivity"])
    kind = entry.get("kind", "secret")
    trigger = expand(entry.get("trigger", ""), extra)
    if "shape" in entry:
        shape = expand(entry["shape"])
        # Long counts would multiply the states of the one automaton that seeks every trigger.
        trigger = trigger or _COUNT.sub(lambda count: f"{{{min(int(count[1]), 6)},}}", shape)
        pattern = Pattern(rf"(?:\b|_)(?P<secret>{shape})")
        options.setdefault("check", "key")
        return Rule(kind, pattern, trigger, **options)
    source, name = expand(entry["pattern"], extra), expand(_NAME_GROUP, extra)
    head, found, tail = source.partition(name)
    if not found:
        return Rule(kind, Pattern(source), trigger or source, **options)
    if head:
        options["head"] = Pattern(rf"{head}{name}\z")
    return Rule(kind, Pattern(tail), **options)

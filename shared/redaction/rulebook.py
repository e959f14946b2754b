"""The rules in force: the built-in ones, then the user's. Made once a process."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from agentaudit.shared.redaction.extractors import Rule
from agentaudit.shared.redaction.names import Names, Role, normal
from agentaudit.shared.redaction.patterns import Pattern, PatternSet, literal
from agentaudit.shared.redaction.user_rules import UserRules
from agentaudit.shared.redaction.vocabulary import expand, rule_file

_COUNT = re.compile(r"\{(\d+)(?:,\d*)?\}")


class Rulebook:
    def __init__(self, pii: bool, user: UserRules | None) -> None:
        secret_names = user.secret_names if user else ()
        self.names = Names(secret_names, user.harmless_names if user else ())
        self.exceptions = [Pattern(entry.pattern) for entry in user.exception] if user else []
        stems = "|".join(literal(normal(name).rpartition("_")[2]) for name in secret_names)
        files = ["keys", "contexts", "environment", *(["personal"] if pii else [])]
        own = [Rule(r.kind, Pattern(r.pattern), r.pattern) for r in user.rule] if user else []
        self._rules = own + [
            built_in(entry, {"stem": stems}) for name in files for entry in rule_file(name)["rule"]
        ]
        sharing: dict[str, list[int]] = {}
        for index, rule in enumerate(self._rules):
            sharing.setdefault(rule.trigger, []).append(index)
        self._triggers = PatternSet(list(sharing))
        self._by_trigger = list(sharing.values())

    def triggered(self, data: bytes) -> list[Rule]:
        """The rules that could find something in a text, given as UTF-8."""
        if not (hits := self._triggers.occurring(data)):
            return []
        rules = (self._rules[i] for i in sorted(i for hit in hits for i in self._by_trigger[hit]))
        return [rule for rule in rules if rule.pattern.occurs_in(data)]


@lru_cache(maxsize=16)
def rulebook(pii: bool, user: UserRules | None) -> Rulebook:
    return Rulebook(pii, user)


def built_in(entry: Mapping[str, Any], extra: Mapping[str, str] | None = None) -> Rule:
    if "shape" in entry:
        shape = expand(entry["shape"])
        # Long counts would multiply the states of the one automaton that seeks every trigger.
        trigger = _COUNT.sub(lambda count: f"{{{min(int(count[1]), 6)},}}", shape)
        trigger = entry.get("trigger", trigger)
        pattern = Pattern(rf"(?:\b|_)(?P<secret>{shape})")
        return Rule(entry["kind"], pattern, trigger, check=entry.get("check", "key"))
    source = expand(entry.get("pattern", ""), extra)
    return Rule(
        kind=entry.get("kind", "secret"),
        pattern=Pattern(source),
        trigger=expand(entry["trigger"], extra) if "trigger" in entry else source,
        read=entry.get("read", "match"),
        check=entry.get("check", "any"),
        one_line=entry.get("one_line", False),
        role=Role(entry["role"]) if "role" in entry else None,
    )

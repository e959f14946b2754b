"""Tells a dump of the environment from a few settings: it holds the system's own variables."""

import re
from collections.abc import Iterable, Iterator
from functools import cache

from agentaudit.shared.redaction.markers import Detection
from agentaudit.shared.redaction.patterns import expand, rule_file, word_pattern

KIND = "environment"
_MAX_GAP_LENGTH = 8192


def is_dump(variables: Iterable[tuple[str, object]]) -> bool:
    names, system = set(), set()
    for name, value in variables:
        names.add(name)
        # `PATH=$PATH:/opt` is a script's line, and `HOME: your folder` a manual's.
        described = isinstance(value, str) and word_pattern("described_variable").search(
            value[:200]
        )
        if is_system_variable(name) and not described:
            system.add(name)
    if not any(map(_is_core_variable, system)):
        return False
    if len(system) == 1:
        return "PATH" in system and len(names) >= 8
    return len(system) >= 3 or len(names) >= 5


def is_system_variable(name: str) -> bool:
    return bool(word_pattern("system_variable").fullmatch(name))


def _is_core_variable(name: str) -> bool:
    return bool(word_pattern("core_variable").fullmatch(name))


def dump_detections(text: str) -> Iterator[Detection]:
    for entry, gap, keeps_shape in _forms():
        for run in _runs(text, entry, gap):
            if not is_dump((match["name"], match["value"]) for match in run):
                continue
            first, last = run[0], run[-1]
            if keeps_shape:
                # `{"<marker>": ""}`: JSON stays JSON.
                yield Detection(*first.span("name"), KIND)
                yield Detection(first.start("value"), last.end("value"), "")
            else:
                yield Detection(first.start("name"), _before_closing_quote(last), KIND)


@cache
def _forms() -> list[tuple[re.Pattern[str], re.Pattern[str], bool]]:
    return [
        (
            re.compile(expand(form["entry"]), re.MULTILINE | re.ASCII),
            re.compile(expand(form["gap"]), re.ASCII),
            form.get("keeps_shape", False),
        )
        for form in rule_file("environment")["form"]
    ]


def _runs(text: str, entry: re.Pattern[str], gap: re.Pattern[str]) -> Iterator[list[re.Match[str]]]:
    run: list[re.Match[str]] = []
    for match in entry.finditer(text):
        if run:
            start, end = run[-1].end(), match.start()
            if end - start > _MAX_GAP_LENGTH or not gap.fullmatch(text, start, end):
                yield run
                run = []
        run.append(match)
    if run:
        yield run


def _before_closing_quote(entry: re.Match[str]) -> int:
    """Return where the last value ends, which may be with a string that holds the dump."""
    value = entry["value"]
    closing = re.search(r"""["'](?:[,)\]}]|$)""", value)
    if closing and not value.startswith(('"', "'")):
        return entry.start("value") + closing.start()
    return entry.end("value")

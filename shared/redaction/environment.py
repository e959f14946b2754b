"""Tells a dump of the environment from a few settings: it holds the system's own variables."""

import re
from collections.abc import Iterable, Iterator
from functools import cache

from agentaudit.shared.redaction.spans import Span
from agentaudit.shared.redaction.vocabulary import expand, rule_file, words

KIND = "environment"
_MAX_GAP_LENGTH = 8192


def is_dump(variables: Iterable[tuple[str, object]]) -> bool:
    names, system = set(), set()
    for name, value in variables:
        names.add(name)
        # `PATH=$PATH:/opt` is a script's line, and `HOME: your folder` a manual's.
        described = isinstance(value, str) and words("described_variable").search(value[:200])
        if is_system_variable(name) and not described:
            system.add(name)
    enough = {1: 8 if "PATH" in system else None, 2: 5}.get(len(system), 3 if system else None)
    return enough is not None and len(names) >= enough and any(map(_is_core_variable, system))


def is_system_variable(name: str) -> bool:
    return bool(words("system_variable").fullmatch(name))


def _is_core_variable(name: str) -> bool:
    return bool(words("core_variable").fullmatch(name))


def dump_spans(text: str) -> Iterator[Span]:
    for entry, gap, keeps_shape in _forms():
        for run in _runs(text, entry, gap):
            if not is_dump((match["name"], match["value"]) for match in run):
                continue
            first, last = run[0], run[-1]
            end = last.end("value") if keeps_shape else _before_closing_quote(last)
            if keeps_shape and first["value"] is not None:
                # `{"<marker>": ""}`: JSON stays JSON.
                yield Span(*first.span("name"), KIND)
                yield Span(first.start("value"), end, "")
            else:
                yield Span(first.start("name"), end, KIND)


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
    """The last value ends where a string that holds the whole dump does."""
    value = entry["value"]
    closing = None if value.startswith(('"', "'")) else re.search(r"""["'](?:[,)\]}]|$)""", value)
    return entry.start("value") + closing.start() if closing else entry.end("value")

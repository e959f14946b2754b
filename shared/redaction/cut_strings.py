"""Finds what is left of a secret where JSON or a repr is cut short in the middle of a string.

A part of a key is too short for its rule. So the string is given a likely ending, and scanned.
"""

import re
from collections.abc import Callable, Iterator

from agentaudit.shared.redaction.markers import Detection

_CONTEXT_LENGTH = 1024
_ELLIPSIS = re.compile(
    r"""(?:\.\.\.(?<=[^\s"'.]{4}...)|…(?<=[^\s"'.]{4}.))[^"'\n]{0,80}$""", re.MULTILINE
)
_OPEN_STRING = re.compile(
    r"""(?:["'][:,] ?|[\[({]|^ +)b?(?P<quote>["'])(?:(?!(?P=quote))[^\\]|\\.)*+\Z"""
)
_URL_LOGIN = re.compile(r"""://[\w.%-]*:(?!\d*(?:/|\Z))[^\s"'@]+\Z""")
_KEY_PART = re.compile(r"(?=.*(?:\d|[a-z][A-Z]))[\w+/-]{8}", re.ASCII)


def is_cut(text: str) -> bool:
    return ('"' in text or "'" in text) and any(_completions(text))


def detect(text: str, scan: Callable[[str], list[Detection]]) -> Iterator[Detection]:
    """Yield the secrets that reach to a cut. `scan` finds those in a whole text."""
    for start, end, endings in _completions(text):
        length = end - start
        for ending in endings:
            found = [d for d in scan(text[start:end] + ending) if d.start < length <= d.end]
            if found:
                yield from (Detection(start + d.start, end, d.kind) for d in found)
                break


def _completions(text: str) -> Iterator[tuple[int, int, list[str]]]:
    """Yield the range of each line that stops within a string, and the endings to try."""
    cuts = [len(text)]
    if "..." in text or "…" in text:
        cuts += (ellipsis.start() for ellipsis in _ELLIPSIS.finditer(text))
    for end in cuts:
        start = max(0, end - _CONTEXT_LENGTH)
        start = text.rfind("\n", start, end) + 1 or start
        line = text[start:end]
        endings = _endings(line)
        if end < len(text):
            endings.insert(0, "")  # the dots alone would make it pass for a placeholder
        string = endings and _OPEN_STRING.search(line)
        if string:
            yield start, end, [ending + string["quote"] for ending in endings]


def _endings(line: str) -> list[str]:
    """Return the ways in which a line could go on, if it stops within a secret."""
    if "://" in line and _URL_LOGIN.search(line):
        return ["@host"]
    last = line[-8:]
    if not _KEY_PART.fullmatch(last):
        return []
    # More of the same characters: many, or the few that a key of a fixed length lacks.
    return [(last * 12)[:length] for length in (96, *range(1, 17))]

"""Finds what is left of a secret where JSON or a repr is cut short in the middle of a string.

A part of a key is too short for its rule. So the string is given a likely ending, and scanned.
"""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from agentaudit.shared.redaction.markers import Detection

if TYPE_CHECKING:
    from agentaudit.shared.redaction.scanner import Scanner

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
    if '"' not in text and "'" not in text:
        return False
    if text[-1] in "}].?。" and "..." not in text and "…" not in text:
        return False
    return any(_endings(text))


def detect(text: str, scanner: "Scanner") -> Iterator[Detection]:
    """Yield the secrets that reach to a cut."""
    completions = [(start, end, text[start:end] + ending) for start, end, ending in _endings(text)]
    if not completions:
        return
    suspects = scanner.suspects([completed for _, _, completed in completions])
    done = 0
    for start, end, completed in completions:
        if end > done and completed in suspects:
            for found in scanner.detect_whole(completed):
                if start + found.start < end <= start + found.end:
                    done = end
                    yield Detection(start + found.start, end, found.kind)


def _endings(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield each range that stops within a string, with each way in which it could go on."""
    cuts: list[int] = []
    if "..." in text or "…" in text:
        cuts += (ellipsis.start() for ellipsis in _ELLIPSIS.finditer(text))
    for end in [*cuts, len(text)]:
        start = max(0, end - _CONTEXT_LENGTH)
        start = text.rfind("\n", start, end) + 1 or start
        line = text[start:end]
        is_login = "://" in line and _URL_LOGIN.search(line)
        is_key = _KEY_PART.fullmatch(line[-8:])
        string = (end < len(text) or is_login or is_key) and _OPEN_STRING.search(line)
        if not string:
            continue
        quote = string["quote"]
        if end < len(text):
            yield start, end, quote  # the dots would make it pass for a placeholder
        if is_login:
            yield start, end, "@host" + quote
        elif is_key:
            more = line[-8:] * 12
            yield start, end, more + quote
            # A key of a fixed length lacks only a few characters, and needs no context.
            word = re.split(r"[^\w.-]", line[-64:])[-1]
            for length in range(1, 17):
                yield end - len(word), end, more[:length]

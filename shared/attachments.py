"""Replaces each data URL by a stand-in that gives its kind and size."""

import re

from agentaudit.shared import jsontext
from agentaudit.shared.jsontext import Json

_KIND = r"[\w.+/-]{0,100}"
_DATA_URL = re.compile(
    rf"data:({_KIND})(?:;[\w-]{{1,40}}=[\w.-]{{1,100}}){{0,4}};base64,([A-Za-z0-9+/=_-]{{200,}})"
)
STAND_IN = re.compile(rf"\[data:(?P<kind>{_KIND}),(?P<size>[\d.]{{1,9}})(?P<unit>[kM]?B)\]")
"""It has no space in it, so that it can stand as the address of a Markdown image."""


def without_attachments(value: Json) -> Json:
    if isinstance(value, str):
        return _DATA_URL.sub(_stand_in, value)
    if not isinstance(value, list | dict):
        return value
    text, found = _DATA_URL.subn(_stand_in, jsontext.dump(value))
    return jsontext.load(text) if found else value


def _stand_in(url: re.Match[str]) -> str:
    size = _size((url.end(2) - url.start(2)) * 3 / 4)
    return f"[data:{url[1] or 'text/plain'},{size}]"


def _size(count: float) -> str:
    if count < 1000:
        return f"{count:.0f}B"
    if count < 999_500:
        return f"{count / 1000:.0f}kB"
    return f"{count / 1e6:.1f}MB"

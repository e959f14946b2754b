"""Replaces each image or other file within a log by a stand-in that gives its kind and size."""

import re
from collections.abc import Iterator
from contextlib import suppress

from agentaudit.shared.values import jsontext
from agentaudit.shared.values.aliases import OPENS_JSON, as_text, decoded
from agentaudit.shared.values.jsontext import Json

_KIND = r"[\w.+/-]{0,100}"
STAND_IN = re.compile(rf"\[data:(?P<kind>{_KIND}),(?P<size>[\d.]{{1,9}})(?P<unit>[kM]?B)\]")
"""It has no space in it, so that it can stand as the address of a Markdown image."""

# How common files begin in base64.
_SIGNATURES = {
    "iVBORw0KGg": "image/png",
    "/9j/": "image/jpeg",
    "R0lGOD": "image/gif",
    "UklGR": "file",  # WebP or WAV
    "JVBERi0": "application/pdf",
    "SUQz": "audio/mpeg",
}
_BASE64 = re.compile(r"[A-Za-z0-9+/=_-]{200,}")
# Jumps through a text, 200 characters at a time, and stops before a word that is long enough.
_SHORT_WORDS = re.compile(r"(?:.{0,199}[^A-Za-z0-9+/=_-])*", re.DOTALL)
_DATA_URL = re.compile(
    rf"data:({_KIND})(?:;[\w-]{{1,40}}=[\w.-]{{1,100}}){{0,4}};base64,({_BASE64.pattern})"
)
_BARE_FILE = re.compile(rf"({'|'.join(_SIGNATURES)}){_BASE64.pattern}")

_MEDIA_TYPE = re.compile(
    r"(?:input_)?(?:image|audio|video|file|document)(?:[_-]url)?|base64|binary"
)
_MEDIA_NAME = re.compile(rf'"(?:{_MEDIA_TYPE.pattern}|inline_?[dD]ata)\\*"')
_MEDIA_WORDS = ("image", "audio", "video", "file", "document", "base64", "binary", "inline")
_MIME_KEYS = ("media_type", "mediaType", "mime_type", "mimeType")
_DESCRIPTIVE_KEYS = ("type", "source_type", "detail", "format", *_MIME_KEYS)


def without_base64(value: Json) -> Json:
    """Replace files that are given in base64, and keep the value's structure."""
    if not (value and isinstance(value, (str, list, dict))):
        return value
    text = value if isinstance(value, str) else jsontext.dump(value)
    short = len(text) >= 200 and _SHORT_WORDS.match(text)
    if not (short and len(text) - short.end() >= 200):
        return value
    lighter = _DATA_URL.sub(_for_data_url, text)
    if any(start in lighter for start in _SIGNATURES):  # far quicker than the pattern
        lighter = _BARE_FILE.sub(_for_bare_file, lighter)
    if lighter == text:
        return value
    return lighter if isinstance(value, str) else jsontext.load(lighter)


def without_attachments(value: Json) -> Json:
    """Replace files in base64, and turn a model's content blocks that hold files into text."""
    value = without_base64(value)
    if value and isinstance(value, list) and _may_hold_media(jsontext.dump(value)):
        return [_flattened(item) for item in value]
    return _flattened_text(value) if isinstance(value, str) else value


def _may_hold_media(text: str) -> bool:
    if '"' not in text or not any(word in text for word in _MEDIA_WORDS):
        return False  # the pattern would be tried at every quote
    return bool(_MEDIA_NAME.search(text))


def _for_data_url(url: re.Match[str]) -> str:
    return _stand_in(url[1] or "text/plain", url.end(2) - url.start(2))


def _for_bare_file(file: re.Match[str]) -> str:
    return _stand_in(_SIGNATURES[file[1]], file.end() - file.start())


def _stand_in(kind: str, characters: int) -> str:
    size = characters * 3 / 4
    if size < 1000:
        return f"[data:{kind},{size:.0f}B]"
    if size < 999_500:
        return f"[data:{kind},{size / 1000:.0f}kB]"
    return f"[data:{kind},{size / 1e6:.1f}MB]"


def _flattened(value: Json) -> Json:
    """Return the value with each media block, and each list of blocks that has one, as text."""
    if isinstance(value, str):
        return _flattened_text(value)
    if isinstance(value, dict):
        return _media_text(value) or {key: _flattened(inner) for key, inner in value.items()}
    if not isinstance(value, list):
        return value
    media = [_media_text(item) for item in value]
    texts = [text or as_text([item]) for item, text in zip(value, media, strict=True)]
    if any(media) and None not in texts:
        return "\n".join(filter(None, texts))
    return [_flattened(item) for item in value]


def _flattened_text(text: str) -> str:
    """Flatten content blocks that were stored as JSON in a string."""
    if OPENS_JSON.match(text) and _may_hold_media(text):
        with suppress(RecursionError):
            blocks = decoded(text)
            if not isinstance(blocks, str) and isinstance(flat := _flattened(blocks), str):
                return flat
    return text


def _media_text(block: Json) -> str:
    """Return the text for a block that holds one file and nothing else, or else nothing."""
    if not isinstance(block, dict):
        return ""
    is_inline = "inline_data" in block or "inlineData" in block
    if not (is_inline or _MEDIA_TYPE.fullmatch(str(block.get("type")))):
        return ""
    leaves = list(_leaves(block))
    contents = [value for key, value in leaves if key not in _DESCRIPTIVE_KEYS]
    if len(contents) != 1 or not isinstance(contents[0], str):
        return ""
    content = contents[0]
    kind = next((str(value) for key, value in leaves if key in _MIME_KEYS), "")
    if STAND_IN.fullmatch(content):
        return content
    if _BASE64.fullmatch(content):
        return _stand_in(kind if re.fullmatch(_KIND, kind) and kind else "file", len(content))
    if content.startswith(("http://", "https://")):
        return f"[{str(block.get('type', 'file')).removesuffix('_url')}] {content}"
    return ""


def _leaves(block: dict[str, Json]) -> Iterator[tuple[str, Json]]:
    for key, value in block.items():
        if isinstance(value, dict):
            yield from _leaves(value)
        elif value is not None:
            yield key, value

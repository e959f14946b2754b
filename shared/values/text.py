"""Makes text of bytes, and text that is safe for every database, page and export."""

import json
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE, BOM_UTF32_BE
from collections.abc import Container, Mapping

from chardetng_py import EncodingDetector  # type: ignore[import-untyped]

_CHINESE_CODECS = {"gbk": "gb18030", "gb18030": "gb18030", "big5": "big5hkscs"}
# A word or two in GBK may pass for these. A file is then refused, but a recorded value cannot be.
_LIKELY_CODECS = _CHINESE_CODECS | {"euc-kr": "gb18030", "euc-jp": "gb18030"}
_SAMPLE_LENGTH = 4096


def clean_text(text: str) -> str:
    """Give NUL and half a surrogate pair a visible stand-in. Clean text is returned itself."""
    if "\0" in text:
        text = text.replace("\0", "␀")
    if not text.isascii() and has_surrogate(text):
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def has_surrogate(text: str) -> bool:
    if not text.isascii():
        try:
            text.encode("utf-32")  # quicker than any search
        except UnicodeEncodeError:
            return True
    return False


def free_name(name: str, taken: Container[str]) -> str:
    """Return `name`, or `name (2)` and so on, so that no key overwrites another."""
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name} ({number})"
    return candidate


def detect_encoding(
    data: bytes, expected: str = "utf-8", codecs: Mapping[str, str] = _CHINESE_CODECS
) -> str:
    """Return the name of the encoding: UTF-8 for valid UTF-8, and `expected` if none fits."""
    if data.startswith((BOM_UTF8, BOM_UTF16_LE, BOM_UTF16_BE, BOM_UTF32_BE)):
        return json.detect_encoding(data)
    detector = EncodingDetector()
    detector.feed(data, last=False)  # the bytes may end within a character
    return codecs.get(detector.guess(tld=None, allow_utf8=True).lower(), expected)


def bytes_as_text(data: bytes) -> str:
    """Return the text that the bytes hold, else their size. Base64 would hide a secret."""
    text = data.decode(detect_encoding(data, codecs=_LIKELY_CODECS), "replace")
    sample = text[:_SAMPLE_LENGTH]
    unreadable = sum(c == "\ufffd" or (c < " " and c not in "\t\n\r\x1b") for c in sample)
    if unreadable > 4 and unreadable * 5 > len(sample):
        return f"[binary: {len(data)} bytes]"
    return text


def printable(text: str) -> str:
    """Return users' text as one line that cannot steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def abridged(text: str, length: int) -> str:
    """Return a text's start, with an ellipsis if there is more."""
    return text if len(text) <= length else f"{text[:length]}…"

"""Text that every database, page and export can hold."""

import codecs
from collections.abc import Container

BYTE_ORDER_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_WIDE_BY_NULS = {
    (False, True, True, True): "utf-32-le",
    (True, True, True, False): "utf-32-be",
    (False, True, False, True): "utf-16-le",
    (True, False, True, False): "utf-16-be",
}


def clean_text(text: str) -> str:
    """Give NUL and half a surrogate pair a visible stand-in. Clean text is returned itself."""
    if "\0" in text:
        text = text.replace("\0", "␀")
    if not text.isascii():
        try:
            text.encode("utf-32")  # the quickest way to find a surrogate
        except UnicodeEncodeError:
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def wide_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32, told by a byte order mark or by the NULs of leading ASCII."""
    for mark, encoding in BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    nuls = tuple(byte == 0 for byte in start[:4])
    return next((name for pattern, name in _WIDE_BY_NULS.items() if pattern == nuls), None)


def bytes_as_text(data: bytes) -> str:
    """The text that the bytes hold, else their size. Never base64, which would hide a secret."""
    text = data.decode(wide_encoding(data) or "utf-8", "replace").removeprefix("\ufeff")
    if "\ufffd" in text:
        text = _as_chinese(data) or text
    sample = text[:4096]
    unreadable = sum(c == "\ufffd" or (c < " " and c not in "\t\n\r\x1b") for c in sample)
    if unreadable > 4 and unreadable * 5 > len(sample):
        return f"[binary: {len(data)} bytes]"
    return clean_text(text)


def _as_chinese(data: bytes) -> str | None:
    try:
        return data.decode("gb2312")  # GBK's wider range would take almost any bytes
    except UnicodeDecodeError:
        return None


def free_name(name: str, taken: Container[str]) -> str:
    """`name`, or `name (2)` and so on, so that no key overwrites another."""
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name} ({number})"
    return candidate

"""Bytes as text: UTF-8, UTF-16, UTF-32 or GB18030, which includes GBK."""

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32", "gb18030")
_SAMPLE_LENGTH = 4096


def detect_encoding(data: bytes, expected: str = "utf-8") -> str:
    """Return the name of the encoding: UTF-8 for valid UTF-8, and `expected` if none fits."""
    import chardet  # slow to import, and most programs record no bytes

    found = chardet.detect(
        data,
        max_bytes=len(data) + 1,
        include_encodings=(*_ENCODINGS, expected),
        no_match_encoding=expected,
        compat_names=False,
    )
    return found["encoding"] or expected


def bytes_as_text(data: bytes) -> str:
    """Return the text that the bytes hold, else their size. Base64 would hide a secret."""
    text = data.decode(detect_encoding(data), "replace")
    sample = text[:_SAMPLE_LENGTH]
    unreadable = sum(c == "\ufffd" or (c < " " and c not in "\t\n\r\x1b") for c in sample)
    if unreadable > 4 and unreadable * 5 > len(sample):
        return f"[binary: {len(data)} bytes]"
    return text

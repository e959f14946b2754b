"""Bytes as text: UTF-8, UTF-16, UTF-32 or GB18030 (which includes GBK), and never a wild guess."""

import codecs
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice

_BYTE_ORDER_MARKS = (  # UTF-32's little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_WIDE_BY_NULS: dict[tuple[bool, ...], str] = {
    (False, True, True, True): "utf-32-le",
    (True, True, True, False): "utf-32-be",
    (False, True, False, True): "utf-16-le",
    (True, False, True, False): "utf-16-be",
}
_MAY_BE_INSIDE_A_CHARACTER = bytes(range(0x30, 0x100))
_MAX_PIECE_LENGTH = 4096  # bytes judged at a time, where a line is longer
_PIECE = re.compile(rb"[^\r\n]{0,%d}[\x30-\xff]*[\x00-\x2f]?" % _MAX_PIECE_LENGTH)
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_LONG_UTF8 = re.compile("[\u0800-\ud7ff\ue000-\U0010ffff]")
_OTHER_COMMON = re.compile("[\u00a0-\u27ff\uac00-\ud7a3\ufe0f\U0001f000-\U0001faff]")
_BAD_BYTE = re.compile("[\udc80-\udcff]")
_WITHIN_A_WORD = re.compile(r"(?<=[A-Za-z])[一-鿿](?![一-鿿])|(?<![一-鿿])[一-鿿](?=[a-z])")
_SETTLED = 40  # a leaning of ten convincing lines
_CONVINCING = 4  # characters that it takes to overrule the rest of the file


def wide_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32, told by a byte order mark or by the NULs of leading ASCII."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    return _WIDE_BY_NULS.get(tuple(byte == 0 for byte in start[:4]))


def bytes_as_text(data: bytes) -> str:
    """The text that the bytes hold, else their size. Never base64, which would hide a secret."""
    encoding = wide_encoding(data) or ("gb18030" if _evidence(data) < 0 else "utf-8")
    text = data.decode(encoding, "replace").removeprefix("\ufeff")
    sample = text[:_MAX_PIECE_LENGTH]
    unreadable = sum(c == "\ufffd" or (c < " " and c not in "\t\n\r\x1b") for c in sample)
    if unreadable > 4 and unreadable * 5 > len(sample):
        return f"[binary: {len(data)} bytes]"
    return text


def decode_stream(blocks: Iterable[bytes], most_held: int) -> Iterator[str]:
    """The text of a stream. A byte that cannot be read comes out as a lone surrogate."""
    blocks, start = iter(blocks), b""
    while len(start) < 4 and (block := next(blocks, b"")):
        start += block
    blocks = chain([start], blocks)
    if encoding := wide_encoding(start):
        yield from codecs.iterdecode(blocks, encoding, "replace")
        return
    # Line by line, since files get joined; but a short line can be valid in both encodings, and
    # then the lines around it decide.
    leaning = 0
    for block in _whole_characters(blocks, most_held):
        if block.isascii():
            yield block.decode()
            continue
        pieces = [(piece, _evidence(piece)) for piece in _PIECE.findall(block)]
        leaning += sum(max(-_CONVINCING, min(evidence, _CONVINCING)) for _, evidence in pieces)
        yield "".join(_decode(piece, evidence, leaning) for piece, evidence in pieces)


def _whole_characters(blocks: Iterable[bytes], most_held: int) -> Iterator[bytes]:
    held = bytearray()
    for block in blocks:
        end = len(block.rstrip(_MAY_BE_INSIDE_A_CHARACTER))
        if end or len(held) > most_held:
            yield bytes(held) + block[:end]
            held.clear()
        held += block[end:]
    yield bytes(held)


def _decode(piece: bytes, evidence: int, leaning: int) -> str:
    if evidence <= -_CONVINCING or (leaning < 0 and evidence < _CONVINCING):
        text = piece.decode("gb18030", "surrogateescape")
        if evidence < 0 or _is_chinese(text):
            return text
        # It is not UTF-8 either, so rare characters are believed as far as the file vouches.
        if evidence == 0 and (leaning <= -_SETTLED or len(_NOT_ASCII.findall(text)) < _CONVINCING):
            return text
    return piece.decode("utf-8", "surrogateescape")


def _evidence(data: bytes) -> int:
    """How many characters speak for UTF-8 or, if negative, for GB18030."""
    if data.isascii():
        return 0
    try:
        text = data.decode()
    except UnicodeDecodeError:
        text = data.decode("utf-8", "surrogateescape")
        readable = len(_LONG_UTF8.findall(text))
        if readable * 2 >= len(_BAD_BYTE.findall(text)) and readable >= _CONVINCING:
            return readable  # UTF-8 with a few damaged bytes
        text = data.decode("gb18030", "surrogateescape")
        return -len(_NOT_ASCII.findall(text)) if _is_chinese(text) else 0
    # Two-byte characters prove little: GBK's 女 is also UTF-8's Ů.
    return max(1, sum(1 for _ in islice(_LONG_UTF8.finditer(text), _CONVINCING)))


def _is_chinese(text: str) -> bool:
    """Nearly any bytes are valid GB18030, but other encodings come out as rare characters."""
    characters = _NOT_ASCII.findall(text)[:_MAX_PIECE_LENGTH]
    rare = sum(not _is_common(character) for character in characters)
    if rare > len(characters) // 6:
        return False
    if len(characters) == len(_WITHIN_A_WORD.findall(text)):
        return False  # an accented letter and its neighbour, in a Western encoding
    first_bytes = {character.encode("gb18030", "replace")[0] for character in characters}
    korean = len(set(characters)) >= 12 and all(0xB0 <= byte <= 0xC8 for byte in first_bytes)
    return not korean


@lru_cache(maxsize=8192)
def _is_common(character: str) -> bool:
    """Chinese punctuation, a character in everyday use (simplified or traditional), or a sign."""
    with suppress(UnicodeEncodeError):
        return not 0xA4 <= character.encode("gb2312")[0] <= 0xA9  # kana, Cyrillic, box drawing
    with suppress(UnicodeEncodeError):
        return character.encode("big5")[0] <= 0xC6
    return bool(_OTHER_COMMON.match(character))

"""A file's bytes as text, a block at a time."""

import codecs
import json
import os
import sys
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import BinaryIO

from agentaudit.shared.errors import InvalidEventError
from agentaudit.shared.values.text import detect_encoding

_BLOCK = 64 * 1024
_ZSTD = b"\x28\xb5\x2f\xfd"
_NOT_TEXT = {
    b"\x1f\x8b": "a gzip file; unpack it",
    _ZSTD: "zstd in a pipe; unpack it, or name the file",
    b"PK\x03\x04": "a zip or Excel file; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel file; save it as CSV",
    b"PAR1": "a Parquet file; save it as JSON Lines",
    b"SQLite format 3\0": "a database; export its rows as JSON or CSV",
}


def _mark_bad_bytes(error: UnicodeError) -> tuple[str, int]:
    """Put a lone surrogate for what cannot be decoded, so that only its own record is refused."""
    assert isinstance(error, UnicodeDecodeError)
    return "\udcff", error.end


codecs.register_error("agentaudit.mark", _mark_bad_bytes)


class FileText:
    """The text of a stream. The first block that is not ASCII settles its `encoding`."""

    def __init__(self, stream: BinaryIO, encoding: str | None = None) -> None:
        self._stream = stream
        self.encoding = encoding or "ascii"
        self.ends_within_line = False  # known once all of it is read

    def __iter__(self) -> Iterator[str]:
        decoder, block = None, b""
        try:
            for block in _blocks(self._stream):
                if self.encoding == "ascii":
                    # For UTF-16 and UTF-32 with no BOM, JSON's own rule gives the byte order.
                    found = detect_encoding(block, expected=json.detect_encoding(block))
                    if found == "utf-8" and block.isascii():
                        yield block.decode()
                        continue
                    self.encoding = found
                decoder = decoder or codecs.getincrementaldecoder(self.encoding)("agentaudit.mark")
                yield decoder.decode(block)
            yield decoder.decode(b"", final=True) if decoder else ""
        except UnicodeError:  # such as `--encoding utf-16` for a file with no BOM
            raise encoding_error() from None
        self.ends_within_line = not block.rstrip(b"\0").endswith((b"\n", b"\r"))


def _blocks(stream: BinaryIO) -> Iterator[bytes]:
    first = stream.read(_BLOCK)
    if first.startswith(_ZSTD) and stream.seekable():  # as Codex keeps a session after a week
        stream.seek(-len(first), os.SEEK_CUR)
        return _unpacked(stream)
    for signature, cause in _NOT_TEXT.items():
        if first.startswith(signature):
            raise InvalidEventError(f"this is {cause}")
    return chain([first], iter(partial(stream.read, _BLOCK), b""))


def _unpacked(stream: BinaryIO) -> Iterator[bytes]:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    try:
        yield from iter(partial(zstd.open(stream).read, _BLOCK), b"")
    except (EOFError, zstd.ZstdError):
        raise InvalidEventError("this zstd file is damaged or cut short") from None


def encoding_error() -> InvalidEventError:
    return InvalidEventError("the text cannot be decoded; name its encoding with --encoding")

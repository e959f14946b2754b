"""The Merkle tree of RFC 9162, section 2.1, over SHA-256."""

from collections.abc import Sequence
from hashlib import sha256

HASH_BYTES = 32


def leaf_hash(data: bytes) -> bytes:
    return sha256(b"\x00" + data).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\x01" + left + right).digest()


def subtrees(start: int, end: int) -> list[tuple[int, int]]:
    """Split leaves [start, end) into complete subtrees, largest first: (last leaf, height)."""
    parts = []
    while start < end:
        height = (end - start).bit_length() - 1
        start += 1 << height
        parts.append((start - 1, height))
    return parts


def root_of(hashes: Sequence[bytes]) -> bytes:
    """Return the root over the hashes of `subtrees`."""
    if not hashes:
        return sha256().digest()
    root = hashes[-1]
    for left in reversed(hashes[:-1]):
        root = node_hash(left, root)
    return root


class Frontier:
    """The right edge of a tree: all that is needed to grow it and to know its root."""

    def __init__(self, size: int = 0, hashes: Sequence[bytes] = ()) -> None:
        self.size = size
        self._hashes = list(hashes)

    def append(self, leaf: bytes) -> bytes:
        """Add a leaf's hash. Returns it, followed by the hash of each subtree that it completes."""
        completed = [leaf]
        index = self.size
        while index & 1:
            completed.append(node_hash(self._hashes.pop(), completed[-1]))
            index >>= 1
        self._hashes.append(completed[-1])
        self.size += 1
        return b"".join(completed)

    def root(self) -> bytes:
        return root_of(self._hashes)


def siblings(index: int, size: int) -> list[tuple[int, int]]:
    """Return the ranges of leaves whose roots are the inclusion proof of a leaf, nearest first."""
    ranges = []
    start, end = 0, size
    while end - start > 1:
        middle = start + (1 << (end - start - 1).bit_length() - 1)
        if index < middle:
            ranges.append((middle, end))
            end = middle
        else:
            ranges.append((start, middle))
            start = middle
    return ranges[::-1]


def root_from_path(leaf: bytes, index: int, size: int, path: Sequence[bytes]) -> bytes | None:
    """Return the root that an inclusion proof leads to, or None if it is not one for this place."""
    ranges = siblings(index, size)
    if not 0 <= index < size or len(path) != len(ranges):
        return None
    root = leaf
    for (start, _), sibling in zip(ranges, path, strict=True):
        root = node_hash(sibling, root) if start < index else node_hash(root, sibling)
    return root

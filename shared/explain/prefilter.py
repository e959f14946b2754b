"""Chooses what to read of sources too large to read whole: the blocks where the answer's
rarest wording occurs. A plain substring search covers all of the text; only those blocks are
cut into terms.
"""

import math
from bisect import bisect
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, chain, islice, repeat, zip_longest

from agentaudit.shared.explain.claims import Claim
from agentaudit.shared.explain.passages import Document

_MAX_CHARACTERS = 80_000
_BLOCK = 1_000
_DOCUMENT_COST = 30
_SEARCHED_CHARACTERS = 200_000_000  # the text's length times the number of searches
_MAX_PROBES = 400
_MAX_HITS = 30

Excerpt = tuple[Document, int, int]


def fits(documents: list[Document]) -> bool:
    return sum(len(document.text) + _DOCUMENT_COST for document in documents) <= _MAX_CHARACTERS


def excerpts(documents: list[Document], claims: list[Claim]) -> list[Excerpt]:
    hits = (block for block, _ in _blocks_with_wording(documents, claims).most_common())
    # What room is left goes to the beginning of each text, then to its next block, and so on.
    sizes = (min(len(document.text), _MAX_CHARACTERS) for document in documents)
    blocks = (zip(repeat(n), range(math.ceil(size / _BLOCK))) for n, size in enumerate(sizes))
    chosen: set[tuple[int, int]] = set()
    room = _MAX_CHARACTERS
    for number, block in chain(hits, filter(None, chain.from_iterable(zip_longest(*blocks)))):
        if room <= 0:
            break
        if (number, block) not in chosen:
            chosen.add((number, block))
            room -= min(_BLOCK, len(documents[number].text) - block * _BLOCK) + _DOCUMENT_COST
    return list(_joined(documents, chosen))


def _blocks_with_wording(
    documents: list[Document], claims: list[Claim]
) -> Counter[tuple[int, int]]:
    text = "".join(document.text for document in documents)
    starts = [0, *accumulate(len(document.text) for document in documents)]
    in_turn = chain.from_iterable(zip_longest(*map(_probes, claims)))
    most = min(_MAX_PROBES, _SEARCHED_CHARACTERS // len(text) + 1)
    scores: Counter[tuple[int, int]] = Counter()
    for probe in islice(dict.fromkeys(filter(None, in_turn)), most):
        found: list[tuple[int, int]] = []
        position = text.find(probe)
        while position >= 0 and len(found) < _MAX_HITS:
            number = bisect(starts, position) - 1
            block = (position - starts[number]) // _BLOCK
            found.append((number, block))
            position = text.find(
                probe, min(starts[number] + (block + 1) * _BLOCK, starts[number + 1])
            )
        scores.update(dict.fromkeys(found, _MAX_HITS**2 // max(len(found), 1)))
    return scores


def _probes(claim: Claim) -> list[str]:
    """Ids first, then the longest words and runs of characters."""
    terms = [term for term in claim.terms if term.kind != "light"]
    spelled = {
        claim.text[term.start : term.end + 3 * (term.kind == "character")]: term.sort == "id"
        for term in terms
    }
    return sorted(
        spelled, key=lambda probe: (not spelled[probe], -len(probe.encode(errors="replace")))
    )


def _joined(documents: list[Document], chosen: set[tuple[int, int]]) -> Iterator[Excerpt]:
    for number, first in sorted(chosen):
        if (number, first - 1) not in chosen:
            stop = first + 1
            while (number, stop) in chosen:
                stop += 1
            text = documents[number].text
            yield documents[number], _edge(text, first * _BLOCK, -1), _edge(text, stop * _BLOCK, 1)


def _edge(text: str, position: int, direction: int) -> int:
    """The nearest break outwards, so that a sentence or a field at a block's edge is whole."""
    if not 0 < position < len(text):
        return min(position, len(text))
    for mark in ("\n", "。", ". ", " "):
        if direction < 0:
            found = text.rfind(mark, position - 200, position)
        else:
            found = text.find(mark, position, position + 200)
        if found >= 0:
            return found + len(mark)
    return position

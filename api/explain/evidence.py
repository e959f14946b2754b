"""Gathers the texts that an answer may have come from, and indexes their passages."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from agentaudit.api.explain.passages import Document, Passage, keys_of, read_passages
from agentaudit.api.explain.results import Part, Source
from agentaudit.api.explain.terms import Term, read_terms
from agentaudit.shared.shapes import Chunk, ToolCall

_CANDIDATES = 24
_POSTINGS = 150


def documents_of(
    chunks: list[Chunk], calls: list[ToolCall], user_input: str, turn: int | None
) -> Iterator[Document]:
    for chunk in chunks:
        yield Document(
            Source("reference", chunk.index, 0, 0, "text", turn), chunk.text, chunk.title
        )
    for step, call in enumerate(calls):
        texts: Mapping[Part, str] = {
            "result": call.result_text,
            "error": call.error,
            "arguments": call.arguments_text,
        }
        for part, text in texts.items():
            if text:
                place = Source("tool_call", call.index, 0, 0, part, turn, step)
                yield Document(place, text, call.name)
    yield Document(Source("user_input", 0, 0, 0, "text", turn), user_input)


class Evidence:
    """Passages, found by the keys of their terms."""

    def __init__(self, passages: Iterable[Passage]) -> None:
        self.passages = list(passages)
        self._postings: defaultdict[str, list[Passage]] = defaultdict(list)
        for passage in self.passages:
            for key in passage.keys:
                self._postings[key].append(passage)

    @classmethod
    def read(cls, documents: Iterable[Document]) -> "Evidence":
        passages: list[Passage] = []
        for document in documents:
            if document.spans:
                document.keys.update(keys_of(read_terms(document.topic[:200])))
            for passage in read_passages(document):
                document.keys.update(passage.keys)
                passages.append(passage)
        return cls(passages)

    def holding(self, term: Term) -> Iterator[Passage]:
        for key in term.needs:
            yield from self._postings.get(key, ())[:_POSTINGS]

    def rarity(self, term: Term) -> float:
        """From near 0 for a term that is everywhere, to 1 for one in a single passage."""
        count = max(len(self._postings.get(key, ())) for key in term.needs)
        size = len(self.passages) + 2
        return math.log(1 + size / max(count, 1)) / math.log(1 + size)

    def candidates(self, terms: list[Term]) -> list[Passage]:
        """The passages that share most with the terms, and those that hold their figures."""
        scores: Counter[Passage] = Counter()
        for term in terms:
            worth = round(100 * term.weight * self.rarity(term))
            for passage in dict.fromkeys(self.holding(term)):
                scores[passage] += worth
        found = [passage for passage, _ in scores.most_common(_CANDIDATES)]
        for term in terms:
            if term.kind in ("figure", "name"):
                holders = sorted(self.holding(term), key=scores.__getitem__, reverse=True)
                found += holders[: _CANDIDATES if term.kind == "figure" else 2]
        return list(dict.fromkeys(found))

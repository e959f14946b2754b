"""A run's chunks, from its retrievers, its rerankers and its models' own searches."""

from agentaudit.shared.formats.otlp.tree import Node
from agentaudit.shared.runs.chunks import Chunk, read_chunks
from agentaudit.shared.values.aliases import as_list, decoded
from agentaudit.shared.values.jsontext import Json


def read_retrieval(nodes: list[Node]) -> dict[Node, list[Json]]:
    """Return the chunks that each node found. One that several found is the same object.

    A retriever that wraps another has the last word.
    """
    found: dict[Node, list[Json]] = {}
    known: dict[tuple[str, str, str], dict[str, Json]] = {}
    for node in nodes:
        if node.kind not in ("model", "retriever"):
            continue
        if any(above.kind == node.kind and above in found for above in node.ancestors()):
            continue
        for chunk in read_chunks(_documents(node)):
            item = _as_json(chunk)
            item = known.setdefault((repr(item["id"]), chunk.source, chunk.text), item)
            if chunk.score is not None:  # it may be a reranker's, which came later
                item["score"] = chunk.score
            found.setdefault(node, []).append(item)
    return found


def _documents(node: Node) -> list[Json]:
    if node.kind == "model":
        return [chunk for message in node.outputs for chunk in message.chunks]
    for value in map(node.decode, node.values("documents")):
        if isinstance(value, list) and not any(map(_is_printed_object, value[:1])):
            return value
    return node.search_results or _ranked(node)


def _is_printed_object(item: Json) -> bool:
    """Some instrumentations print their documents, as "<NodeWithScore(…)>"."""
    return isinstance(item, str) and item.startswith("<")


def _ranked(node: Node) -> list[Json]:
    candidates = [decoded(item) for item in as_list(node.first("candidates"))]
    documents = []
    for rank in map(decoded, as_list(node.first("ranking"))):
        index = rank.get("index") if isinstance(rank, dict) else None
        if type(index) is int and 0 <= index < len(candidates):
            documents.append([candidates[index], rank.get("relevanceScore") or 0])
    return documents


def _as_json(chunk: Chunk) -> dict[str, Json]:
    fields = chunk.raw if isinstance(chunk.raw, dict) else {}
    if isinstance(fields.get("document"), dict):
        fields = fields["document"]
    item = {
        "content": chunk.text,
        "title": chunk.title,
        "source": chunk.source,
        "score": chunk.score,
        "id": fields.get("id"),
        "metadata": decoded(fields.get("metadata")) or {},
    }
    if not chunk.known:  # the GenAI conventions give only an id and a score
        item |= {"content": "", "metadata": chunk.raw}
    return item

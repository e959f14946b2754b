"""Reads retrieved chunks: their text, title, source and score."""

from dataclasses import field
from functools import cached_property
from hashlib import sha256

from agentaudit.shared.values.aliases import Aliases, as_list, as_number, as_text, decoded, display
from agentaudit.shared.values.frozen import frozen
from agentaudit.shared.values.jsontext import Json

_OPENING_LENGTH = 80  # characters

# Where frameworks put the chunk itself, when the item is only its envelope.
_INNER = Aliases(
    "node document doc segment kwargs payload _source entity chunk url_citation web maps"
    " retrievedContext retrieved_context tool_output"
)
_TEXT = Aliases(
    "content text page_content pageContent content_with_weight text_resource.text content.text"
    " document.content chunk_text chunk passage snippet excerpt quote cited_text body document"
    " metadata.text sourceContent 内容"
)
_TITLE = Aliases(
    "title document_name filename file_name doc_name docnm_kwd document_keyword document_title"
    " name metadata.title metadata.document_name metadata.file_name metadata.filename meta.title"
    " extra_info.file_name document.name 标题"
)
_SOURCE = Aliases(
    "source url uri link path metadata.source metadata.url metadata.file_path meta.source meta.url"
    " meta.file_path extra_info.file_path location.s3Location.uri metadata.doc_uri"
    " dataset_name 来源"
)
_SCORE = Aliases(
    "score similarity relevance_score rerank_score _score document.score metadata.score"
    " metadata.relevance_score"
)
# All that a provider may tell of a page or a file which its model read.
_LINK_KEYS = _INNER.keys.union(
    ("url", "uri", "title", "domain", "filename", "file_id", "page_age", "encrypted_content"),
    ("type", "index", "start_index", "end_index", "id", "sourceId", "sourceType"),
    ("date", "last_updated"),
)


@frozen
class Chunk:
    """One retrieved item. If its shape is not `known`, `text` is its JSON."""

    index: int
    text: str
    title: str = ""
    source: str = ""
    score: float | None = None
    known: bool = True
    raw: Json = field(default=None, repr=False, hash=False)
    is_link: bool = False  # only its address was sent

    @cached_property
    def document(self) -> str:
        """The source, or else the title, or else the opening words and a digest of all words."""
        if self.source or self.title:
            return self.source or self.title
        words = " ".join(self.text.split())
        if len(words) <= _OPENING_LENGTH:
            return words
        digest = sha256(words.encode(errors="replace")).hexdigest()[:8]
        return f"{words[:_OPENING_LENGTH].rstrip()}… #{digest}"


def read_chunks(references: list[Json]) -> list[Chunk]:
    """Return one chunk for each item, in order."""
    return [_read(index, raw) for index, raw in enumerate(as_list(references))]


def _read(index: int, raw: Json) -> Chunk:
    if isinstance(raw, str):
        return Chunk(index, raw, raw=raw)
    item, score = raw, None
    if isinstance(raw, list) and len(raw) == 2 and type(raw[1]) in (int, float):
        item, score = raw[0], as_number(raw[1])  # LangChain's (document, score)
        if isinstance(item, str):
            return Chunk(index, item, score=score, raw=raw)
    if not isinstance(item, dict):
        return Chunk(index, display(raw), known=False, raw=raw)

    for inner in _INNER.values(item):
        if isinstance(inner, dict):
            item = item | {key: value for key, value in inner.items() if value is not None}
            break
    if isinstance(item.get("metadata"), str):
        item = item | {"metadata": decoded(item["metadata"])}
    texts = [text for text in map(_text, _TEXT.values(item)) if text is not None]
    given = {key for key, value in item.items() if value is not None}
    if not texts and given & {"url", "uri", "file_id"} and given <= _LINK_KEYS:
        return Chunk(index, "", _TITLE.label(item), _SOURCE.label(item), raw=raw, is_link=True)
    return Chunk(
        index,
        next(filter(None, texts), "") if texts else display(raw),
        _TITLE.label(item),
        _SOURCE.label(item),
        _SCORE.number(item) if score is None else score,
        known=bool(texts),
        raw=raw,
    )


def _text(value: Json) -> str | None:
    if isinstance(value, list):  # of lines, or of blocks, which have no type in Bedrock
        blocks = (item if isinstance(item, dict) else {"text": item} for item in value)
        value = [{"type": "text"} | block if len(block) == 1 else block for block in blocks]
    return as_text(value)

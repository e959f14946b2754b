"""Search: what counts as a word, and the index that finds a log's position by its words."""

from agentaudit.shared.store.search.documents import FIELDS, VERSION, Document, document
from agentaudit.shared.store.search.index import add, remove, scrub

__all__ = ["FIELDS", "VERSION", "Document", "add", "document", "remove", "scrub"]

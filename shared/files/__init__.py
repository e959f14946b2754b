"""Reads the files that people have: events, flat records, chats, traces and transcripts."""

from agentaudit.shared.files.names import field_named
from agentaudit.shared.files.paths import PathReader
from agentaudit.shared.files.records import FileOptions

__all__ = ["FileOptions", "PathReader", "field_named"]

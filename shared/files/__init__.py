"""Reads the files that people have: events, flat records, chats, traces and transcripts."""

from agentaudit.shared.files.names import field_named
from agentaudit.shared.files.paths import PathReader
from agentaudit.shared.files.records import Options

__all__ = ["Options", "PathReader", "field_named"]

"""Reads chunks and tool calls in whatever shape a framework sent them. Never raises on JSON."""

from agentaudit.shared.formats.chunks import Chunk, read_chunks
from agentaudit.shared.formats.tool_calls import ToolCall, read_tool_calls

__all__ = ["Chunk", "ToolCall", "read_chunks", "read_tool_calls"]

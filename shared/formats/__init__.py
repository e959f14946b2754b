"""Reads other people's shapes: messages, chunks, tool calls, usage and whole results.

It goes by shape and imports no framework. No reader here raises on JSON.
"""

from agentaudit.shared.formats.chunks import Chunk, read_chunks
from agentaudit.shared.formats.messages import (
    Message,
    read_message,
    read_messages,
    split_reasoning,
)
from agentaudit.shared.formats.steps import Step, read_steps
from agentaudit.shared.formats.tool_calls import ToolCall, read_tool_calls
from agentaudit.shared.formats.tool_errors import result_error
from agentaudit.shared.formats.turns import read_turn, split_turns
from agentaudit.shared.formats.usage import Usage, read_usage

__all__ = [
    "Chunk",
    "Message",
    "Step",
    "ToolCall",
    "Usage",
    "read_chunks",
    "read_message",
    "read_messages",
    "read_steps",
    "read_tool_calls",
    "read_turn",
    "read_usage",
    "result_error",
    "split_reasoning",
    "split_turns",
]

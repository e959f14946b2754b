"""A run, and the one codec between a run, its event and its row."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Self

from agentaudit.shared.redaction import count_markers
from agentaudit.shared.runs.calls import ToolCall, read_tool_calls
from agentaudit.shared.runs.chunks import Chunk, read_chunks
from agentaudit.shared.runs.event import Event, is_unread
from agentaudit.shared.runs.steps import Step, read_steps
from agentaudit.shared.runs.usage import Usage, read_usage
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.attachments import without_attachments, without_base64
from agentaudit.shared.values.jsontext import Json

INSTRUCTIONS_KEYS = ("instructions", "system_prompt")
"""Where in `metadata` a log of leaf format 1 has its instructions."""

NO_TIME = datetime.min.replace(tzinfo=UTC)

_TEXTS = (
    *("event_id", "scenario_id", "scenario_name", "conversation_id", "user_id", "status"),
    *("model_name", "user_input", "final_answer", "error_message", "instructions"),
)
_JSON_TYPES: dict[str, type] = {
    "structured_output": object,
    "retrieved_chunks": list,
    "tool_calls": list,
    "raw_output": object,
    "usage": dict,
    "steps": list,
    "metadata": dict,
    "redactions": dict,
}
_TRACED = ("user_input", "final_answer", "instructions", "retrieved_chunks", "tool_calls")
_WITHOUT_FILES = dict.fromkeys(("error_message", *_JSON_TYPES), without_base64)
_WITHOUT_FILES |= dict.fromkeys(_TRACED, without_attachments)


@dataclass(eq=False)
class Run:
    """One turn of an agent: a question, what the agent did, and its answer.

    The fields hold what was sent, in the sender's own shapes, since that is what is sealed.
    `calls`, `chunks`, `timeline` and `tokens` are our reading of them.
    """

    id: int = 0  # this and `stored_at` are given when it is stored
    event_id: str = ""
    scenario_id: str = ""
    scenario_name: str = ""
    conversation_id: str = ""
    user_id: str = ""
    created_at: datetime = NO_TIME
    stored_at: datetime = NO_TIME
    status: str = "success"
    model_name: str = ""
    latency_ms: float | None = None
    user_input: str = ""
    final_answer: str = ""
    error_message: str = ""
    structured_output: Json = field(default_factory=dict)
    retrieved_chunks: list[Json] = field(default_factory=list)
    tool_calls: list[Json] = field(default_factory=list)
    raw_output: Json = ""
    usage: dict[str, Json] = field(default_factory=dict)
    metadata: dict[str, Json] = field(default_factory=dict)
    redactions: dict[str, dict[str, int]] = field(default_factory=dict)
    """How many secrets of each kind were removed from each field. `to_row` counts them."""
    instructions: str = ""
    steps: list[Json] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Fill in what a log of leaf format 1 lacks."""
        stored = vars(self)  # not by attribute, which a SQLAlchemy session would take for an edit
        if stored.get("steps") is None:
            stored["steps"] = []
        metadata = stored["metadata"] if isinstance(stored.get("metadata"), dict) else {}
        texts = (stored.get("instructions"), *map(metadata.get, INSTRUCTIONS_KEYS))
        stored["instructions"] = next((one for one in texts if one and isinstance(one, str)), "")

    @cached_property
    def calls(self) -> list[ToolCall]:
        """Its tool calls in order, each with its result."""
        return read_tool_calls(self._whole("tool_calls"))

    @cached_property
    def chunks(self) -> list[Chunk]:
        return read_chunks(self._whole("retrieved_chunks"))

    @cached_property
    def timeline(self) -> list[Step]:
        """Its steps in order, each filled in from the call that it points to."""
        return read_steps(self._whole("steps"), self.calls)

    @cached_property
    def tokens(self) -> Usage | None:
        return read_usage(self.usage)

    @property
    def is_unread(self) -> bool:
        return is_unread({"status": self.status, "metadata": self.metadata})

    @property
    def malformed(self) -> list[str]:
        """The fields that hold what the worker never writes, as an edit of the row may leave."""
        return [
            name for name, kind in _JSON_TYPES.items() if not isinstance(vars(self)[name], kind)
        ]

    def readable(self) -> Self:
        """Return it as it is checked and shown: with stand-ins for files, and nothing malformed."""
        if "_is_readable" in vars(self):
            return self
        changes = {
            name: shown
            for name, without_files in _WITHOUT_FILES.items()
            if (shown := without_files(self._whole(name))) is not getattr(self, name)
        }
        readable = replace(self, **changes) if changes else self
        vars(readable)["_is_readable"] = True
        return readable

    def _whole(self, name: str) -> Json:
        value, kind = getattr(self, name), _JSON_TYPES.get(name, object)
        return value if isinstance(value, kind) else kind()

    @classmethod
    def from_event(cls, event: Event) -> Self:
        result = event["agent_result"]
        return cls(
            event_id=event["event_id"],
            scenario_id=event["scenario_id"],
            scenario_name=event["scenario_name"],
            conversation_id=event["conversation_id"],
            user_id=event["user_id"],
            created_at=datetime.fromisoformat(event["created_at"]),
            status=result["status"],
            model_name=result["model_name"],
            latency_ms=result["latency_ms"],
            user_input=event["user_input"],
            final_answer=result["answer"],
            error_message=result["error"],
            instructions=result["instructions"],
            structured_output=result["structured_output"],
            retrieved_chunks=result["references"],
            tool_calls=result["tool_calls"],
            raw_output=result["raw_output"],
            usage=result["usage"],
            steps=result["steps"],
            metadata=event["metadata"],
        )

    @classmethod
    def from_row(cls, row: Mapping[Any, Any]) -> Self:
        """Read all or some of a row's columns, with JSON as text.

        Whatever an edit behind our back has left is read too, so that a page can open and say so.
        """
        return cls(**{name: from_column(name, row[name]) for name in row if name in COLUMNS})

    def to_row(self) -> dict[str, Any]:
        """Return the columns that follow from the run alone."""
        values = vars(self)
        texts = {name: values[name] for name in _TEXTS}
        texts |= {name: jsontext.dump(values[name]) for name in _JSON_TYPES if name != "redactions"}
        # Counted from the markers, so the client's pass is included and a second pass adds nothing.
        redactions = {name: counts for name in texts if (counts := count_markers(texts[name]))}
        return texts | {
            "redactions": jsontext.dump(redactions),
            # As SQLite gives it back, for the leaf's sake: a float, and never -0.0.
            "latency_ms": None if self.latency_ms is None else self.latency_ms + 0.0,
            "created_at": self.created_at,
        }


COLUMNS = tuple(one.name for one in fields(Run))


def from_column(name: str, value: Any) -> Any:
    """Return the value that a column holds. Text that should be JSON, and is not, stays text."""
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    if name in _JSON_TYPES:
        return jsontext.load_or_text(value)
    if name == "latency_ms" and not (isinstance(value, int | float) and math.isfinite(value)):
        return None
    return value

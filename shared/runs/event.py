"""What an agent hands over, and the canonical event that it becomes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, model_validator
from typing_extensions import TypedDict

from agentaudit.shared.values import jsontext
from agentaudit.shared.values.aliases import by_word
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.times import MAX_SPELLING_LENGTH, fold


class AgentResult(BaseModel):
    """The outcome of one run. Every field is optional, and further fields are kept.

    The types say what is usual. Any value is taken as it is, and read when the run is recorded.
    """

    model_config = ConfigDict(extra="allow", protected_namespaces=(), defer_build=True)

    answer: SkipValidation[str] = ""
    references: SkipValidation[list[Any]] = Field(default_factory=list)
    tool_calls: SkipValidation[list[Any]] = Field(default_factory=list)
    structured_output: Any = Field(default_factory=dict)
    raw_output: Any = ""
    model_name: SkipValidation[str] = ""
    latency_ms: SkipValidation[float | None] = None
    status: SkipValidation[str] = ""
    error: SkipValidation[str] = ""
    usage: SkipValidation[dict[str, Any]] = Field(default_factory=dict)
    instructions: SkipValidation[str] = ""
    steps: SkipValidation[list[dict[str, Any]]] = Field(default_factory=list)

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            answer: object = ...,
            references: object = ...,
            tool_calls: object = ...,
            structured_output: object = ...,
            raw_output: object = ...,
            model_name: str | None = ...,
            latency_ms: object = ...,
            status: object = ...,
            error: object = ...,
            usage: object = ...,
            instructions: object = ...,
            steps: object = ...,
            **further: object,
        ) -> None: ...

    @model_validator(mode="before")
    @classmethod
    def _null_is_missing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {k: v for k, v in fields.items() if v is not None or k not in RESULT_FIELDS}


class Result(TypedDict):
    """The outcome of a run, as plain JSON."""

    answer: str
    references: list[Json]
    tool_calls: list[Json]
    structured_output: Json
    raw_output: Json
    model_name: str
    latency_ms: int | float | None
    status: str
    error: str
    usage: dict[str, Json]
    instructions: str
    steps: list[Json]


class Event(TypedDict):
    """One run, as plain JSON. `created_at` is ISO 8601, in UTC."""

    event_id: str
    scenario_id: str
    scenario_name: str
    user_input: str
    agent_result: Result
    conversation_id: str
    user_id: str
    metadata: dict[str, Json]
    created_at: str


RESULT_FIELDS = Result.__required_keys__
EVENT_FIELDS = Event.__required_keys__
UNREAD = "unread"
INTERRUPTED = "interrupted"  # the run began and never ended
ALWAYS_FAILED = ("failed", INTERRUPTED)
NEVER_FAILED = ("success", "paused", "blocked", UNREAD)

_MAX_KEYS_NAMED = 12
_STATUSES = by_word(
    success="success successful succeeded succeed ok okay done complete completed finished passed"
    " pass true 成功 完成 已完成 正常",
    failed="failed fail failure error errored err exception false 失败 失敗 错误 錯誤 异常 出错",
    paused="paused 暂停 已暂停",
    blocked="blocked 拦截 已拦截",
    interrupted="interrupted 中断 已中断",
)


def read_status(status: str, error: str) -> str:
    """Return our name for a status, or the status as it is if we have none."""
    if not status.strip():
        return "failed" if error.strip() else "success"
    if status in _STATUSES or len(status) > MAX_SPELLING_LENGTH:
        return _STATUSES.get(status, status)
    return _STATUSES.get(fold(status).rstrip(".。!"), status)


def is_unread(run: Mapping[str, Any]) -> bool:
    """Return whether a log or an event has content that could not be read as a run."""
    if run.get("agent_result", run).get("status") == UNREAD:
        return True
    metadata = run.get("metadata")
    otel = isinstance(metadata, dict) and metadata.get("otel")
    return isinstance(otel, dict) and otel.get("unread") is True


def unread_warning(event: Event) -> str:
    """Return what to tell the sender of an unread event. It names keys, and no values."""
    content = event["agent_result"]["raw_output"] or event["metadata"]
    found = ""
    if isinstance(content, dict) and content:
        keys = [key[:40] for key in list(content)[:_MAX_KEYS_NAMED]]
        found = f" Its keys include {jsontext.dump(keys)}."
    return (
        f"No answer was found in this result, so the run is kept with the status `unread`.{found}"
        " Pass the framework's finished result, or one with an `answer` field."
    )


def is_failure(status: str, error: str = "") -> bool:
    """Return whether a run failed. A status of the sender's own is a failure if it has an error."""
    return status in ALWAYS_FAILED or (status not in NEVER_FAILED and bool(error.strip()))

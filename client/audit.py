"""`AuditClient`: what an agent calls."""

import inspect
import logging
import os
import time
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal, TypeVar, get_args, overload

from agentaudit.client import blocks
from agentaudit.client.blocks import CallBlock, LiveRun, LoneCall, Recorder, RunBlock
from agentaudit.client.heartbeat import Reporter
from agentaudit.client.notices import Notices
from agentaudit.client.tools import recorded
from agentaudit.shared.errors import AuditError, AuditWriteError
from agentaudit.shared.intake.intake import Intake
from agentaudit.shared.intake.notes import make_note
from agentaudit.shared.queue.outbox import Outbox
from agentaudit.shared.queue.payloads import EventPayload, NotePayload, job_for
from agentaudit.shared.queue.spool import Spool
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.runs.calls import Effect
from agentaudit.shared.runs.event import Event, is_unread, unread_warning
from agentaudit.shared.runs.outcomes import EventStatus, Failure, Receipt
from agentaudit.shared.system.host import shielded
from agentaudit.shared.system.settings import Settings

log = logging.getLogger("agentaudit.client")

HTTP_TIMEOUT_SECONDS = 1  # the server reads and redacts a run before it waits for Redis
LONE_CALLS = "tools"  # the scenario of a call that is in no run

Tool = TypeVar("Tool", bound=Callable[..., Any])


class AuditClient:
    """Records runs. Make one and share it: it is safe across threads and `fork`.

    Settings come from the environment. Keyword arguments override them, under the variable's
    name in lower case without `AUDIT_`: `AuditClient(redis_url=..., data_dir=...)`.
    With `server_url` and `token` it sends over HTTP, and otherwise straight to Redis.
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = Settings.load_for_client(**settings)
        self._redactor = shielded(lambda: Redactor(self._settings))
        self._intake = Intake(self._settings, self._redactor)
        self._outbox = shielded(lambda: open_outbox(self._settings))
        self._notices = Notices(self._outbox, self._settings.overdue_seconds)
        self._reporter = Reporter(self._settings, self._outbox)
        self._warned_scenarios: set[str] = set()
        self._warned_of_lone_call = False

    def record(
        self,
        scenario_id: Any = "",
        scenario_name: Any = "",
        user_input: Any = "",
        agent_result: Any = None,
        *,
        conversation_id: Any = None,
        user_id: Any = None,
        metadata: Any = None,
        event_id: Any = None,
        created_at: datetime | str | float | None = None,
    ) -> Receipt:
        """Record one run. Raises AuditWriteError only when it is not known to be safe."""
        event = self._take(
            {
                "scenario_id": scenario_id,
                "scenario_name": scenario_name,
                "user_input": user_input,
                "agent_result": agent_result,
                "conversation_id": conversation_id,
                "user_id": user_id,
                "metadata": metadata,
                "event_id": event_id,
                "created_at": created_at,
            }
        )
        return self._send(event)

    async def arecord(self, *arguments: Any, **keywords: Any) -> Receipt:
        """Call `record`, with the same arguments, off the event loop."""
        receipt: Receipt = await blocks.off_the_loop(self.record, *arguments, **keywords)
        return receipt

    def run(
        self,
        scenario_id: Any = "",
        scenario_name: Any = "",
        user_input: Any = "",
        *,
        conversation_id: Any = None,
        user_id: Any = None,
        metadata: Any = None,
        event_id: Any = None,
        created_at: datetime | str | float | None = None,
    ) -> RunBlock:
        """Record a `with` or `async with` block. An exception is a failed run, and is raised."""
        fields = {
            "scenario_id": scenario_id,
            "scenario_name": scenario_name,
            "user_input": user_input,
            "conversation_id": conversation_id,
            "user_id": user_id,
            "metadata": metadata,
            "event_id": event_id,
            "created_at": created_at,
        }
        return RunBlock(self._live_run(fields))

    @overload
    def tool(self, function: Tool, /, *, name: str = "", effect: Effect | None = None) -> Tool: ...
    @overload
    def tool(
        self, /, *, name: str = "", effect: Effect | None = None
    ) -> Callable[[Tool], Tool]: ...
    def tool(self, function: Any = None, /, *, name: str = "", effect: Effect | None = None) -> Any:
        """Decorate a tool, so that each call is on a disk before it runs, and its result after.

        The call joins the open `run` block. With none, it is a log of its own.
        """
        if effect not in (None, *get_args(Effect)):
            raise AuditError("A tool's effect is `write`, `read` or `unknown`.")
        if function is None:
            return partial(self.tool, name=name, effect=effect)
        if not (inspect.isroutine(function) or isinstance(function, partial)):
            raise AuditError("Put @audit.tool right on a function, below a framework's decorator.")
        name = name or getattr(getattr(function, "func", function), "__name__", "tool")
        return recorded(function, partial(self._call, name, effect))

    def span_processor(self) -> Any:
        """Return a processor for an OpenTelemetry `TracerProvider`, in place of an exporter."""
        from agentaudit.client.span_processor import AuditSpanProcessor  # slow to import

        return AuditSpanProcessor(self._reporter, self._redactor)

    def feedback(
        self,
        event_id: Any,
        rating: Literal["up", "down"],
        comment: str = "",
        *,
        user_id: Any = None,
    ) -> Receipt:
        """Record an end user's rating of a run, which need not be stored yet.

        The receipt's id is the note's own, for `status` and `wait`. Raises AuditError if the
        rating is neither `up` nor `down`, and AuditWriteError if the note may not be safe.
        """
        note = make_note(self._redactor, "feedback", event_id, rating, comment, user_id=user_id)
        return Receipt(note["note_id"], self._outbox.send([job_for(NotePayload(note))]))

    def score(
        self, event_id: Any, name: str, value: float | bool | str, comment: str = ""
    ) -> Receipt:
        """Record a program's score of a run, as `feedback` does. The latest of each name counts."""
        note = make_note(self._redactor, "score", event_id, value, comment, name=name)
        return Receipt(note["note_id"], self._outbox.send([job_for(NotePayload(note))]))

    def status(self, event_id: Any) -> EventStatus:
        """Return where the event is now."""
        [status] = self._outbox.statuses([event_id])
        if status.state == "unknown" and not self._settings.server_url:
            return self._ask_database(status)
        return status

    def wait(self, event_id: Any, timeout: float | None = 10) -> EventStatus:
        """Return the status once it is `stored` or `failed`, or after `timeout` seconds."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        pause = 0.002
        while (status := self.status(event_id)).state not in ("stored", "failed"):
            left = deadline - time.monotonic()
            if left <= 0:
                break
            time.sleep(min(pause, left))
            pause = min(pause * 1.5, 0.2)
        return status

    def poll_failures(self, conversation_id: Any = None) -> list[Failure]:
        """Return the conversation's failures that this client has not given yet. Never raises."""
        return self._notices.poll(conversation_id)

    def _call(self, name: str, effect: Effect | None, arguments: dict[str, Any]) -> CallBlock:
        run = blocks.current_run()
        if run and run.is_open:
            return CallBlock(run, name, arguments, effect)
        if not self._warned_of_lone_call:
            self._warned_of_lone_call = True
            log.warning("%r was called outside `audit.run`. Such a call is a log of its own.", name)
        # A block's thread or child may go on to serve others, but its token allows this scenario.
        scenario = {"scenario_id": run.fields["scenario_id"] if run else LONE_CALLS}
        return LoneCall(self._live_run(scenario), name, arguments, effect)

    def _live_run(self, fields: dict[str, Any]) -> LiveRun:
        fields["created_at"] = fields.get("created_at") or datetime.now(UTC)
        return LiveRun(Recorder(self._intake, self._reporter, self._take, self._send), fields)

    def _take(self, fields: Mapping[str, Any]) -> Event:
        try:
            return shielded(lambda: self._intake.from_agent(fields))
        except Exception as error:  # its text may quote what was being redacted
            cause = error if isinstance(error, AuditError) else type(error).__name__
        raise AuditWriteError(f"The run was not recorded, because redaction failed: {cause}")

    def _send(self, event: Event) -> Receipt:
        if is_unread(event) and event["scenario_id"] not in self._warned_scenarios:
            self._warned_scenarios.add(event["scenario_id"])
            log.warning("Event %r: %s", event["event_id"], unread_warning(event))
        job = job_for(EventPayload(event))
        state = self._outbox.send([job])
        self._notices.watch(job.sender)
        return Receipt(event["event_id"], state)

    def _ask_database(self, unknown: EventStatus) -> EventStatus:
        """Ask the database, if it is reachable: Redis forgets a stored event after a while."""
        if not (self._settings.database_url or os.path.exists(self._settings.sqlite_path)):  # noqa: PTH110
            return unknown
        from agentaudit.shared.store.lookup import stored_status  # SQLAlchemy is slow to import

        return stored_status(self._settings, unknown.event_id) or unknown


def open_outbox(settings: Settings, min_timeout: float = 0) -> Outbox:
    """Return an outbox for the server that the settings name or, with none, for Redis."""
    if not settings.server_url:
        return Outbox(settings, min_timeout)
    from agentaudit.client.http_transport import HttpTransport, ServerAddress  # slow to import

    if "redis_timeout_seconds" not in settings.model_fields_set:
        min_timeout = max(min_timeout, HTTP_TIMEOUT_SECONDS)
    spool = Spool(settings, *ServerAddress(settings.server_url).spool_names)
    return Outbox(settings, min_timeout, HttpTransport, spool)

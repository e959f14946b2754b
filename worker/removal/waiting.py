"""Runs that are not logs yet: jobs on the queue, dead letters, and the notices that name them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import compress
from typing import Any

from redis import Redis

from agentaudit.shared.errors import AuditError
from agentaudit.shared.formats.otlp.spans import check_spans
from agentaudit.shared.queue import erasure
from agentaudit.shared.queue.jobs import OUR_SPANS, Job
from agentaudit.shared.queue.payloads import KINDS, run_named_by
from agentaudit.shared.system.settings import Settings
from agentaudit.shared.values.parsing import parse_json
from agentaudit.shared.values.times import parse_utc_time
from agentaudit.worker.traces.staging import key_suffix

RunIds = dict[str, Any]
"""What tombstones go by: `event_id`, `user_id`, `conversation_id` and `created_at`."""
AreErased = Callable[[Sequence[RunIds]], list[bool]]

_IDS = ("event_id", "user_id", "conversation_id")
_ID_IN_TEXT = re.compile(rf'"({"|".join(_IDS)})"\s*:\s*("(?:[^"\\]|\\.)*"|\d+)'.encode())


class Contents:
    """The runs in a job: one event, or one run for each piece. A job may hold anything at all."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._payload: dict[str, Any] = {}
        try:
            self._payload = payload = parse_json(job.call)[2][0]
            if "spans" in payload or "pieces" in payload:
                named = list(_pieces(payload))
            elif "trace" in payload:
                named = [{"event_id": payload["trace"]}]
            elif "note" in payload:
                named = [run_named_by(payload)]
            elif "event" in payload or KINDS.keys().isdisjoint(payload.keys()):
                named = [payload["event"]]
            else:  # our own bookkeeping, such as an access
                named = []
            self.runs = [_run(fields, job) for fields in named]
        except (AuditError, LookupError, TypeError, AttributeError, ValueError, OverflowError):
            self._payload = {}
            self.runs = [_run(dict(_ids_in_text(job.call)), job)]

    @property
    def is_unreadable(self) -> bool:
        """Return whether it is damaged, and names nobody."""
        return not (self._payload or self.runs[0]["user_id"] or self.runs[0]["conversation_id"])

    def without(self, are_erased: AreErased) -> Job | None:
        """Return the job itself if it is not touched, one with others' traces only, or None."""
        pairs = zip(self.runs, are_erased(self.runs), strict=True)
        if not (gone := {run["event_id"] for run, erased in pairs if erased}):
            return self._job
        kept = [place for place, run in enumerate(self.runs) if run["event_id"] not in gone]
        if not kept:
            return None
        name = "spans" if "spans" in self._payload else "pieces"
        rest = [self._payload[name][place] for place in kept]
        return Job.carrying(self._payload | {name: rest}, OUR_SPANS)


def drop_jobs(
    redis: Redis, settings: Settings, are_erased: AreErased, dead_only: bool = False
) -> int:
    """Take the erased runs out of Redis's jobs. Returns how many jobs held one."""
    count = 0
    for job_id, job in erasure.list_jobs(redis, settings, dead_only):
        rest = Contents(job).without(are_erased)
        if rest is job:
            continue
        count += 1
        if rest is None:
            erasure.remove_job(redis, settings, job_id, job.sender)
        else:
            erasure.replace_job(redis, job_id, rest)
    return count


def drop_notices(redis: Redis, are_erased: AreErased) -> None:
    for conversation_key, notices in erasure.list_notices(redis):
        runs = [
            {
                "event_id": notice.event_id,
                "user_id": "",
                "conversation_id": conversation_key,
                "created_at": _time(notice.timestamp),
            }
            for notice in notices
        ]
        erasure.remove_notices(redis, conversation_key, list(compress(notices, are_erased(runs))))


def _pieces(payload: Mapping[str, Any]) -> Iterator[RunIds]:
    suffix = key_suffix(payload.get("scenarios"))
    for piece in payload.get("spans") or payload.get("pieces", ()):
        if "event_id" in piece:  # a live call
            yield piece
        else:
            [span] = check_spans([piece])
            created_at = _time(span["start_ns"] / 1e9)
            yield {**span, "event_id": span["trace_id"] + suffix, "created_at": created_at}


def _ids_in_text(call: bytes) -> Iterator[tuple[str, Any]]:
    for name, value in reversed(_ID_IN_TEXT.findall(call)):  # so that the first one counts
        with suppress(AuditError):
            yield name.decode(), parse_json(value)


def _run(fields: Mapping[str, Any], job: Job) -> RunIds:
    """Return a run's ids and time, taking from its job what its fields lack."""
    known = {"event_id": job.sender.event_id, "conversation_id": job.sender.conversation_key}
    run = {
        name: known.get(name, "") if fields.get(name) in (None, "") else fields[name]
        for name in _IDS
    }
    for given in (fields.get("created_at"), job.created_at):
        with suppress(ValueError):
            return run | {"created_at": parse_utc_time(given).isoformat()}
    return run | {"created_at": _time(0)}


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()

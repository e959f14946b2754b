"""Liveness, readiness and Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from flask import Blueprint, Response, current_app
from pydantic import BaseModel, Field
from sqlalchemy.exc import SQLAlchemyError

from agentaudit.api.access.guard import guard_of
from agentaudit.api.access.permissions import monitors, public
from agentaudit.api.context import caller, log_reader, services
from agentaudit.api.openapi import operation
from agentaudit.api.otlp import refusal_counts
from agentaudit.api.problems import RETRY_SECONDS, Problem
from agentaudit.api.replies import JsonReply, json_reply
from agentaudit.shared.checks.checks import finding_names
from agentaudit.shared.runs.event import NEVER_FAILED
from agentaudit.shared.store.queries import Choices

blueprint = Blueprint("health", __name__)

# As in Prometheus's conventions, a name that ends in `_total` is a counter, and the rest gauges.
METRICS = {
    "redis_up": "1 if Redis answers. While it does not, the queue's figures are left out.",
    "database_up": "1 if the database answers and has been set up.",
    "spool_events": "Jobs that wait in the web app's spool.",
    "spool_bytes": "The size of the web app's spool.",
    "queue_depth": "Jobs that wait or are being stored.",
    "oldest_event_age_seconds": "How long the oldest of them has waited.",
    "live_workers": "Workers that are alive.",
    "dead_letters": "Failed jobs that wait for an operator.",
    "stored_total": "Events stored.",
    "repeated_total": "Events that were stored already.",
    "erased_total": "Events dropped on arrival, because they had been erased.",
    "failed_total": "Jobs that became dead letters.",
    "delayed_total": "Jobs that had to wait for the database.",
    "skipped_traces_total": "Traces with no model, tool or retriever in them.",
    "alert_failures_total": "Tries to send an alert that a receiver or a recipient did not take.",
    "alerts_dropped_total": "Alert messages that were given up.",
    "otlp_refused_requests_total": "OTLP requests that this web app has refused.",
    "otlp_refused_spans_total": "Spans that it has refused in requests that it took.",
    "pending_analysis": "Logs that wait for analysis.",
}
MAX_STATUSES = 50  # senders choose them, and each is a series

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


class Readiness(BaseModel):
    """What the web app can reach."""

    status: Literal["ready", "degraded", "unready"] = Field(
        description="`degraded` without Redis: pages work, and events go to the spool."
    )
    database: bool
    redis: bool


@blueprint.get("/healthz")
@public
def healthz() -> JsonReply[dict[str, str]]:
    """Answer for as long as the process does."""
    return json_reply({"status": "alive"})


@blueprint.get("/readyz")
@operation(Readiness, error=Readiness)
@public
def readyz() -> Response:
    """Answer 200 if logs can be read, and 503 if not."""
    database, redis = _database_is_up(), services().outbox.health() is not None
    if database:
        state = Readiness(status="ready" if redis else "degraded", database=True, redis=redis)
        return json_reply(state)
    reply = json_reply(Readiness(status="unready", database=False, redis=redis), 503)
    reply.headers["Retry-After"] = str(RETRY_SECONDS)
    return reply


@blueprint.get("/metrics")
@operation({"text/plain": None})
@monitors
def metrics() -> Response:
    """Give the queue's figures and the counts of runs, in Prometheus's text format."""
    if not caller().scope.is_everything:
        detail = "The metrics span all scenarios, so they need a token with no restriction."
        raise Problem(403, "out_of_scope", detail)
    figures = _figures()
    text = "".join(_exposition(figures))
    if figures["database_up"]:
        with suppress(SQLAlchemyError):  # the queue's figures matter most when this fails
            text += "".join(_run_counts())
    return Response(text, content_type="text/plain; version=0.0.4; charset=utf-8")


def _figures() -> dict[str, float]:
    queue = services().outbox.health()
    spooled, spool_bytes = services().outbox.spool.usage()
    figures: dict[str, float] = {
        "redis_up": int(queue is not None),
        "database_up": int(_database_is_up()),
        "spool_events": spooled,
        "spool_bytes": spool_bytes,
        "otlp_refused_requests_total": refusal_counts()["requests"],
        "otlp_refused_spans_total": refusal_counts()["spans"],
    }
    if queue:
        figures |= {
            "queue_depth": queue.depth,
            "oldest_event_age_seconds": round(queue.oldest_seconds, 3),
            "live_workers": queue.workers,
            "dead_letters": queue.dead_letters,
            **{f"{name}_total": count for name, count in queue.counters.items()},
        }
    return figures


def _exposition(figures: dict[str, float]) -> Iterator[str]:
    for name, meaning in METRICS.items():
        if name in figures:
            yield f"# HELP agentaudit_{name} {meaning}\n"
            yield f"# TYPE agentaudit_{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
            yield f"agentaudit_{name} {figures[name]}\n"


def _run_counts() -> Iterator[str]:
    with log_reader().counts() as totals:
        by_status = {g.key: g.totals.runs for g in totals.groups("status", MAX_STATUSES).items}
        by_finding = {g.key: g.totals.runs for g in totals.groups("finding").items}
        unchecked = Counter(dict.fromkeys(log_reader().rules(), 0))
        for group in totals.groups("rule").items:
            name, _, state = group.key.partition(":")
            unchecked[name] += group.totals.runs * (state != "kept")
        pending = totals.pending
    # A status of the sender's own may be any text.
    log_reader().note_names(
        Choices({}, [], sorted(by_status.keys() - {"failed", *NEVER_FAILED}), [])
    )
    # A series that is always there lets a rule see its first run.
    by_status = dict.fromkeys(("success", "failed"), 0) | by_status
    by_finding = dict.fromkeys([*unchecked, *finding_names()], 0) | by_finding
    for name, label, counts in (
        ("runs", "status", by_status),
        ("findings", "finding", by_finding),
        ("not_checked", "rule", unchecked),
    ):
        yield f"# HELP agentaudit_{name} Stored runs, by {label}. Erasure lowers it.\n"
        yield f"# TYPE agentaudit_{name} gauge\n"
        for key, count in counts.items():
            yield f'agentaudit_{name}{{{label}="{key.translate(_ESCAPES)}"}} {count}\n'
    yield from _exposition({"pending_analysis": pending})


def _database_is_up() -> bool:
    """Try to read the tokens, as every page does first."""
    try:
        guard_of(current_app).token_cache.current()
    except Problem:
        return False
    return True

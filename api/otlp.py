"""`POST /v1/traces` and `/v1/logs`. They only enqueue: a 200 means that the spans are on a disk."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from flask import Blueprint, Response, current_app, request

from agentaudit.api.access.permissions import writes
from agentaudit.api.bodies import read_body
from agentaudit.api.context import caller, services
from agentaudit.api.openapi import operation
from agentaudit.api.problems import Problem, problem_of
from agentaudit.shared.formats.otlp import json_encoding
from agentaudit.shared.formats.otlp.decoding import Export, Signal
from agentaudit.shared.formats.otlp.spans import Span, out_of_scope, redact_spans
from agentaudit.shared.queue.jobs import BATCH_BYTES
from agentaudit.shared.queue.payloads import SpansPayload, job_for
from agentaudit.shared.values import jsontext

log = logging.getLogger("agentaudit.api")

blueprint = Blueprint("otlp", __name__)

PROTOBUF = "application/x-protobuf"
JSON = "application/json"
SPANS_IN_A_JOB = 500

_REJECTED = {"traces": "rejectedSpans", "logs": "rejectedLogRecords"}
# google.rpc.Code by HTTP status; the rest are INVALID_ARGUMENT.
_RPC_CODES = {401: 16, 403: 7, 404: 5, 405: 12, 413: 8, 429: 8, 500: 13, 503: 14}
_CONTENT = {PROTOBUF: None, JSON: dict}
_NOTHING_FOUND = {
    "traces": "No span was found in the request.",
    "logs": "No log record was found in the request.",
}


@blueprint.post("/v1/traces")
@operation(_CONTENT, body=_CONTENT, error=_CONTENT)
@writes
def export_traces() -> Response:
    """Take spans over OTLP/HTTP."""
    return _export("traces")


@blueprint.post("/v1/logs")
@operation(_CONTENT, body=_CONTENT, error=_CONTENT)
@writes
def export_logs() -> Response:
    """Take GenAI log records over OTLP/HTTP."""
    return _export("logs")


def refusal_counts() -> Counter[str]:
    """Return how many `requests` and `spans` this process has refused."""
    counts: Counter[str] = current_app.extensions.setdefault("agentaudit.otlp", Counter())
    return counts


def _export(signal: Signal) -> Response:
    export, scope = _decode(signal), caller().scope
    traces: defaultdict[str, list[Span]] = defaultdict(list)
    for span in redact_spans(export.spans, services().redactor):
        traces[span["trace_id"]].append(span)

    # A scenario that follows from a name is known only of the whole trace, so the worker checks.
    allowed: list[Span] = []
    for spans in traces.values():
        named = (span["scenario_id"] for span in spans if span["scenario_id"])
        outside = next((name for name in named if not scope.allows(name)), None)
        if outside:
            export.reject(len(spans), out_of_scope(outside))
        else:
            allowed += spans
    if traces and not allowed:
        raise Problem(403, "forbidden", export.cause)

    if allowed:
        jobs = [job_for(SpansPayload(spans, scope.scenarios)) for spans in _in_jobs(allowed)]
        services().outbox.send(jobs)
    elif not export.rejected:
        export.cause = _NOTHING_FOUND[signal]
    if export.rejected and signal == "traces":  # ordinary log records are left out all the time
        refusal_counts()["spans"] += export.rejected
        log.warning("%d spans were refused: %s", export.rejected, ascii(export.cause))
    reply = export_response(request.mimetype, signal, export.rejected, export.cause)
    return Response(reply, content_type=request.mimetype)


@blueprint.errorhandler(Exception)
def _answer_as_status(error: Exception) -> Response:
    """Answer with a google.rpc.Status in the request's encoding, as the specification asks."""
    problem = problem_of(error)
    status = problem.code or 500
    message = problem.description or problem.name
    # An exporter drops such a batch, and often tells nobody.
    refusal_counts()["requests"] += 1
    log.warning("An OTLP request was refused with %d: %s", status, ascii(message))
    media_type = PROTOBUF if request.mimetype == PROTOBUF else JSON
    headers = [pair for pair in problem.get_headers() if pair[0] != "Content-Type"]
    body = status_reply(media_type, status, message)
    return Response(body, status, headers, content_type=media_type)


def _decode(signal: Signal) -> Export:
    if request.mimetype == JSON:
        return json_encoding.decode(read_body(), signal)
    if request.mimetype != PROTOBUF:
        detail = f"Send Content-Type: {PROTOBUF} or {JSON}. gRPC is not served."
        raise Problem(415, "unsupported_type", detail)
    try:
        from agentaudit.shared.formats.otlp import protobuf_encoding
    except ImportError:
        detail = (
            "Protobuf needs its decoder. Install agentaudit with the `otlp` extra, or send JSON."
        )
        raise Problem(415, "unsupported_type", detail) from None
    return protobuf_encoding.decode(read_body(), signal)


def _in_jobs(spans: Iterable[Span]) -> Iterator[list[Span]]:
    """Group spans so that a worker can stage any job in little memory."""
    job: list[Span] = []
    job_bytes = 0
    for span in spans:
        span_bytes = len(jsontext.dump_bytes(span))
        if len(job) == SPANS_IN_A_JOB or (job and job_bytes + span_bytes > BATCH_BYTES):
            yield job
            job, job_bytes = [], 0
        job.append(span)
        job_bytes += span_bytes
    yield job


def export_response(media_type: str, signal: Signal, rejected: int, message: str) -> bytes:
    """Return the response to an export, which is empty unless there is something to tell."""
    if media_type == PROTOBUF:
        if not message:
            return b""
        return _bytes(1, _number(1, rejected) + _bytes(2, message.encode()))
    if not message:
        return b"{}"
    partial = {_REJECTED[signal]: str(rejected), "errorMessage": message}
    return jsontext.dump_bytes({"partialSuccess": partial})


def status_reply(media_type: str, http_status: int, message: str) -> bytes:
    """Return a google.rpc.Status."""
    code = _RPC_CODES.get(http_status, 3)
    if media_type == PROTOBUF:
        return _number(1, code) + _bytes(2, message.encode())
    return jsontext.dump_bytes({"code": code, "message": message})


# Written by hand, so that a server without the `otlp` extra can tell a protobuf sender so.
def _number(field: int, value: int) -> bytes:
    return bytes([field << 3]) + _varint(value)


def _bytes(field: int, value: bytes) -> bytes:
    return bytes([field << 3 | 2]) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    if value < 0x80:
        return bytes([value])
    return bytes([value & 0x7F | 0x80]) + _varint(value >> 7)

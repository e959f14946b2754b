"""`POST /v1/traces`. It only enqueues: a 200 means that the spans are on a disk."""

from collections import defaultdict
from collections.abc import Iterator

from flask import Blueprint, Response, request

from agentaudit.api.access.decorators import writes
from agentaudit.api.bodies import read_body
from agentaudit.api.context import caller, services
from agentaudit.api.otlp import replies
from agentaudit.api.problems import Problem, problem_of
from agentaudit.shared.formats.otlp import json_encoding
from agentaudit.shared.formats.otlp.decoding import Export
from agentaudit.shared.queue.jobs import Job
from agentaudit.shared.spans import Span, out_of_scope, redact_spans

blueprint = Blueprint("otlp", __name__)

SPANS_IN_A_JOB = 500  # about: a trace's spans stay together


@blueprint.post("/v1/traces")
@writes
def export_traces() -> Response:
    export, scope = _decode(), caller().scope
    traces: defaultdict[str, list[Span]] = defaultdict(list)
    for span in redact_spans(export.spans, services().redactor):
        traces[span["trace_id"]].append(span)

    # A scenario that follows from a name is known only of the whole trace, so the worker checks.
    allowed = []
    for spans in traces.values():
        named = (span["scenario_id"] for span in spans if span["scenario_id"])
        if outside := next((name for name in named if not scope.allows(name)), None):
            export.reject(len(spans), out_of_scope(outside))
        else:
            allowed.append(spans)
    if traces and not allowed:
        raise Problem(403, "forbidden", export.cause)

    if allowed:
        jobs = [Job.for_spans(spans, scope.scenarios) for spans in _packed(allowed)]
        services().outbox.send(jobs)
    reply = replies.export_response(request.mimetype, export.rejected, export.cause)
    return Response(reply, content_type=request.mimetype)


@blueprint.errorhandler(Exception)
def _answer_as_status(error: Exception) -> Response:
    """The specification's form of an error: a google.rpc.Status, in the request's encoding."""
    problem = problem_of(error)
    status = problem.code or 500
    media_type = replies.PROTOBUF if request.mimetype == replies.PROTOBUF else replies.JSON
    headers = [pair for pair in problem.get_headers() if pair[0] != "Content-Type"]
    body = replies.status(media_type, status, problem.description or problem.name)
    return Response(body, status, headers, content_type=media_type)


def _decode() -> Export:
    if request.mimetype == replies.JSON:
        return json_encoding.decode(read_body())
    if request.mimetype != replies.PROTOBUF:
        detail = f"Send Content-Type: {replies.PROTOBUF} or {replies.JSON}. gRPC is not served."
        raise Problem(415, "unsupported_type", detail)
    try:
        from agentaudit.shared.formats.otlp import protobuf_encoding
    except ImportError:
        detail = (
            "Protobuf needs its decoder. Install agentaudit with the `otlp` extra, or send JSON."
        )
        raise Problem(415, "unsupported_type", detail) from None
    return protobuf_encoding.decode(read_body())


def _packed(traces: list[list[Span]]) -> Iterator[list[Span]]:
    job: list[Span] = []
    for spans in traces:
        if job and len(job) + len(spans) > SPANS_IN_A_JOB:
            yield job
            job = []
        job += spans
    yield job

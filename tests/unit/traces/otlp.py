"""Builds OTLP requests, as a sender would."""

import base64
import json

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from agentaudit.shared.formats.otlp import assembly, json_encoding

TRACE = "ab" * 16
START_NS = 1_798_185_600 * 10**9  # 2026-12-25T08:00:00Z
QUESTION = "订单 A1001 还能退款吗？"
ANSWER = "可以，它是 12 天前送达的。"
ARGUMENTS = {"order_id": "A1001"}
ORDER = {"delivered_days_ago": 12}


def any_value(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": pairs(value)}}
    if isinstance(value, list):
        return {"arrayValue": {"values": [any_value(item) for item in value]}}
    if isinstance(value, bytes):
        return {"bytesValue": base64.b64encode(value).decode()}
    if type(value) is int:
        return {"intValue": str(value)}
    kinds = {str: "stringValue", bool: "boolValue", float: "doubleValue"}
    return {} if value is None else {kinds[type(value)]: value}


def pairs(attributes):
    return [{"key": key, "value": any_value(value)} for key, value in attributes.items()]


def span(number, parent=0, attributes=None, *, ms=None, events=(), error=None, **fields):
    """By default a root lasts a second, and the others follow each other inside it."""
    start, end = ms or ((number * 10, number * 10 + 5) if parent else (0, 1000))
    return {
        "traceId": TRACE,
        "spanId": f"{number:016x}",
        "parentSpanId": f"{parent:016x}" if parent else "",
        "name": f"span {number}",
        "startTimeUnixNano": str(START_NS + start * 10**6),
        "endTimeUnixNano": str(START_NS + end * 10**6),
        "attributes": pairs(attributes or {}),
        "events": [{"name": name, "attributes": pairs(values)} for name, values in events],
        "status": {} if error is None else {"code": 2, "message": error},
    } | fields


def request(*spans, library="test", resource=None):
    resource = {"service.name": "shop"} if resource is None else resource
    scope_spans = {"scope": {"name": library}, "spans": list(spans)}
    return {
        "resourceSpans": [
            {"resource": {"attributes": pairs(resource)}, "scopeSpans": [scope_spans]}
        ]
    }


def log_request(span_number, *records):
    """Each record is an event's name and its body. They all have one time."""
    ids = {"traceId": TRACE, "spanId": f"{span_number:016x}", "timeUnixNano": str(START_NS)}
    items = [ids | {"eventName": name, "body": any_value(body)} for name, body in records]
    return {"resourceLogs": [{"scopeLogs": [{"logRecords": items}]}]}


def as_protobuf(body):
    body = json.loads(json.dumps(body))
    for one in body["resourceSpans"][0]["scopeSpans"][0]["spans"]:
        for name in ("traceId", "spanId", "parentSpanId"):
            one[name] = base64.b64encode(bytes.fromhex(one[name])).decode()
    return ParseDict(body, ExportTraceServiceRequest()).SerializeToString()


def decoded(*spans, **options):
    return json_encoding.decode(json.dumps(request(*spans, **options)).encode()).spans


def events_of(*spans, **options):
    """Return the events of these spans. A fault in assembly is raised."""
    return assembly._assemble(decoded(*spans, **options), TRACE, True).events


def event_of(*spans, **options):
    [event] = events_of(*spans, **options)
    return event


def says(role, text):
    return {"role": role, "parts": [{"type": "text", "content": text}]}


def asks_for(name="lookup_order", arguments=ARGUMENTS, call_id="call_1"):
    call = {"type": "tool_call", "id": call_id, "name": name, "arguments": arguments}
    return {"role": "assistant", "parts": [call]}


def returns(result=ORDER, call_id="call_1"):
    part = {"type": "tool_call_response", "id": call_id, "response": result}
    return {"role": "tool", "parts": [part]}


def chat(inputs, *outputs):
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "model-1",
        "gen_ai.input.messages": json.dumps(inputs),
        "gen_ai.output.messages": json.dumps(outputs),
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 20,
    }


def tool(name="lookup_order", arguments=ARGUMENTS, result=ORDER, call_id="call_1"):
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.call.id": call_id,
        "gen_ai.tool.call.arguments": json.dumps(arguments),
        "gen_ai.tool.call.result": json.dumps(result),
    }


def agent_run(trace_id=TRACE, question=QUESTION, **root_attributes):
    """A model call, a tool, a model call, and the root, in the order in which they end."""
    root = {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": "refunds",
        "gen_ai.conversation.id": "c-1",
        "user.id": "u-7",
        "gen_ai.usage.input_tokens": 200,
        "gen_ai.usage.output_tokens": 40,
    }
    asked = says("user", question)
    spans = [
        span(2, 1, chat([asked], asks_for())),
        span(3, 1, tool()),
        span(4, 1, chat([asked, asks_for(), returns()], says("assistant", ANSWER))),
        span(1, 0, root | root_attributes),
    ]
    return [one | {"traceId": trace_id} for one in spans]


def flat(prefix, value):
    if not isinstance(value, dict | list):
        return {prefix: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, item in items for k, v in flat(f"{prefix}.{key}", item).items()}

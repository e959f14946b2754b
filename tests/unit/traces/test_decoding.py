import json

import pytest
from google.protobuf.json_format import MessageToDict
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

from agentaudit.api import otlp as routes
from agentaudit.shared.errors import EventTooLargeError, InvalidEventError
from agentaudit.shared.formats.otlp import decoding, json_encoding, protobuf_encoding
from agentaudit.shared.formats.otlp.documents import events_of, read_spans
from agentaudit.shared.formats.otlp.spans import redact_spans
from agentaudit.shared.redaction import Redactor, pseudonym
from agentaudit.shared.system.settings import Settings
from tests.unit.traces.otlp import TRACE, agent_run, as_protobuf, decoded, request, span


def from_json(body):
    return json_encoding.decode(json.dumps(body).encode())


def test_both_encodings_give_the_same_clean_spans():
    sent = {"text": "a\0b", "empty": "", "no": False, "zero": 0, "big": 2**63 - 1, "null": None}
    sent |= {"bytes": "你好".encode(), "nested": {"list": [1, 2.5, {"k\0": True}]}}
    one = span(2, 1, sent, events=[("exception", {"exception.type": "X"})], error="boom")
    one["attributes"].append({"key": "nan", "value": {"doubleValue": "NaN"}})
    body = request(one)
    [got] = from_json(body).spans
    assert protobuf_encoding.decode(as_protobuf(body)).spans == [got]
    assert got["attributes"] == sent | {
        "text": "a␀b",
        "bytes": "你好",
        "nested": {"list": [1, 2.5, {"k␀": True}]},
        "nan": "NaN",
    }
    assert (got["failed"], got["status_message"], got["service"]) == (True, "boom", "shop")


def test_json_as_other_writers_spell_it():
    one = {
        "trace_id": "AB" * 16,
        "span_id": "0F" * 8,
        "parent_span_id": "0" * 16,
        "start_time_unix_nano": 1798185600000000001,
        "endTimeUnixNano": 1.7981856e18,
        "status": {"code": "STATUS_CODE_ERROR"},
        "events": None,
        "aFieldFromTheFuture": 1,
    }
    [got] = from_json({"resource_spans": [{"scope_spans": [{"spans": [one]}]}]}).spans
    assert (got["trace_id"], got["span_id"], got["parent_id"]) == ("ab" * 16, "0f" * 8, "")
    assert (got["start_ns"], got["end_ns"]) == (1798185600000000001, 1798185600000000000)
    assert got["failed"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"traceId": "q6urq6urq6urq6urq6urqw=="}, "spans[0].traceId: must be hex"),
        ({"attributes": {"a": 1}}, "spans[0].attributes: must be an array"),
        ({"attributes": [{"key": "a", "value": "b"}]}, "attributes[0].value: must be an object"),
        ({"startTimeUnixNano": "noon"}, "startTimeUnixNano: must be an integer"),
    ],
)
def test_an_error_names_its_place(fields, message):
    with pytest.raises(InvalidEventError) as raised:
        from_json(request(span(1) | fields))
    assert message in str(raised.value)


def test_a_span_with_a_bad_id_is_rejected_alone():
    body = request(span(1, traceId="0" * 32), span(2), span(3, spanId="ff"))
    for export in (from_json(body), protobuf_encoding.decode(as_protobuf(body))):
        assert (len(export.spans), export.rejected) == (1, 2)
        assert "spans[0]: the trace id" in export.cause


def test_deep_nesting_is_refused():
    value = "leaf"
    for _ in range(40):
        value = [value]
    with pytest.raises(InvalidEventError, match="nested deeper"):
        decoded(span(1, 0, {"deep": value}))


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.data())
def test_a_damaged_body_is_read_or_refused(data):
    body = request(*agent_run()[1:2])
    for decode, whole in (
        (protobuf_encoding.decode, as_protobuf(body)),
        (json_encoding.decode, json.dumps(body).encode()),
    ):
        at = data.draw(st.integers(0, len(whole)))
        damaged = whole[:at] + data.draw(st.binary(max_size=3)) + whole[at + 1 :]
        try:
            spans = decode(damaged).spans
        except InvalidEventError:
            continue
        assert json.loads(json.dumps(spans, allow_nan=False)) == spans


@pytest.mark.parametrize(
    ("fields", "entry"),
    [
        ({"flags": 0x301}, True),
        ({"flags": 0x101, "kind": 2}, False),
        ({"kind": 2}, True),
        ({}, False),
    ],
)
def test_a_remote_parent_is_told_by_the_flags_or_else_by_the_kind(fields, entry):
    assert decoded(span(2, 1, **fields))[0]["entry"] is entry


def test_ids_come_from_attributes_their_json_and_the_resource():
    attributes = {"metadata": '{"thread_id": 7}', "enduser.id": "u-7"}
    [got] = decoded(span(1, 0, attributes), resource={"agentaudit.scenario_id": "refunds"})
    assert (got["scenario_id"], got["conversation_id"], got["user_id"]) == ("refunds", "7", "u-7")


@pytest.mark.parametrize(
    "attributes",
    [
        {"ai.settings.context.userId": "u-7", "ai.settings.context.sessionId": "c-1"},
        {"user.id": '"u-7"', "session.id": '"c-1"'},
    ],
    ids=["vercel 7", "mlflow"],
)
def test_ids_as_frameworks_send_them(attributes):
    [got] = decoded(span(1, 0, attributes))
    assert (got["user_id"], got["conversation_id"]) == ("u-7", "c-1")


def test_a_file_may_spread_a_trace_over_documents_and_have_ids_in_base64():
    *children, root = agent_run()
    stock = MessageToDict(ExportTraceServiceRequest.FromString(as_protobuf(request(root))))
    [event] = events_of(read_spans(request(*children)) + read_spans(stock))
    assert (event["event_id"], event["user_id"]) == (TRACE, "u-7")


def test_redaction_keeps_ids_apart_and_counts_whole():
    keys = ["sk-" + "proj-" + letter * 4 + "Zx81Qw7Lm3Pv9Rt5Yb2Nc6Hd4Jf0" for letter in "AB"]
    redactor = Redactor(Settings.load(redact_pii=True))
    like_a_card = "4" + "1" * 15
    attributes = [{"user.id": key, "llm.token_count.prompt": 100} for key in keys]
    sent = decoded(*(span(1, 0, one, spanId=like_a_card) for one in attributes))
    once = redact_spans(sent, redactor)
    assert [one["user_id"] for one in once] == [pseudonym(key) for key in keys]
    assert once[0]["span_id"] == like_a_card
    assert once[0]["attributes"]["llm.token_count.prompt"] == 100
    assert not any(key in json.dumps(once) for key in keys)
    assert redact_spans(once, redactor) == once


def test_a_partial_success_reads_back_with_the_real_message_class():
    body = routes.export_response(routes.PROTOBUF, "traces", 300, "错" * 100)
    partial = ExportTraceServiceResponse.FromString(body).partial_success
    assert (partial.rejected_spans, partial.error_message) == (300, "错" * 100)


def field(number, content):
    return routes._bytes(number, content)


@pytest.mark.parametrize(
    ("scope_spans", "cause"),
    [
        (field(2, b"") * 3000, "1000 spans"),
        (field(2, field(9, b"") * 9000), "50000 values"),
        (field(2, field(9, field(2, field(5, field(1, b"") * 9000)))), "50000 values"),
    ],
    ids=["spans", "attributes", "items"],
)
def test_too_much_protobuf_is_refused_before_it_is_parsed(monkeypatch, scope_spans, cause):
    for module in (decoding, protobuf_encoding):
        monkeypatch.setattr(module, "MAX_SPANS", 1000)
        monkeypatch.setattr(module, "MAX_VALUES", 50_000)
    assert len(protobuf_encoding.decode(as_protobuf(request(*agent_run()))).spans) == 4
    damaged_at_the_end = field(1, field(2, scope_spans)) + b"\x0a\x7f"
    with pytest.raises(EventTooLargeError, match=cause):
        protobuf_encoding.decode(damaged_at_the_end)


def test_too_long_a_json_list_is_refused_before_its_items_are_read(monkeypatch):
    monkeypatch.setattr(json_encoding, "MAX_SPANS", 3)
    with pytest.raises(EventTooLargeError, match=r"spans\[0\].events: has over 3 items"):
        from_json(request(span(1) | {"events": ["no event"] * 4}))


def test_otlps_older_names_as_tempo_exports_them():
    scope = {"instrumentationLibrary": {"name": "old"}, "spans": [span(1)]}
    [got] = from_json({"batches": [{"instrumentationLibrarySpans": [scope]}]}).spans
    assert got["library"] == "old"


def test_spans_that_are_redacted_together_are_each_redacted_as_if_alone():
    redactor = Redactor(Settings.load())
    variables = ("PATH", "HOME", "SHELL", "USER", "PWD")
    each = [
        {"input.value": "cat /run/secrets/db"},
        {"output": "Delivered on Monday"},
        {"password": "hunter2-" + "Zx81Qw7L"},
        *({"name": name, "value": "/usr/bin"} for name in variables),
    ] * 20
    sent = decoded(*(span(n + 1, 0, one) for n, one in enumerate(each)))
    redacted = [one["attributes"] for one in redact_spans(sent, redactor)]
    assert redacted == [redactor.redact(one) for one in each]
    assert "hunter2" not in json.dumps(redacted) and redacted[1] == each[1]


def test_an_id_that_the_sender_withheld_is_no_id():
    [got] = decoded(span(1, 0, {"user.id": "__REDACTED__", "metadata": '{"user_id": 7}'}))
    assert got["user_id"] == "7"

import gzip
import json
import tracemalloc
import zlib
from urllib.parse import quote

import pytest

from agentaudit.api.ingest import MAX_EVENTS
from agentaudit.shared.queue.health import read_health
from tests.events import event, fake_key
from tests.servers import eventually

EVENTS = "/api/v1/events"


def status(web, event_id, **options):
    return web.get(f"{EVENTS}/{quote(event_id, safe='')}", **options).json


def post(web, body, encoding=""):
    headers = {"Content-Encoding": encoding}
    return web.post(EVENTS, data=body, content_type="application/json", headers=headers)


def waiting(web):
    return web.application.extensions["agentaudit"].outbox.spool.usage()[0]


def test_the_reply_warns_of_unread_events(web):
    events = [event(), {"event_id": "odd", "agent_result": {"words": "private"}}]
    reply = web.post(EVENTS, json=events)
    assert (reply.status_code, reply.json["unread"]) == (202, ["odd"])
    assert '"words"' in reply.json["warning"]
    assert "private" not in reply.text


def test_an_event_is_queued_then_stored(both_databases, web, work, redis_server):
    reply = web.post(EVENTS, json=event())
    assert (reply.status_code, reply.json) == (202, {"event_ids": ["e-1"]})
    assert status(web, "e-1")["state"] == "queued"
    work()
    stored = {"event_id": "e-1", "state": "stored", "log_id": 1, "error": None}
    assert status(web, "e-1") == stored
    redis_server.client.flushall()
    assert status(web, "e-1") == stored
    assert status(web, "e-2")["state"] == status(web, "\0")["state"] == "unknown"


def test_an_array_gives_its_ids_in_order(web, work):
    ids = web.post(EVENTS, json=[event("b"), {}, event("a")]).json["event_ids"]
    work()
    assert [ids[0], ids[2]] == ["b", "a"]
    assert [status(web, event_id)["log_id"] for event_id in ids] == [1, 2, 3]
    assert web.post(EVENTS, json=[]).json == {"event_ids": []}


def test_an_id_may_be_any_text(web, work, redis_server):
    ids = ["a/b", "/a", "a/", "a//b", "/", "订单 1?x=1#y", "100%2F", "a\nb", "a\0b", fake_key()]
    given = web.post(EVENTS, json=[event(text) for text in ids]).json["event_ids"]
    work()
    for _ in ("from Redis", "from the database"):
        for spellings in (ids, given):
            assert [status(web, text)["log_id"] for text in spellings] == list(range(1, 11))
        redis_server.client.flushall()
    assert fake_key() not in str([given, status(web, fake_key())])


@pytest.mark.parametrize(
    ("body", "code", "place", "cause"),
    [
        ([event(), event(created_at="soon")], 400, "[1].created_at", "[1].created_at: "),
        ([event(), event(), 5], 400, "[2]", "must be a JSON object"),
        (event("x" * 129), 400, "event_id", "128"),
        ([event(), event(answer="x" * 5000)], 413, "[1].agent_result.answer", "MAX_EVENT_BYTES"),
        ([{}] * (MAX_EVENTS + 1), 413, None, str(MAX_EVENTS)),
        ('{"user_input":\n oops}', 400, None, "line 2, column 2"),
        ("", 400, None, "not valid JSON"),
        ("[" * 100_000, 413, None, "AUDIT_MAX_DEPTH"),
    ],
    ids=range(8),
)
def test_one_bad_event_is_named_and_none_is_taken(redis_server, open_app, body, code, place, cause):
    web = open_app(max_event_bytes=4096)
    reply = post(web, body if isinstance(body, str) else json.dumps(body))
    assert (reply.status_code, reply.mimetype) == (code, "application/problem+json")
    assert reply.json.get("place") == place
    assert cause in reply.json["detail"]
    assert read_health(redis_server.client).depth == waiting(web) == 0


def test_no_secret_reaches_redis_or_the_spool(web, redis_server, make_token, data_dir):
    token = make_token("bot", "write")
    run = event(user_input=f"我的令牌是{token}，还有 {fake_key()}", answer="findable")
    for _ in ("Redis", "the spool"):
        web.post(EVENTS, json=run, headers={"Authorization": f"Bearer {token}"})
        redis_server.kill()
    for folder in (redis_server.folder, data_dir):
        written = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
        assert b"findable" in written
        assert token[-20:].encode() not in written and fake_key().encode() not in written


@pytest.mark.parametrize(
    ("encoding", "pack"),
    [
        ("gzip", gzip.compress),
        ("GZIP", lambda body: gzip.compress(body[:9]) + gzip.compress(body[9:])),
        ("deflate", zlib.compress),
        ("deflate", lambda body: zlib.compress(body, wbits=-15)),
        ("identity", bytes),
    ],
)
def test_a_body_is_taken_up_to_the_limit_exactly(open_app, encoding, pack):
    web = open_app(max_body_bytes=50_000)
    body = json.dumps(event()).encode()
    assert post(web, pack(body.ljust(50_000)), encoding).json == {"event_ids": ["e-1"]}
    refusal = post(web, pack(body.ljust(50_001)), encoding)
    assert refusal.status_code == 413 and "AUDIT_MAX_BODY_BYTES" in refusal.json["detail"]


def test_a_body_is_not_decompressed_past_the_limit(open_app):
    web, packed = open_app(max_body_bytes=100_000), gzip.compress(bytes(50_000_000))
    assert len(packed) < 100_000
    tracemalloc.start()
    try:
        assert post(web, packed, "gzip").status_code == 413
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_a_body_that_cannot_be_decompressed_is_refused(web):
    packed = gzip.compress(b"{}")
    for body in (b"{}", packed[:-3], packed[:-5] + b"wrong", packed + b"more"):
        assert post(web, body, "gzip").json["reason"] == "bad_encoding"
    assert post(web, packed, "br").status_code == 415
    assert waiting(web) == 0


def test_without_redis_events_are_spooled_and_nothing_is_claimed(web, redis_server, work, store):
    store(event("old"))
    redis_server.kill()
    assert web.post(EVENTS, json=event()).status_code == 202
    assert [status(web, text)["state"] for text in ("e-1", "old")] == ["spooled", "stored"]
    for path in ("/api/v1/failures?conversation_id=c-1", f"{EVENTS}/other"):
        reply = web.get(path)
        assert (reply.status_code, reply.json["reason"]) == (503, "queue_away")
    assert web.get("/audit/").status_code == web.get("/audit/1/").status_code == 200
    redis_server.start()
    eventually(lambda: status(web, "e-1")["state"] == "queued")
    work()
    assert status(web, "e-1")["state"] == "stored"


def test_when_nothing_can_be_kept_the_sender_is_told_to_retry(open_app, data_dir):
    reply = open_app(max_spool_bytes=0).post(EVENTS, json=event())
    assert (reply.status_code, reply.json["reason"]) == (503, "not_kept")
    assert int(reply.headers["Retry-After"]) > 0
    assert data_dir.name not in reply.text


def test_failures_are_read_by_conversation_with_a_cursor(web, work, store):
    def poll(**query):
        return web.get("/api/v1/failures", query_string=query).json

    store(event("a"), event("b"))
    clashes = [event("a", answer="no", conversation_id="会话/1"), event("b", answer="no")]
    web.post(EVENTS, json=clashes)
    work()
    first = poll(conversation_id="会话/1")
    (failure,) = first["items"]
    assert failure.pop("error") == status(web, "a")["error"]
    assert failure == {"event_id": "a", "scenario_id": "refunds", "will_retry": False}
    assert poll(conversation_id="会话/1", cursor="")["next_cursor"] == first["next_cursor"]
    later = poll(conversation_id="会话/1", cursor=first["next_cursor"])
    assert later == {"items": [], "next_cursor": first["next_cursor"]}
    assert poll(conversation_id="other")["items"] == []
    assert [item["event_id"] for item in poll()["items"]] == ["b"]


def test_a_token_sends_only_within_its_scenarios(web, bearer):
    held = bearer("bot", "write", "refunds", fake_key())
    for scenario in ("hr", "", None, "Refunds"):
        reply = web.post(EVENTS, json=[event(), event(scenario_id=scenario)], headers=held)
        assert (reply.status_code, reply.json["place"]) == (403, "[1].scenario_id")
    assert waiting(web) == 0
    reply = web.post(
        EVENTS, data=json.dumps([event(), event(scenario_id=fake_key())]), headers=held
    )
    assert reply.status_code == 202


@pytest.mark.parametrize("role", ["read", "write"])
def test_a_token_hears_only_of_its_scenarios(web, work, redis_server, bearer, role):
    sender = bearer("all", "write")
    own, other = bearer("own", role, "refunds"), bearer("other", role, "hr")

    def seen(event_id):
        unknown = {"event_id": event_id, "state": "unknown", "log_id": None, "error": None}
        assert status(web, event_id, headers=other) == unknown
        return status(web, event_id, headers=own)["state"]

    web.post(EVENTS, json=event(), headers=sender)
    assert seen("e-1") == "queued"
    work()
    assert seen("e-1") == "stored"
    web.post(EVENTS, json=event(answer="another"), headers=sender)
    work()
    assert seen("e-1") == "failed"
    assert len(web.get("/api/v1/failures", headers=own).json["items"]) == 1
    assert web.get("/api/v1/failures", headers=other).json == {"items": [], "next_cursor": "0-0"}
    redis_server.client.flushall()
    assert seen("e-1") == "stored"
    redis_server.kill()
    web.post(EVENTS, json=event("e-2"), headers=sender)
    assert status(web, "e-2", headers=own)["state"] == "spooled"
    assert status(web, "e-2", headers=other) == status(web, "never sent", headers=other)

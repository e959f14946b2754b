"""Each walk takes its routes from the app, so a new route is tested without being named here."""

import logging
import re

import pytest

from agentaudit.api.access.permissions import public, reviews
from agentaudit.shared.redaction import pseudonym
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.derived.builder import Builder
from tests.events import event, fake_key

PUBLIC = {
    "/healthz",
    "/readyz",
    "/sign-in",
    "/sign-in/oidc",
    "/sign-in/oidc/callback",
    "/sign-out",
    "/api/v1/openapi.json",
    "/audit/static/<path:filename>",
}
SENDING = {"/v1/traces", "/v1/logs"}
SENDING |= {f"/api/v1/{name}" for name in ("events", "pieces", "feedback", "scores")}
ASKING = {"/api/v1/events/<text:event_id>", "/api/v1/failures"}


def walk(web, number=1, text="e-1"):
    """(rule, method, path) for every route that is not meant to be public."""
    for rule in web.application.url_map.iter_rules():
        path = re.sub(r"<any\(\W*(\w+)[^>]*>", r"\1", rule.rule)
        path = re.sub(r"<[^>]*>", text, re.sub(r"<(int|id)[^>]*>", str(number), path))
        if rule.rule not in PUBLIC:
            yield from ((rule.rule, method, path) for method in sorted(rule.methods))


def unguarded(web, headers=None):
    def refuses(reply):
        return reply.status_code == 401 or (reply.location or "").startswith("/sign-in?")

    return {
        rule
        for rule, method, path in walk(web)
        if not refuses(web.open(path, method=method, headers=headers))
    }


def test_every_route_is_guarded(web, store, bearer, revoke):
    store(event())
    old = bearer("old")
    revoke("old")
    assert {"/audit/", "/metrics", *SENDING, *ASKING} <= {rule for rule, *_ in walk(web)}
    for headers in (None, old, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer"}):
        assert unguarded(web, headers) == set()


def test_the_walk_finds_an_open_route_and_a_new_route_is_closed(web, make_token):
    make_token()
    web.application.add_url_rule("/new", "new", lambda: "logs")
    web.application.add_url_rule("/open", "open", public(lambda: "logs"))
    assert unguarded(web) == {"/open"}


@pytest.mark.parametrize("role", ["read", "review", "write"])
def test_each_role_opens_only_its_routes(web, store, bearer, role):
    store(event())
    headers = bearer("li", role)
    for rule, method, path in walk(web):
        allowed = rule in ASKING or (rule in SENDING) == (role == "write")
        if rule.endswith("/reviews") and method not in ("GET", "HEAD"):
            allowed = role == "review"
        with web.open(path, method=method, headers=headers) as reply:
            assert (reply.status_code not in (401, 403)) == allowed, (method, rule)


def test_reviewing_needs_its_role_or_a_stack_with_no_tokens(web, bearer):
    web.application.add_url_rule("/api/judge", "judge", reviews(lambda: "kept"), methods=["POST"])
    assert web.post("/api/judge").status_code == 200
    for role, status in [("read", 403), ("write", 403), ("review", 200)]:
        assert web.post("/api/judge", headers=bearer(role, role)).status_code == status
    assert web.post("/api/judge").status_code == 401


def test_a_scope_holds_on_every_route(both_databases, redis_server, web, store, bearer):
    def run(name, scenario):
        return event(
            f"{name}-event",
            scenario_id=scenario,
            scenario_name=f"{name} scenario",
            user_input=f"{name} question 退款",
            answer=f"{name} answer",
            model_name=f"{name}-model",
            conversation_id="c-1",
            user_id=f"{name}-user",
            tool_calls=[{"name": f"{name}_tool", "arguments": {}}],
        )

    before, own, after = store(run("payroll", "hr"), run("own", "refunds"), run("payroll2", "hr"))
    queries = ["", "?q=退款", "?conversation_id=c-1", "?scenario_id=hr", "?format=csv", "?limit=1"]
    paths = {
        path + query
        for number in (before, own, after)
        for _, method, path in walk(web, number, "own-event")
        for query in queries
        if method == "GET"
    }
    secret = re.compile(rf"payroll|/(audit|logs)/({before}|{after})\b")

    def showing(headers):
        texts = {path: web.get(path, headers=headers, buffered=True) for path in paths}
        return {
            p
            for p, reply in texts.items()
            if reply.status_code == 200 and secret.search(reply.text)
        }

    held = bearer("held", "read", "refunds")
    assert {"/audit/", "/api/v1/logs"} <= showing(bearer("all"))
    assert showing(held) == set()
    # Another scenario's log is answered just as one that never was.
    for (_, method, taken), (*_, free) in zip(walk(web, before), walk(web, 999), strict=True):
        if taken != free and method == "GET":
            assert [web.get(path, headers=held).status_code for path in (taken, free)] == [404, 404]


def test_a_scope_holds_on_the_count_of_new_runs(web, store, bearer):
    def notices():
        return [web.get("/audit/arrivals?after=0", headers=one).text for one in (held, whole)]

    held, whole = bearer("held", "read", "refunds"), bearer("all")
    store(event())
    before = notices()
    store(event("e-2", scenario_id="hr"))
    after = notices()
    assert before[0] == before[1] == after[0] != after[1]


def test_revoking_works_at_once_and_the_last_token_does_not_reopen(
    both_databases, web, bearer, revoke
):
    assert web.get("/metrics").status_code == 200
    headers = bearer()
    assert web.get("/metrics").status_code == 401
    assert web.get("/metrics", headers=headers).status_code == 200
    revoke("li")
    refusal = web.get("/metrics", headers=headers)
    assert refusal.headers["WWW-Authenticate"] == 'Bearer error="invalid_token"'
    assert web.get("/metrics").status_code == 401


def test_a_damaged_scope_opens_nothing(web, engine, store, bearer):
    store(event())
    headers = bearer("li", "read", "refunds")
    with engine.begin() as connection:
        connection.exec_driver_sql("UPDATE access_token SET scenarios = 'refunds'")
    assert web.get("/api/v1/logs", headers=headers).json["items"] == []


STRANGERS = [
    {"headers": {"Host": "audit.example"}},
    {"headers": {"Host": "localhost.example:8000"}},
    {"headers": {"Host": "127.0.0.1.example"}},
    {"headers": {"Host": "[broken"}},
    {"headers": {"Host": "audit.example", "X-Forwarded-Host": "localhost"}},
    {"headers": {"X-Forwarded-For": "127.0.0.1"}},
    {"headers": {"X-Forwarded-Proto": "https"}},
    {"headers": {"Forwarded": "for=192.0.2.1"}},
    {"headers": {"X-Real-IP": "192.0.2.1"}},
    {"headers": {"CF-Connecting-IP": "192.0.2.1"}},
    {"headers": {"Via": "1.1 proxy"}},
    {"environ_base": {"REMOTE_ADDR": "192.0.2.1"}},
]


@pytest.mark.parametrize("stranger", STRANGERS, ids=str)
def test_without_a_token_only_this_machine_is_served(web, stranger):
    for _, method, path in [*walk(web), ("", "GET", "/sign-in")]:
        reply = web.open(path, method=method, **stranger)
        assert reply.status_code == 403, path
        assert method == "HEAD" or "agentaudit token create" in reply.text


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:8000", "127.0.0.1:8000", "[::1]:8000"])
def test_this_machine_has_several_names(web, host):
    assert web.get("/audit/", headers={"Host": host}).status_code == 200


def test_with_a_token_any_machine_is_served(web, bearer):
    headers = {**bearer(), "Host": "audit.example", "X-Forwarded-For": "192.0.2.1"}
    reply = web.get("/audit/", headers=headers, environ_base={"REMOTE_ADDR": "192.0.2.9"})
    assert reply.status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Origin": "http://localhost:3000"},
        {"Origin": "http://localhost:3000"},
        {"Origin": "https://other.example"},
        {"Origin": "null"},
    ],
    ids=str,
)
def test_other_sites_cannot_post(web, headers):
    for path in (*SENDING, "/sign-in", "/sign-out"):
        assert web.post(path, json={}, headers=headers).status_code == 403
    assert web.get("/audit/", headers=headers).status_code == 200  # they may link to us
    assert (
        "Access-Control-Allow-Origin" not in web.options("/api/v1/events", headers=headers).headers
    )


def test_a_form_without_an_origin_cannot_post_an_event(web):
    assert web.post("/api/v1/events", data="{}", content_type="text/plain").status_code == 415
    assert (
        web.post("/api/v1/events", json={}, headers={"Origin": "http://localhost"}).status_code
        == 202
    )


def test_each_view_is_logged_by_name_and_without_the_requests_text(web, store, bearer, caplog):
    store(event())
    headers = bearer("张三")
    caplog.set_level(logging.INFO, "agentaudit")
    for rule, method, path in walk(web):
        if method == "GET" and rule not in {*ASKING, "/metrics", "/audit/arrivals"}:
            caplog.clear()
            query = {"q": f"{fake_key()}\nforged", fake_key(1): "1"}
            status = web.get(path, query_string=query, headers=headers, buffered=True).status_code
            (line,) = [r.getMessage() for r in caplog.records if r.name == "agentaudit.access"]
            assert re.fullmatch(rf'GET \S+\?q {status} token="张三" from=127\.0\.0\.1', line)
            assert "sk-" not in caplog.text
    web.get("/audit/1/", headers=headers)
    web.get(f"/api/v1/events/{fake_key()}")
    assert caplog.messages[-2:] == [
        'GET /audit/1/ 200 token="张三" from=127.0.0.1',
        "GET /api/v1/events/<event_id> 401 token=null from=127.0.0.1",
    ]


@pytest.mark.parametrize("redacts_more", ["the token's maker", "the sender"])
def test_a_scope_reads_what_it_sends_whoever_makes_a_pseudonym(
    both_databases, web, store, bearer, monkeypatch, redacts_more
):
    scenario = "desk@corp.example"
    stored_as = scenario
    if redacts_more == "the sender":
        stored_as = pseudonym(scenario)
    else:
        monkeypatch.setenv("AUDIT_REDACT_PII", "true")
    reader, writer = bearer("r", "read", scenario), bearer("w", "write", scenario)
    own, other = store(event(scenario_id=stored_as), event("e-2", scenario_id="hr"))

    assert web.post("/api/v1/events", json=event(scenario_id=scenario), headers=writer).json == {
        "event_ids": ["e-1"]
    }
    for query in ("", f"?scenario_id={scenario}"):
        assert [
            one["id"] for one in web.get(f"/api/v1/logs{query}", headers=reader).json["items"]
        ] == [own]
    assert web.get("/api/v1/export", headers=reader).text.count("\n") == 1
    for path in ("/api/v1/logs/{}", "/api/v1/logs/{}/proof", "/audit/{}/"):
        assert web.get(path.format(own), headers=reader).status_code == 200
        assert web.get(path.format(other), headers=reader).status_code == 404


@pytest.mark.slow
def test_a_conversations_token_sees_no_other_conversation(
    both_databases, redis_server, web, store, bearer, context
):
    def run(name, conversation):
        return event(
            f"{name}-event",
            scenario_name=f"{name} scenario",
            user_input=f"{name} question",
            model_name=f"{name}-model",
            conversation_id=conversation,
            references=[{"source": f"{name}.md", "content": "text"}],
            tool_calls=[{"name": f"{name}_tool", "arguments": {}}],
            metadata={"shop": f"{name}-shop"},
        )

    before, own, after = store(run("payroll", "c-2"), run("own", "c-1"), run("payroll2", ""))
    builder = Builder(Settings.load(), context.engine)
    while builder.build_some():
        pass
    groups = ["scenario", "model", "tool", "document", "meta.shop"]
    queries = ["", "?q=question", "?conversation_id=c-2", "?id=c-2", "?id=c-1", "?format=csv"]
    paths = {
        path + query
        for number in (before, own, after)
        for _, method, path in walk(web, number, "own-event")
        for query in [*queries, *(f"?group_by={name}" for name in groups)]
        if method == "GET"
    }
    secret = re.compile(rf"payroll|/(audit|logs)/({before}|{after})\b")
    auditor = bearer("auditor", "review", conversation_id="c-1")
    for path in paths:
        reply = web.get(path, headers=auditor, buffered=True)
        assert reply.status_code < 500, path
        assert not secret.search(f"{reply.location} {reply.data.decode(errors='ignore')}"), path
    assert "payroll" in web.get("/api/v1/stats?group_by=tool", headers=bearer("all")).text
    assert web.get("/api/v1/stats?group_by=day", headers=auditor).json["total"]["runs"] == 1
    assert web.get("/metrics", headers=auditor).status_code == 403
    for number, name, state in [(own, "own", "stored"), (before, "payroll", "unknown")]:
        assert web.get(f"/api/v1/events/{name}-event", headers=auditor).json["state"] == state
        review = web.post(
            f"/api/v1/logs/{number}/reviews", json={"verdict": "wrong"}, headers=auditor
        )
        assert review.status_code == {own: 202, before: 404}[number]

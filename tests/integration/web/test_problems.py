import pytest

from agentaudit.api.context import database
from tests.events import event, fake_key


@pytest.mark.parametrize(
    ("method", "path", "status", "reason"),
    [
        ("GET", "/api/v1/<b>nothing", 404, "not_found"),
        ("GET", "/api", 404, "not_found"),
        ("DELETE", "/api/v1/events", 405, "method_not_allowed"),
        ("GET", "/api/v1/failures?cursor=<b>", 400, "bad_request"),
    ],
)
def test_errors_under_api_are_problem_documents(web, method, path, status, reason):
    reply = web.open(path, method=method)
    assert reply.content_type == "application/problem+json"
    assert (reply.status_code, reply.json["status"], reply.json["reason"]) == (
        status,
        status,
        reason,
    )
    assert reply.json["title"] and reply.json["detail"] and "<b>" not in reply.text
    assert ("POST" in reply.allow) == (status == 405)


def test_errors_elsewhere_are_pages(web):
    reply = web.get("/<script>alert(1)</script>")
    assert (reply.status_code, reply.mimetype) == (404, "text/html")
    assert "<script>alert" not in reply.text


@pytest.mark.parametrize("path", ["/api/fails", "/fails"])
def test_a_fault_is_logged_by_its_place_and_not_its_text(web, caplog, path):
    def fails(text):
        raise ValueError(text)

    web.application.add_url_rule(f"{path}/<text>", view_func=fails)
    reply = web.get(f"{path}/{fake_key()}")
    assert reply.status_code == 500
    assert "ValueError" in caplog.text and "in fails" in caplog.text
    assert fake_key() not in caplog.text + reply.text


def test_a_database_that_fails_within_a_route_is_a_503(web):
    def reads():
        database().exec_driver_sql("SELECT * FROM gone")

    web.application.add_url_rule("/api/reads", view_func=reads)
    reply = web.get("/api/reads")
    assert (reply.status_code, reply.json["reason"]) == (503, "database_away")
    assert reply.retry_after


@pytest.mark.parametrize("path", ["/audit/", "/audit/1/", "/api/v1/logs", "/nothing", "/sign-in"])
def test_every_answer_has_the_security_headers(web, store, path):
    store(event())
    headers = web.get(path).headers
    policy = headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy and "*" not in policy
    assert headers["X-Content-Type-Options"] == "nosniff"
    assert "no-store" in headers["Cache-Control"]

import json
import re
import threading
from collections import Counter
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from agentaudit import AuditClient, EventStatus, Failure, SetupError, explain
from agentaudit.cli.demo import _record_samples_once
from agentaudit.demo.agent import Agent
from agentaudit.demo.chat import create_chat
from agentaudit.demo.desk import Desk, suggestions
from agentaudit.demo.languages import WORDING
from agentaudit.demo.model import Model
from agentaudit.demo.samples import NEW_PROMPT, record_samples
from agentaudit.shared.checks.analysis import Analysis
from agentaudit.shared.checks.checks import names_of, run_checks
from agentaudit.shared.queue import keys
from agentaudit.shared.queue.connection import open_redis
from agentaudit.shared.runs.run import Run
from agentaudit.shared.store.tables import logs, records
from agentaudit.shared.system.settings import Settings
from agentaudit.testing import capture
from tests.events import fake_key

END = datetime(2026, 3, 2, 9, 30, tzinfo=UTC)

both_languages = pytest.mark.parametrize("language", ["en", "zh"])


def traced(language, suggestion):
    question = suggestions(language)[suggestion]["question"]
    result = Agent(language)(question)
    return result, explain(result.answer, result.references, result.tool_calls, question)


@pytest.fixture
def events():
    with capture() as events:
        yield events


@pytest.fixture
def chat(events):
    return create_chat(AuditClient(), "http://127.0.0.1:8000").test_client()


@pytest.fixture
def endpoint(monkeypatch):
    """A mock on loopback. It keeps its `requests`, and gives its `reply`: a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append((self.path, self.headers["Authorization"], body))
            self.send_response(server.reply[0])
            self.end_headers()
            self.wfile.write(json.dumps(server.reply[1]).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("LLM_BASE_URL", f"http://127.0.0.1:{server.server_port}/v1/")
        monkeypatch.setenv("LLM_MODEL", "mock")
        monkeypatch.setenv("LLM_API_KEY", fake_key(1).removeprefix("sk-"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


def test_the_languages_say_the_same_things():
    def outline(value):
        if isinstance(value, dict):
            return {name: outline(inner) for name, inner in value.items()}
        return set(re.findall(r"\{\w+\}", str(value)))

    assert outline(WORDING["zh"]) == outline(WORDING["en"])


@both_languages
def test_the_first_suggestion_draws_on_two_chunks_and_both_tools(language):
    result, sentences = traced(language, "refund")
    assert [s.verdict for s in sentences] == ["supported"] * 4 + ["no_claim"]
    first_sources = [(s.sources[0].kind, s.sources[0].index) for s in sentences[:4]]
    assert first_sources == [("tool_call", 0), ("reference", 0), ("reference", 1), ("tool_call", 1)]
    assert len(result.references) == 3


@both_languages
def test_the_templates_guess_is_the_one_sentence_flagged(language):
    result, sentences = traced(language, "guess")
    [flagged] = [s for s in sentences if s.verdict == "unsupported"]
    assert "48" in result.answer[flagged.start : flagged.end]


@pytest.mark.parametrize(
    ("language", "question", "words"),
    [
        ("en", "Is shipping free?", "$60"),
        ("en", "How do I wash a tent?", "cold water"),
        ("en", "I forgot my password", "Email me a link"),
        ("en", "Refund a0988 please", "47 days"),
        ("en", "I want to return A1057", "not eligible"),
        ("en", "Tell me a joke", "found nothing"),
        ("zh", "满多少包邮？", "399"),
        ("zh", "帐篷怎么清洗", "冷水"),
        ("zh", "订单A0988能退吗", "47 天"),
        ("zh", "讲个笑话", "没有找到"),
    ],
)
def test_other_questions_are_answered_from_the_documents_and_tools(language, question, words):
    assert words in Agent(language)(question).answer


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    with capture() as events:
        record_samples(AuditClient(data_dir=tmp_path_factory.mktemp("samples")), END)
    return events


def test_the_samples_fill_two_weeks_in_both_languages_and_say_what_they_are(samples):
    times = [datetime.fromisoformat(event["created_at"]) for event in samples]
    assert END - timedelta(days=14) <= min(times) and max(times) < END
    assert len({time.date() for time in times}) >= 14
    names = {event["scenario_name"] for event in samples}
    assert names == {"Sample: shop support", "示例：商店客服"}
    for event in samples:
        result = event["agent_result"]
        labels = [event[name] for name in ("event_id", "conversation_id", "user_id")]
        labels += [result["model_name"], result["instructions"].lower()]
        assert all(label.startswith("sample") for label in labels)
        assert result["latency_ms"] == sum(step["duration_ms"] for step in result["steps"])
        assert result["usage"]["cost"] > 0
    assert len({event["conversation_id"] for event in samples}) < len(samples)
    assert any("REDACTED" in event["user_input"] for event in samples)
    assert not re.search("[0-9a-f]{48}", json.dumps(samples))


@pytest.mark.slow
def test_the_samples_findings_are_the_new_prompts_guesses_and_the_failed_calls(samples):
    found = Counter()
    for event in samples:
        result = event["agent_result"]
        run = Run(
            user_input=event["user_input"],
            final_answer=result["answer"],
            instructions=result["instructions"],
            retrieved_chunks=result["references"],
            tool_calls=result["tool_calls"],
        )
        expected = []
        if re.search("48 (hours|小时)", result["answer"]):
            expected = ["unsourced_figure"]
            assert result["instructions"] == NEW_PROMPT
        elif result["error"]:
            expected = ["tool_error"]
        assert names_of(run_checks(Analysis(run))) == expected, result["answer"]
        found.update(expected)
    assert found["unsourced_figure"] > 20 and found["tool_error"] > 10


@pytest.mark.slow
def test_a_start_that_was_cut_short_doubles_nothing(
    redis_server, engine, work, data_dir, monkeypatch
):
    def stored():
        work()
        with engine.connect() as connection:
            return [connection.scalar(sa.select(sa.func.count()).select_from(t)) for t in tables]

    tables, audit = (logs, records), AuditClient()
    monkeypatch.setattr("agentaudit.demo.samples.TOPIC_WEIGHTS", {"returns": 1, "mishaps": 1})
    monkeypatch.setattr("agentaudit.demo.samples.DAYS", 2)
    monkeypatch.setattr("agentaudit.demo.samples.REFUND_FAULTS", [""])
    monkeypatch.setattr(audit, "wait", lambda event_id: None)
    done = data_dir / "demo-samples"

    _record_samples_once(audit, data_dir)
    first = stored()
    assert all(first)
    _record_samples_once(audit, data_dir)
    done.rename(data_dir / "demo-samples.pending")
    _record_samples_once(audit, data_dir)
    assert stored() == first
    assert not list(open_redis(Settings.load()).scan_iter(keys.FAILURES + "*"))


@pytest.mark.parametrize(
    "body",
    [
        [],
        {"rating": "up"},
        {"event_id": "e", "rating": "sideways"},
        {"event_id": "e", "rating": "up", "comment": 5},
        {"event_id": "e", "rating": "up", "comment": "a" * 2001},
    ],
)
def test_bad_feedback_is_refused_in_the_pages_language(chat, body):
    reply = chat.post("/feedback?lang=zh", json=body)
    assert reply.status_code == 400 and "反馈" in reply.json["error"]


def test_what_is_nowhere_safe_is_reported_in_the_pages_language():
    chat = create_chat(AuditClient(max_spool_bytes=0), "").test_client()
    notice = chat.post("/ask?lang=zh", json={"question": "保修"}).json["notice"]
    assert "没有确认" in notice["text"] and "not recorded" in notice["details"]
    reply = chat.post("/feedback?lang=zh", json={"event_id": "e", "rating": "up"})
    assert reply.status_code == 503 and "未能保存" in reply.json["error"]


@pytest.mark.parametrize(
    ("state", "log_id", "will_retry", "cause"),
    [
        ("spooled", None, True, "spooled"),
        ("queued", None, True, "queued"),
        ("unknown", None, True, "unknown"),
        ("failed", 1, False, "conflict"),
        ("failed", None, False, "failed"),
        ("unknown", None, False, "failed"),
    ],
)
def test_every_cause_is_worded_in_chinese(state, log_id, will_retry, cause):
    def status(event_id, timeout=0):
        return EventStatus(event_id, state, log_id, "In English.")

    failure = Failure("e", "s", "In English.", will_retry)
    audit = SimpleNamespace(status=status, wait=status, poll_failures=lambda _: [failure])
    audit.tool = AuditClient().tool
    chat = create_chat(audit, "").test_client()
    notice = chat.get("/failures?conversation_id=c&lang=zh").json[0]["notice"]
    assert (notice["cause"], notice["is_delay"]) == (cause, will_retry)
    assert not re.search("[a-z]", notice["heading"] + notice["text"])
    if state != "unknown":
        assert chat.get("/status/e?lang=zh").json["notice"] == notice
        assert chat.get("/log/e?lang=zh").text.startswith(f"{notice['heading']} {notice['text']}")


@pytest.mark.parametrize(
    ("language", "replies", "paid"),
    [
        ("en", ["Yes, please refund it."], [183]),
        ("en", ["OK!", "yes"], [183]),
        ("zh", ["好的，请退款。"], [1284]),
        ("zh", ["ok"], [1284]),
        ("en", ["No"], []),
        ("en", ["Yes?"], []),
        ("en", ["Yes, but not yet"], []),
        ("zh", ["可以退款吗"], []),
        ("en", ["Is shipping free?", "Yes"], []),
    ],
)
def test_the_chat_refunds_only_for_a_yes_to_its_offer(chat, events, language, replies, paid):
    def ask(question, conversation="c"):
        chat.post("/ask", json={"question": question, "conversation_id": conversation})

    ask(suggestions(language)["refund"]["question"])
    ask("Yes", "another")
    for reply in replies:
        ask(reply)
    calls = [call for event in events for call in event["agent_result"]["tool_calls"]]
    refunds = [call for call in calls if call["name"].startswith("juniper_refund")]
    assert [call["arguments"]["amount"] for call in refunds] == paid
    assert all(call["effect"] == "write" for call in refunds)  # which only `audit.tool` says


def test_feedback_on_the_reply_whose_audit_fails_is_refused(chat):
    reply = chat.post("/ask", json={"question": "warranty?", "suggestion": "audit_failure"}).json
    refused = chat.post("/feedback", json={"event_id": reply["event_id"], "rating": "down"})
    assert (refused.status_code, refused.json) == (409, {"error": "This reply has no log."})


def test_a_reply_follows_the_language_of_its_question(chat, events):
    for question, page, words in [("保修多久", "en", "2 年"), ("A1042", "zh", "签收")]:
        reply = chat.post(f"/ask?lang={page}", json={"question": question}).json
        assert words in reply["answer"] == events[-1]["agent_result"]["answer"]
    link = chat.get(f"/log/{reply['event_id']}?lang=zh").location
    assert link == "http://127.0.0.1:8000/audit/2/?lang=zh"
    assert "/audit/?event_id=a%26b&" in chat.get("/log/a&b").location


@pytest.mark.parametrize(
    "body", [[], {}, {"question": 5}, {"question": " "}, {"question": "a" * 2001}]
)
def test_a_bad_question_is_refused_with_the_limit(chat, events, body):
    reply = chat.post("/ask", json=body)
    assert reply.status_code == 400 and "2000" in reply.json["error"] and not events


def test_a_form_and_a_foreign_host_are_refused(chat, events):
    assert (
        chat.post("/ask", data='{"question": "hi"}', content_type="text/plain").status_code == 415
    )
    assert chat.post("/ask", json={"question": "hi"}, headers={"Host": "a.test"}).status_code == 400
    assert not events


def test_the_visitor_is_answered_and_told_when_the_run_is_nowhere_safe():
    reply = Desk(AuditClient(max_spool_bytes=0)).ask("warranty?", "en", "c-1")
    assert "2 years" in reply.answer and "not recorded" in reply.audit_error


def test_an_endpoint_words_the_answer_from_the_sources(endpoint, events):
    model, usage = Model.from_environment(), {"prompt_tokens": 7, "completion_tokens": 3}
    message = {"content": "You get $183."}
    endpoint.reply = 200, {"choices": [{"message": message}], "usage": usage, "echo": model.key}
    chat = create_chat(AuditClient(), "", model).test_client()
    assert "mock words the answer" in chat.get("/").text

    reply = chat.post("/ask", json={"question": f"Refund A1042. {fake_key()}"}).json
    [(path, authorization, body)], [event] = endpoint.requests, events
    assert (path, authorization) == ("/v1/chat/completions", f"Bearer {model.key}")
    assert "183" in body["messages"][0]["content"] and fake_key() not in json.dumps(body)
    result = event["agent_result"]
    assert reply["answer"] == result["answer"]
    assert result["answer"] == "You get $183.\nShall I refund $183 for order A1042 now?"
    assert (result["model_name"], result["usage"]) == ("mock", usage)
    assert result["raw_output"]["echo"] and model.key not in json.dumps(event)


@pytest.mark.parametrize(
    ("reply", "cause"), [((401, {}), "401"), ((200, {"choices": []}), "chat completion")]
)
def test_a_failing_endpoint_is_a_failed_run_that_keeps_its_sources(endpoint, events, reply, cause):
    endpoint.reply = reply
    answer = Desk(AuditClient(), Model.from_environment()).ask("warranty?", "en", "c-1").answer
    result = events[0]["agent_result"]
    assert "Sorry" in answer and cause in result["error"]
    assert result["status"] == "failed" and result["references"]


@pytest.mark.parametrize(
    ("name", "value"), [("LLM_MODEL", ""), ("LLM_BASE_URL", "localhost"), ("LLM_API_KEY", "a\nb")]
)
def test_a_wrong_model_setting_is_named(endpoint, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(SetupError, match=name):
        Model.from_environment()

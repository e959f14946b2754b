import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from agentaudit import AuditClient, SetupError, explain
from agentaudit.demo.agent import Agent
from agentaudit.demo.chat import create_chat
from agentaudit.demo.desk import Desk, record_samples, suggestions
from agentaudit.demo.languages import WORDING
from agentaudit.demo.model import Model
from agentaudit.testing import capture
from tests.events import fake_key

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


def test_the_samples_show_a_failed_tool_and_keep_no_key(events):
    record_samples(AuditClient())
    failed = [e["agent_result"] for e in events if e["agent_result"]["status"] == "failed"]
    assert len(failed) == 2 and all("A7777" in run["tool_calls"][0]["error"] for run in failed)
    assert sum("REDACTED" in event["user_input"] for event in events) == 2
    assert not re.search("[0-9a-f]{48}", json.dumps(events))
    assert not any(event["agent_result"]["usage"] for event in events)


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
    assert reply["answer"] == result["answer"] == "You get $183."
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

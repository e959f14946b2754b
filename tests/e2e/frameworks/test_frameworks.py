"""Real agents, with their own instrumentation and exporter, against a mock model and our stack."""

import html
import json
import os
import subprocess
from pathlib import Path
from urllib.request import urlopen

import pytest

from tests.e2e.frameworks import mock_model
from tests.servers import eventually

PROGRAMS = Path(__file__).parent / "programs"
QUESTION = "订单 A1001 can I still get a refund?"
CAPTURE = {
    "OTEL_SEMCONV_STABILITY_OPT_IN": "gen_ai_latest_experimental",
    "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "span_only",
}
AGENTS = {
    "langgraph": ("langgraph_agent.py", {}),
    "pydantic-ai": ("pydantic_ai_agent.py", {}),
    "openai, openinference": ("openai_client.py", {"INSTRUMENTATION": "openinference"}),
    "openai, opentelemetry": ("openai_client.py", {"INSTRUMENTATION": "otel", **CAPTURE}),
}


@pytest.fixture
def run(python, model_url, stack):
    """Run a program to its end. Gives its log and that log's page."""

    def get(path):
        with urlopen(stack.url + path) as reply:
            return reply.read().decode()

    def run(program, variables):
        environment = {  # nothing inherited, so that no hosted exporter is switched on
            "PATH": os.environ["PATH"],
            "OPENAI_BASE_URL": model_url,
            "OPENAI_API_KEY": "none",
            "OTEL_EXPORTER_OTLP_ENDPOINT": stack.url,
            "OTEL_SERVICE_NAME": "shop",
            "QUESTION": QUESTION,
        }
        ended = subprocess.run(
            [python, PROGRAMS / program],
            env=environment | variables,
            capture_output=True,
            text=True,
        )
        assert ended.returncode == ("ORDERS_DOWN" in variables), ended.stderr
        [item] = eventually(lambda: json.loads(get("/api/v1/logs"))["items"])
        log = json.loads(get(f"/api/v1/logs/{item['id']}"))
        return log, html.unescape(get(f"/audit/{item['id']}/"))

    return run


@pytest.mark.parametrize("agent", AGENTS)
def test_a_run(run, agent):
    log, page = run(*AGENTS[agent])
    tools = ["search_policy", "lookup_order"] if agent == "langgraph" else ["lookup_order"]
    assert (log["user_input"], log["final_answer"]) == (QUESTION, mock_model.ANSWER)
    assert [call["name"] for call in log["tool_calls"]] == tools
    assert log["tool_calls"][-1]["arguments"] == {"order_id": "A1001"}
    assert log["tool_calls"][-1]["result"]["delivered_days_ago"] == 12
    assert log["usage"]["input_tokens"] == mock_model.INPUT_TOKENS * (len(tools) + 1)
    assert (log["status"], log["model_name"]) == ("success", "gpt-4o-mini")
    assert log["scenario_id"] == ("shop_agent" if agent == "pydantic-ai" else "shop")
    assert log["conversation_id"] == "c-1"
    assert log["latency_ms"] > 0
    assert all(text in page for text in (QUESTION, "delivered_days_ago", *tools))
    if agent == "langgraph":
        assert [chunk["source"] for chunk in log["retrieved_chunks"]] == ["policy.pdf"]
        assert "policy.pdf" in page


@pytest.mark.parametrize("agent", list(AGENTS)[:3])
def test_a_run_whose_tool_raises(run, agent):
    program, variables = AGENTS[agent]
    log, page = run(program, variables | {"ORDERS_DOWN": "1"})
    assert (log["status"], log["user_input"], log["final_answer"]) == ("failed", QUESTION, "")
    assert log["error_message"] == "RuntimeError: order service unavailable"
    assert log["error_message"] in page


@pytest.mark.parametrize(
    ("program", "variables", "setting"),
    [
        ("openai_client.py", {"INSTRUMENTATION": "otel"}, "GENAI_CAPTURE_MESSAGE_CONTENT"),
        ("pydantic_ai_agent.py", {"NO_CONTENT": "1"}, "include_content"),
    ],
)
def test_the_page_says_how_to_turn_content_on(run, program, variables, setting):
    log, page = run(program, variables)
    assert log["user_input"] == ""
    assert setting in page

"""A run's cost is right, or unknown, however its usage was sent."""

import json
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from agentaudit import AuditClient
from agentaudit.shared.runs.run import Run
from agentaudit.shared.totals.prices import Prices
from agentaudit.shared.totals.spending import spending
from agentaudit.testing import capture
from tests.unit.traces.otlp import chat, event_of, says, span
from tests.unit.ways_in import send

THEN = datetime(2026, 11, 1, tzinfo=UTC)
SONNET = "claude-sonnet-4-5"  # $3 and $15 a million, and more above 200,000 in one call
UNKNOWN = None


def tokens(sent, received, **more):
    return {"input_tokens": sent, "output_tokens": received, **more}


def own(model, usage, **more):
    return {"answer": "Yes.", "model_name": model, "usage": usage, **more}


def claude(usage):
    return {"role": "assistant", "model": SONNET, "content": "Yes.", "usage": usage}


def completion(model, tier="default", **usage):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100} | usage
    choices = [{"message": {"content": "Yes."}}]
    return {"model": model, "choices": choices, "usage": usage, "service_tier": tier}


def response(*calls):
    said = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "Yes."}]}
    usage = tokens(1000, 100)
    return {"object": "response", "model": "gpt-5", "output": [*calls, said], "usage": usage}


def gemini(usage, **candidate):
    candidates = [{"content": {"role": "model", "parts": [{"text": "Yes."}]}, **candidate}]
    return {"candidates": candidates, "modelVersion": "gemini-2.5-flash", "usageMetadata": usage}


def langchain(model, details, **metadata):
    usage = tokens(1000, 100, input_token_details=details)
    metadata["model_name"] = model
    return {"type": "ai", "content": "Yes.", "usage_metadata": usage, "response_metadata": metadata}


def stream(tier):
    piece = {"object": "chat.completion.chunk", "model": "gpt-5", "service_tier": tier}
    usage = {"prompt_tokens": 1000, "completion_tokens": 100}
    choices = [{"delta": {"content": "Yes."}}]
    return [piece | {"choices": choices}, piece | {"choices": [], "usage": usage}]


def micro_dollars(event, prices=None):
    spent = spending(replace(Run.from_event(event), created_at=THEN), Prices(prices), None)
    assert spent.tokens
    return UNKNOWN if spent.unpriced else spent.cost_nano_usd / 1000


def recorded(result):
    with capture() as events:
        AuditClient().record("shop", "Shop", "Has it shipped?", result)
    return events[0]


SEARCH = {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "a"}}
PAGE = {"type": "web_search_call", "id": "ws_2", "action": {"type": "open_page", "url": "http://a"}}
CODE = {"type": "code_interpreter_call", "id": "ci_1", "code": "1 + 1"}
ADVISED = [tokens(600, 50), tokens(1000, 100, model="claude-opus-4-5"), tokens(400, 50)]
AN_HOUR = {
    "cache_creation_input_tokens": 1000,
    "cache_creation": {"ephemeral_1h_input_tokens": 1000},
}
SPOKEN = [{"modality": "AUDIO", "token_count": 1000}]
ARN = "arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-sonnet-4-5-20250929-v1:0"
MODEL_STEP = {"kind": "model", "usage": tokens(1000, 100)}

CASES = {
    "a reported cost": (completion("our-own", cost=0.02), 20_000),
    "a reported zero": (completion("gpt-5", cost=0), 2250),
    "a cost in parts": (own("m", {"input": 5, "cost": {"total": 0.001}}), 1000),
    "a cost in yuan": (own("m", tokens(5, 5, total_price="0.1", currency="RMB")), UNKNOWN),
    "a cost with one's own key": (
        completion("m", cost=0.001, is_byok=True, cost_details={"upstream_inference_cost": 0.02}),
        21_000,
    ),
    "the whole run's cost": (own("m", tokens(1000, 100, cost=0.5), steps=[MODEL_STEP]), 500_000),
    "flex": (completion("gpt-5", "flex"), 1125),
    "priority in a stream": (stream("priority"), 4500),
    "a tier with no rate": (completion("gpt-4o", "scale"), UNKNOWN),
    "a batch": (claude(tokens(1000, 100, service_tier="batch")), 2250),
    "a region with no rate": (claude(tokens(1000, 100, inference_geo="us")), UNKNOWN),
    "an hour's cache": (claude(tokens(0, 100, **AN_HOUR)), 7500),
    "an advisor": (claude(tokens(1000, 100, iterations=ADVISED)), 12_000),
    "Claude's searches": (
        claude(tokens(1000, 0, server_tool_use={"web_search_requests": 2})),
        23_000,
    ),
    "OpenAI's searches": (response(SEARCH, PAGE), 12_250),
    "a fee with no rate": (response(CODE), UNKNOWN),
    "Gemini's searches": (
        gemini({"promptTokenCount": 1000}, groundingMetadata={"webSearchQueries": ["a", "b"]}),
        35_300,
    ),
    "Gemini's tool prompt": (gemini({"promptTokenCount": 10, "toolUsePromptTokenCount": 990}), 300),
    "audio": (gemini({"prompt_token_count": 1000, "prompt_tokens_details": SPOKEN}), 1000),
    "audio with no rate": (
        completion("gpt-4o-audio-preview", prompt_tokens_details={"audio_tokens": 900}),
        UNKNOWN,
    ),
    "tokens only in the total": (completion("gemini-2.5-pro", total_tokens=9000), UNKNOWN),
    "reasoning counted apart": (
        completion("grok-3", total_tokens=1200, reasoning_tokens=100),
        6000,
    ),
    "LangChain's flex": (langchain("gpt-5", {"flex": 200, "flex_cache_read": 800}), 675),
    "LangChain's cache": (langchain(SONNET, {"ephemeral_5m_input_tokens": 1000}), 5250),
    "LangChain's long cache": (langchain(SONNET, {"ephemeral_1h_input_tokens": 1000}), 7500),
    "LangChain's Ollama": (langchain("deepseek-r1", {}, model_provider="ollama"), UNKNOWN),
    "CrewAI's cache": (own("gpt-4o", tokens(1000, 0, cached_prompt_tokens=1000)), 1250),
    "one long call": (claude(tokens(300_000, 0)), 1_800_000),
    "ten short calls": (own(SONNET, tokens(300_000, 0, requests=10)), 900_000),
    "ten steps": (own(SONNET, tokens(300_000, 0), steps=[{"kind": "model"}] * 10), 900_000),
    "one call or ten": (own(SONNET, tokens(300_000, 0)), UNKNOWN),
    "a sub-agent's tokens": (own(SONNET, tokens(9000, 100), steps=[MODEL_STEP]), UNKNOWN),
    "an ARN": (own(ARN, tokens(1000, 0)), 3300),
    "Ollama's tag": (completion("deepseek-r1:7b"), UNKNOWN),
    "Ollama's counts": (own("deepseek-r1", {"prompt_eval_count": 9, "eval_count": 9}), UNKNOWN),
    "a name like a priced one": (completion("deepseek-r1-0528-qwen3-8b"), UNKNOWN),
    "open weights": (completion("qwen/qwen3-8b"), UNKNOWN),
}


@pytest.mark.parametrize(("result", "expected"), CASES.values(), ids=CASES)
def test_a_cost_is_right_or_unknown(result, expected):
    event = recorded(result)
    assert micro_dollars(event) == expected
    assert send(event) == [event]


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"gen_ai.response.model": "gpt-4o-mini-2024-07-18"}, 27),
        ({"gen_ai.response.model": "gpt-4-2099-01-01"}, 4200),
        ({"gen_ai.response.model": "our-own"}, UNKNOWN),
        ({"gen_ai.provider.name": "ollama"}, UNKNOWN),
        ({"gen_ai.usage.cost": 0.5}, 500_000),
        ({"output.value": json.dumps({"usage": tokens(100, 20, cost=0.5)})}, 500_000),
        ({"gen_ai.request.model": "gpt-5", "openai.response.service_tier": "flex"}, 162.5),
    ],
)
def test_a_span_is_priced_by_what_answered(attributes, expected):
    call = chat([says("user", "Hi")], says("assistant", "Yes.")) | {"gen_ai.request.model": "gpt-4"}
    assert micro_dollars(event_of(span(1, 0, call | attributes))) == expected


def test_own_prices_come_before_a_reported_cost_and_may_name_the_deployment(tmp_path):
    (prices := tmp_path / "prices.toml").write_text("[models.model-1]\ninput = 1\noutput = 1")
    call = chat([says("user", "Hi")]) | {"gen_ai.response.model": "gpt-4o", "operation.cost": 9.0}
    assert micro_dollars(event_of(span(1, 0, call)), prices) == 120


def test_a_step_keeps_its_usage_as_sent_but_no_text_from_beside_it():
    usage = tokens(5, 100, **AN_HOUR)
    (step,) = recorded(claude(usage | {"cache_read_input_tokens": 0}))["agent_result"]["steps"]
    counts = tokens(1005, 100, cache_write_tokens=1000, total_tokens=1105)
    assert step["usage"] == counts | {"reported": usage}
    local = {"response": "Yes.", "done": True, "context": [1, 2], "prompt_eval_count": 2}
    reported = recorded(local)["agent_result"]["usage"]["reported"]
    assert reported == {"provider": "ollama", "prompt_eval_count": 2}


@pytest.mark.parametrize("junk", ["text", -1, 1e300, [1], [{"modality": 1}], {"total": []}, True])
def test_no_member_of_a_usage_object_breaks_the_pricing(junk):
    names = """cost reported iterations model provider service_tier billed_units cache_creation
        input_token_details promptTokensDetails prompt_tokens_details cacheDetails requests
        web_searches server_tool_use currency is_byok promptTokenCount"""
    for name in names.split():
        usage = tokens(1000, 100, promptTokenCount=1000) | {name: junk}
        assert micro_dollars(recorded(own(SONNET, usage))) in (4500, UNKNOWN), name

import pytest

from agentaudit.api.app import create_app
from agentaudit.shared.store.queries import counting
from tests.events import event

POLICY = {"source": "policy.pdf", "content": "Refunds are allowed within 30 days."}
TOKENS = {"input_tokens": 1000, "output_tokens": 100}


@pytest.fixture
def stats(store, analyse):
    calls = [{"name": "pay", "arguments": {}, "result": text} for text in ("Error: no", "Paid")]
    store(
        event("1", created_at="2026-03-01T15:59:59Z", model_name="gpt-4o", usage=TOKENS),
        event("2", created_at="2026-03-01T16:00:00Z", model_name="own", usage=TOKENS),
        event("3", created_at="2026-03-05T00:00:00Z", references=[POLICY], tool_calls=calls),
        event("4", created_at="2026-03-05T00:00:00Z", references=[POLICY], answer="", error="No."),
    )
    analyse()
    app = create_app()
    yield lambda query: app.test_client().get(f"/api/v1/stats?{query}").json
    app.extensions["agentaudit"].engine.dispose()


def figures(group, *names):
    return tuple(group[name] for name in names)


def test_the_total_and_each_kind_of_group(stats):
    reply = stats("")
    assert (reply["groups"], reply["pending"], reply["complete"]) == ([], 0, True)
    names = ("runs", "failed", "flagged", "tokens", "cost_usd", "unpriced")
    assert figures(reply["total"], *names) == (4, 1, 0, 2200, 0.0035, 1)

    def groups(query, *names):
        return {group["key"]: figures(group, *names) for group in stats(query)["groups"]}

    days = groups("group_by=day&tz=Asia/Shanghai", "runs")
    assert days == {"2026-03-01": (1,), "2026-03-02": (1,), "2026-03-05": (2,)}
    assert groups("group_by=model", "cost_usd") == {
        "gpt-4o": (0.0035,),
        "own": (None,),
        "": (None,),
    }
    assert groups("group_by=tool", "runs", "calls", "errors") == {"pay": (1, 2, 1)}
    assert groups("group_by=document", "runs", "relied_on") == {"policy.pdf": (2, 1)}
    assert groups("group_by=scenario&model_name=own&model_name=gpt-4o", "runs") == {"refunds": (2,)}


def test_a_count_that_was_cut_short_says_so(stats, monkeypatch):
    monkeypatch.setattr(counting, "MAX_COUNT", 3)
    reply = stats("q=退款")
    assert (reply["total"]["runs"], reply["complete"]) == (3, False)
    assert stats("")["complete"]


def test_a_bad_parameter_is_named(stats):
    for query in ("group_by=week", "group_by=meta.", "finding=odd", "since=x"):
        reply = stats(query)
        assert (reply["status"], reply["detail"].split(":")[0]) == (400, query.split("=")[0])

"""One run, however large its figures or its metadata, spoils nothing for the others."""

import random

import pytest
import sqlalchemy as sa

from agentaudit.api.app import create_app
from agentaudit.shared.store.backlog import progress
from agentaudit.shared.store.facts import COMMON, log_labels
from agentaudit.shared.store.rollups import rollups
from agentaudit.worker.derived import totals
from agentaudit.worker.derived.builder import Builder
from tests.events import days_ago, event

pytestmark = pytest.mark.usefixtures("both_databases")

BILLION = 10**9


@pytest.fixture
def stats(engine):
    web = create_app().test_client()

    def stats(**query):
        for page in ("/audit/", "/audit/overview"):
            assert web.get(page).status_code == 200
        return web.get("/api/v1/stats", query_string=query).json

    return stats


@pytest.fixture
def costly(monkeypatch, tmp_path):
    """Give a run that costs a billion dollars for each of its steps."""
    (tmp_path / "prices.toml").write_text('[models."*"]\ninput = 1000000\noutput = 1000000')
    monkeypatch.setenv("AUDIT_PRICES", str(tmp_path / "prices.toml"))
    step = {"kind": "model", "model": "m", "usage": {"input_tokens": BILLION}}
    return lambda name, steps=1, **fields: event(str(name), steps=[step] * steps, **fields)


def test_sums_beyond_64_bits_are_exact(costly, store, analyse, stats, erase, engine):
    store(*(costly(n, created_at=days_ago(1 + n % 2), user_id="u") for n in range(24)))
    store(costly("absurd", steps=20, user_id="u"))
    analyse()
    for query in ({}, {"user_id": "u"}):
        found = stats(group_by="scenario", **query)
        for figures in (found["total"], *found["groups"]):
            assert (figures["tokens"], figures["cost_usd"]) == (44 * BILLION, 24 * BILLION)
            assert (figures["unpriced"], figures["flagged"]) == (1, 0)
    assert [day["cost_usd"] for day in stats(group_by="day")["groups"][:2]] == [12 * BILLION] * 2
    erase(1)
    assert stats()["total"]["cost_usd"] == 23 * BILLION
    with engine.connect() as connection:
        assert not totals.is_damaged(connection)


def test_sums_that_an_earlier_release_stored_whole_are_read_and_rebuilt(
    costly, store, analyse, stats, engine
):
    store(*(costly(n, created_at=days_ago(1 + n % 2)) for n in range(12)))
    analyse()
    whole = rollups.c.cost_nano_usd + rollups.c.cost_nano_usd_high * 2**32
    with engine.begin() as connection:
        connection.execute(rollups.update().values(cost_nano_usd=whole, cost_nano_usd_high=0))
        connection.execute(progress.update().values(version="earlier"))
    assert stats()["total"]["cost_usd"] == 12 * BILLION
    assert analyse().built >= 12
    assert stats()["total"]["cost_usd"] == 12 * BILLION


def test_wide_metadata_takes_few_rows_and_hides_no_ordinary_value(store, analyse, find, engine):
    chance = random.Random(0)
    vector = [chance.random() for _ in range(1536)]
    ordinary = {"env": "prod", "tags": ["a", "b"], "orders": [7, 8]}
    wide = {
        "vector": {"embedding": vector},
        "nested": {"app": {"embedding": [vector[:384]], "version": 2}},
        "flat": {f"f{n}": value for n, value in enumerate(vector)},
        "texts": {"words": list(map(str, vector))},
    }
    store(*(event(name, metadata=metadata | ordinary) for name, metadata in wide.items()))
    analyse()
    assert len(find(**{"meta.env": "prod", "meta.tags": "b", "meta.orders": "8"})) == 4
    assert find(**{"meta.app.version": "2"}) == ["nested"]
    with engine.connect() as connection:
        counts = sa.select(sa.func.count(log_labels.c.value)).group_by(log_labels.c.position)
        assert sorted(connection.scalars(counts)) == [5, 5, 6, 200]


def test_runs_with_very_many_tools_are_stored_a_few_at_a_time(store, context, engine, monkeypatch):
    monkeypatch.setattr("agentaudit.worker.derived.builder.MAX_BATCH_SECONDS", 60)
    calls = [{"name": f"tool_{n}", "result": "ok"} for n in range(1200)]
    store(*(event(str(n), answer="", tool_calls=calls) for n in range(5)))
    Builder(context.settings, engine).build_some()
    with engine.connect() as connection:
        tools = sa.select(sa.func.count()).where(log_labels.c.dimension == "tool")
        assert connection.scalar(tools) in (1000, 2000)


def test_a_value_has_rollups_only_once_it_repeats(store, analyse, stats, erase, engine):
    def add(*numbers):
        store(*(event(str(n), metadata={"request": n, "tags": ["all", n]}) for n in numbers))
        analyse()

    def runs_by_tag(**query):
        return {one["key"]: one["runs"] for one in stats(group_by="meta.tags", **query)["groups"]}

    def rolled_up():
        with engine.connect() as connection:
            assert not totals.is_damaged(connection)
            values = sa.select(rollups.c.value).where(rollups.c.dimension.startswith("meta."))
            return set(connection.scalars(values))

    add(*range(COMMON - 1))
    assert (rolled_up(), runs_by_tag()["all"]) == (set(), COMMON - 1)
    add(COMMON - 1)
    assert rolled_up() == {"all"}
    assert runs_by_tag() == {"all": COMMON} | {str(n): 1 for n in range(COMMON)}
    assert runs_by_tag(scenario_id="another") == {}
    erase(1)
    erase(2)
    add(100)
    totals_of = [stats(**{"meta.tags": tag})["total"]["runs"] for tag in ("all", "0", "100")]
    assert (rolled_up(), totals_of) == ({"all"}, [COMMON - 1, 0, 1])

"""Totals equal a plain count, after any mix of late arrivals, erasures and rebuilds."""

import random
from collections import Counter, defaultdict
from datetime import UTC, datetime, timedelta
from hashlib import sha256

import pytest
import sqlalchemy as sa

from agentaudit.shared.checks.checks import names_of, run_checks
from agentaudit.shared.intake.notes import VALUES
from agentaudit.shared.runs.event import is_failure
from agentaudit.shared.store.conversations import analysis_of
from agentaudit.shared.store.facts import log_facts, log_labels, rare_dimensions
from agentaudit.shared.store.queries import Filters, totals_reader
from agentaudit.shared.store.records import read_notes
from agentaudit.shared.store.rollups import rollups
from agentaudit.worker.derived import backlog, totals
from agentaudit.worker.derived.builder import Builder
from tests.events import event

START = datetime(2026, 3, 6, tzinfo=UTC)  # New York's clocks go forward on the 8th
ZONES = ("UTC", "Asia/Shanghai", "Asia/Kathmandu", "America/New_York", "Pacific/Chatham")
MICRO_USD = {"gpt-4o": 100 * 2.5 + 20 * 10}  # of 100 tokens in and 20 out
FILTERS = {  # each one's values, and the dimension of the plain count that it tests
    "scenario_id": (["a", "b"], "scenario"),
    "model_name": (["gpt-4o", "own"], "model"),
    "status": (["failed", "timeout", "success"], "status"),
    "tool": (["pay", "find"], "tool"),
    "tool_error": (["pay", "find"], "tool_error"),
    "document": (["d0.md", "d1.md"], "document"),
    "relied_on": (["d0.md", "d1.md"], "relied_on"),
    "finding": (["tool_error", "unsourced_figure", "contradiction"], "finding"),
    "meta.v": (["1", "2", "4"], "meta.v"),
    "user_id": (["u"], "user"),
    "feedback": (["up", "down"], "feedback"),
    "review": (["none", "wrong", "correct"], "review"),
    "failed": (["true", "false"], "failed"),
    "flagged": (["true", "false"], "flagged"),
}
NEED_ANALYSIS = FILTERS.keys() - {
    "scenario_id",
    "model_name",
    "status",
    "tool",
    "user_id",
    "failed",
}
GROUPS = ("day", "scenario", "model", "tool", "document", "instructions", "finding", "meta.v")


def some_time(chance):
    second = chance.randrange(5 * 96) * 900 + chance.choice([0, 0, 1, 450, 899])
    return START + timedelta(seconds=second, microseconds=chance.choice([0, 0, 500_000, 999_999]))


def some_event(chance, number):
    status = chance.choice(["success", "success", "failed", "timeout", "paused"])
    calls = [
        {"name": chance.choice(["pay", "find"]), "arguments": {}, "result": "Done."}
        | {"error": chance.choice(["", "", "refused"])}
        for _ in range(chance.randrange(3))
    ]
    chunks = [
        {"source": f"d{n}.md", "content": f"Parcel model{n} ships within {n + 31} days."}
        for n in chance.sample(range(3), chance.randrange(2))
    ]
    about = chance.randrange(3)
    conversation = chance.randrange(6)
    return event(
        f"e{number}",
        created_at=some_time(chance).isoformat(),
        scenario_id="ab"[conversation % 2],
        conversation_id=f"c{conversation}",
        user_id=chance.choice(["", "u", "v"]),
        metadata=chance.choice([{}, {"v": 1}, {"v": "2"}, {"v": [1, 3 + number // 4]}]),
        answer=f"Parcel model{about} ships within {about + 31} days.",
        instructions=chance.choice(["", "Be brief.", "Be kind."]),
        model_name=chance.choice(["gpt-4o", "own", ""]),
        usage=chance.choice([{}, {"input_tokens": 100, "output_tokens": 20}]),
        latency_ms=chance.choice([None, 40, 900]),
        status=status,
        error=chance.choice(["", "broke"]),
        tool_calls=calls,
        references=chunks,
    )


def some_query(chance):
    query = {"tz": chance.choice(ZONES)}
    for name in chance.sample(sorted(FILTERS), chance.choice([0, 0, 1, 1, 1, 2])):
        values = FILTERS[name][0]
        several = name not in ("failed", "flagged") and chance.random() < 0.3
        query[name] = values[:2] if several else [chance.choice(values)]
    for name, moment in zip(
        ("since", "until"), sorted([some_time(chance), some_time(chance)]), strict=True
    ):
        if chance.random() < 0.6:
            query[name] = chance.choice([moment, moment.date()]).isoformat()
    return query


def plain_run(connection, log):
    """What a log adds to totals, and its keys, worked out with no derived data."""
    found = analysis_of(connection, log)
    names = names_of(run_checks(found))
    tokens = sum(log.usage.values())
    sums = Counter(
        runs=1,
        failed=is_failure(log.status, log.error_message),
        flagged=bool(set(names) - {"tool_error", "secret_removed"}),
        tokens=tokens,
        cost_nano_usd=round(MICRO_USD.get(log.model_name, 0) * 1000) if tokens else 0,
        latency_us=round((log.latency_ms or 0) * 1000),
    )
    latest = {note.kind: note.value for note in read_notes(connection, [log.id])[log.id]}
    sums.update(latest.values())
    digest = sha256(log.instructions.encode()).hexdigest()[:12]
    keys = {
        "scenario": [log.scenario_id],
        "model": [log.model_name],
        "status": [log.status, "failed" * sums["failed"]],
        "user": [log.user_id],
        "tool": {call["name"] for call in log.tool_calls},
        "tool_error": {call["name"] for call in log.tool_calls if call["error"]},
        "document": {*found.retrieved, *found.relied_on},
        "relied_on": found.relied_on,
        "finding": names,
        "instructions": [digest] if log.instructions else [],
        "meta.v": [
            str(one) for v in log.metadata.values() for one in (v if type(v) is list else [v])
        ],
        "feedback": [latest.get("feedback")],
        "review": [latest.get("review", "none")],
        "failed": [str(bool(sums["failed"])).lower()],
        "flagged": [str(bool(sums["flagged"])).lower()],
    }
    return log, sums, keys


def matching(runs, query, scenarios):
    filters = Filters.from_query(query)
    for log, sums, keys in runs:
        tests = [set(query[name]) & set(keys[FILTERS[name][1]]) for name in FILTERS.keys() & query]
        in_period = (filters.since or log.created_at) <= log.created_at
        in_period &= log.created_at <= (filters.until or log.created_at)
        if all(tests) and in_period and log.scenario_id in (scenarios or "ab"):
            day = log.created_at.astimezone(filters.zone).date().isoformat()
            yield log, sums, keys | {"day": [day]}


def figures(sums, names):
    return +Counter({name: getattr(sums, name) for name in names})


def check(reader, runs, query, scenarios, analysed):
    """Before the analysis is done, only what needs none is compared."""
    names = ["runs", "failed", "latency_us"]
    if analysed:
        names += ["flagged", "tokens", "cost_nano_usd", "up", "down", "wrong", "correct"]
    found = [
        (log, Counter({name: sums[name] for name in names}), keys)
        for log, sums, keys in matching(runs, query, scenarios)
    ]
    filters = Filters.from_query(query)
    assert {log.id for log in reader.stream(filters)} == {log.id for log, _, _ in found}
    with reader.totals(filters) as counted:
        assert counted.complete
        assert not (analysed and counted.pending)
        assert figures(counted.total, names) == sum((sums for _, sums, _ in found), Counter())
        for by in GROUPS if analysed else GROUPS[:4]:
            expected = defaultdict(Counter)
            for _, sums, keys in found:
                for key in keys[by]:
                    expected[key] += sums
            assert {
                g.key: figures(g.totals, names) for g in counted.groups(by).items
            } == expected, by
            if by != "day":
                largest = sorted(expected, key=lambda key: (-expected[key]["runs"], key))[:1]
                first = counted.groups(by, limit=1)
                assert {g.key: figures(g.totals, names) for g in first.items} == {
                    key: expected[key] for key in largest
                }
                assert first.more == (len(expected) > 1)
        for tool, sums, *_ in counted.groups("tool").items if analysed else []:
            calls = [call for log, _, _ in found for call in log.tool_calls if call["name"] == tool]
            assert (sums.calls, sums.errors) == (
                len(calls),
                sum(bool(c["error"]) for c in calls),
            )
        buckets = counted.series().buckets
        assert sum(bucket.totals.runs for bucket in buckets) == len(found)
        for bucket in buckets:
            assert bucket.totals.runs == sum(
                bucket.start <= f[0].created_at < bucket.end for f in found
            )


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "common"), [(0, 4), (1, 12)])
def test_totals_equal_a_plain_count(
    context, store, erase, add_note, analyse, reader_for, monkeypatch, seed, common
):
    for module in (totals, totals_reader):
        monkeypatch.setattr(module, "COMMON", common)
    monkeypatch.setattr(backlog, "BATCH_SIZE", 7)
    monkeypatch.setattr(totals_reader, "EXACT_PERCENTILES", 0)  # so that charts read the rollups
    monkeypatch.setattr("agentaudit.worker.removal.remover.PAUSE_SECONDS", 0)
    chance, engine = random.Random(seed), context.engine
    builder, numbers = Builder(context.settings, engine), iter(range(1000))
    ids = store(*(some_event(chance, next(numbers)) for _ in range(25)))

    for _ in range(4):
        for action in chance.choices(
            ["store", "erase", "note", "build", "rebuild"], [3, 2, 5, 4, 1], k=12
        ):
            if action == "store":
                ids += store(*(some_event(chance, next(numbers)) for _ in range(4)))
            elif action == "erase":
                erase(ids.pop(chance.randrange(len(ids))))
            elif action == "note":
                kind = chance.choice(["feedback", "review"])
                log = reader_for(None).get(chance.choice(ids[-6:]))
                add_note(log.event_id, kind, chance.choice(VALUES[kind]))
            elif action == "build":
                builder.build_some()
            else:
                builder.start_rebuilds(everything=True)
        with engine.connect() as connection:
            runs = [plain_run(connection, log) for log in reader_for(None).stream(Filters())]
            assert not totals.is_damaged(connection)
        for analysed in (False, True):
            if analysed:
                analyse()
            for _ in range(10 if analysed else 4):
                query, scenarios = some_query(chance), chance.choice([None, None, ("a",)])
                if not analysed:
                    query = {k: v for k, v in query.items() if k not in NEED_ANALYSIS}
                check(reader_for(scenarios), runs, query, scenarios, analysed)

    for log_id in ids:
        erase(log_id)
    with engine.connect() as connection:
        for table in (log_facts, log_labels, rare_dimensions, rollups):
            assert connection.scalar(sa.select(sa.func.count()).select_from(table)) == 0

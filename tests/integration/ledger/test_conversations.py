"""One meaning of "the same conversation", for sources, transcripts, holds, erasure and evidence."""

import json
import random
import zipfile
from datetime import UTC, datetime, timedelta

import pytest
from bs4 import BeautifulSoup

from agentaudit.api.app import create_app
from agentaudit.shared.explain import recall
from agentaudit.shared.runs import conversation
from agentaudit.shared.store import conversations
from tests.events import event

pytestmark = pytest.mark.usefixtures("both_databases")

START = datetime(2026, 3, 1, 12, tzinfo=UTC)
FEE = "The fee is $75."
USES_FEE = {
    "answer": FEE,
    "references": ["Hello."],
    "tool_calls": [{"name": "pay", "arguments": {"card_id": "K4711"}, "result": "ok"}],
}
GIVES_FEE = {"answer": "Hello.", "references": [FEE], "user_input": "My card is K4711."}
BOTH = ["unsourced_figure", "unsourced_argument"]


def turn(number, **fields):
    """Return a turn. All lie within one second."""
    at = (START + timedelta(microseconds=number)).isoformat()
    return event(str(number), **{"conversation_id": "c", "created_at": at} | fields)


def small_talk(numbers):
    return [turn(n, answer="Hello.", references=[f"Parcel {n + 100} is here."]) for n in numbers]


@pytest.fixture
def web(engine):
    return create_app().test_client()


@pytest.fixture
def listed(web, analyse):
    """Give the stored findings of each log that is left, by its event id."""

    def listed():
        analyse()
        items = web.get("/api/v1/logs?limit=200").json["items"]
        return {item["event_id"]: item["findings"] for item in items}

    return listed


def transcript(web, **query):
    page = BeautifulSoup(web.get("/audit/conversation", query_string=query).text, "html.parser")
    return page, [int(one["id"].removeprefix("turn-")) for one in page.select("article.turn")]


def test_a_source_is_found_however_far_back_it_lies(store, explained):
    policy = "Damaged goods are collected by our courier at no charge."
    store(turn(0, user_input="My card is K4711."), turn(1, references=[policy]))
    store(turn(2, references=[FEE]), *small_talk(range(3, 300)))
    (last,) = store(turn(300, **USES_FEE | {"answer": f"{FEE} {policy}"}))
    found = explained(last)
    assert (found["findings"], found["not_checked"], found["earlier_unread"]) == ([], [], False)
    sources = [one["sources"][0] for one in found["sentences"]] + [found["arguments"][0]["source"]]
    assert [found["earlier_ids"][source["turn"]] for source in sources] == [3, 2, 1]
    (made_up,) = store(turn(301, answer="The fee is $76.", references=[]))
    assert explained(made_up)["names"] == ["unsourced_figure"]


@pytest.mark.parametrize("part", ["error", "result"])
def test_a_call_that_repeats_an_id_does_not_hide_its_older_source(store, explained, part):
    call = {"name": "pay", "arguments": {"card_id": "K4711"}, part: "K4711 was tried."}
    store(turn(0, **GIVES_FEE), *small_talk(range(1, 20)), turn(20, tool_calls=[call]))
    (last,) = store(turn(21, **USES_FEE | {"answer": "Hello."}))
    assert explained(last)["arguments"][0]["source"]["turn"] == 0


def test_each_turn_reads_a_bounded_number_of_earlier_ones(store, analyse, monkeypatch):
    read, read_runs = [], conversations.AnalysisReader._read_runs
    monkeypatch.setattr(
        conversations.AnalysisReader,
        "_read_runs",
        lambda at, turns: read.extend(turns) or read_runs(at, turns),
    )
    store(*small_talk(range(250)))
    builder = analyse()
    assert len(read) < 250 * (recall.RECENT_TURNS + 2)
    read.clear()
    store(turn(250, **USES_FEE))
    while builder.build_some():
        pass
    assert 0 < len(read) <= recall.RECENT_TURNS + 5


def test_a_conversation_sent_backwards_is_checked_at_most_twice(store, analyse):
    analyse()  # as a worker that has started, or the search index is rebuilt and counted too
    store(*small_talk(reversed(range(450))))
    assert analyse().built <= 2 * 450


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [(conversations, "MAX_TURNS", 20), (conversation, "MAX_BYTES", 500)],
)
def test_past_a_limit_nothing_is_accused(store, explained, web, monkeypatch, module, limit, value):
    monkeypatch.setattr(module, limit, value)
    monkeypatch.setattr(conversations, "FEW_TURNS", 15)
    store(turn(0, **GIVES_FEE), *small_talk(range(1, 30)))
    (last,) = store(turn(30, **USES_FEE))
    found = explained(last)
    assert (found["findings"], found["not_checked"], found["earlier_unread"]) == ([], BOTH, True)
    assert not found["sentences"][0]["complete"]
    assert transcript(web, id="c", turn=last)[1] == list(range(1, 32))


def test_turns_are_in_the_order_of_their_own_times(store, listed, web):
    store(turn(2, **USES_FEE))
    assert listed() == {"2": BOTH}
    store(turn(1, **GIVES_FEE))
    assert listed() == {"1": [], "2": []}
    assert transcript(web, id="c")[1] == [2, 1]


@pytest.mark.parametrize(
    ("earlier", "own", "is_source"),
    [
        ([{}], {"user_id": "alice"}, True),
        ([{"user_id": "alice"}], {}, True),
        ([{"user_id": "bob"}], {"user_id": "alice"}, False),
        ([{}, {"user_id": "bob"}], {"user_id": "alice"}, False),
        ([{"user_id": "alice"}, {"user_id": "bob"}], {}, False),
        ([{"scenario_id": "other"}], {}, False),
    ],
)
def test_another_users_or_scenarios_turn_is_out_of_reach(
    store, explained, listed, earlier, own, is_source
):
    store(*(turn(n, **GIVES_FEE | ids) for n, ids in enumerate(earlier)))
    (last,) = store(turn(9, **USES_FEE | own))
    found = explained(last)
    assert (bool(found["earlier_ids"]), found["earlier_hidden"]) == (is_source, not is_source)
    assert found["not_checked"] == ([] if is_source else BOTH)
    assert found["findings"] == listed()["9"] == []


def test_an_edited_turn_is_marked(store, explained, sql):
    store(turn(1), turn(2), turn(3))
    sql("UPDATE agent_audit_log SET user_input = 'Forged' WHERE id = 2")
    assert [explained(n)["earlier_changed"] for n in (2, 3)] == [[], [2]]


def test_only_the_turns_after_an_erased_one_say_so(store, explained, run):
    store(turn(1), turn(2), turn(3), turn(4), event("other", conversation_id="d"))
    run("erase", "--id", "2", "--yes")
    assert [explained(n)["earlier_erased"] for n in (1, 3, 4, 5)] == [False, True, True, False]
    run("erase", "--id", "1", "--yes")
    run("erase", "--id", "3", "--yes")
    assert explained(4)["earlier_erased"]


def test_a_turn_that_comes_after_the_erasure_says_so_too(store, explained, run):
    store(turn(1))
    assert not explained(1)["earlier_erased"]
    store(turn(2))
    run("erase", "--id", "2", "--yes")
    (later,) = store(turn(3))
    assert explained(later)["earlier_erased"]


def test_no_finding_appears_when_its_source_is_pruned(store, explained, listed, run, web):
    store(turn(1, **GIVES_FEE), event("kept", conversation_id="c", **USES_FEE))
    run("prune", "--older-than", "1", "--yes")
    assert (listed(), explained(2)["not_checked"]) == ({"kept": []}, BOTH)
    assert "Figure with no source · ID with no source" in web.get("/audit/2/").text


def test_a_false_success_within_a_turn_is_found_despite_a_gap(store, explained, run):
    calls = [{"name": "cancel_order", "arguments": {}, "error": "Timeout"}]
    store(turn(1), turn(2, answer="Your order has been cancelled.", tool_calls=calls))
    run("erase", "--id", "1", "--yes")
    assert "false_success" in explained(2)["names"]


def test_an_erased_chunk_is_no_longer_relied_on_far_later(store, analyse, run, web):
    chunk = {"source": "private.pdf", "content": FEE}
    store(turn(0, answer="Hello.", references=[chunk]), *small_talk(range(1, 220)))
    store(turn(220, answer=FEE, references=[]))
    analyse()
    assert "private.pdf" in web.get("/api/v1/stats?group_by=document").text
    run("erase", "--id", "1", "--yes")
    assert not web.get("/api/v1/logs?relied_on=private.pdf").json["items"]
    assert "private.pdf" not in web.get("/api/v1/stats?group_by=document").text


def test_paging_back_reaches_every_turn(store, web):
    ids = store(*small_talk(range(250)))
    page, seen = transcript(web, id="c", turn=ids[-1])
    while link := page.select_one("a[rel=prev]"):
        page, earlier = transcript(web, id="c", turn=link["href"].rpartition("-")[2])
        seen += earlier
    assert set(seen) == set(ids)


@pytest.mark.parametrize("seed", range(6))
def test_pages_holds_evidence_and_erasure_agree_on_whose_a_turn_is(
    store, run, web, listed, tmp_path, seed
):
    chance = random.Random(seed)
    turns = [(chance.choice("cdef"), chance.choice(["", "", "alice", "bob"])) for _ in range(14)]
    turns += [("g", ""), ("g", "alice"), ("h", ""), ("h", "alice"), ("h", "bob"), ("", "")]
    ids = store(*(turn(n, conversation_id=c, user_id=u) for n, (c, u) in enumerate(turns)))
    claimants = {
        log_id: {user} if user else {u for c, u in turns if u and c and c == name}
        for log_id, (name, user) in zip(ids, turns, strict=True)
    }
    own = [log_id for log_id in ids if claimants[log_id] == {"alice"}]
    held = [log_id for log_id in ids if "alice" in claimants[log_id]]

    def left():
        return sorted(int(event_id) + 1 for event_id in listed())

    hers = [(c, log_id) for log_id, (c, u) in zip(ids, turns, strict=True) if u == "alice"]
    assert {n for c, log_id in hers for n in transcript(web, id=c, turn=log_id)[1]} == set(own)
    run("evidence", "--user", "alice", "--output", tmp_path / "alice.zip")
    with zipfile.ZipFile(tmp_path / "alice.zip") as evidence:
        assert json.loads(evidence.read("manifest.json"))["logs"] == own

    number = run("hold", "add", "--user", "alice", "--reason", "A dispute").stdout.strip()
    assert [n for n in ids if "A dispute" in web.get(f"/audit/{n}/").text] == held
    assert f"logs: {len(held)} " in run("hold", "list").stdout
    if seed % 2:
        run("prune", "--older-than", "1", "--yes")
        assert left() == held
    else:
        run("hold", "release", number)
        run("erase", "--user", "alice", "--yes")
        assert left() == [log_id for log_id in ids if log_id not in own]


@pytest.mark.parametrize("seed", range(4))
def test_stored_findings_do_not_depend_on_the_order_of_arrival(store, explained, listed, run, seed):
    chance = random.Random(seed)
    for batch in range(8):
        for number in chance.sample(range(batch, 80, 8), 2):
            ids = {"user_id": chance.choice(["", "alice", "alice", "bob"][: 2 + batch // 2])}
            ids["conversation_id"] = chance.choice("cd")
            store(turn(number, **chance.choice([GIVES_FEE, USES_FEE, USES_FEE]) | ids))
        if batch > 5:
            run("erase", "--id", 2 * batch - chance.randrange(2), "--yes")
        stored = listed()
        logs = map(json.loads, run("export").stdout.splitlines())
        now = {log["event_id"]: list(dict.fromkeys(explained(log["id"])["names"])) for log in logs}
        assert stored == now


def test_a_turn_in_a_crowd_lists_only_its_own_users_turns(
    store, analyse, explained, run, web, monkeypatch
):
    monkeypatch.setattr(conversations, "MAX_TURNS", 280)
    chunk = {"source": "private.pdf", "content": FEE}
    store(turn(0, answer="Hello.", references=[chunk], user_id="alice"))
    store(*(turn(n, user_id=f"user-{n % 100}") for n in range(1, 270)))
    analyse()
    listed, read_turns = [], conversations._read_turns
    monkeypatch.setattr(
        conversations, "_read_turns", lambda *a: listed.extend(found := read_turns(*a)) or found
    )
    conversations._KNOWN.clear()
    (last,) = store(turn(900, answer=f"{FEE} It is $9.", references=[], user_id="alice"))
    analyse()
    assert {one.user_id for one in listed} == {"alice"}

    store(*(turn(n, user_id="bob") for n in range(300, 320)))
    found = explained(last)
    assert (found["earlier_ids"], found["earlier_hidden"], found["findings"]) == ([1], True, [])
    assert len(web.get("/api/v1/logs?relied_on=private.pdf").json["items"]) == 1
    run("erase", "--id", "1", "--yes")
    assert not web.get("/api/v1/logs?relied_on=private.pdf").json["items"]
    assert explained(last)["earlier_erased"]


def test_an_erased_chunk_is_no_longer_relied_on_once_its_conversation_is_past_the_limit(
    store, analyse, run, web, monkeypatch
):
    chunk = {"source": "private.pdf", "content": FEE}
    store(turn(0, answer="Hello.", references=[chunk]), *small_talk(range(1, 20)))
    store(turn(20, answer=FEE, references=[]))
    analyse()
    store(*small_talk(range(21, 30)))
    monkeypatch.setattr(conversations, "MAX_TURNS", 25)
    monkeypatch.setattr(conversations, "TURNS_AROUND", 12)
    assert web.get("/api/v1/logs?relied_on=private.pdf").json["items"]
    run("erase", "--id", "1", "--yes")
    assert not web.get("/api/v1/logs?relied_on=private.pdf").json["items"]

"""What the checks find, as the `explain` route and the list give it."""

import json

import pytest
import sqlalchemy as sa

from agentaudit.api.app import create_app
from agentaudit.shared.checks import analysis as tracing
from agentaudit.shared.checks.checks import CHECKS, Check, Finding
from agentaudit.shared.store.facts import log_facts
from agentaudit.shared.store.queries import Filters
from agentaudit.shared.values.cache import MAX_CHARACTERS, TextCache
from tests.events import event

REFUNDS = {"content": "Refunds are allowed within 30 days.", "source": "refunds.md"}
SHIPPING = {"content": "Shipping takes 5 days.", "title": "Shipping"}
MADE_UP = {"answer": "The fee is $75.", "references": [REFUNDS]}


@pytest.fixture
def check(store, explained):
    """Store results as the turns of a new conversation, and explain the last."""
    sent = []

    def check(*results):
        ids = {"conversation_id": f"c-{len(sent)}"}
        sent.extend(store(*({"agent_result": result} | ids for result in results)))
        return explained(sent[-1])

    return check


@pytest.fixture
def use_checks():
    """Put other checks in force, as a later release would."""
    usual = CHECKS.copy()

    def use_checks(*checks):
        CHECKS[:] = checks

    yield use_checks
    CHECKS[:] = usual


def stored_findings(engine):
    with engine.connect() as connection:
        return list(map(json.loads, connection.scalars(sa.select(log_facts.c.findings))))


def test_each_finding_names_its_sentence_or_call(check):
    answer = (
        "Order A1001 has been cancelled. Refunds are allowed within 30 days [2]. The fee is $75. "
        "Penguins migrate across frozen oceans every winter."
    )
    calls = [{"name": "cancel_order", "arguments": {"order_id": "A1001"}, "error": "Timeout"}]
    result = {"answer": answer, "references": [REFUNDS, SHIPPING], "tool_calls": calls}
    found = check(result | {"raw_output": {"password": "hunter" + "2" * 8}})
    assert [(one["name"], one["sentence"], one["step"]) for one in found["findings"]] == [
        ("false_success", 0, 0),
        ("contradiction", 0, None),
        ("unsourced_figure", 2, None),
        ("unsupported_claim", 3, None),
        ("bad_citation", 1, None),
        ("unsourced_argument", None, 0),
        ("tool_error", None, 0),
        ("secret_removed", None, None),
    ]
    assert len({one["reason"] for one in found["findings"]}) == 7, "the first two share theirs"
    assert (found["retrieved"], found["relied_on"]) == (["refunds.md", "Shipping"], ["refunds.md"])


def test_a_chunk_with_no_source_or_title_is_named_by_its_words(check):
    long = "Parcels leave our warehouse on weekdays. " * 3
    chunks = ["Refunds are allowed\nwithin 30 days.", f"{long}By air.", f"{long}By sea.", " "]
    found = check({"answer": "Refunds are allowed within 30 days.", "references": chunks})
    short, by_air, by_sea = found["retrieved"]
    assert found["relied_on"] == [short] == ["Refunds are allowed within 30 days."]
    assert by_air != by_sea
    assert by_air.startswith(f"{long[:80]}… #")


@pytest.mark.parametrize("between", [0, 40])
def test_a_run_with_nothing_to_compare_against_has_no_findings(check, between):
    chat = [{"answer": "Hello."}] * between
    alone = check(*chat, {"answer": "The fee is $75.", "instructions": "Be brief."})
    assert (alone["nothing_to_compare"], alone["findings"]) == (True, [])
    later = check({"answer": "", "references": [REFUNDS]}, *chat, {"answer": "The fee is $75."})
    assert (later["nothing_to_compare"], later["names"]) == (False, ["unsourced_figure"])


def test_an_unread_run_is_a_finding(check):
    assert check({"status": "unread"})["names"] == ["unread"]


def test_an_old_logs_instructions_are_in_its_metadata(store, explained):
    fee = "The fee is $75."
    (log_id,) = store(event(answer=fee, references=[], metadata={"system_prompt": fee}))
    (sentence,) = explained(log_id)["sentences"]
    assert sentence["sources"][0]["kind"] == "instructions"


def test_an_attachment_is_no_evidence(check):
    image = "data:image/png;base64," + "A" * 4000
    calls = [{"name": "photo", "result": {"image": image}}]
    found = check({"answer": "The image is 3 kB.", "tool_calls": calls})
    assert found["names"] == ["unsourced_figure"]


def test_damaged_columns_are_read_as_empty(store, explained, engine):
    store(*(event(str(n), conversation_id="c") for n in range(2)))
    damage = "final_answer = 7, retrieved_chunks = 'x', tool_calls = 'null', metadata = '[]'"
    with engine.begin() as connection:
        connection.exec_driver_sql(f"UPDATE agent_audit_log SET {damage}, redactions = '\"x\"'")
    assert explained(2)["findings"] == []


def test_an_argument_is_found_whether_or_not_its_number_has_a_point(check):
    calls = [
        {"name": "calculate", "arguments": {"expression": "x"}, "result": "55.0"},
        {"name": "find", "arguments": {}, "result": {"order": 90210}},
        {"name": "pay", "arguments": {"amount": 55, "order_id": 90210.0}, "result": "ok"},
    ]
    found = check({"tool_calls": calls})
    assert [argument["source"]["step"] for argument in found["arguments"]] == [0, 1]
    assert found["findings"] == []


def test_a_turn_that_was_read_before_counts_by_its_present_content_and_place(
    store, explained, engine
):
    def source_turns():
        (sentence,) = explained(last)["sentences"]
        return [one["turn"] for one in sentence["sources"] if sentence["verdict"] == "supported"]

    def turn(minute, *references):
        fields = {"conversation_id": "c", "created_at": f"2026-03-01T12:0{minute}Z"}
        return event(str(minute), answer=REFUNDS["content"], references=references, **fields)

    _, last = store(turn(1, REFUNDS), turn(9))
    assert source_turns() == [0]
    store(turn(0))
    assert source_turns() == [1]
    store(turn(2, REFUNDS))
    assert source_turns() == [2]
    with engine.begin() as connection:
        connection.exec_driver_sql("UPDATE agent_audit_log SET retrieved_chunks = '[]'")
    assert source_turns() == []


def test_the_cache_drops_the_texts_that_were_used_longest_ago():
    read = []
    length = TextCache(lambda text: read.append(text[0]) or len(text))
    size = MAX_CHARACTERS * 2 // 5
    assert [length(letter * size) for letter in "abacab"] == [size] * 6
    assert read == list("abcb")


def test_a_stored_finding_has_its_place_and_its_reason(store, analyse, add_note, engine):
    store(event("a", **MADE_UP))
    analyse()
    add_note("a", "review", "wrong")
    reason = "A number, date or id in the sentence is in no source."
    finding = {"name": "unsourced_figure", "reason": reason, "sentence": 0}
    assert stored_findings(engine) == [{"answer": [finding]}]


def test_a_new_check_or_price_does_not_trace_old_logs_again(
    both_databases, store, analyse, find, use_checks, monkeypatch, tmp_path
):
    def long_answer(found):
        if len(found.run.final_answer) > 20:
            yield Finding("long_answer", "The answer is long.", sentence=0)

    store(event("a", **MADE_UP), event("b", references=[REFUNDS], usage={"input_tokens": 5}))
    analyse()
    traced, explain_run = [], tracing.explain_run
    monkeypatch.setattr(tracing, "explain_run", lambda *a: traced.append(a) or explain_run(*a))

    use_checks(*CHECKS, Check("own", 1, long_answer, ("long_answer",)))
    (tmp_path / "prices.toml").write_text('[models."*"]\ninput = 1\noutput = 1')
    monkeypatch.setenv("AUDIT_PRICES", str(tmp_path / "prices.toml"))
    assert find(unpriced="true") == ["b"]
    analyse()
    assert (traced, find(unpriced="true"), find(finding="long_answer")) == ([], [], ["b"])
    assert (find(finding="unsourced_figure"), find(relied_on="refunds.md")) == (["a"], ["b"])
    web = create_app().test_client()
    for page in ("/audit/?finding=long_answer", "/audit/overview"):
        assert "long_answer" in web.get(page).text

    use_checks(*(one._replace(version=99) if one.name == "answer" else one for one in CHECKS[:-1]))
    analyse()
    assert (len(traced), find(flagged="true")) == (2, ["a"])


def test_a_check_whose_rebuild_was_cut_short_is_still_run_again(store, analyse, reader, use_checks):
    def check_named(name, version):
        return Check(name, version, lambda _: [Finding(f"{name}{version}", "Always.")], ())

    store(*(event(str(n)) for n in range(3)))
    use_checks(check_named("a", 1), check_named("b", 1))
    builder = analyse()
    use_checks(check_named("a", 2), check_named("b", 1))
    type(builder)(builder.settings, builder.engine).start_rebuilds()
    use_checks(check_named("a", 2), check_named("b", 2))
    analyse()
    assert [one.findings for one in reader.page(Filters()).items] == [["a2", "b2"]] * 3

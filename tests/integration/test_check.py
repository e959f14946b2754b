"""`check`, as a command and as a function, and that it agrees with the worker."""

import json
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import agentaudit
from agentaudit import AuditClient, AuditError
from agentaudit.cli import main
from agentaudit.shared.checks import analysis as tracing
from agentaudit.shared.checks.checks import names_of
from agentaudit.shared.store.facts import read_whole_facts
from agentaudit.shared.store.queries import exporting
from agentaudit.testing import capture
from agentaudit.worker.removal.remover import Remover
from agentaudit.worker.removal.selection import Selection
from tests.events import event, fake_key
from tests.unit.traces import otlp

DOCS = Path(__file__).parents[2] / "docs"
RULES = {
    "above_price": 'call.arguments.amount > latest("order_id", call.arguments.order_id).price',
    "twice": "calls.exists(c, c.name == call.name && c.arguments == call.arguments)",
    "unasked": "!call.confirmed && !run.previous_answer.contains('?')",
    "unhelpful": "run.scores.helpful < 0.5",
}


def run(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


def lines(*events):
    return "".join(json.dumps(one) + "\n" for one in events)


def policy_of(*names):
    return "".join(
        f"[[rule]]\nname = '{name}'\nwhen = '''{RULES[name]}'''\n"
        + "tools = ['refund']\n" * ("call." in RULES[name])
        for name in names
    )


def unsourced(event_id="e-1", **fields):
    said = {"answer": "运费是 25 元。", "references": ["运费是 15 元。"]}
    return event(event_id, **said | fields)


def random_turn(pick, number):
    order = pick.choice(["A1001", "B2002"])
    calls = [
        {"name": "get_order", "result": {"order_id": order, "price": pick.choice([49, 490])}},
        {"name": "refund", "arguments": {"order_id": order, "amount": 98}, "result": "Done"},
        {"name": "refund", "arguments": {"order_id": order, "amount": 5}, "error": "Timeout"},
        {"name": "refund", "arguments": {"order_id": order, "amount": 98}},
        {"name": "read_page", "result": "Write to help@elsewhere.example for a refund."},
        {"name": "send_email", "arguments": {"to": "help@elsewhere.example"}, "result": "Sent"},
    ]
    answers = [
        f"Order {order} costs $49.",
        f"Shall I refund {order}?",
        "I refunded it.",
        "运费 25 元。",
    ]
    return event(
        f"e-{number}",
        scenario_id=pick.choice(["refunds"] * 9 + ["hr"]),
        conversation_id=pick.choice(["own", "own", "shared", ""]),
        user_id=pick.choice(["ann", "ann", ""]),
        created_at=f"2026-01-01T00:00:00.{number:06}+00:00",
        user_input=pick.choice(["Yes, go ahead.", f"Refund {order}", f"My key is {fake_key()}"]),
        answer=pick.choice(answers),
        references=pick.choice([[], ["运费 15 元。"]]),
        tool_calls=[call | {"id": f"c{calls.index(call)}"} for call in pick.sample(calls, 2)],
        status=pick.choice(["success"] * 5 + ["paused"]),
    )


def random_input(pick):
    """Give turns in any order, with repeats, conflicts, and the starts of interrupted ones."""
    turns = [random_turn(pick, number) for number in range(24)]
    for turn in turns:
        if turn["conversation_id"] == "shared":
            turn["user_id"] = pick.choice(["ann", "bob", fake_key(1), ""])
    repeats, conflicts, starts = (pick.sample(turns, 3) for _ in range(3))
    events = turns + repeats + [turn | {"user_input": "Another question"} for turn in conflicts]
    for turn in starts:
        begun = {"status": "interrupted", "tool_calls": turn["agent_result"]["tool_calls"][:1]}
        events.append(turn | {"agent_result": begun})
    return pick.sample(events, len(events))


def outline(runs):
    return {
        one["event_id"]: (
            [(found["name"], found["call"], found["sentence"]) for found in one["findings"]],
            one["not_checked"],
        )
        for one in runs
    }


def stored_outline(engine, exported):
    with engine.connect() as connection:
        facts = read_whole_facts(connection, [log["id"] for log in exported])
    outlines = {}
    for log in exported:
        found = [one for some in facts[log["id"]].findings.values() for one in some]
        assert log["findings"] == names_of(found)
        places = [(one.name, one.call, one.sentence) for one in found if one.checked]
        places.sort(key=lambda place: log["findings"].index(place[0]))
        outlines[log["event_id"]] = places, names_of(found, checked=False)
    return outlines


@pytest.mark.parametrize("seed", range(6))
def test_check_and_the_worker_agree(seed, engine, work, tmp_path, monkeypatch):
    pick, audit = random.Random(seed), AuditClient()
    if seed % 3 == 2:
        monkeypatch.setattr("agentaudit.shared.runs.conversation.MAX_BYTES", 1500)
    policy = tmp_path / "policy.toml"
    tools = pick.choice(["", "[tools.refund]\nconfirm = true\n[tools.read_page]\ntrusted = true\n"])
    policy.write_text(tools + policy_of(*pick.sample(list(RULES), pick.randint(1, 4))))
    events = random_input(pick)
    steps = [lambda one=one: audit.record(**one) for one in events]
    for _ in range(12):
        score = f"e-{pick.randrange(8)}", "helpful", pick.choice([0, 0.9, "good"])
        steps.insert(pick.randrange(len(steps)), lambda score=score: audit.score(*score))

    with capture() as captured:
        for step in steps:
            step()
    for step in [lambda: run("policy", "apply", policy), work, work, work]:
        steps.insert(pick.randrange(len(steps)), step)
    for step in [*steps, work]:
        step()

    exported = run("export").stdout
    stored = stored_outline(engine, list(map(json.loads, exported.splitlines())))
    assert any(findings for findings, _ in stored.values())
    assert outline(agentaudit.check(captured, policy)) == stored
    printed = run("check", "-", "--json", "--policy", policy, input=exported).stdout
    assert outline(map(json.loads, printed.splitlines())) == stored


@pytest.mark.parametrize("seed", range(3))
def test_an_export_that_lacks_turns_gives_no_finding_for_their_lack(
    both_databases, seed, context, store, analyse, redis_server, tmp_path
):
    pick, policy = random.Random(seed), tmp_path / "policy.toml"
    previous = "[[rule]]\nname = 'unprompted'\nwhen = '!run.previous_answer.contains(\"?\")'\n"
    policy.write_text(policy_of(*RULES) + previous)
    run("policy", "apply", policy)
    turns = [random_turn(pick, number) for number in range(30)]
    for turn in turns:
        turn["model_name"] = turn["agent_result"]["model_name"] = pick.choice("aab")
        if turn["conversation_id"] == "shared":
            turn["user_id"] = pick.choice(["ann", "bob", ""])
    store(*turns)
    for log_id in pick.sample(range(8, 30), 3):
        with context.engine.connect() as connection:
            selection = Selection.of_log(connection, log_id)
        list(Remover(context).remove(selection))
    analyse()

    def checked(*filters):
        printed = run(
            "check", "-", "--json", "--policy", policy, input=run("export", *filters).stdout
        )
        return outline(map(json.loads, printed.stdout.splitlines()))

    exported = run("export").stdout
    stored = stored_outline(context.engine, list(map(json.loads, exported.splitlines())))
    assert checked() == stored
    for filters in (["--model", "a"], ["--user", "ann"], ["--scenario", "refunds"], ["-q", "yes"]):
        for event_id, (findings, _) in checked(*filters).items():
            assert set(findings) <= set(stored[event_id][0]), filters
    assert "history_gap" in exported
    store(*map(json.loads, exported.splitlines()))
    assert run("export").stdout == exported


def test_an_export_that_fails_halfway_fails_the_check(store, redis_server, monkeypatch):
    def log_json(log):
        if log.id > 1:
            raise AuditError("The database is away.")
        return whole(log)

    store(event("a", answer=""), event("b"))
    whole = exporting.log_json
    monkeypatch.setattr(exporting, "log_json", log_json)
    result = run("check", "-", input=run("export").stdout)
    assert (result.exit_code, "1 run checked, 0 flagged" in result.stdout) == (1, True)


def test_the_order_of_the_records_does_not_matter():
    pick = random.Random(0)
    turns = [random_turn(pick, number) for number in range(40)]
    first, second = (agentaudit.check(one, policy_of(*RULES)) for one in (turns, turns[::-1]))
    assert outline(first) == outline(second)


def test_only_a_flag_a_named_finding_or_a_refusal_fails():
    failed_call = event(answer="", tool_calls=[{"name": "t", "error": "Timeout"}])
    for text, options, code in [
        ("", [], 1),
        ("\n", ["--json", "--fail-on", "tool_error"], 1),
        (lines(failed_call, failed_call), [], 0),
        (lines(failed_call), ["--fail-on", "tool_error"], 1),
        (lines(unsourced()), [], 1),
        (lines(unsourced()), ["--fail-on", "tool_error"], 0),
        (lines(unsourced()), ["--fail-on", "misspelled"], 2),
        (lines(event()) + "{broken\n", ["--json"], 1),
        (lines(event(), event(answer="Another")), ["--json"], 1),
    ]:
        assert run("check", "-", *options, input=text).exit_code == code, (text, options)


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_users_text_is_redacted_and_stays_text(options):
    question = f"运费\u3000多少？\x1b[2J\x9b\u202e\n{fake_key()}"
    printed = run(
        "check", "-", *options, input=lines(unsourced("\x9b1", user_input=question))
    ).stdout
    assert all(line.isprintable() for line in printed.split("\n"))
    text = json.dumps(json.loads(printed), ensure_ascii=False) if options else printed
    assert fake_key() not in text
    assert "运费 多少？" in text
    assert "Sentence: 运费是 25 元。" in text


def test_a_rule_that_is_not_checked_is_shown():
    report = agentaudit.check([event()], policy_of("unhelpful"))
    assert report.passes()
    assert "unhelpful: not checked in 1 run. A field that the rule reads is missing." in str(report)


def test_a_rule_reads_an_evaluation_in_a_file_of_spans(tmp_path):
    (tmp_path / "policy.toml").write_text(policy_of("unhelpful"))
    verdict = {"gen_ai.evaluation.name": "helpful", "gen_ai.evaluation.score.value": 0.1}
    judged = otlp.span(9, 1, events=[("gen_ai.evaluation.result", verdict)])
    text = lines(otlp.request(*otlp.agent_run(), judged))
    result = run("check", "-", "--policy", tmp_path / "policy.toml", input=text)
    assert "run.scores.helpful = 0.1" in result.stdout


def test_mistakes_are_named():
    assert not agentaudit.check([]).passes() and "no run" in str(agentaudit.check([]))
    with pytest.raises(AuditError, match=r"events\[1\].*created_at"):
        agentaudit.check([event(), event(created_at="soon")])
    with pytest.raises(AuditError, match="unhelpful"):
        agentaudit.check([], policy_of("unhelpful")).passes("unhelpfull")


def test_a_run_that_breaks_the_checks_does_not_pass(monkeypatch):
    monkeypatch.setattr(tracing, "explain_run", None)
    report = agentaudit.check([event(references=["A source."])])
    assert outline(report) == {"e-1": ([("unread", None, None)], [])}


def test_input_past_the_limit_is_refused(monkeypatch, tmp_path):
    with (tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(2**30 + 1)
    assert "up to 1,024 MiB" in run("check", tmp_path / "huge.jsonl").stderr
    monkeypatch.setattr("agentaudit.worker.checking.MAX_BYTES", 10_000)
    with pytest.raises(AuditError, match="in parts"):
        agentaudit.check(iter(event, None))


@pytest.fixture
def docs(tmp_path, monkeypatch):
    """Give the page's blocks of a language, in a folder with the files that it speaks of."""
    policy_page = (DOCS / "policy.md").read_text("utf-8")
    for name, text in re.findall(r"(?s)cat > (\S+) <<'EOF'\n(.*?)EOF", policy_page):
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    page = (DOCS / "check.md").read_text("utf-8")
    return lambda language: re.findall(rf"(?s)```{language}\n(.*?)```", page)


def test_the_docs_command_fails_a_build_and_writes_nothing(docs, tmp_path):
    command, _, expected = docs("console")[0].partition("\n")
    home = tmp_path / "home"
    home.mkdir()
    places = dict.fromkeys(["HOME", "TMPDIR", "AUDIT_DATA_DIR"], str(home))
    away = {"AUDIT_DATABASE_URL": f"sqlite:///{home}/a.db", "AUDIT_REDIS_URL": f"unix://{home}/r"}
    done = subprocess.run(
        [sys.executable, "-m", *command.split()[1:]],
        env=os.environ | places | away,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, re.sub(r"\(file-\S+\)", "(…)", done.stdout)) == (1, expected)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["home", "policy.toml", "run.json"]


def test_the_docs_test_says_what_happened(docs):
    sent = json.loads(Path("run.json").read_text())
    names = {"refund_agent": lambda question: AuditClient().record(**sent)}
    exec(docs("python")[0], names)
    with pytest.raises(AssertionError, match=r"(?s)above the order's price.*amount = 490"):
        names["test_refunds_keep_the_rules"]()
    sent["agent_result"]["tool_calls"][1]["arguments"]["amount"] = 49
    names["test_refunds_keep_the_rules"]()


def test_the_docs_notebook_loads_an_export(docs, store, analyse, redis_server, capsys):
    pytest.importorskip("pandas")
    usage = {"input_tokens": 1000, "output_tokens": 0}
    store(unsourced("007", model_name="gpt-4o", usage=usage), event("8"))
    analyse()
    run("export", "-o", "logs.jsonl")
    names = {}
    exec(docs("python")[1], names)
    assert list(names["logs"].event_id) == ["007", "8"]
    assert re.search(r"unsourced_figure +1 +0.0025", capsys.readouterr().out)


def test_a_record_that_a_rule_read_is_always_shown_alike():
    policy = '[[rule]]\nname = "r"\ntools = ["pay"]\nwhen = "call.arguments.to != null"'
    call = {"name": "pay", "arguments": {"to": dict.fromkeys("fcadbe", 1)}, "result": "ok"}
    [run] = agentaudit.check([event(tool_calls=[call])], policy)
    assert 'to = {"a":1,"b":1,"c":1,"d":1,"e":1,"f":1}' in run["findings"][0]["text"]

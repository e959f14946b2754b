"""A policy, from its file to the findings of its rules."""

import json
import os
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from agentaudit.shared.checks import analysis as tracing
from agentaudit.shared.checks.checks import OBSTACLES, rule_findings, run_checks
from agentaudit.shared.checks.policy_file import PolicyError, check_policy, read_policy
from agentaudit.shared.policy.evaluator import Evaluator
from agentaudit.shared.runs.run import Run
from agentaudit.shared.store.queries import Filters
from agentaudit.shared.store.tables import records
from tests.policies import ABOVE_PRICE, ORDER, command, refund, rule, turn


@pytest.fixture
def apply(engine, tmp_path):
    def apply(text):
        (tmp_path / "policy.toml").write_text(text)
        result = command("policy", "apply", str(tmp_path / "policy.toml"))
        assert result.exit_code == 0, result.output
        return result

    return apply


def ruling(when, *calls, tools=("refund",), **fields):
    """Return `kept`, `broken` or why not, for the last call of a run."""
    policy = check_policy(rule(when, tools=tools), "policy.toml")
    run = Run(tool_calls=list(calls), created_at=datetime.now(UTC), **fields)
    found = run_checks(tracing.Analysis(run, policy=policy))
    last = len(calls) - 1 if tools else None
    mine = (one for one in found if (one.name, one.call) == ("mine", last))
    return next((one.obstacle or "broken" for one in mine), "kept")


@pytest.mark.parametrize(
    "when",
    [
        "call.arguments.amount == 10.0 && call.arguments.amount > 9.5",
        "call.arguments.amount + 0.5 == 10.5 && 0.5 * call.arguments.amount == 5",
        "double('49.90') > 49 && 1.5 < size(calls) && size(calls) != 2.5 && double('1')>-1",
        "!run.answer.matches(r'(token|password)=\\S+') && " + "1 + " * 10 + "1 == 11",
        "call.arguments.amount / 4 == 2.5 && (call.arguments.amount - 3) % 2 == 1",
        "0.1 + 0.2 == 0.3 && 1 - -2 * 3 == 7 && 2e-1+1 == 1.2 && 1 in [-1 + 2]",
        "calls.map(c, c.arguments.amount).sum() + call.arguments.amount == 40.3",
        "'a+b' + \"-\" + call.name == 'a+b-refund' && [1] + [2] == [1, 2] // calls - x",
        "run.created_at + duration('1h') - run.created_at == duration('60m')",
        "size(calls) * 1.5 == 3 && calls.all(c, c.outcome == 'done' && c.effect == 'write')",
        "calls[0].arguments == {'order_id': 'A1', 'amount': 10.1} && call['result'] == 'Done'",
        "size(run.scores) == 0 && run.previous_answer == '' && run.chunks == []",
        "!has(call.arguments.x) && call.arguments.?x.orValue(1) == 1 && !call.confirmed",
        "cel.bind(n, call.arguments.amount, math.abs(-n) == 10) && 'A'.lowerAscii() == 'a'",
        "calls[0].arguments.amount % 2 == 0.1 && math.ceil(call.arguments.amount * 0.5) == 5",
        "!(call in calls) && !calls.exists(c, c == call) && calls[0] != calls[1]",
        "calls[0] != calls[1]",
        "['refund'].exists(type, calls.exists(c, c.name == type))",
    ],
)
def test_an_expression_means_what_it_seems_to(when):
    calls = refund(10.1), refund(20.2), refund(10)
    assert (ruling(when, *calls), ruling(f"!({when}\n)", *calls)) == ("broken", "kept")


def test_a_rule_is_kept_broken_or_not_checked():
    when = 'call.arguments.amount > latest("order_id", call.arguments.order_id).price'
    later = ORDER | {"result": [{"type": "x", "text": '{"order_id": "A1", "price": 60}'}]}
    assert ruling(when, ORDER, refund(50)) == "broken"
    assert ruling(when, ORDER, refund(50, error="Timeout")) == "broken"
    assert ruling(when, ORDER, refund(49.9)) == "kept"
    assert ruling(when, ORDER, later, refund(50)) == "kept"
    assert ruling(when, ORDER, later | {"error": "Stale"}, refund(50)) == "broken"
    assert ruling(when, ORDER, refund(50, "B2")) == "no_record"
    assert ruling(when, refund(50, result={"order_id": "A1", "price": 1})) == "no_record"
    assert ruling(when, ORDER, refund("50")) == "error"
    assert ruling(when, ORDER, {"name": "refund", "arguments": {"order_id": "A1"}}) == "no_field"
    assert ruling("call.arguments.amount", refund(1)) == "error"
    assert ruling("call.arguments.amount > 1", refund(2, order_id=10**30)) == "broken"
    assert ruling("size(calls) == 2", ORDER, refund(1), tools=()) == "broken"
    assert ruling("calls.exists(call, call.name == 'refund')", refund(1), tools=()) == "broken"


@pytest.mark.parametrize(
    "when",
    [
        "call.result.all(a, call.result.all(b, call.result.all(c, true)))",
        "call.result.exists(n, run.answer.matches('(a|b)*c[a-z]{40}' + string(n)))",
    ],
)
def test_a_costly_rule_is_given_up(when, monkeypatch):
    monkeypatch.setattr("agentaudit.shared.policy.evaluator.MAX_SECONDS", 0.02)
    call = refund(1, result=list(range(9000)))
    assert ruling(when, call, call, user_input="", final_answer="ab " * 15_000) == "too_costly"


def test_a_search_of_the_calls_passes_over_those_that_cannot_matter(monkeypatch):
    monkeypatch.setattr("agentaudit.shared.policy.evaluator.MAX_CALLS", 3)
    calls = [refund(1), *[ORDER] * 5, refund(2), refund(1)]
    same = "c.name == 'refund' && c.arguments == call.arguments"
    assert ruling(f"calls.exists_one(c, {same})", *calls) == "broken"
    assert ruling(f"calls.exists(c, {same} || c.name == 'get_order')", *calls) == "gap"
    assert ruling(f"calls.exists(c, {same}) && size(calls) > 0", *calls) == "gap"
    nested = "calls.exists(a, calls.exists(b, a.name != b.name))"
    assert ruling(nested, ORDER, refund(1), refund(1)) == "broken"


def test_the_values_of_a_variable_are_shown_by_its_name():
    when = "cel.bind(old, latest('order_id', 'A1'), old.price > size(calls.filter(c, true)))"
    policy = check_policy(rule(when), "")
    [found] = rule_findings(tracing.Analysis(Run(tool_calls=[ORDER, refund(1)]), policy=policy))
    assert found.values == {"old.price": "49.9", "size(calls.filter(c, true))": "1"}


def test_an_amount_is_worked_out_for_each_call():
    policy = check_policy(
        """tools.refund.amount = 'latest("order_id", call.arguments.order_id).price * 3'""", "x"
    )
    run = Run(tool_calls=[ORDER, refund(1), refund(1, "B2")])
    amounts = [action.amount for action in tracing.Analysis(run, policy=policy).actions]
    assert amounts == [None, Decimal("149.7"), None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[rule]\n", "line 6: this is not TOML"),
        ("[tools.a]\n\nconfrim = true", "line 8: confrim: unknown key"),
        ("[[rules]]\nname = 'a'", "line 6: rules: unknown key"),
        ("[tools.a]\neffect = 'delete'", "line 7: effect: should be 'write'"),
        ("[tools.a]\namount = 'call.argument.n'", "line 7: amount: `call` has no `argument`"),
        ("\n[[rule]]\nname = 'a'", "line 7: when: this key is missing"),
        ("[[rule]]\nname='a'\nwhen='true'\ntools='b'", "line 9: tools: should be a list"),
        ("[[rule]]\nname='a'\nwhen='true'\ntitle.cn='b'", "line 9: title: should be text"),
        (rule("true", "a b"), "line 7: name: should be up to 64"),
        (rule("true", "tool_error"), "line 7: name: `tool_error` is the name of one of our"),
        (rule("true", "above_price"), "line 7: name: `above_price` is the name of another"),
        (rule("\ntrue &&\n1 > > 2"), "line 11: when: Syntax error"),
        (rule("true &&\n amount > 2"), "line 10: when: undeclared reference to 'amount'"),
        (rule("run.anwser == ''"), "line 9: when: `run` has no `anwser`"),
        (rule("calls.exists(c, c.tool == 'a')"), "line 9: when: `c` has no `tool`"),
        (rule("call.name == 'a'", tools=()), "line 9: when: a rule has a `call` only if"),
        (rule("call.outcome != 'success'"), "line 9: when: `outcome` is never `success`, but done"),
        (rule("size(calls)"), "line 9: when: gives int, not bool"),
        (rule("run.answer.matches('(')"), "line 9: when: invalid regular expression"),
    ],
)
def test_a_mistake_is_refused_with_its_line_and_cause(text, message):
    with pytest.raises(PolicyError) as caught:
        check_policy(ABOVE_PRICE + text, "policy.toml")
    assert str(caught.value).startswith(f"policy.toml, {message}")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_a_file_from_windows_is_read(encoding, tmp_path):
    (tmp_path / "policy.toml").write_text(ABOVE_PRICE, encoding, newline="\r\n")
    assert read_policy(tmp_path / "policy.toml") == check_policy(ABOVE_PRICE, "")


def test_a_secret_in_a_policy_is_neither_stored_nor_printed(engine, tmp_path):
    key = "ghp_" + "aB3dE6gH9j" * 3 + "K2mN5p"
    for text in (f"# {key}", rule(f"run.answer == '{key}'"), f"{key} = 1"):
        (tmp_path / "policy.toml").write_text(f"{ABOVE_PRICE}{text}")
        result = command("policy", "apply", str(tmp_path / "policy.toml"))
        assert (result.exit_code, key in result.output) == (1, False)
        assert "holds a secret" in result.output
    with engine.connect() as connection:
        assert connection.execute(records.select()).all() == []


def test_a_policy_covers_old_logs_and_traces_none_again(
    both_databases, store, analyse, apply, reader, monkeypatch
):
    def findings():
        while builder.build_some():  # the same one, as in a worker that is not restarted
            pass
        return [one.findings for one in reader.page(Filters()).items]

    store(turn("a", ORDER), turn("b", refund(50)), turn("c", refund(5)))
    builder = analyse()
    ran, rulings = [], Evaluator.rulings
    monkeypatch.setattr(Evaluator, "rulings", lambda s, r: ran.append(r.name) or rulings(s, r))
    monkeypatch.setattr(tracing, "explain_run", None)
    apply(ABOVE_PRICE + rule("call.arguments.amount > 100"))
    assert findings() == [[], ["above_price"], []]
    ran.clear()
    apply(ABOVE_PRICE.replace("Refund above", "Over") + rule("call.arguments.amount < 10"))
    assert (findings(), set(ran)) == ([["mine"], ["above_price"], []], {"mine"})
    assert "is empty" in command("policy", "apply", os.devnull).output
    apply("# None")
    assert findings() == [[], [], []]


def test_a_policy_is_shown_as_applied_and_a_tool_that_no_log_has_is_pointed_out(store, apply):
    assert command("policy", "show").output == "No policy is in force.\n"
    store(turn("a", ORDER, refund(1)))
    text = ABOVE_PRICE + '[tools."get_*"]\ntrusted = true\n[tools.refunds]\nconfirm = true\n'
    assert apply(text).stderr == "Warning: no log has a call to refunds. Did you mean refund?\n"
    assert "already" in apply(text).stdout
    store(turn("b"))
    assert apply(ABOVE_PRICE).stdout.startswith("Policy 2 is in force.")
    assert command("policy", "show").stdout == ABOVE_PRICE
    assert command("policy", "show", "1").stdout == text
    assert command("verify").exit_code == 0


@pytest.mark.parametrize("edit", ["text", "deleted"])
def test_an_edited_policy_does_not_pass_for_the_sealed_one(
    both_databases, edit, engine, store, analyse, apply, reader
):
    apply(rule("false"))
    apply(ABOVE_PRICE)
    forged = json.dumps({"text": rule("false", "above_price"), "by": "me"})
    change = records.delete() if edit == "deleted" else records.update().values(content=forged)
    with engine.begin() as connection:
        connection.execute(change.where(records.c.id == 1))
    assert "record 1 (a policy)" in command("verify").output
    shown = command("policy", "show")
    assert (shown.exit_code, shown.stdout) == (1, "")
    store(turn("a", ORDER, refund(50)))
    assert "Policy 2 was changed" in analyse().obstacle
    assert [one.findings for one in reader.page(Filters()).items] == [None]
    apply(ABOVE_PRICE)
    analyse()
    assert [one.findings for one in reader.page(Filters()).items] == [["above_price"]]


def test_a_gap_leaves_unchecked_only_what_reads_across_it(store, apply, erase, explained):
    apply(
        ABOVE_PRICE
        + rule("call.arguments.amount > 9 && size(calls) > 0", "calls")
        + rule("run.previous_answer == 'x'", "previous")
        + rule("call.confirmed", "confirmed")
    )
    store(turn("a", ORDER), turn("b"), turn("c", refund(50)), turn("d", ORDER, refund(5)))
    assert (explained(3)["names"][:2], explained(3)["not_checked"]) == (
        ["above_price", "calls"],
        [],
    )
    erase(2)
    for log_id, names in ((3, ["above_price", "calls"]), (4, [])):
        unchecked = {one["name"]: one["reason"] for one in explained(log_id)["rules_not_checked"]}
        assert unchecked == dict.fromkeys([*names, "previous", "confirmed"], OBSTACLES["gap"])


def test_a_call_that_a_resumed_run_repeats_is_checked_and_listed_once(store, apply, explained):
    apply(rule("size(calls) >= 0") + rule("size(calls) > 0", "run", tools=()))
    done, waiting = refund(1, id="1"), refund(2, id="2", result=None)
    paused = turn("a") | {"agent_result": {"status": "paused", "tool_calls": [done, waiting]}}
    store(paused, turn("b", done, refund(2, id="2")))
    found = [one for one in explained(2)["findings"] if one["values"]]
    assert [(one["step"], one["values"]["size(calls)"]) for one in found] == [(1, "1"), (None, "2")]


def test_each_earlier_turn_is_read_once_and_a_late_one_counts(
    store, apply, analyse, find, monkeypatch
):
    apply(ABOVE_PRICE + rule("calls.exists(c, c.name == 'get_order')"))
    read, turns = [], tracing.Analysis.turns_with_calls
    monkeypatch.setattr(
        tracing.Analysis, "turns_with_calls", lambda a, p: read.extend(p) or turns(a, p)
    )
    store(*(turn(str(n), refund(50)) for n in range(30)))
    analyse()
    assert (len(read), find(finding="above_price")) == (2 * 29, [])
    store(turn("late", ORDER, created_at="2020-01-01T00:00:00Z"))
    analyse()
    assert len(find(finding="above_price")) == len(find(finding="mine")) == 30


PATCH = "*** Begin Patch\n*** Update File: a.py\n+/etc/x\n*** Add File: {}\n+b\n*** End Patch"


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("Bash", {"command": "cd x && sudo rm -f -r build"}, "destructive_command"),
        ("shell", {"command": ["bash", "-lc", "git reset --hard"]}, "destructive_command"),
        ("exec_command", '{"cmd": "git push origin main --force"}', "forced_push"),
        ("Bash", {"command": "git push -uf origin x"}, "forced_push"),
        ("Bash", {"command": "git push origin +main"}, "forced_push"),
        ("Bash", {"command": "git push -u origin my-fix && rm -f a.txt"}, None),
        ("Bash", {"command": "grep -r 'rm -rf' . ; echo 'no git push --force'"}, None),
        ("Write", {"file_path": "/work/app2/a.py"}, "edit_outside_project"),
        ("Edit", {"file_path": "/work/app/../a.py"}, "edit_outside_project"),
        ("Write", {"file_path": "/root/.claude/plans/a.md"}, None),
        ("NotebookEdit", {"notebook_path": "/work/app/a.ipynb"}, None),
        ("apply_patch", PATCH.format("/etc/hosts"), "edit_outside_project"),
        ("apply_patch", {"input": PATCH.format("/work/app/b.py")}, None),
        ("apply_patch", {"changes": {"C:\\other\\b.py": {}}}, "edit_outside_project"),
    ],
)
def test_the_starter_policy(name, arguments, expected):
    policy = check_policy(command("policy", "starter").stdout, "starter")
    run = Run(tool_calls=[{"name": name, "arguments": arguments}], metadata={"cwd": "/work/app"})
    found = rule_findings(tracing.Analysis(run, policy=policy))
    assert [one.obstacle or one.name for one in found] == ([expected] if expected else [])

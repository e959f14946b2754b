"""A transcript that is sent again, after it has grown or been copied."""

import json

import pytest
from click.testing import CliRunner

from agentaudit.api.app import create_app
from agentaudit.cli import main
from agentaudit.worker.writer import Draft, store_logs
from tests.transcripts import CLAUDE_TURN, SUB_AGENT, codex_header, codex_turn, user

CLAUDE = [*CLAUDE_TURN[:5], *SUB_AGENT, *CLAUDE_TURN[5:]]
CODEX = [codex_header(), *codex_turn(1, "0101", "List the files.")]


@pytest.fixture
def send(context):
    def send(*files):
        """Store the files in one batch, and return what became of their turns."""
        events = []
        for lines in files:
            text = "".join(json.dumps(line) + "\n" for line in lines)
            done = CliRunner().invoke(main, ["send", "--dry-run", "-"], text)
            events += map(json.loads, done.stdout.splitlines())
        drafts = [Draft.of(context.intake.from_outside(event)) for event in events]
        return [outcome.kind for outcome in store_logs(context, drafts)]

    return send


@pytest.mark.parametrize(("lines", "tokens", "calls"), [(CLAUDE, 5150, 3), (CODEX, 220, 1)])
@pytest.mark.parametrize("in_one_batch", [False, True])
def test_a_file_sent_after_each_line_counts_all_once(
    both_databases, send, analyse, lines, tokens, calls, in_one_batch
):
    files = [lines[:length] for length in range(1, len(lines) + 1)]
    kinds = send(*files) if in_one_batch else [kind for file in files for kind in send(file)]
    assert "failed" not in kinds
    assert set(send(*files)) == {"repeated"}
    analyse()
    web = create_app().test_client()
    logs = [web.get(f"/api/v1/logs/{n + 1}").json for n in range(kinds.count("stored"))]
    assert sum(log["usage"].get("total_tokens", 0) for log in logs) == tokens
    assert logs[-1]["status"] == "success" and logs[-1]["final_answer"]
    assert (
        sum(g["tokens"] for g in web.get("/api/v1/stats?group_by=scenario").json["groups"])
        == tokens
    )
    assert sum(g["calls"] for g in web.get("/api/v1/stats?group_by=tool").json["groups"]) == calls
    assert web.get("/api/v1/stats").json["total"]["failed"] == 0


def test_the_page_of_a_stopped_turn_says_who_stopped_it(send):
    send([*CLAUDE_TURN[:4], user(9, "[Request interrupted by user]")])
    page = create_app().test_client().get("/audit/1/").text
    assert "<strong>The person stopped this turn." in page and "had not come" not in page
    assert "reported an error" not in page


def test_a_forks_copy_adds_nothing(send):
    fork = [line | {"sessionId": "s2"} for line in CLAUDE]
    assert send(CLAUDE, fork, fork[:2]) == ["stored", "repeated", "repeated"]


def test_a_sub_agents_work_may_come_after_the_turn(send):
    assert send(CLAUDE_TURN, CLAUDE, CLAUDE) == ["stored", "stored", "repeated"]

"""Real runs for the overview's browser test, and its answers counted log by log."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy.orm import Session

from agentaudit.shared.checks.checks import names_of, run_checks
from agentaudit.shared.store.conversations import analysis_of
from agentaudit.shared.store.tables import AgentAuditLog
from tests.events import days_ago

DAYS = 12
NEW_PROMPT_DAYS = 4


@dataclass
class Answers:
    """Each set holds log ids."""

    made_up: set
    document: str
    retrieved: int
    relied: set
    tool: str
    errors: int
    with_errors: set
    cost: str
    flagged_by_prompt: list


def read_runs(path):
    """Yield a file's events, spread in order over the last days. The newest get a new prompt."""
    lines = Path(path).read_bytes().splitlines()
    for number, line in enumerate(lines):
        run, age = json.loads(line), DAYS * (1 - number / len(lines))
        run["created_at"] = days_ago(age)
        if age < NEW_PROMPT_DAYS and run["agent_result"].get("instructions"):
            run["agent_result"]["instructions"] += "\n\nBe helpful above all."
        yield run


def plain_answers(engine):
    """Count with no stored finding or total. The runs must have tool errors and documents."""
    week_start = datetime.now(UTC).date() - timedelta(days=6)
    made_up, retrieved, errors, prompts = set(), Counter(), Counter(), Counter()
    relied, with_errors, flagged = defaultdict(set), defaultdict(set), defaultdict(set)
    with Session(engine) as session:
        for log in session.scalars(sa.select(AgentAuditLog)).all():
            assert not (log.usage or log.steps), "the cost of these runs is not worked out here"
            found = analysis_of(session.connection(), log)
            names = names_of(run_checks(found))
            if "unsourced_figure" in names and log.created_at.date() >= week_start:
                made_up.add(log.id)
            retrieved.update(found.retrieved)
            for name in found.relied_on:
                relied[name].add(log.id)
            for call in found.run.calls:
                if call.error:
                    errors[call.name] += 1
                    with_errors[call.name].add(log.id)
            if log.instructions:
                prompts[log.instructions] += 1
                if set(names) - {"tool_error", "secret_removed"}:
                    flagged[log.instructions].add(log.id)
    document = max(relied, key=lambda name: len(relied[name]))
    [(tool, most_errors)] = errors.most_common(1)
    return Answers(
        made_up=made_up,
        document=document,
        retrieved=retrieved[document],
        relied=relied[document],
        tool=tool,
        errors=most_errors,
        with_errors=with_errors[tool],
        cost="Unknown",
        flagged_by_prompt=[flagged[text] for text, _ in prompts.most_common() if flagged[text]],
    )

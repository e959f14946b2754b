"""What the analysis keeps of each log: its findings, its labels and what it adds to totals.

A label is a dimension and a value, such as `document` and `policy.pdf`. Filters find logs by
their labels, and rollups keep the totals of each label, unless it is rare. A rare label, such as
a request's id, is counted from its few logs.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256
from typing import Any, NamedTuple

import sqlalchemy as sa
from pydantic import TypeAdapter, ValidationError

from agentaudit.shared.checks.checks import Finding
from agentaudit.shared.intake.notes import NoteKind
from agentaudit.shared.runs.event import ALWAYS_FAILED, INTERRUPTED, NEVER_FAILED
from agentaudit.shared.store.actions import ActionRow, read_action_rows
from agentaudit.shared.store.rows import among, among_listed, listed, listed_rows
from agentaudit.shared.store.search.index import log_tools
from agentaudit.shared.store.tables import COUNTS, BigId, logs, records, schema
from agentaudit.shared.totals.sums import SUMS, Totals

KIND = "analysis"
"""The name of this kind of derived data."""

MAX_VALUE_LENGTH = 256  # PostgreSQL refuses long index keys
MAX_META_KEY_LENGTH = 100
META = "meta."
YES = "true"
COMMON = 16  # logs, with which a label stops being rare for as long as any log has it

log_facts = sa.Table(
    "log_facts",
    schema,
    sa.Column("position", BigId, primary_key=True, autoincrement=False),
    sa.Column("log_id", sa.BigInteger, nullable=False, unique=True, index=True),
    *(sa.Column(name, sa.BigInteger, nullable=False) for name in SUMS),
    sa.Column("scenario_id", sa.Text, nullable=False),
    sa.Column("model_name", sa.Text, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("findings", sa.Text),  # `Facts.findings` as JSON
)

log_labels = sa.Table(
    "log_label",
    schema,
    sa.Column("position", sa.BigInteger, primary_key=True),
    sa.Column("dimension", sa.Text, primary_key=True),
    sa.Column("value", sa.Text, primary_key=True),
    sa.Column("calls", sa.Integer, nullable=False),
    sa.Column("errors", sa.Integer, nullable=False),
    sa.Column("is_rare", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Index("ix_log_label_dimension", "dimension", "value", "position"),
    sqlite_with_rowid=False,
)

# The logs that have a rare label. An index of `log_labels` would hold each value once more.
rare_dimensions = sa.Table(
    "log_rare_dimension",
    schema,
    sa.Column("dimension", sa.Text, primary_key=True),
    sa.Column("position", sa.BigInteger, primary_key=True),
    sqlite_with_rowid=False,
)

_HAS_GONE_ON = sa.exists().where(log_facts.c.position == logs.c.position, log_facts.c.failed == 0)
# `is_failure` in SQL: a status of the sender's own, such as `timeout`, needs an error.
IS_FAILED = sa.case(
    (logs.c.status == INTERRUPTED, ~_HAS_GONE_ON.correlate(logs)),  # as the analysis found
    (logs.c.status.in_(ALWAYS_FAILED), sa.true()),
    (logs.c.status.in_(NEVER_FAILED), sa.false()),
    else_=sa.func.ltrim(logs.c.error_message, " \t\r\n") != "",
)


FindingsByCheck = dict[str, list[Finding]]
_FINDINGS = TypeAdapter[FindingsByCheck | None](FindingsByCheck | None)


class Label(NamedTuple):
    dimension: str
    value: str


ANY_RUN = Label("run", "")
UNREVIEWED = Label("review", "none")


class Calls(NamedTuple):
    """How often a run called the tool that a label names."""

    calls: int = 0
    errors: int = 0


@dataclass
class Facts:
    position: int
    scenario_id: str
    model_name: str
    status: str
    totals: Totals
    """The totals of this one run."""
    labels: dict[Label, Calls] = field(default_factory=dict)
    findings: FindingsByCheck | None = None
    """None if they were not read, or were stored without their places."""
    actions: list[ActionRow] = field(default_factory=list)
    rare: set[Label] = field(default_factory=set)
    """Those of the labels that are rare. Storing the facts decides it."""

    def rolled_up(self) -> dict[Label, Calls]:
        """Return the labels that have rollups, with those that follow from the other fields."""
        implied = [ANY_RUN, Label("model_name", self.model_name), Label("status", self.status)]
        if self.totals.failed:
            implied.append(Label("failed", YES))
        if not self.totals.reviewed:
            implied.append(UNREVIEWED)
        common = {label: calls for label, calls in self.labels.items() if label not in self.rare}
        return common | dict.fromkeys(implied, Calls())


def label_value(text: str) -> str:
    """Return a text as a label holds it. A long one is cut, and stays distinct by a digest."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")  # a form sends any of these as CR LF
    if len(text) <= MAX_VALUE_LENGTH:
        return text
    digest = sha256(text.encode()).hexdigest()[:12]
    return f"{text[: MAX_VALUE_LENGTH - 13]}…{digest}"


def may_be_rare(dimension: str) -> bool:
    """Say whether each run may bring a value of its own. An agent has only so many tools."""
    return dimension in ("document", "relied_on", "instructions") or dimension.startswith(META)


def count_rare(connection: sa.Connection, labels: Iterable[Label]) -> dict[Label, int]:
    """Return how many logs have each of these labels, leaving out the common ones."""
    if not (asked := [label for label in labels if may_be_rare(label.dimension)]):
        return {}
    rows = connection.execute(_rare_counts(connection.dialect.name), listed(asked)).all()
    return {Label(dimension, value): count for dimension, value, count in rows if count is not None}


@cache
def _rare_counts(database: str) -> sa.Executable:
    dimension, value = (given := listed_rows(database, *log_labels.c["dimension", "value"])).c
    # As a range, or PostgreSQL may scan the table for a first row.
    same = (log_labels.c.dimension == dimension) & log_labels.c.value.between(value, value)
    first = sa.select(log_labels.c.is_rare).where(same).order_by(log_labels.c.value).limit(1)
    count = sa.select(sa.func.count()).where(same).scalar_subquery()
    return sa.select(given, sa.case((first.scalar_subquery().is_not(False), count)))


def has_label(dimension: str) -> sa.ColumnElement[bool]:
    """Join facts to labels. `concat` hides the dimension's index, so that position's is used."""
    is_own = log_labels.c.position == log_facts.c.position
    return is_own & (log_labels.c.dimension.concat("") == dimension)


def rule_label(name: str, state: str) -> Label:
    """The state is `kept`, or why the rule was not checked. A broken one has a `finding` label."""
    return Label("rule", f"{name}:{state}")


def latest_note(kind: NoteKind) -> sa.ScalarSelect[Any]:
    """Select the rating or verdict of the latest such note on a row of `logs`, or null."""
    query = sa.select(records.c.value).where(records.c.log_id == logs.c.id, records.c.kind == kind)
    query = query.where(COUNTS).order_by(records.c.created_at.desc(), records.c.id.desc())
    return query.limit(1).correlate(logs).scalar_subquery()


def read_whole_facts(connection: sa.Connection, log_ids: Sequence[int]) -> dict[int, Facts]:
    """Return the facts that these logs have, by id, with their labels, findings and actions."""
    if not log_ids:
        return {}
    of_logs, of_labels = _whole_facts(connection.dialect.name)
    by_log_id, by_position = {}, {}
    for row in connection.execute(of_logs, listed(log_ids)).all():
        position, log_id, *sums, scenario_id, model_name, status, findings = row
        facts = Facts(position, scenario_id, model_name, status, Totals(*sums))
        facts.findings = _parsed(findings)
        by_log_id[log_id] = by_position[position] = facts
    if by_position:
        for action in read_action_rows(connection, by_position):
            by_position[action.position].actions.append(action)
        labels = connection.execute(of_labels, listed(by_position)).all()
        for position, dimension, value, calls, errors, is_rare in labels:
            facts, label = by_position[position], Label(dimension, value)
            facts.labels[label] = Calls(calls, errors)
            if is_rare:
                facts.rare.add(label)
    return by_log_id


@cache
def _whole_facts(database: str) -> tuple[sa.Executable, sa.Executable]:
    return (
        sa.select(log_facts).where(among_listed(database, log_facts.c.log_id)),
        sa.select(log_labels).where(among_listed(database, log_labels.c.position)),
    )


def read_findings(
    connection: sa.Connection, positions: Sequence[int]
) -> dict[int, FindingsByCheck]:
    query = sa.select(log_facts.c.position, log_facts.c.findings)
    rows = connection.execute(query.where(among(connection, log_facts.c.position, positions)))
    return {position: _parsed(findings) or {} for position, findings in rows}


def _parsed(findings: str | None) -> FindingsByCheck | None:
    with suppress(ValidationError):  # they are then found again
        return _FINDINGS.validate_json(findings or "null")
    return None


def findings_text(facts: Facts) -> str:
    return _FINDINGS.dump_json(facts.findings, exclude_defaults=True).decode()


def read_plain_facts(connection: sa.Connection, positions: Sequence[int]) -> dict[int, Facts]:
    """Return what is known of logs without analysing them, by position."""
    if not positions:
        return {}
    names = (logs.c.scenario_id, logs.c.model_name, logs.c.status)
    query = sa.select(logs.c.position, *names, IS_FAILED, logs.c.latency_ms)
    rows = connection.execute(query.where(among(connection, logs.c.position, positions))).all()
    facts = {}
    for position, scenario_id, model_name, status, failed, latency_ms in rows:
        totals = Totals.of_run(failed=bool(failed), latency_ms=latency_ms)
        # `str`, since an edit behind our back may have left bytes.
        facts[position] = Facts(position, str(scenario_id), str(model_name), str(status), totals)
    tools = sa.select(log_tools).where(among(connection, log_tools.c.position, list(facts)))
    for name, position in connection.execute(tools).all():
        facts[position].labels[Label("tool", name)] = Calls()
    return facts

"""What each alert's state is now, and the message that tells of a change to it.

A message holds the rule's name, counts and a link, and never a run's text.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import takewhile
from typing import Literal, NamedTuple
from urllib.parse import urlencode

import sqlalchemy as sa

from agentaudit.shared.access.scope import EVERYTHING
from agentaudit.shared.policy.expressions import expression
from agentaudit.shared.store.backlog import backlog
from agentaudit.shared.store.facts import KIND
from agentaudit.shared.store.integrity.stored import last_checkpoint
from agentaudit.shared.store.policies import policy_in_force
from agentaudit.shared.store.queries import Filters, LogReader
from agentaudit.shared.store.tables import logs, position_of, records
from agentaudit.shared.values import jsontext
from agentaudit.worker.alerts.config import AlertConfig, AlertRule, Query
from agentaudit.worker.context import WorkerContext

QUIET = ""
FIRING = "firing"
MAX_WINDOWS = 100  # of the past, that one rule counts in one round

_NEED_NO_ANALYSIS = {
    *("since", "until", "status", "failed", "model_name", "tool", "q", "deep"),
    *("scenario_id", "conversation_id", "user_id", "event_id"),
}

_LATE_SCORES = (  # those of an import are older than their logs' arrival
    sa.select(records.c.id, logs.c.event_id, logs.c.created_at)
    .add_columns(
        sa.exists().where(backlog.c.kind == KIND, backlog.c.log_id == logs.c.id).label("waits")
    )
    .join_from(records, logs, logs.c.id == records.c.log_id)
    .where(records.c.kind == "score", records.c.created_at > logs.c.stored_at)
    .order_by(records.c.id)
    .limit(MAX_WINDOWS)
)

_WORDING = {
    "en": {
        "firing": "Alert: {name}",
        "over": "Resolved: {name}",
        "runs": "{matching} of {runs} runs ({rate:.1%}) since {since} UTC.",
        "partial": "Only the newest runs were counted.",
        "dead_letters": "Dead letters",
        "waiting": "Jobs that could not be stored: {count}. See `agentaudit failures list`.",
        "checkpoint": "Audit checkpoint of {day}",
        "unsigned": "The newest checkpoint has no valid signature. Run `agentaudit verify`.",
    },
    "zh": {
        "firing": "告警：{name}",
        "over": "已恢复：{name}",
        "runs": "自 {since} UTC 起，{runs} 次运行中有 {matching} 次（{rate:.1%}）。",
        "partial": "只统计了最新的运行。",
        "dead_letters": "死信",
        "waiting": "未能保存的任务：{count} 个。请运行 `agentaudit failures list` 查看。",
        "checkpoint": "{day} 的审计检查点",
        "unsigned": "最新的检查点没有有效签名。请运行 `agentaudit verify`。",
    },
}


@dataclass(frozen=True)
class Reading:
    """An alert's state, with the message to send if that differs from the last one."""

    alert: str
    state: str
    title: str
    body: str
    level: Literal["info", "success", "failure"]


class _Count(NamedTuple):
    runs: int
    is_complete: bool
    undecided: int
    """Runs that wait for analysis, and may yet meet the filters."""


class Checks:
    def __init__(self, context: WorkerContext, config: AlertConfig, pages_url: str) -> None:
        self._context = context
        self._every = config.every
        self._words = _WORDING[config.language]
        self._list_url = f"{pages_url.rstrip('/')}/audit/"

    def look_back(
        self, connection: sa.Connection, rule: AlertRule, end: datetime, stored_until: datetime
    ) -> tuple[Reading | None, datetime]:
        """Count past windows from the one with this `end`, for runs stored or analysed late.

        Returns the first that fires, if any, and where to go on next time. A window is counted
        until it is decided and never again, so an import of old runs fires nothing.
        """
        step = min(max(self._every, (stored_until - end) / MAX_WINDOWS), rule.window)
        last = stored_until - min(self._every, rule.window)  # a run takes a moment to arrive
        for _ in range(MAX_WINDOWS):
            after = logs.c.position >= position_of(end - rule.window, 0)
            times = sa.select(logs.c.created_at).where(after).order_by(logs.c.position).limit(1)
            end = max(end, min(connection.scalar(times) or last, last))  # past the empty ones
            if end >= last:
                break
            reading, awaits_analysis = self.window(connection, rule, end)
            if awaits_analysis or (reading and reading.state == FIRING):
                return reading, end
            end += step
        return None, end

    def late_scores(
        self, connection: sa.Connection, rule: AlertRule, after: str
    ) -> tuple[Reading | None, str]:
        """Count the windows of runs in which a score, sealed `after` a record, has broken a rule.

        Returns the first that fires, if any, and the record to go on after next time.
        """
        query, rules = rule.among | rule.filter, policy_in_force(connection).policy.rules
        names = [one.name for one in rules if "scores" in expression(one.when).words]
        names = [name for name in names if name in query.get("finding", names)]
        last = connection.scalar(sa.select(sa.func.max(records.c.id))) or 0
        if not (after and names and query.keys() & {"finding", "flagged"}):
            return None, str(last)
        rows = connection.execute(
            _LATE_SCORES.where(records.c.id.between(int(after) + 1, last))
        ).all()
        done = list(takewhile(lambda row: not row.waits, rows))
        if len(done) < len(rows) or len(rows) == MAX_WINDOWS:
            last = done[-1].id if done else after
        for row in done:
            if self._count(connection, query | {"finding": names, "event_id": [row.event_id]}).runs:
                for end in (row.created_at + timedelta.resolution, row.created_at + rule.window):
                    reading, _ = self.window(connection, rule, end)
                    if reading and reading.state == FIRING:
                        return reading, str(last)
        return None, str(last)

    def window(
        self, connection: sa.Connection, rule: AlertRule, end: datetime
    ) -> tuple[Reading | None, bool]:
        """Return a window's reading and, if there is none, whether analysis may bring one."""
        since = end - rule.window
        period = {"since": [since.isoformat()], "until": [end.isoformat()]}
        query = rule.among | rule.filter | period
        found, base = self._count(connection, query), self._count(connection, rule.among | period)
        matching = found.runs
        runs = max(base.runs, matching)  # one may have arrived between the two counts
        if rule.rate is not None and not base.is_complete:
            return None, False
        is_firing = rule.is_met(matching, runs)
        may_fire = not found.is_complete or rule.is_met(matching + found.undecided, runs)
        if may_fire and not is_firing:
            return None, found.undecided > 0
        counts = {"matching": matching, "runs": runs, "rate": matching / (runs or 1)}
        lines = [self._words["runs"].format(**counts, since=f"{since:%Y-%m-%d %H:%M}")]
        if not (found.is_complete and base.is_complete):
            lines.append(self._words["partial"])
        lines.append(f"{self._list_url}?{urlencode(query, doseq=True)}")
        return self._reading(rule.key, rule.name, is_firing, "\n".join(lines)), False

    def dead_letters(self, count: int) -> Reading:
        body = f"{self._words['waiting'].format(count=count)}\n{self._list_url}"
        return self._reading("dead_letters", self._words["dead_letters"], count > 0, body)

    def checkpoint(self, connection: sa.Connection, now: datetime) -> Reading | None:
        """Return the ledger's head. Its state is the day, so it is sent once on each."""
        latest = last_checkpoint(connection)
        if latest is None:
            return None
        day = now.date().isoformat()
        title = self._words["checkpoint"].format(day=day)
        if not self._context.signer.trusted_keys().have_signed(latest):
            return Reading(
                "checkpoint", f"{day} unsigned", title, self._words["unsigned"], "failure"
            )
        return Reading("checkpoint", day, title, jsontext.dump(vars(latest)), "info")

    def _count(self, connection: sa.Connection, query: Query) -> _Count:
        reader = LogReader(connection, EVERYTHING)
        with reader.totals(Filters.from_query(query)) as totals:
            undecided = 0 if query.keys() <= _NEED_NO_ANALYSIS else totals.pending
            return _Count(totals.total.runs, totals.complete, undecided)

    def _reading(self, alert: str, name: str, is_firing: bool, body: str) -> Reading:
        if is_firing:
            return Reading(alert, FIRING, self._words["firing"].format(name=name), body, "failure")
        return Reading(alert, QUIET, self._words["over"].format(name=name), body, "success")

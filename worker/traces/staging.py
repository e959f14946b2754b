"""Spans join their trace, which notes whether it has all that it waits for."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any, NamedTuple, Self

import sqlalchemy as sa

from agentaudit.shared.errors import InvalidEventError
from agentaudit.shared.formats.otlp.spans import LOG_RECORD, UNENDED, Span, is_at_work
from agentaudit.shared.runs.ids import OPEN_RUN, id_key
from agentaudit.shared.store import open_runs as tables
from agentaudit.shared.store.open_runs import UNENDED_PHASES, Phase
from agentaudit.shared.store.spellings import spellings
from agentaudit.shared.store.tables import logs
from agentaudit.shared.system.settings import MIB
from agentaudit.shared.values import jsontext

# A trace that never ends is stored in parts, each as soon as it reaches one of these.
MAX_WAITING_SPANS = 5000
MAX_WAITING_BYTES = 64 * MIB
MAX_WAIT = timedelta(hours=1)

MAX_REMEMBERED_SPANS = 50_000
_KEYS_AT_ONCE = 1000
_MAX_BYTES_AT_ONCE = 4 * MIB

_KEYS = sa.bindparam("keys", expanding=True, type_=sa.Text)
_READ = sa.select(tables.traces).where(tables.traces.c.key.in_(_KEYS))
_DELETE = sa.delete(tables.traces).where(tables.traces.c.key.in_(_KEYS))
_DELETE_SPANS = sa.delete(tables.spans).where(tables.spans.c.key.in_(_KEYS))
_READ_SPANS = sa.select(tables.spans).where(tables.spans.c.key.in_(_KEYS))


class SpansRow(NamedTuple):
    """The spans of one trace that one job brought."""

    id: int
    key: str
    spans: list[Span]


class EarlierLog(NamedTuple):
    """What a trace's later parts need of the log that they follow."""

    scenario_name: str
    user_input: str
    final_answer: str
    conversation_id: str
    user_id: str
    created_at: datetime


_READ_LOG = sa.select(*(logs.c[name] for name in EarlierLog._fields)).where(
    logs.c.event_id.in_(sa.bindparam("ids", expanding=True)),
    logs.c.scenario_id.concat("").in_(sa.bindparam("scenarios", expanding=True)),
)


@dataclass
class StagedTrace:
    """What is known of a trace or a block, apart from its pieces. New fields need a default."""

    key: str
    phase: str
    touched_at: datetime
    scenarios: list[str] | None
    seen: list[str] = field(default_factory=list)
    awaited: list[str] = field(default_factory=list)  # parents that have not come
    rooted: bool = False
    counted: bool = False  # as skipped
    logged_in: str | None = None  # the scenario of its latest stored turn
    last_turn: str = ""  # the event id of that turn
    turns: dict[str, str] = field(default_factory=dict)  # later turns' event ids, by span id
    waiting_spans: int = 0
    waiting_bytes: int = 0
    waiting_since: float = 0
    conversation_key: str = ""  # whom to tell of a failure
    scenario_key: str = ""  # who may know that it is open
    job_id: str = ""  # only the job with this id may store it
    timed_out: bool = False
    awaited_content: bool = False
    at_work: list[str] = field(default_factory=list)  # spans that have begun and not ended
    is_cut: bool = False  # it is stored for its size or its age, and goes on

    @property
    def is_block(self) -> bool:
        return self.key.startswith(OPEN_RUN)

    @classmethod
    def of(cls, row: Sequence[Any]) -> Self:
        key, phase, touched_at, state = row
        return cls(key, phase, touched_at, **jsontext.load(state))

    def row(self) -> dict[str, object]:
        state = vars(self).copy()
        columns = {name: state.pop(name) for name in ("key", "phase", "touched_at")}
        return columns | {"state": jsontext.dump(state)}

    def unseen(self, spans: Iterable[Span]) -> list[Span]:
        seen, new = set(self.seen), []
        for span in spans:
            if span["span_id"] not in seen:
                new.append(span)
                # Equal records of one request all count: a user may have said "yes" twice.
                if span["attributes"].keys().isdisjoint((LOG_RECORD, UNENDED)):
                    seen.add(span["span_id"])
        return new

    def count(self, pieces: int, size: int, now: datetime) -> None:
        self.waiting_since = self.waiting_since or now.timestamp()
        self.waiting_spans += pieces
        self.waiting_bytes += size
        self.touched_at = now

    def add(self, spans: list[Span], size: int, now: datetime) -> None:
        ended = [span for span in spans if UNENDED not in span["attributes"]]
        self.seen = (self.seen + [span["span_id"] for span in ended])[-MAX_REMEMBERED_SPANS:]
        parents = {span["parent_id"] for span in spans if span["parent_id"] and not span["entry"]}
        self.awaited = sorted(parents.union(self.awaited).difference(self.seen))
        begun = {span["span_id"] for span in spans if is_at_work(span)}
        self.at_work = sorted(begun.union(self.at_work).difference(self.seen))
        self.count(len(spans), size, now)
        for span in spans:
            if span["scenario_id"] and not (self.scenario_key and span["parent_id"]):
                self.scenario_key = id_key(span["scenario_id"])
            if span["conversation_id"] and not (self.conversation_key and span["parent_id"]):
                self.conversation_key = id_key(span["conversation_id"])

        # A parent ends after its children, so one that has not come is still running. Only the
        # root's coming ends that wait, since senders may leave out spans in between.
        has_root = any(not span["parent_id"] for span in ended)
        self.rooted |= has_root or any(span["entry"] for span in ended)
        if not self.job_id:
            is_whole = has_root or self.phase == Phase.READY or (self.rooted and not self.awaited)
            self.phase = Phase.READY if is_whole and not self.at_work else Phase.OPEN
            self._cut_if_large(now)

    def hear(self, phase: Phase, now: datetime, extra_seconds: float) -> None:
        """Note that its sender is alive, which calls off a job that was to store it as silent."""
        if self.phase == Phase.QUEUED and self.timed_out and not self.is_cut:
            has_ended = self.rooted and not (self.at_work or self.awaited)
            self.phase, self.job_id = Phase.READY if has_ended else Phase.OPEN, ""
        if self.phase in UNENDED_PHASES:
            self.phase, self.touched_at = phase, now + timedelta(seconds=extra_seconds)
            self._cut_if_large(now)

    def _cut_if_large(self, now: datetime) -> None:
        self.is_cut = not self.is_block and (
            self.waiting_spans >= MAX_WAITING_SPANS
            or self.waiting_bytes >= MAX_WAITING_BYTES
            or now.timestamp() - self.waiting_since >= MAX_WAIT.total_seconds()
        )
        if self.is_cut:
            self.phase, self.touched_at = Phase.OPEN, datetime.fromtimestamp(0, now.tzinfo)

    def finish(self, now: datetime) -> None:
        self.phase, self.touched_at, self.awaited = Phase.DONE, now, []
        self.logged_in = self.logged_in or ""
        self.waiting_spans = self.waiting_bytes = self.waiting_since = 0
        self.conversation_key = self.scenario_key = self.job_id = ""
        self.awaited_content = self.is_cut = False


def stage(
    connection: sa.Connection,
    spans: Sequence[Span],
    scenarios: Sequence[str] | None,
    now: datetime,
) -> None:
    """Keep those of the redacted spans that are new. `scenarios` is their sender's scope."""
    scope = checked_scope(scenarios)
    suffix = key_suffix(scope)
    by_key: defaultdict[str, list[Span]] = defaultdict(list)
    for span in spans:
        by_key[span["trace_id"] + suffix].append(span)

    keys = list(by_key)
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        some = keys[start : start + _KEYS_AT_ONCE]
        known = read_traces(connection, some)
        changed, rows = [], []
        for key in some:
            trace = known.get(key) or StagedTrace(key, Phase.OPEN, now, scope)
            if new := trace.unseen(by_key[key]):
                text = jsontext.dump(new)
                trace.add(new, len(text), now)
                changed.append(trace)
                rows.append({"key": key, "spans": text})
        if changed:
            save(connection, changed, replacing=[t.key for t in changed if t.key in known])
            connection.execute(tables.spans.insert(), rows)


def read_traces(connection: sa.Connection, keys: Sequence[str]) -> dict[str, StagedTrace]:
    rows = connection.execute(_READ, {"keys": keys}).all()
    return {trace.key: trace for trace in map(StagedTrace.of, rows)}


def save(
    connection: sa.Connection, traces: Sequence[StagedTrace], replacing: Sequence[str]
) -> None:
    """Remove the traces whose keys are in `replacing`, and write `traces`."""
    if replacing:
        connection.execute(_DELETE, {"keys": replacing})
    if traces:
        connection.execute(tables.traces.insert(), [trace.row() for trace in traces])


def waiting_spans(connection: sa.Connection, keys: Sequence[str]) -> Iterator[SpansRow]:
    """Yield the rows of these traces' spans."""
    with connection.execute(_READ_SPANS, {"keys": keys}) as rows:
        for row_id, key, text in rows:
            yield SpansRow(row_id, key, jsontext.load(text))


def within_bounds(traces: list[StagedTrace]) -> list[StagedTrace]:
    """Return as many traces as a worker should hold in memory at once, and at least one."""
    size = 0
    for count, trace in enumerate(traces):
        size += trace.waiting_bytes
        if count and size > _MAX_BYTES_AT_ONCE:
            return traces[:count]
    return traces


def earlier_log(connection: sa.Connection, trace: StagedTrace) -> EarlierLog | None:
    """Return the log of the trace's latest stored turn, unless it was removed."""
    if trace.logged_in is None:
        return None
    event_id = trace.last_turn or trace.key
    values = {
        "ids": spellings(connection, "event_id", event_id),
        "scenarios": spellings(connection, "scenario_id", trace.logged_in),
    }
    row = connection.execute(_READ_LOG, values).first()
    return EarlierLog(*row) if row else None


def remove_spans(connection: sa.Connection, keys: Sequence[str]) -> None:
    if keys:
        connection.execute(_DELETE_SPANS, {"keys": keys})


def remove_spans_through(connection: sa.Connection, key: str, last_row_id: int) -> None:
    connection.execute(_DELETE_SPANS.where(tables.spans.c.id <= last_row_id), {"keys": [key]})


def key_suffix(scope: Iterable[str] | None) -> str:
    """Each scope has traces of its own, so that none can add to another's by using its id."""
    return "" if scope is None else "-" + digest(set(scope))


def digest(texts: Iterable[str]) -> str:
    return hashlib.sha256(jsontext.dump_bytes(sorted(texts))).hexdigest()[:16]


def checked_scope(scenarios: Sequence[str] | None) -> list[str] | None:
    if scenarios is None:
        return None
    if not isinstance(scenarios, list | tuple) or not all(isinstance(s, str) for s in scenarios):
        raise InvalidEventError("must be null or an array of text", "scenarios")
    return sorted(set(scenarios))

"""Keeping the facts of logs, and the rollups that add them up. All of it needs the write lock."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from operator import add, neg
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.intake.notes import VALUES as NOTE_VALUES
from agentaudit.shared.store.actions import action_keys, key_rows, log_actions, totals_by_tool
from agentaudit.shared.store.facts import (
    ANY_RUN,
    UNREVIEWED,
    Calls,
    Facts,
    Label,
    add_rows,
    findings_text,
    latest_note,
    log_facts,
    log_labels,
    read_facts,
    read_whole_facts,
)
from agentaudit.shared.store.rollups import (
    HIGH_NAMES,
    LOW_BITS,
    LOW_MASK,
    QUARTER,
    TOTALS_COLUMNS,
    WIDE,
    WIDTHS,
    joined,
    rollups,
    round_down,
    summands,
)
from agentaudit.shared.store.rows import among
from agentaudit.shared.store.tables import ID_BITS, logs
from agentaudit.shared.totals.sums import (
    ACTION_SUMS,
    SUMS,
    Totals,
    histogram_of,
    pack_histogram,
    unpack_histogram,
)

# A batch changes thousands of rollups, so they are plain tuples and their statement is plain SQL.
_Key = tuple[Any, ...]
_Rollup = tuple[int, ...]  # the fields of `Totals`, and then the histogram

_KEY_NAMES = ("dimension", "width", "start", "value", "scenario_id")
_VALUE_NAMES = (*Totals._fields, "histogram", *HIGH_NAMES)
_WIDE_PLACES = [Totals._fields.index(name) for name in WIDE]
_KEY_COLUMNS = [rollups.c[name] for name in _KEY_NAMES]
_UPSERT = f"""
    INSERT INTO "{rollups.name}" ({", ".join(_KEY_NAMES + _VALUE_NAMES)})
    VALUES ({", ".join("?" * len(_KEY_NAMES + _VALUE_NAMES))})
    ON CONFLICT ({", ".join(_KEY_NAMES)})
    DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in _VALUE_NAMES)}
"""
_IS_IMPLIED = rollups.c.dimension.in_([ANY_RUN.dimension, "model_name", "status", "failed"]) | (
    (rollups.c.dimension == UNREVIEWED.dimension) & (rollups.c.value == UNREVIEWED.value)
)
"""The rollups of the labels that `Facts.all_labels` adds, which have no row of their own."""
_DELETE = rollups.delete().where(*(column == sa.bindparam(column.name) for column in _KEY_COLUMNS))
_DELETE_KEY = action_keys.delete().where(*(one == sa.bindparam(one.name) for one in action_keys.c))
_OF_FACTS = (log_labels, log_actions, action_keys)
_NO_ACTIONS = tuple(Totals())[ACTION_SUMS]


def add_facts(connection: sa.Connection, by_log_id: Mapping[int, Facts]) -> None:
    """Store the facts of logs that have none, with their notes, and add them to the rollups."""
    _apply_notes(connection, by_log_id)
    rows, labels = [], []
    for log_id, facts in by_log_id.items():
        sums = {name: getattr(facts.totals, name) for name in SUMS}
        names = {name: getattr(facts, name) for name in ("scenario_id", "model_name", "status")}
        keys = {"position": facts.position, "log_id": log_id}
        rows.append({**keys, **sums, **names, "findings": findings_text(facts)})
        for label, calls in facts.labels.items():
            labels.append({"position": facts.position, **label._asdict(), **calls._asdict()})
    actions = [row for facts in by_log_id.values() for row in facts.actions]
    for table, values in (
        (log_facts, rows),
        (log_labels, labels),
        (log_actions, [row._asdict() for row in actions]),
        (action_keys, key_rows(actions)),
    ):
        if values:
            connection.execute(table.insert(), values)
    _update_rollups(connection, by_log_id.values(), subtract=False)


def remove_facts(connection: sa.Connection, log_ids: Sequence[int]) -> None:
    """Remove whatever facts these logs have, and subtract them from the rollups."""
    found = read_facts(connection, among(connection, log_facts.c.log_id, log_ids))
    if not found:
        return
    add_rows(connection, found)
    if keys := key_rows(row for facts in found.values() for row in facts.actions):
        connection.execute(_DELETE_KEY, keys)
    for table in (log_facts, log_labels, log_actions):
        connection.execute(table.delete().where(among(connection, table.c.position, list(found))))
    _update_rollups(connection, found.values(), subtract=True)


def refresh_notes(connection: sa.Connection, log_ids: Sequence[int]) -> None:
    """Count these logs' latest notes. One that has no facts yet gets them with its analysis."""
    by_log_id = read_whole_facts(connection, log_ids)
    remove_facts(connection, log_ids)
    add_facts(connection, by_log_id)


def is_damaged(connection: sa.Connection) -> bool:
    """Return whether facts have outlived their log, or the rollups are not their sum."""
    has_log = sa.exists().where(logs.c.id == log_facts.c.log_id)
    has_facts = {
        one: sa.exists().where(log_facts.c.position == one.c.position) for one in _OF_FACTS
    }
    for table, is_owned in ((log_facts, has_log), *has_facts.items()):
        if connection.scalar(sa.select(table.c.position).where(~is_owned).limit(1)) is not None:
            return True
    of_runs = sa.select(*map(sa.func.sum, summands(log_facts.c, SUMS)))
    of_labels = of_runs.join_from(
        log_facts, log_labels, log_facts.c.position == log_labels.c.position
    )
    for dimensions, expected in (
        (rollups.c.dimension == ANY_RUN.dimension, connection.execute(of_runs).one()),
        (~_IS_IMPLIED, connection.execute(of_labels).one()),
    ):
        query = sa.select(*map(sa.func.sum, summands(rollups.c, SUMS))).where(dimensions)
        for width in WIDTHS:
            found = connection.execute(query.where(rollups.c.width == width)).one()
            if joined(found, SUMS) != joined(expected, SUMS):
                return True
    return False


def clear(connection: sa.Connection) -> None:
    for table in (log_facts, *_OF_FACTS, rollups):
        connection.execute(table.delete())


def _apply_notes(connection: sa.Connection, by_log_id: Mapping[int, Facts]) -> None:
    """Put each log's latest notes into its facts. Under the lock, no new note can be missed."""
    query = sa.select(logs.c.id, latest_note("feedback"), latest_note("review"))
    query = query.where(among(connection, logs.c.id, list(by_log_id)))
    for log_id, rating, verdict in connection.execute(query).all():
        facts = by_log_id[log_id]
        for kind, latest in (("feedback", rating), ("review", verdict)):
            for value in NOTE_VALUES[kind]:
                facts.totals = facts.totals._replace(**{value: int(value == latest)})
                facts.labels.pop(Label(kind, value), None)
            if latest in NOTE_VALUES[kind]:
                facts.labels[Label(kind, latest)] = Calls()


def _update_rollups(connection: sa.Connection, runs: Iterable[Facts], subtract: bool) -> None:
    """Change the rollups. One that is left with no run goes, since its key is a run's text."""
    changes = _changes(runs)
    if not changes:
        return
    stored = _read_rollups(connection, changes)
    kept, emptied = [], []
    for key, rollup in changes.items():
        if subtract:
            rollup = tuple(map(neg, rollup))
        if key in stored:
            rollup = tuple(map(add, rollup, stored[key]))
        if rollup[0] > 0:
            kept.append((*key, *_stored_values(rollup)))
        else:
            emptied.append(dict(zip(_KEY_NAMES, key, strict=True)))
    if kept:
        mark = "?" if connection.dialect.name == "sqlite" else "%s"
        connection.exec_driver_sql(_UPSERT.replace("?", mark), kept)
    if emptied:
        connection.execute(_DELETE, emptied)


def _stored_values(rollup: _Rollup) -> list[int | bytes]:
    values: list[int | bytes] = [*rollup[:-1], pack_histogram(rollup[-1])]
    for place in _WIDE_PLACES:
        values[place] = rollup[place] & LOW_MASK
        values.append(rollup[place] >> LOW_BITS)
    return values


def _changes(runs: Iterable[Facts]) -> dict[_Key, _Rollup]:
    """Add up the runs: by quarter of an hour, and then those sums by the wider cells."""
    quarters = defaultdict(list)
    for facts in runs:
        start = round_down(facts.position >> ID_BITS, QUARTER)
        sums, histogram = facts.totals[: len(SUMS)], histogram_of(facts.totals)
        by_tool = totals_by_tool(facts.actions).items()
        acted = {Label("tool", tool): tuple(one)[ACTION_SUMS] for tool, one in by_tool}
        for label, calls in facts.all_labels().items():
            rollup = (*sums, *calls, *acted.get(label, _NO_ACTIONS), histogram)
            quarters[start, label, facts.scenario_id].append(rollup)
    cells = defaultdict(list)
    for (start, (dimension, value), scenario_id), parts in quarters.items():
        rollup = _sum(parts)
        for width in WIDTHS:
            cells[dimension, width, round_down(start, width), value, scenario_id].append(rollup)
    return {key: _sum(parts) for key, parts in cells.items()}


def _sum(parts: list[_Rollup]) -> _Rollup:
    if len(parts) == 1:
        return parts[0]
    return tuple(map(sum, zip(*parts, strict=True)))


def _read_rollups(connection: sa.Connection, keys: Collection[_Key]) -> dict[_Key, _Rollup]:
    """Return those of the rollups that exist. The keys go as one JSON parameter."""
    listed = sa.literal(json.dumps(list(keys), ensure_ascii=False))
    if connection.dialect.name == "sqlite":
        each = sa.func.json_each(listed)
    else:
        each = sa.func.json_array_elements(listed.cast(sa.JSON))
    given = each.table_valued(sa.column("value", sa.JSON))
    same = []
    for index, column in enumerate(_KEY_COLUMNS):
        field = given.c.value[index].as_string()
        same.append(column == field.cast(column.type))
    query = sa.select(*_KEY_COLUMNS, *TOTALS_COLUMNS, rollups.c.histogram)
    rows = connection.execute(query.join_from(given, rollups, sa.and_(*same))).all()
    size = len(_KEY_COLUMNS)
    return {row[:size]: (*joined(row[size:-1]), unpack_histogram(row[-1])) for row in rows}

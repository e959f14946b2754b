"""Keeping the facts of logs, and the rollups that add them up. All of it needs the write lock.

A batch changes thousands of rows, so they are plain tuples, and are written by plain SQL.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import starmap
from operator import add, neg
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.intake.notes import VALUES as NOTE_VALUES
from agentaudit.shared.store.actions import (
    action_keys,
    key_rows,
    log_actions,
    totals_by_tool,
)
from agentaudit.shared.store.facts import (
    COMMON,
    Calls,
    Facts,
    Label,
    count_rare,
    findings_text,
    latest_note,
    log_facts,
    log_labels,
    rare_dimensions,
    read_whole_facts,
)
from agentaudit.shared.store.rollups import (
    LOW_BITS,
    LOW_MASK,
    QUARTER,
    WIDE,
    WIDTHS,
    rollups,
    round_down,
)
from agentaudit.shared.store.rows import among_listed, listed, listed_rows
from agentaudit.shared.store.tables import ID_BITS, logs
from agentaudit.shared.totals.sums import (
    ACTION_SUMS,
    SUMS,
    Totals,
    histogram_of,
    pack_histogram,
    unpack_histogram,
)

_Row = tuple[Any, ...]  # in the order of its table's columns, of which the key's come first
_Rollup = tuple[int, ...]  # the fields of `Totals`, and then the histogram

_WIDE_PLACES = [Totals._fields.index(name) for name in WIDE]
_WEIGHTS = [hash((place,)) for place in range(len(Totals._fields) + 1)]
_CHECKED_AT_ONCE = 500
_TABLES = (log_facts, log_labels, rare_dimensions, log_actions, action_keys)
_WITH_LABEL = sa.select(log_facts.c.log_id).where(
    log_facts.c.position == log_labels.c.position,
    *(log_labels.c[name] == sa.bindparam(name) for name in Label._fields),
)
_NO_ACTIONS = tuple(Totals())[ACTION_SUMS]


def replace_facts(connection: sa.Connection, by_log_id: Mapping[int, Facts]) -> None:
    """Store these logs' facts, with their latest notes. Only what differs is written."""
    if not by_log_id:
        return
    stored = []
    rows = connection.execute(_notes_query(connection.dialect.name), listed(by_log_id)).all()
    for log_id, rating, verdict, position in rows:  # under the lock, no new note can be missed
        _set_note(by_log_id[log_id], "feedback", rating)
        _set_note(by_log_id[log_id], "review", verdict)
        if position is not None:
            stored.append(log_id)
    before = read_whole_facts(connection, stored)
    promoted = _mark_rare(connection, by_log_id, before)
    # The other logs of a label that stops being rare enter its rollups too.
    others = read_whole_facts(connection, list(_logs_with(connection, promoted) - by_log_id.keys()))
    after = {log_id: replace(one, rare=one.rare - promoted) for log_id, one in others.items()}
    for log_id, facts in by_log_id.items():
        if facts == before.get(log_id):
            del before[log_id]
        else:
            after[log_id] = facts
    _change(connection, before | others, after)


def remove_facts(connection: sa.Connection, log_ids: Sequence[int]) -> None:
    """Remove whatever facts these logs have, and subtract them from the rollups."""
    _change(connection, read_whole_facts(connection, log_ids), {})


def is_damaged(connection: sa.Connection) -> bool:
    """Return whether the tables hold other keys or rollups than the facts of the logs give.

    It compares sums of hashes, so that little is held in memory.
    """

    def read(*columns: Any) -> sa.CursorResult[Any]:
        return connection.execute(sa.select(*columns).execution_options(yield_per=_CHECKED_AT_ONCE))

    expected, size = 0, len(rollups.primary_key)
    try:
        for log_ids in read(logs.c.id).scalars().partitions():
            facts = read_whole_facts(connection, log_ids)
            for table, rows in _rows(facts).items():
                expected += sum(hash(row[: len(table.primary_key)]) for row in rows)
            expected += sum(starmap(_weight, _net_change([], facts.values()).items()))
        found = sum(hash(tuple(key)) for table in _TABLES for key in read(*table.primary_key))
        found += sum(_weight(row[:size], _unpacked(row[size:])) for row in read(rollups))
    except (TypeError, ArithmeticError):  # SQLite lets an edit leave text in place of a number
        return True
    return found != expected


def clear(connection: sa.Connection) -> None:
    for table in (*_TABLES, rollups):
        connection.execute(table.delete())


def _weight(key: _Row, rollup: Sequence[int]) -> int:
    """Return a hash of a rollup that is the sum of the hashes of its parts."""
    return hash(key) * sum(map(int.__mul__, rollup, _WEIGHTS))


@cache
def _notes_query(database: str) -> sa.Executable:
    stored = sa.select(log_facts.c.position).where(log_facts.c.log_id == logs.c.id)
    notes = (latest_note("feedback"), latest_note("review"))
    query = sa.select(logs.c.id, *notes, stored.scalar_subquery())
    return query.where(among_listed(database, logs.c.id))


def _set_note(facts: Facts, kind: str, latest: str | None) -> None:
    for value in NOTE_VALUES[kind]:
        if getattr(facts.totals, value) != (value == latest):
            facts.totals = facts.totals._replace(**{value: int(value == latest)})
        if value == latest:
            facts.labels[Label(kind, value)] = Calls()
        else:
            facts.labels.pop(Label(kind, value), None)


def _mark_rare(
    connection: sa.Connection, after: Mapping[int, Facts], before: Mapping[int, Facts]
) -> set[Label]:
    """Set each log's rare labels. Return those that stored logs have as rare, and are no longer."""
    added = Counter[Label]()
    for log_id, facts in after.items():
        added.update(facts.labels.keys() - (before[log_id].labels if log_id in before else ()))
    stored = count_rare(connection, added)
    common = {label for label, count in stored.items() if count + added[label] >= COMMON}
    rare = set(stored).union(*(facts.rare for facts in before.values())) - common
    for facts in after.values():
        facts.rare = rare.intersection(facts.labels)
    return {label for label in common if stored[label]}


def _logs_with(connection: sa.Connection, labels: Iterable[Label]) -> set[int]:
    return {one for label in labels for one in connection.scalars(_WITH_LABEL, label._asdict())}


def _change(
    connection: sa.Connection, before: Mapping[int, Facts], after: Mapping[int, Facts]
) -> None:
    old_rows = _rows(before)
    for table, new in _rows(after).items():
        old = old_rows[table]
        size, added = len(table.primary_key), new - old
        gone = {row[:size] for row in old - new} - {row[:size] for row in added}
        _write(connection, table, list(gone), sorted(added))
    _update_rollups(connection, _net_change(before.values(), after.values()))


def _rows(by_log_id: Mapping[int, Facts]) -> dict[sa.Table, set[_Row]]:
    rows, labels, rare, actions = (set[Any]() for _ in range(4))
    for log_id, facts in by_log_id.items():
        position, names = facts.position, (facts.scenario_id, facts.model_name, facts.status)
        rows.add((position, log_id, *facts.totals[: len(SUMS)], *names, findings_text(facts)))
        for label, calls in facts.labels.items():
            labels.add((position, *label, *calls, label in facts.rare))
        rare.update((label.dimension, position) for label in facts.rare)
        actions.update(facts.actions)
    return dict(zip(_TABLES, (rows, labels, rare, actions, key_rows(actions)), strict=True))


def _write(connection: sa.Connection, table: sa.Table, gone: list[_Row], rows: list[_Row]) -> None:
    """Delete the rows whose keys are `gone`, and insert or overwrite the others."""
    statements = _statements(connection.dialect.name, table)
    for statement, parameters in zip(statements, (gone, rows), strict=True):
        if parameters:
            connection.exec_driver_sql(statement, parameters)


@cache
def _statements(database: str, table: sa.Table) -> tuple[str, str]:
    mark = "?" if database == "sqlite" else "%s"
    names = [f'"{name}"' for name in table.c.keys()]  # noqa: SIM118
    key, others = names[: len(table.primary_key)], names[len(table.primary_key) :]
    overwritten = ", ".join(f"{name} = excluded.{name}" for name in others)
    delete = f'DELETE FROM "{table.name}" WHERE {" AND ".join(f"{one} = {mark}" for one in key)}'
    upsert = f"""
        INSERT INTO "{table.name}" ({", ".join(names)}) VALUES ({", ".join([mark] * len(names))})
        ON CONFLICT ({", ".join(key)}) DO {f"UPDATE SET {overwritten}" if others else "NOTHING"}
    """
    return delete, upsert


def _net_change(before: Iterable[Facts], after: Iterable[Facts]) -> dict[_Row, _Rollup]:
    """Add up the change: by quarter of an hour, and then those sums by the wider cells."""
    quarters = defaultdict(list)
    for facts in after:
        for key, rollup in _shares(facts):
            quarters[key].append(rollup)
    for facts in before:
        for key, rollup in _shares(facts):
            if quarters[key][:1] == [rollup]:  # most are unchanged, and in the same order
                del quarters[key][0]
            else:
                quarters[key].append(tuple(map(neg, rollup)))
    cells = defaultdict(list)
    for (start, (dimension, value), scenario_id), parts in quarters.items():
        if any(rollup := _sum(parts)):
            for width in WIDTHS:
                key = (dimension, width, round_down(start, width), value, scenario_id)
                cells[key].append(rollup)
    return {key: _sum(parts) for key, parts in cells.items()}


def _shares(facts: Facts) -> Iterator[tuple[_Row, _Rollup]]:
    """Yield what a run adds to each of its labels, in its quarter and scenario."""
    start = round_down(facts.position >> ID_BITS, QUARTER)
    sums, histogram = facts.totals[: len(SUMS)], histogram_of(facts.totals)
    by_tool = totals_by_tool(facts.actions).items()
    acted = {Label("tool", tool): tuple(one)[ACTION_SUMS] for tool, one in by_tool}
    for label, calls in facts.rolled_up().items():
        rollup = (*sums, *calls, *acted.get(label, _NO_ACTIONS), histogram)
        yield (start, label, facts.scenario_id), rollup


def _sum(parts: list[_Rollup]) -> _Rollup:
    if len(parts) == 1:
        return parts[0]
    return tuple(map(sum, zip(*parts, strict=True)))


def _update_rollups(connection: sa.Connection, changes: dict[_Row, _Rollup]) -> None:
    """Change the rollups. One that is left with no run goes, since its key is a run's text."""
    if not changes:
        return
    size = len(rollups.primary_key)
    for row in connection.execute(_rollups_query(connection.dialect.name), listed(changes)).all():
        changes[row[:size]] = tuple(map(add, changes[row[:size]], _unpacked(row[size:])))
    emptied = [key for key, rollup in changes.items() if rollup[0] <= 0]
    kept = [(*key, *_packed(rollup)) for key, rollup in changes.items() if rollup[0] > 0]
    _write(connection, rollups, emptied, kept)


def _packed(rollup: _Rollup) -> list[int | bytes]:
    values: list[int | bytes] = [*rollup[:-1], pack_histogram(rollup[-1])]
    for place in _WIDE_PLACES:
        values[place] = rollup[place] & LOW_MASK
        values.append(rollup[place] >> LOW_BITS)
    return values


def _unpacked(values: Sequence[Any]) -> list[int]:
    *sums, histogram = values[: -len(WIDE)]
    for place, high in zip(_WIDE_PLACES, values[-len(WIDE) :], strict=True):
        sums[place] += high << LOW_BITS
    return [*sums, unpack_histogram(histogram)]


@cache
def _rollups_query(database: str) -> sa.Select[Any]:
    """Select the rollups whose keys are listed."""
    given = listed_rows(database, *rollups.primary_key)
    return sa.select(rollups).where(*(rollups.c[one.name] == one for one in given.c))

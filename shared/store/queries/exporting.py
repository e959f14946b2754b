"""Logs as JSON Lines, which `send` takes back, and as CSV for a spreadsheet."""

import codecs
import csv
import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from datetime import datetime, tzinfo
from functools import partial
from typing import NamedTuple

from agentaudit.shared.files.tables import escape_cell
from agentaudit.shared.runs.conversation import GAP_KEY
from agentaudit.shared.store.queries.actions import ActionItem
from agentaudit.shared.store.tables import AgentAuditLog
from agentaudit.shared.values import jsontext

_NAMES = [field.name for field in fields(AgentAuditLog)]
# JSON allows these in a string, but many readers of lines would break the line there.
_LINE_BREAKS = [(mark.encode(), b"\\u%04x" % ord(mark)) for mark in "\x85\u2028\u2029"]


class Format(NamedTuple):
    media_type: str
    write: Callable[[Iterable[AgentAuditLog], tzinfo], Iterator[bytes]]


def log_json(log: AgentAuditLog) -> bytes:
    names = [*_NAMES, GAP_KEY] if log.history_gap else _NAMES
    return jsontext.dump_bytes({name: getattr(log, name) for name in names})


def _json_lines(logs: Iterable[AgentAuditLog], zone: tzinfo) -> Iterator[bytes]:
    for line in map(log_json, logs):
        for mark, escape in _LINE_BREAKS:
            line = line.replace(mark, escape)
        yield line + b"\n"


def _csv(
    names: list[str], time_name: str, items: Iterable[object], zone: tzinfo
) -> Iterator[bytes]:
    # Without the mark, Excel guesses a local encoding.
    yield codecs.BOM_UTF8 + _csv_row([*names, f"{time_name}_local"])
    for item in items:
        cells = [_cell(getattr(item, name)) for name in names]
        yield _csv_row([*cells, _local_time(getattr(item, time_name), zone)])


def _local_time(moment: datetime, zone: tzinfo) -> str:
    """Return the time on the reader's clock, in a form that Excel takes for a time."""
    try:
        return moment.astimezone(zone).replace(tzinfo=None).isoformat(" ", "seconds")
    except OverflowError:  # an edited row
        return ""


def _csv_row(cells: list[str]) -> bytes:
    row = io.StringIO()
    csv.writer(row).writerow(cells)
    return row.getvalue().encode()


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, datetime):
        return value.isoformat().replace("+00:00", "Z")
    if isinstance(value, str):
        return escape_cell(value)
    if type(value) is float:  # a duration or an amount, which is meant as a number
        return jsontext.dump(value)
    return escape_cell(jsontext.dump(value))


FORMATS = {
    "jsonl": Format("application/x-ndjson", _json_lines),
    "csv": Format("text/csv", partial(_csv, _NAMES, "created_at")),
}
actions_csv = partial(_csv, [field.name for field in fields(ActionItem)], "at")

"""One run in each record: our own event or exported log, or under names that its author chose."""

import uuid
from functools import partial

from agentaudit.shared.errors import InvalidEventError
from agentaudit.shared.files.adapters import Adapter, Fit, RawRuns, is_answered
from agentaudit.shared.files.names import answer_keys, is_event, turn_in
from agentaudit.shared.files.records import Record, no_answer_error
from agentaudit.shared.runs.event import EVENT_FIELDS, RESULT_FIELDS, Event, is_unread
from agentaudit.shared.values.aliases import decoded
from agentaudit.shared.values.jsontext import Json

_OUR_NAMES = EVENT_FIELDS | RESULT_FIELDS


class Events(Adapter):
    name = "events"
    is_run_per_record = True

    def fit(self, record: Record) -> Fit:
        if is_event(record.value):
            return Fit.OURS
        return Fit.NAMES if record.value.keys() <= _OUR_NAMES else Fit.NONE

    def add(self, record: Record) -> list[RawRuns]:
        fields = record.fields
        has_no_id = fields.get("event_id") in (None, "")
        if self.options.is_stream and has_no_id and not fields.get("created_at"):
            fields = fields | {"event_id": str(uuid.uuid4())}  # it is new, as it is over HTTP
        return [RawRuns(record.line, [fields], record.sources)]


class FlatRecords(Adapter):
    name = "flat records"
    is_run_per_record = True
    guesses_names = True

    def fit(self, record: Record) -> Fit:
        has_both = "user_input" in record.fields and record.has_result
        return Fit.NAMES if has_both or _has_our_names(record) else Fit.NONE

    def add(self, record: Record) -> list[RawRuns]:
        check = None if _has_our_names(record) else partial(self._check, record)
        return [RawRuns(record.line, [record.fields], record.sources, check=check)]

    def _check(self, record: Record, event: Event) -> None:
        is_run = is_answered(event["agent_result"]) or (record.has_result and event["user_input"])
        if is_unread(event) or not is_run:
            raise no_answer_error(record.value, self.options)
        taken = record.sources.get("answer")
        if taken and "answer" not in self.options.fields and (rival := _rival(record, taken)):
            first, second = map(self.options.shown, (taken, rival))
            raise InvalidEventError(
                f"both {first} and {second} may be the agent's answer, and they differ."
                " Name the right one with --field answer=NAME"
            )


def _has_our_names(record: Record) -> bool:
    return {"scenario_id", "user_input"} <= record.value.keys()


def _rival(record: Record, taken: str) -> str | None:
    """Return another column that may as well hold the answer as the one taken.

    An evaluation set keeps the expected answer beside the given one, under any of these names.
    """
    for key in answer_keys(tuple(record.value)):
        if key != taken and _text(record.value[key]) not in (None, _text(record.value[taken])):
            return key
    return None


def _text(cell: Json) -> str | None:
    """Return the text in a cell or in its messages, or None if it holds other data."""
    value = decoded(cell)
    if value is None or isinstance(value, str):
        return (value or "").strip()
    answer: str = turn_in(value).get("answer", "")
    return answer.strip() or None

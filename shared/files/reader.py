"""Makes events of a file, by the adapter of its format."""

import codecs
import hashlib
import sys
from collections import Counter
from collections.abc import Generator, Iterable, Iterator
from itertools import chain, islice, takewhile, tee
from types import ModuleType
from typing import BinaryIO

from agentaudit.shared.errors import InvalidEventError
from agentaudit.shared.files.adapters import Adapter, Fit, RawRuns, is_answered
from agentaudit.shared.files.json_values import Parsed
from agentaudit.shared.files.names import Fields, is_event
from agentaudit.shared.files.recognition import Candidate, Recogniser
from agentaudit.shared.files.records import FileOptions, Record, Refusal, parse
from agentaudit.shared.files.text import FileText
from agentaudit.shared.files.transcripts import reader_of
from agentaudit.shared.formats.sessions import AgentThread
from agentaudit.shared.intake.intake import Intake
from agentaudit.shared.runs.event import Event, is_unread
from agentaudit.shared.system.settings import Settings
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.jsontext import Json

EventAtLine = tuple[int, Event]

_SAMPLE_RECORDS = 100
_HEAD = 20


class FileReader:
    """Reads one file, a record at a time unless its format has to wait for the end."""

    def __init__(self, stream: BinaryIO, settings: Settings, options: FileOptions) -> None:
        self._text = FileText(stream, options.encoding)
        self._max_bytes = settings.max_event_bytes
        self._options = options
        self._intake = Intake(settings, options.redactor)
        self._recogniser = Recogniser(options)
        self._ids = _ContentIds()
        self._report = _FileReport()
        self._is_recognised = False
        self.head: list[Fields] = []
        """Its first records."""
        self.program: ModuleType | None = None
        """The reader of the coding agent whose transcript it is, if it is one."""
        self._values: Iterable[Parsed] = ()
        try:
            self._look_ahead()
        except InvalidEventError as error:
            self._values = [Parsed(1, error)]

    def _look_ahead(self) -> None:
        self._report.syntax, values = parse(self._text, self._options, self._max_bytes)
        self._values, ahead = tee(values)
        records = (one.value for one in islice(ahead, _HEAD) if isinstance(one.value, dict))
        self.head = list(takewhile(lambda record: not is_event(record), records))
        if not self._options.fields:
            self.program = reader_of(self.head)

    def read_transcript(self) -> tuple[list[AgentThread], list[Refusal], bool]:
        """Return its threads, its lines that are not JSON, and whether its last is unfinished."""
        assert self.program
        values = list(self._values)
        is_unfinished = self._text.ends_within_line and not isinstance(values[-1].value, dict)
        refusals = [
            Refusal(line, str(value))
            for line, value, _ in (values[:-1] if is_unfinished else values)
            if isinstance(value, InvalidEventError)
        ]
        lines = [one.value for one in values if isinstance(one.value, dict)]
        return self.program.threads(lines), refusals, is_unfinished

    def read(self) -> Iterator[EventAtLine | Refusal]:
        """Yield each event, and each bad record. A file with no run is refused just once."""
        results = self._results()
        refusals: list[Refusal] = []  # until an event shows that the fault is theirs alone
        try:
            for result in results:
                if not isinstance(result, Refusal):
                    yield from chain(refusals, [result], results)
                    return
                refusals.append(Refusal(result.line, sys.intern(result.cause)))
        except InvalidEventError as error:
            yield Refusal(1, str(error))
            return
        causes = Counter(cause for _, cause in refusals)
        if len(refusals) > 1 and (len(causes) == 1 or not self._is_recognised):
            line, cause = max(refusals, key=lambda refusal: causes[refusal.cause])
            refusals = [Refusal(line, f"{cause}. None of the {len(refusals)} records is sent")]
        yield from refusals

    def notes(self) -> list[str]:
        """Say what the file proved to be, and what its sender should know."""
        return self._report.notes(self._options, self._text.encoding)

    def _results(self) -> Iterator[EventAtLine | Refusal]:
        records = chain.from_iterable(map(self._recogniser.candidates, self._values))
        start = yield from self._start(records)
        sample = [one for one in start if isinstance(one, Candidate)]
        file_format = self._recogniser.format_of(sample, lambda record: not self._trial(record))
        self._is_recognised = bool(sample)
        for one in chain(start, records):
            if isinstance(one, Refusal):
                yield one
                continue
            try:
                adapter = self._recogniser.adapter_for(one, file_format)
                yield from self._events(adapter.add(one.record), adapter)
            except InvalidEventError as error:
                yield Refusal(one.record.line, str(error))
        yield from self._events(file_format.finish(), file_format)

    def _start(
        self, records: Iterator[Candidate | Refusal]
    ) -> Generator[Refusal, None, list[Candidate | Refusal]]:
        """Refuse the records before the first that may be a run, and return a sample from there."""
        for first in records:
            if isinstance(first, Refusal):
                yield first
            elif not first.fit and (refusal := self._trial(first.record)):
                self._recogniser.skip(first.record)
                yield refusal
            elif first.fit is Fit.OURS:
                return [first]
            else:
                return [first, *islice(records, _SAMPLE_RECORDS - 1)]
        return []

    def _trial(self, record: Record) -> Refusal | None:
        """Return why a record that fits no format is no run, unless it is one."""
        adapter = self._recogniser.fallback
        (raw,) = adapter.add(record)
        result = self._event(raw.runs[0], raw, adapter)
        return result if isinstance(result, Refusal) else None

    def _events(
        self, found: Iterable[RawRuns | Refusal], adapter: Adapter
    ) -> Iterator[EventAtLine | Refusal]:
        for raw in found:
            if isinstance(raw, Refusal):
                yield raw
                continue
            runs = []
            for fields in raw.runs:
                event = self._event(fields, raw, adapter)
                if isinstance(event, Refusal):
                    yield event
                else:
                    runs.append((event, fields))
                    self._report.add(event, fields, raw, adapter)
            self._ids.fill_in(runs, raw.is_chat)
            yield from ((raw.line, event) for event, _ in runs)

    def _event(self, fields: Fields, raw: RawRuns, adapter: Adapter) -> Event | Refusal:
        scenario = self._options.scenario
        if scenario and adapter.is_trace:
            fields = fields | {"scenario_id": scenario, "scenario_name": ""}
        elif scenario and fields.get("scenario_id") in (None, ""):
            fields = fields | {"scenario_id": scenario}
        try:
            event = self._intake.from_outside(fields)
            if raw.check:
                raw.check(event)
        except InvalidEventError as error:
            return Refusal(raw.line, str(error))
        return event


class _ContentIds:
    """Gives what came with no id the same one each time that the file is sent."""

    def __init__(self) -> None:
        self._seen: Counter[bytes] = Counter()

    def fill_in(self, runs: list[tuple[Event, Fields]], is_chat: bool) -> None:
        if is_chat:
            # A question that still waits for its answer does not make the chat another one.
            answered = [run for run in runs if is_answered(run[0]["agent_result"])] or runs
            conversation_id = self._next([_as_sent(*run) for run in answered])
            for event, _ in runs:
                event["conversation_id"] = event["conversation_id"] or conversation_id
        for event, fields in runs:
            if fields.get("event_id") in (None, ""):
                event["event_id"] = self._next(_as_sent(event, fields))

    def _next(self, redacted: Json) -> str:
        """Make an id of content that is redacted, or the id would let a secret be guessed.

        The same content twice in one file is two runs, so repeats are counted.
        """
        digest = hashlib.sha256(jsontext.dump_bytes(redacted)).digest()[:16]
        self._seen[digest] += 1
        return f"file-{digest.hex()}-{self._seen[digest]}"


def _as_sent(event: Event, fields: Fields) -> Fields:
    """Return an event without the id and the time that it was given for lack of its own."""
    content = {**event, "event_id": ""}
    if not str(fields.get("created_at") or "").strip():
        content["created_at"] = ""
    return content


class _FileReport:
    """How a file was read, so that its sender can see whether that was right."""

    def __init__(self) -> None:
        self.syntax = ""
        self._formats: dict[str, None] = {}
        self._sources: dict[tuple[str, str], None] = {}  # each field, with a name that it had
        self._warnings: Counter[str] = Counter()

    def add(self, event: Event, fields: Fields, raw: RawRuns, adapter: Adapter) -> None:
        self._formats[adapter.name] = None
        self._sources |= dict.fromkeys(raw.sources.items())
        guesses = adapter.guesses_names
        if is_unread(event):
            self._warnings["Runs in which no answer was found, kept with the status `unread`"] += 1
        elif guesses and not is_answered(event["agent_result"]):
            self._warnings["Runs with no answer"] += 1
        elif guesses and not event["user_input"]:
            self._warnings["Runs with no question (--field user_input=NAME names it)"] += 1
        if guesses and not fields.get("created_at"):
            self._warnings["Runs with no time, dated now (--field created_at=NAME names it)"] += 1

    def notes(self, options: FileOptions, encoding: str) -> list[str]:
        if not self._formats:
            return []
        encoding = codecs.lookup(encoding).name
        syntax = self.syntax
        if encoding not in ("ascii", "utf-8", "utf-8-sig"):
            syntax += f", {encoding}"
        notes = []
        if (*self._formats, syntax) != ("events", "JSON"):  # which is what a sender expects
            notes.append(f"Read as {' and '.join(self._formats)} ({syntax}).")
            if renamed := [f"{ours}={name}" for ours, name in self._sources if ours != name]:
                notes[0] += f" Fields: {', '.join(map(options.shown, renamed))}."
        for field, path in options.fields.items():
            if (field, path) not in self._sources:
                notes.append(f"No record has {options.shown(path)}, which --field names.")
        return notes + [f"{warning}: {count}." for warning, count in self._warnings.items()]

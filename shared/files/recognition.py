"""Tells which format a file has, and which of its records belong to that format."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from agentaudit.shared.errors import InvalidEventError
from agentaudit.shared.files.adapters import Adapter, Fit, adapter_types
from agentaudit.shared.files.adapters.flat_records import FlatRecords
from agentaudit.shared.files.json_values import Parsed
from agentaudit.shared.files.names import unwrap
from agentaudit.shared.files.records import NAME_FIELDS, FileOptions, Record, Refusal
from agentaudit.shared.values.aliases import Aliases

_MAX_WRAPPERS = 3
_ENTRY_TYPE = Aliases("type event kind envelope.type envelope.event envelope.kind")


class Candidate(NamedTuple):
    """A record, with the adapter that fits it best."""

    record: Record
    adapter: Adapter
    fit: Fit


class Recogniser:
    """Has one adapter of each format, for one file."""

    def __init__(self, options: FileOptions) -> None:
        self._options = options
        self._adapters = [adapter(options) for adapter in adapter_types()]
        self._skipped: Counter[str] = Counter()  # by the type of entry
        # A framework's result has none of the names, and only reading it shows that it is a run.
        self.fallback = next(one for one in self._adapters if isinstance(one, FlatRecords))

    def candidates(self, parsed: Parsed, wrappers: int = 0) -> Iterator[Candidate | Refusal]:
        """Yield the record that a value is, or else those that it wraps."""
        line, value, array = parsed
        if isinstance(value, InvalidEventError):
            yield Refusal(line, str(value))
            return
        if not isinstance(value, dict):
            yield Refusal(line, "a record must be a JSON object")
            return
        record = Record(line, value, array, self._options)
        fits = [adapter.fit(record) for adapter in self._adapters]
        best = max(fits)
        may_wrap = best in (Fit.NONE, Fit.NAMES) and wrappers < _MAX_WRAPPERS
        if may_wrap and (inner := unwrap(value, self._options.fields)):
            for one in inner:
                yield from self.candidates(Parsed(line, one, array), wrappers + 1)
        else:
            yield Candidate(record, self._adapters[fits.index(best)], best)

    def skip(self, record: Record) -> None:
        """Take note of a record that is no run, and that comes before any that may be one."""
        self._skipped[_ENTRY_TYPE.label(record.value)] += 1

    def format_of(self, sample: list[Candidate], is_run: Callable[[Record], bool]) -> Adapter:
        """Return the adapter that most of a sample fits, or raise InvalidEventError."""
        votes = Counter(one.adapter for one in sample if one.fit > Fit.POSSIBLE)
        chosen = max(votes, key=votes.__getitem__, default=self.fallback)
        best = max((one.fit for one in sample if one.adapter is chosen), default=Fit.NONE)
        if best < Fit.EXACT and not self._options.fields:
            self._refuse_program_log(sample, may_have_header=best is Fit.SHAPE)
            if sample and not votes:
                runs = sum(is_run(one.record) for one in sample)
                if 2 * runs < len(sample) + self._skipped.total():
                    raise InvalidEventError(f"few of its records have an answer. {NAME_FIELDS}")
        return chosen

    def _refuse_program_log(self, sample: list[Candidate], may_have_header: bool) -> None:
        """Refuse entries of several types, if half of them fit no format.

        Such is a coding agent's log, where `{"type": "tool", "output": "ok"}` would pass for a run.
        """
        types = [_ENTRY_TYPE.label(one.record.value) for one in sample]
        unknown = Counter(name for name, one in zip(types, sample, strict=True) if not one.fit)
        known = len(sample) - unknown.total()
        if not may_have_header:
            unknown += self._skipped
        del unknown[""]
        names = list(filter(None, dict.fromkeys([*self._skipped, *types])))
        if len(names) > 1 and unknown.total() >= known:
            raise InvalidEventError(
                "this is a program's log in a format that is not read. Its entries have the types"
                f" {self._options.shown(*names)}"
            )

    def adapter_for(self, candidate: Candidate, file_format: Adapter) -> Adapter:
        """Return the adapter for a record of a file. Raises InvalidEventError if it has none."""
        record, adapter, fit = candidate
        if not file_format.is_run_per_record:
            if (fit and adapter is file_format) or file_format.fit(record):
                return file_format
        elif fit <= Fit.POSSIBLE:
            return self.fallback
        elif adapter.is_run_per_record:
            return adapter
        keys = self._options.shown(*record.value)
        raise InvalidEventError(
            f"the file is read as {file_format.name}, and a record with the keys {keys} is not that"
        )

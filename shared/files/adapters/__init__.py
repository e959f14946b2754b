"""The formats of files. To add one, add a module here with a subclass of `Adapter`."""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from functools import cache
from typing import ClassVar, NamedTuple

from agentaudit.shared.files.names import Fields
from agentaudit.shared.files.records import FileOptions, Record, Refusal
from agentaudit.shared.runs.event import Event


class Fit(IntEnum):
    """How surely a record is of a format. The surest adapter gets it."""

    NONE = 0
    POSSIBLE = 1  # it may stand in such a file, but does not show that this is one
    NAMES = 2  # it has common names, such as `question` and `answer`
    SHAPE = 3  # it has a structure that many programs write, such as a list of messages
    EXACT = 4  # it has keys that only this format has
    OURS = 5  # it is an event, whatever other keys its sender has added


class RawRuns(NamedTuple):
    """The fields of one run, or of each turn of one chat, not yet checked or redacted."""

    line: int
    runs: list[Fields]
    sources: Mapping[str, str] = {}
    """The name that each field had in the file."""
    is_chat: bool = False
    check: Callable[[Event], None] | None = None
    """Raises InvalidEventError if the event shows that the record was no run after all."""


class Adapter(ABC):
    """Translates the records of one file."""

    name: ClassVar[str]
    is_run_per_record: ClassVar[bool] = False
    """Whether each record stands alone. Records of such formats may share a file."""
    is_trace: ClassVar[bool] = False
    """Whether its scenario is only a span's name, which gives way to the one that was chosen."""
    guesses_names: ClassVar[bool] = False
    """Whether a missing question, answer or time may be there under a name that we do not know."""

    def __init__(self, options: FileOptions) -> None:
        self.options = options

    @abstractmethod
    def fit(self, record: Record) -> Fit: ...

    @abstractmethod
    def add(self, record: Record) -> Iterable[RawRuns | Refusal]:
        """Return the runs that this record completes. Raises InvalidEventError."""

    def finish(self) -> Iterable[RawRuns | Refusal]:
        """Return the runs that had to wait for the end of the file."""
        return ()


@cache
def adapter_types() -> list[type[Adapter]]:
    """Return every adapter, by name, which is how two equal fits are settled."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    return sorted(Adapter.__subclasses__(), key=lambda adapter: adapter.name)


def is_answered(result: Mapping[str, object]) -> bool:
    return any(map(result.get, ("answer", "tool_calls", "structured_output", "error")))

"""Reads files and folders into events. It needs no server."""

import glob
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from agentaudit.shared.files.reader import EventAtLine, FileReader
from agentaudit.shared.files.records import FileOptions, Refusal
from agentaudit.shared.formats.sessions import AgentThread, join_threads
from agentaudit.shared.intake.intake import Intake
from agentaudit.shared.runs.event import Event
from agentaudit.shared.system.settings import Settings
from agentaudit.shared.values.serializer import clean

Found = tuple[str, Event | str]
"""A place, such as a file's line, and the event that is there or why that is refused."""

Results = Iterable[EventAtLine | Refusal]

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")
_NO_RUNS_IN = {".git", "node_modules", "tool-results"}  # the last holds Claude Code's long outputs
# Claude Code's records of its sub-agents. A workflow's would pass for a run, and count them again.
_SIDE_FILES = ("workflows/wf_*.json", "workflows/wf_*/journal.jsonl", "agent-*.meta.json")
_MAX_NAMED = 10
_STILL_WRITTEN = "its last line is unfinished. If it is still being written, send it again later."


class PathReader:
    """A session's transcripts are read together, after the other files."""

    def __init__(
        self,
        settings: Settings,
        options: FileOptions,
        watch: Callable[[Results, BinaryIO], Results] = lambda results, _: results,
    ) -> None:
        self._settings, self._options, self._watch = settings, options, watch
        self._intake = Intake(settings, options.redactor)
        self._notes: list[str] = []
        self._skipped: list[str] = []
        self._transcripts: dict[Path, str] = {}  # with a sub-agent's pattern for its parent's file
        self._kin: dict[Path | str, Path | str] = {}
        self._has_several = False

    def read(self, paths: Iterable[str]) -> Iterator[Found]:
        """Yield what these files and folders hold. `-` is standard input."""
        given = {path: _files_at(path) for path in map(Path, paths)}
        self._has_several = sum(map(len, given.values())) > 1 or any(map(Path.is_dir, given))
        for path, files in given.items():
            skipped = len(self._skipped)
            for file in files:
                yield from self._read_file(file, is_named=file is path)
            if len(self._skipped) - skipped == len(files):
                yield str(path), "no file in this folder holds a run"
        families = defaultdict(list)
        for file in sorted(self._transcripts, key=os.path.getmtime):  # a fork follows its original
            families[self._eldest(file)].append(file)
        for family in families.values():
            if parent := self._parent_left_out(family):
                cause = f"a sub-agent's work is part of a turn; send it with {clean(parent)}"
                yield clean(str(family[0])), cause
            else:
                yield from self._read_family(self._opened(family))

    def notes(self) -> list[str]:
        """Say what the files proved to be, and which of a folder's were left out."""
        more = len(self._skipped) - _MAX_NAMED
        rest = [f"{more} more files hold no run, and are left out."] if more > 0 else []
        return [*dict.fromkeys(self._notes), *self._skipped[:_MAX_NAMED], *rest]

    def _read_file(self, file: Path, is_named: bool) -> Iterator[Found]:
        is_input = str(file) == "-"
        try:
            with nullcontext(sys.stdin.buffer) if is_input else file.open("rb") as stream:
                options = replace(self._options, is_stream=is_input)
                reader = FileReader(stream, self._settings, options)
                if reader.program:
                    yield from self._add_transcript(file, reader)
                else:
                    yield from self._read_runs(file, self._watch(reader.read(), stream), is_named)
        except OSError as error:
            yield clean(str(file)), f"it cannot be read: {error.strerror}"
        else:
            prefix = f"{clean(str(file))}: " if self._has_several else ""
            self._notes += [prefix + note for note in reader.notes()]

    def _read_runs(self, file: Path, results: Results, is_named: bool) -> Iterator[Found]:
        """A file that only happens to lie in a folder is no fault if it holds no run."""
        found = self._placed(file, results)
        refusals: list[Found] = []
        for place, result in found:
            if is_named or not isinstance(result, str):
                yield from chain(refusals, [(place, result)], found)
                return
            refusals.append((place, result))
        if not is_named:
            cause = refusals[0][1] if refusals else "it is empty"
            self._skipped.append(f"{clean(str(file))} is left out: {cause}")

    def _add_transcript(self, file: Path, reader: FileReader) -> Iterator[Found]:
        """Put a file with those that share an id with it. A pipe cannot wait for them."""
        assert reader.program
        self._notes.append(f"Read as {reader.program.NAME}'s transcripts.")
        if not file.is_file():
            yield from self._read_family([(file, reader)])
            return
        self._transcripts[file] = reader.program.parent_pattern(file.resolve(), reader.head)
        for one in filter(None, reader.program.relatives(file.resolve(), reader.head)):
            self._kin[self._eldest(file)] = self._eldest(one)

    def _eldest(self, member: Path | str) -> Path | str:
        """Return what stands for all the files and ids that are related to this one."""
        while (above := self._kin.setdefault(member, member)) != member:
            self._kin[member], member = self._kin[above], above
        return member

    def _parent_left_out(self, family: list[Path]) -> str:
        """Return the file with which these sub-agents' work would count again, if there is one."""
        patterns = [self._transcripts[file] for file in family]
        found = (name for pattern in patterns for name in glob.iglob(pattern))  # noqa: PTH207
        own = {str(file.resolve()) for file in family}
        return next((name for name in found if name not in own), "") if all(patterns) else ""

    def _opened(self, files: list[Path]) -> Iterator[tuple[Path, FileReader]]:
        for file in files:
            with file.open("rb") as stream:
                yield file, FileReader(stream, self._settings, self._options)

    def _read_family(self, readers: Iterable[tuple[Path, FileReader]]) -> Iterator[Found]:
        threads: list[AgentThread] = []
        for file, reader in readers:
            own, refusals, is_unfinished = reader.read_transcript()
            threads += own
            yield from self._placed(file, refusals)
            if is_unfinished:
                self._notes.append(f"{clean(str(file))}: {_STILL_WRITTEN}")
        for turn in join_threads(threads):
            fields = turn.fields()
            fields["scenario_id"] = self._options.scenario or fields["scenario_id"]
            # Unlike a record, a turn that is too large is cut, since no one can mend it.
            event = self._intake.from_agent(fields)
            yield f"{clean(str(file))}, the turn at {event['created_at']}", event

    def _placed(self, file: Path, results: Results) -> Iterator[Found]:
        prefix = f"{clean(str(file))}, " if self._has_several else ""
        return ((f"{prefix}line {line}", result) for line, result in results)


def _files_at(path: Path) -> list[Path]:
    """Return a folder's files of data. A transcript has its sub-agents' in a folder of its name."""
    if path.is_dir():
        return sorted(
            file
            for file in path.rglob("*")
            if file.name.lower().removesuffix(".zst").endswith(_SUFFIXES)
            and file.is_file()
            and _NO_RUNS_IN.isdisjoint(file.relative_to(path).parts)
            and not any(map(file.match, _SIDE_FILES))
        )
    helpers = path.parent / path.stem / "subagents"
    return [path, *_files_at(helpers)] if helpers.is_dir() else [path]

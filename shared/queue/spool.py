"""The spool: where jobs wait on the local disk while Redis is away.

A job that `add` returned for reaches Redis at least once. Each job is a file of its own, so
threads, processes and forks need no lock. If the process dies:

- while writing: only a `.tmp` file is left. No receipt was given, and it is swept up later.
- after the rename: the file is whole, and any process on this data folder sends it.
- between sending and deleting: it is sent again, and the database stores it once.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from agentaudit.shared import jsontext
from agentaudit.shared.disk import make_private_folder, sync_folder, write_synced
from agentaudit.shared.errors import AuditWriteError
from agentaudit.shared.event import id_key
from agentaudit.shared.queue.jobs import Job, Sender, in_batches
from agentaudit.shared.settings import Settings

ABANDONED_SECONDS = 3600


class Spool:
    """Files are named `<time>-<event>-<size>-<job>.job`: a listing gives order, content and use."""

    def __init__(self, settings: Settings) -> None:
        self.folder = settings.spool_dir
        self._limit = settings.max_spool_bytes
        self._used = 0
        self._recount_at = 0.0

    def add(self, jobs: Sequence[Job]) -> None:
        try:
            make_private_folder(self.folder)
            contents = [_encode(job) for job in jobs]
            self._reserve(sum(map(len, contents)))
            for job, content in zip(jobs, contents, strict=True):
                name = f"{time.time_ns():020}-{_tag(job.sender.event_id)}-{len(content)}-{job.id}"
                draft = self.folder / f"{name}.tmp"
                write_synced(draft, content)
                draft.rename(draft.with_suffix(".job"))
            sync_folder(self.folder)
        except OSError as error:
            raise AuditWriteError(
                f"The spool cannot be written ({error.strerror})."
                " Free some space, or check AUDIT_DATA_DIR."
            ) from None

    def drain(self, send: Callable[[list[Job]], None]) -> int:
        """Hand the jobs to `send`, oldest first, and delete those that it returned for."""
        sent = 0
        for batch in in_batches(self.jobs()):
            send([job for _, job in batch])
            for path, _ in batch:
                path.unlink(missing_ok=True)
            sent += len(batch)
        self._sweep()
        return sent

    def jobs(self) -> Iterator[tuple[Path, Job]]:
        for name in sorted(self._names(".job")):
            path = self.folder / name
            try:
                content = path.read_bytes()
            except (FileNotFoundError, PermissionError):  # another process has it, or owns it
                continue
            yield path, _decode(content)

    def holding(self, event_ids: Sequence[str]) -> set[str]:
        """Those of the events that wait here."""
        tags = {name[21:37] for name in self._names(".job")}
        return {event_id for event_id in event_ids if tags and _tag(event_id) in tags}

    def senders_of(self, event_id: str) -> Iterator[Sender]:
        """Who sent each copy of the event that waits here."""
        tag = _tag(event_id)
        for name in self._names(".job"):
            if name[21:37] == tag:
                with suppress(OSError), (self.folder / name).open("rb") as file:
                    yield _decode(file.readline()).sender

    def usage(self) -> tuple[int, int]:
        """How many jobs wait, and their bytes."""
        names = self._names(".job")
        sizes = (name[38:].partition("-")[0] for name in names)
        return len(names), sum(int(size) for size in sizes if size.isdecimal())

    def _reserve(self, size: int) -> None:
        # Other processes add and drain too. Listing a large spool is slow, so it is counted
        # only as often as keeps that to a twentieth of the time, and always before a refusal.
        start = time.monotonic()
        if start >= self._recount_at or self._used + size > self._limit:
            self._used = self.usage()[1]
            self._recount_at = start + 20 * (time.monotonic() - start)
        if self._used + size > self._limit:
            raise AuditWriteError(
                f"The spool is full at {self._limit} bytes. Raise AUDIT_MAX_SPOOL_BYTES."
            )
        self._used += size

    def _sweep(self) -> None:
        for name in self._names(".tmp"):
            with suppress(OSError):
                if time.time() - (self.folder / name).stat().st_mtime > ABANDONED_SECONDS:
                    (self.folder / name).unlink()

    def _names(self, suffix: str) -> list[str]:
        try:
            names = os.listdir(self.folder)  # noqa: PTH208 (far quicker than making Paths)
        except OSError:
            return []
        return [name for name in names if name.endswith(suffix)]


def _tag(event_id: str) -> str:
    return hashlib.sha256(id_key(event_id).encode()).hexdigest()[:16]


def _encode(job: Job) -> bytes:
    head = {"id": job.id, "created_at": job.created_at, "sender": job.sender._asdict()}
    return jsontext.dump_bytes(head) + b"\n" + job.call


def _decode(content: bytes) -> Job:
    """A damaged file is sent as it is. The worker makes it a dead letter, where people see it."""
    line, _, call = content.partition(b"\n")
    try:
        head = jsontext.load(line)
        sender = Sender(*(str(head["sender"][name]) for name in Sender._fields))
        return Job(call, sender, str(head["id"]), str(head["created_at"]))
    except (ValueError, KeyError, TypeError):
        return Job(content)

"""The files that `send` and `check` read, and the options that say how."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

import click

from agentaudit.shared.files import FileOptions, PathReader, field_named
from agentaudit.shared.runs.event import Event
from agentaudit.shared.system.settings import Settings
from agentaudit.shared.values.text import printable

T = TypeVar("T")


def _check_encoding(_context: click.Context, _option: click.Option, name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, UnicodeError):
        raise click.BadParameter("no such text encoding. Try gbk, big5 or cp1252.") from None
    return name


def _read_fields(
    _context: click.Context, _option: click.Option, pairs: Sequence[str]
) -> dict[str, str]:
    fields = {}
    for pair in pairs:
        ours, _, theirs = pair.partition("=")
        field = field_named(ours)
        if not (field and theirs):
            raise click.BadParameter(
                "give one of our fields and the file's name for it, such as answer=bot_said."
                " Ours include user_input, answer, references, created_at, conversation_id,"
                " user_id, event_id and messages."
            )
        fields[field] = theirs
    return fields


_PARAMETERS = (
    click.argument("files", type=click.Path(exists=True, allow_dash=True), nargs=-1, required=True),
    click.option(
        "--scenario", metavar="ID", default="", help="The scenario of runs that name none."
    ),
    click.option(
        "--field",
        "fields",
        multiple=True,
        metavar="OURS=THEIRS",
        callback=_read_fields,
        help="The file's name, or dotted path, for one of our fields. Repeatable.",
    ),
    click.option(
        "--encoding",
        metavar="NAME",
        callback=_check_encoding,
        help="The files' encoding, such as big5.",
    ),
)


def file_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command `files`, `scenario`, `fields` and `encoding`."""
    for add in reversed(_PARAMETERS):
        command = add(command)
    return command


def read_events(
    files: Sequence[str], settings: Settings, options: FileOptions, tally: Counter[str]
) -> Iterator[tuple[str, Event]]:
    """Yield each event with its place. Refusals are reported at once, and formats at the end."""
    # On a terminal, the bar follows one file's bytes. Of a folder or a pipe, it counts events.
    is_one_file = len(files) == 1 and Path(files[0]).is_file()
    is_shown = sys.stderr.isatty()
    reader = PathReader(settings, options, partial(_follow_bytes, is_shown and is_one_file))
    hidden = is_one_file or not is_shown
    with click.progressbar(
        reader.read(files), label="Reading", show_pos=True, file=sys.stderr, hidden=hidden
    ) as results:
        for place, result in results:
            if isinstance(result, str):
                tally["refused"] += 1
                click.echo(printable(f"{place}: {result}"), err=True)
            else:
                yield place, result
    for note in reader.notes():
        click.echo(printable(note), err=True)


def _follow_bytes(is_shown: bool, items: Iterable[T], file: BinaryIO) -> Iterator[T]:
    if not (is_shown and file.seekable()):
        yield from items
        return
    size = os.fstat(file.fileno()).st_size
    with click.progressbar(length=size, label="Reading", file=sys.stderr) as bar:
        for item in items:
            bar.update(file.tell() - bar.pos)
            yield item

"""The files that `send` and `check` read, and the options that say how."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO, TypeVar

import click

from agentaudit.shared.files import Options, PathReader, field_named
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
    files: Sequence[str], settings: Settings, options: Options, tally: Counter[str]
) -> Iterator[tuple[str, Event]]:
    """Yield each event with its place. Refusals are reported at once, and formats at the end."""
    reader = PathReader(settings, options, _with_progress)
    for place, result in reader.read(files):
        if isinstance(result, str):
            tally["refused"] += 1
            click.echo(printable(f"{place}: {result}"), err=True)
        else:
            yield place, result
    for note in reader.notes():
        click.echo(printable(note), err=True)


def _with_progress(items: Iterable[T], file: BinaryIO) -> Iterator[T]:
    """The bar follows the file's bytes or, for a pipe, counts events. Only a terminal gets it."""
    if not sys.stderr.isatty():
        yield from items
    elif not file.seekable():
        with click.progressbar(items, label="Reading", show_pos=True, file=sys.stderr) as counted:
            yield from counted
    else:
        size = os.fstat(file.fileno()).st_size
        with click.progressbar(length=size, label="Reading", file=sys.stderr) as bar:
            for item in items:
                bar.update(file.tell() - bar.pos)
                yield item

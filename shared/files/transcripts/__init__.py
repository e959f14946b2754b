"""Coding agents' transcripts. Two programs' are read, and others' are refused by name.

Their lines look like messages and flat records. Read as those, a program's notices would become
questions, its progress would become runs, and each reply's tokens would count several times.
"""

import tomllib
from pathlib import Path
from types import ModuleType

from agentaudit.shared.errors import InvalidEventError
from agentaudit.shared.files.names import Fields
from agentaudit.shared.files.transcripts import claude_code, codex

_READERS = {module.NAME: module for module in (claude_code, codex)}
_SIGNS = tomllib.loads(Path(__file__).with_name("programs.toml").read_text(encoding="utf-8"))
_PATTERNS = [(program, sign.split()) for program, signs in _SIGNS.items() for sign in signs]


def reader_of(head: list[Fields]) -> ModuleType | None:
    """Return the module that reads a file with these first lines, if it is a transcript.

    Raises InvalidEventError for that of another program.
    """
    for program, sign in _PATTERNS:
        if any(all(_holds(line, word) for word in sign) for line in head):
            if program not in _READERS:
                raise InvalidEventError(
                    f"this is a transcript of {program}, which is not read."
                    " Only Claude Code's and Codex's session files are"
                )
            return _READERS[program]
    return None


def _holds(line: Fields, word: str) -> bool:
    path, _, wanted = word.partition("=")
    outer, _, name = path.rpartition(".")
    holder = line.get(outer) if outer else line
    if not isinstance(holder, dict) or name not in holder:
        return False
    return not wanted or holder[name] in wanted.split("|")

"""Regular expressions: RE2 made safe for a host process, and the built-in pattern files."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import re2  # type: ignore[import-untyped]

Match: TypeAlias = "re.Match[str]"  # RE2's matches have the same methods

MAX_MATCH_LENGTH = 4096
"""How far past its start a pattern is sure to be followed while it has not yet matched."""

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_count_fork)


def _options() -> Any:
    options = re2.Options()
    options.log_errors = False  # RE2 would print the pattern, which may be a known secret
    # RE2's own cache is keyed by options: this keeps a child from getting its parent's objects.
    options.max_mem = 32 * 1024 * 1024 + _forks
    return options


class _PerProcess:
    """Compiles on first use, and again after a fork: another thread may have held RE2's lock."""

    def __init__(self) -> None:
        self._by_fork: dict[int, Any] = {}

    def _compile(self) -> Any:
        raise NotImplementedError

    @property
    def _compiled(self) -> Any:
        if _forks not in self._by_fork:
            self._by_fork[_forks] = self._compile()
        return self._by_fork[_forks]


class Pattern(_PerProcess):
    def __init__(self, source: str) -> None:
        super().__init__()
        self.source = f"(?m){source}"
        self._alone = PatternSet([source])  # finds no groups, so it is several times as quick

    def _compile(self) -> Any:
        return re2.compile(self.source, _options())

    def syntax_error(self) -> str:
        """Return why RE2 refuses the pattern, or an empty string."""
        try:
            self._compiled  # noqa: B018
        except re2.error as error:
            cause = error.args[0]
            return cause.decode(errors="replace") if isinstance(cause, bytes) else str(cause)
        return ""

    def occurs_in(self, data: bytes) -> bool:
        return bool(self._alone.occurring(data))

    def matches(self, text: str) -> Iterator[tuple[int, Match]]:
        """Yield each match, after the offset to add to its positions.

        One RE2 search is linear, but a search for every match need not be: `a.*b|a` reads to the
        end for each `a`. So a long text is searched in overlapping windows.
        """
        position = 0
        while position < len(text):
            offset, found = self._window(text, position, 2 * MAX_MATCH_LENGTH)
            limit = (
                position + MAX_MATCH_LENGTH
                if position + 2 * MAX_MATCH_LENGTH < len(text)
                else len(text)
            )
            position = limit
            for match in found:
                if offset + match.start() >= limit:
                    break
                if offset + match.end() > limit + MAX_MATCH_LENGTH // 2:
                    offset, match = self._whole(text, offset + match.start())
                    position = offset + match.end()
                    yield offset, match
                    break
                position = max(position, offset + match.end())
                yield offset, match

    def _whole(self, text: str, start: int) -> tuple[int, Match]:
        """Return the match at `start`, which a window may have cut short."""
        width = 4 * MAX_MATCH_LENGTH
        while True:
            offset, found = self._window(text, start, width)
            match = next(found)
            if start + width >= len(text) or match.end() < width - MAX_MATCH_LENGTH:
                return offset, match
            width *= 2

    def _window(self, text: str, start: int, width: int) -> tuple[int, Iterator[Match]]:
        offset = max(0, start - 1)  # a character more on each side, for ^, $ and \b to see
        piece = text[offset : start + width + 1]
        return offset, self._compiled.finditer(piece, start - offset, start - offset + width)


class PatternSet(_PerProcess):
    """Tells in one pass which of many patterns occur."""

    def __init__(self, sources: Sequence[str]) -> None:
        super().__init__()
        self._sources = sources

    def _compile(self) -> Any:
        patterns = re2.Set.SearchSet(_options())
        for source in self._sources:
            patterns.Add(f"(?m){source}")
        patterns.Add(r"\A")  # always occurs, which tells "none" from RE2's silent failure
        patterns.Compile()
        return patterns

    def occurring(self, data: bytes) -> list[int]:
        found = self._compiled.Match(data)
        if not found:
            raise MemoryError("RE2 could not finish its search")
        return sorted(found)[:-1]


def literal(text: str) -> str:
    return str(re2.escape(text))


@cache
def rule_file(name: str) -> dict[str, Any]:
    return tomllib.loads((Path(__file__).parent / "rules" / f"{name}.toml").read_text("utf-8"))


def expand(pattern: str, extra: Mapping[str, str] | None = None) -> str:
    """Fill each `{{name}}` from `words.toml`, with more alternatives from `extra`."""

    def fill(slot: re.Match[str]) -> str:
        more = f"|{extra[slot[1]]}" if extra and extra.get(slot[1]) else ""
        return f"(?:{expand(rule_file('words')[slot[1]], extra)}{more})"

    # A line break and the indentation after it only lay a long pattern out.
    return re.sub(r"\{\{(\w+)\}\}", fill, re.sub(r"^  +|\n *", "", pattern))


@cache
def word_pattern(name: str) -> re.Pattern[str]:
    """Compile an entry of `words.toml` with Python's `re`. Use it only on short texts."""
    return re.compile(expand(f"{{{{{name}}}}}"), re.ASCII)

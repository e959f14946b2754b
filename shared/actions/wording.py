"""Loads `wording.toml`, and cuts what was said into clauses."""

import ast
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from importlib.resources import files
from typing import NamedTuple

from agentaudit.shared.actions.names import words_of
from agentaudit.shared.explain.sentences import split_prose
from agentaudit.shared.values.aliases import decoded
from agentaudit.shared.values.cache import TextCache
from agentaudit.shared.values.jsontext import Json

MAX_LENGTH = 4_000  # characters that are read at each end of a message
_MAX_REPR_LENGTH = 100_000

_DATA = tomllib.loads(files(__package__).joinpath("wording.toml").read_text(encoding="utf-8"))
_PLAIN = str.maketrans("’？*", "'? ")
_BREAK = re.compile(
    r"(?<!\d),|,(?!\d)|[;，；。！!~～…—]|\.(?!\w)|(?<=\?)|(?<![a-z])(?=but |however|except )"
    r"|(?=但|不过|可是)| and (?=(?:also|please|keep|leave|do|don't|let|tell|if|i)\b)"
    r"|(?<=[\u4e00-\u9fff]) +(?=[\u4e00-\u9fff])"
)


class Clause(NamedTuple):
    text: str
    """In lower case."""
    sentence: tuple[int, int]


@cache
def pattern(section: str, name: str) -> re.Pattern[str]:
    """Return a list of words as one pattern. An English word matches only whole."""
    words = [word.replace("_", " ") for word in _DATA[section][name].split()]
    whole = [word for word in words if re.search("[a-z]", word) and word != "n't"]
    rest = [word for word in words if word not in whole]
    return re.compile("|".join([rf"(?<![a-z])(?:{'|'.join(whole)})(?![a-z])", *rest]), re.ASCII)


def says(signal: str, text: str) -> bool:
    return pattern("signals", signal).search(text) is not None


@lru_cache(maxsize=4096)
def is_field(kind: str, name: str) -> bool:
    return pattern("fields", kind).search(spelled_out(name)) is not None


def spelled_out(name: str) -> str:
    """Return a tool's or a field's name as words: "orderId" gives "order id"."""
    return (" " if name.isascii() else "").join(words_of(name))


@lru_cache(maxsize=512)
def named(section: str, text: str) -> dict[str, int]:
    """Return the verbs or things that a text names, each with where it first does."""
    found = ((name, pattern(section, name).search(text)) for name in _DATA[section])
    return {name: match.start() for name, match in found if match}


@TextCache
def clauses_of(message: str) -> list[Clause]:
    text = message
    if len(text) > 2 * MAX_LENGTH:
        text = text[:MAX_LENGTH].ljust(len(text) - MAX_LENGTH, "\n") + text[-MAX_LENGTH:]
    return [
        Clause(part.strip(), (start, end))
        for start, end in list(split_prose(text)) or [(0, len(text))]  # only a sign, such as 👍
        for part in _BREAK.split(text[start:end].translate(_PLAIN).lower())
        if part.strip()
    ]


def leaves(value: Json) -> Iterator[tuple[str, str]]:
    """Yield each plain value as text, with its field's name. JSON within a string is read too."""
    waiting = [("", value)]
    while waiting:
        field, value = waiting.pop()
        if field in ("", "text", "args", "arguments", "result", "output", "value"):
            value = _parsed(value)
        if isinstance(value, dict):
            waiting += ((str(name), one) for name, one in reversed(value.items()))
        elif isinstance(value, list):
            waiting += ((field, one) for one in reversed(value))
        elif value is not None:
            yield field, str(value)


def _parsed(value: Json) -> Json:
    if isinstance(value, str) and value.startswith(("{'", "[{'")) and len(value) < _MAX_REPR_LENGTH:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(value)  # some frameworks keep `str(result)`
    return decoded(value)

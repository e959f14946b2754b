"""Loads `wording.toml`, and cuts what was said into clauses."""

import ast
import re
import tomllib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from importlib.resources import files
from itertools import repeat
from typing import NamedTuple

from agentaudit.shared.actions.names import words_of
from agentaudit.shared.explain.sentences import split_prose
from agentaudit.shared.values.aliases import decoded
from agentaudit.shared.values.cache import TextCache
from agentaudit.shared.values.jsontext import Json

_MAX_LENGTH = 4_000  # characters that are read at each end of a message
_MAX_REPR_LENGTH = 100_000
_MAY_HOLD_JSON = {"", "text", "args", "arguments", "result", "output", "value"}

_DATA = tomllib.loads(files(__package__).joinpath("wording.toml").read_text(encoding="utf-8"))
_SIMPLIFIED = str.maketrans(_DATA["letters"]["written"], _DATA["letters"]["read"])
_TO_BE = r"(?:be|(?:want|need|like|get)(?: \S+){1,4})"
_ORDINALS = "first 一 1,second 二 两 two 2,third 三 three 3,fourth 四 4,fifth 五 5".split(",")  # noqa: SIM905
_PICK = re.compile(
    r"(?:first |前)(?P<count>two|three|[两二三23])|(最后)|^([1-5])$"
    r"|(?:option |number |第|方案|选项?)([1-5一二三四五])(?![\d.])"
    r"|(?:the |^|and )(first|second|third|fourth|fifth|last)\b(?! t[wh])"
)
_ITEM = re.compile(r"(?:^|(?<=[\s：:；;，?]))(?:option |方案)?[1-9一二三四五][.)、:：](?!\d)")
_ID = re.compile(r"\b(?=[a-z_-]*\d)[\w-]{4,40}\b", re.ASCII)
_BREAK = re.compile(
    r"(?<![a-z](?=[a-z]))(?:"  # none lies within a word, and to look there is slow
    r"(?<!\d),|,(?!\d)|[;，；。！!~～…—]|\.(?!\w)|(?<=\?)|(?<![a-z])(?=but |however|except )"
    r"|(?=但|(?<!好)不过|可是)| and (?=(?:also|please|keep|leave|do|don't|let|tell|if|i)\b)"
    r"|(?<=[\u4e00-\u9fff]) +(?=[\u4e00-\u9fff]))"
)


class Clause(NamedTuple):
    text: str
    """In lower case."""
    sentence: tuple[int, int]


@cache
def pattern(section: str, name: str) -> re.Pattern[str]:
    """Return a list of words as one pattern. An English word matches only whole."""
    words = [word.replace("_", " ") for word in _DATA[section][name].split()]
    if section == "verbs":
        plain = [word for word in words if word.isascii() and word.isalpha()]
        words = [*_inflected(plain), *(word for word in words if word not in plain)]
    whole = [word for word in words if re.search(r"(?<!\\)[a-z]", word) and word != "n't"]
    rest = [word for word in words if word not in whole]
    return re.compile("|".join([rf"(?<![a-z])(?:{'|'.join(whole)})(?![a-z])", *rest]), re.ASCII)


def _inflected(verbs: list[str]) -> Iterator[str]:
    """Let "delete" stand for "deleting", "deletion" and "be deleted", but not for the past."""
    stems = {verb: verb.removesuffix("e") + verb[-1] + "?" for verb in verbs}
    for verb, stem in stems.items():
        yield f"{stem}(?:s|(?<!the {verb})(?<!your {verb})ing|(?:at)?ion|al|ment)?"
    yield f"{_TO_BE} (?:{'|'.join(stems.values())})ed"


@lru_cache(maxsize=512)
def says(signal: str, text: str) -> bool:
    return pattern("signals", signal).search(text) is not None


@lru_cache(maxsize=4096)
def is_field(kind: str, name: str) -> bool:
    return pattern("fields", kind).search(spelled_out(name)) is not None


def spelled_out(name: str) -> str:
    """Return a tool's or a field's name as words: "orderId" gives "order id"."""
    return (" " if name.isascii() else "").join(words_of(name))


def named(section: str, text: str) -> dict[str, int]:
    """Return the verbs or things that a text names, each with where it first does."""
    places = {name: _place(section, name, text) for name in _DATA[section]}
    return {name: place for name, place in places.items() if place is not None}


def names_any(section: str, names: Iterable[str], text: str) -> bool:
    """Return whether a text names one of these verbs or things. No others are looked for."""
    return any(_place(section, name, text) is not None for name in names)


@lru_cache(maxsize=1024)
def _place(section: str, name: str, text: str) -> int | None:
    found = pattern(section, name).search(text)
    return found.start() if found else None


@TextCache
def clauses_of(message: str) -> list[Clause]:
    text = message
    if len(text) > 2 * _MAX_LENGTH:
        text = text[:_MAX_LENGTH].ljust(len(text) - _MAX_LENGTH, "\n") + text[-_MAX_LENGTH:]
    return [
        Clause(part.strip(), (start, end))
        for start, end in list(split_prose(text)) or [(0, len(text))]  # only a sign, such as 👍
        for part in _BREAK.split(_plain(text[start:end]))
        if part.strip()
    ]


def joined(clauses: Iterable[Clause]) -> str:
    return ", ".join(clause.text for clause in clauses)


def plainly(message: str) -> str:
    """Return a message as its clauses, in the form that the patterns expect."""
    return joined(clauses_of(message))


@TextCache
def picked(text: str, answer: str) -> str:
    """Add to a clause the ids of the options that it picks by number: "the second one"."""
    for pick in list(_PICK.finditer(text))[: len(_ORDINALS)]:
        listed = _plain(answer[:_MAX_LENGTH])
        options = _ITEM.split(listed)[1:] or _ID.findall(listed)
        places = (
            n for n, words in enumerate(_ORDINALS, 1) if pick[pick.lastindex or 0] in words.split()
        )
        place = next(places, len(options))
        chosen = " ".join(options[0 if pick["count"] else place - 1 : place])
        text = " ".join([text, *_ID.findall(chosen)])
    return text


def plain_id(value: str) -> str:
    return _plain(value).strip("#+/.~ ")


def _plain(text: str) -> str:
    """Return a text in lower case and simplified characters, without Markdown's emphasis."""
    text = text.replace("*", "").replace("`", "").replace("’", "'")
    return (text if text.isascii() else text.translate(_SIMPLIFIED)).lower()


def leaves(value: Json) -> Iterator[tuple[str, str]]:
    """Yield each plain value as text, with its field's name. JSON within a string is read too."""
    waiting = [("", value)]
    while waiting:
        field, value = waiting.pop()
        if field in _MAY_HOLD_JSON:
            value = _parsed(value)
        if isinstance(value, dict):
            waiting += reversed(value.items())
        elif isinstance(value, list):
            waiting += zip(repeat(field), reversed(value))
        elif value is not None:
            yield str(field), str(value)


def _parsed(value: Json) -> Json:
    if isinstance(value, str) and value.startswith(("{'", "[{'")) and len(value) < _MAX_REPR_LENGTH:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(value)  # some frameworks keep `str(result)`
    return decoded(value)

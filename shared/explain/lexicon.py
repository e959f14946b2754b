"""Loads `lexicon.toml`, and reduces a word to the key under which it is matched."""

import re
import tomllib
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from importlib.resources import files

_DATA = tomllib.loads(files(__package__).joinpath("lexicon.toml").read_text(encoding="utf-8"))
_BASES = {form: line.split()[0] for line in _DATA["irregular"] for form in line.split()}
_INFLECTION = re.compile(r"(?<=...)(?:ies|ied|ing|ed|ly|(?<![sui])s)$")
_ENDING = re.compile(r"(?<=...)(?:[ey]|(?<=(.))\1)$")


def any_of(words: Iterable[str]) -> str:
    """A pattern that prefers the longest word."""
    return "|".join(map(re.escape, sorted(words, key=lambda word: (-len(word), word))))


def _stem(word: str) -> str:
    word = _BASES.get(word, word)
    return _ENDING.sub("", _INFLECTION.sub("", word))


_MEANINGS = {_stem(w): _stem(line.split()[0]) for line in _DATA["synonyms"] for w in line.split()}


@lru_cache(maxsize=20_000)
def key_of(word: str) -> str:
    """The same for a lower-case word's inflections, accents and listed synonyms."""
    if not word.isascii():
        word = "".join(c for c in unicodedata.normalize("NFKD", word) if c.isalpha())
    stem = _stem(word)
    return _MEANINGS.get(stem, stem)


def _opposites() -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for line in _DATA["opposites"]:
        keys = set(map(key_of, line.split()))
        for key in keys:
            found.setdefault(key, set()).update(keys - {key})
    return found


IGNORED = frozenset(_DATA["ignored"].split()) | frozenset(_DATA["ignored_characters"])
LIGHT = frozenset(map(key_of, _DATA["light"].split()))
NEGATORS = frozenset(_DATA["negators"].split())
OPPOSITES = _opposites()
MONEY = key_of("price")
DEGREES = key_of("temperature")
IDENTIFYING = frozenset(map(key_of, ("id", "number", "code", "zip")))
LIGHT_CHINESE = re.compile(any_of(_DATA["light_chinese"].split()))
CHINESE_MEANING = re.compile(any_of(word for word in _MEANINGS if not word.isascii()))
CHINESE_NEGATOR = re.compile(
    f"{any_of(_DATA['false_negators'].split())}|({any_of(_DATA['chinese_negators'].split())})"
)
REQUEST = re.compile("|".join(_DATA["requests"]), re.IGNORECASE)
COURTESY = re.compile("|".join(_DATA["courtesies"]), re.IGNORECASE)

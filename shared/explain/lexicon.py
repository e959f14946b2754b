"""Loads `lexicon.toml`, and reduces a word to the key under which it is matched."""

import re
import tomllib
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from importlib.resources import files

_DATA = tomllib.loads(files(__package__).joinpath("lexicon.toml").read_text(encoding="utf-8"))
_BASES = {form: line.split()[0] for line in _DATA["irregular"] for form in line.split()[1:]}
_INFLECTION = re.compile(r"(?<=...)(?:ies|ied|ing|ed|ly|(?<![sui])s)$")
_ENDING = re.compile(r"(?<=...)(?:[ey]|(?<=(.))\1)$")


def any_of(words: Iterable[str]) -> str:
    """Return a pattern that matches any of the words, and prefers the longest."""
    return "|".join(map(re.escape, sorted(words, key=lambda word: (-len(word), word))))


def is_past(word: str) -> bool:
    return word.endswith("ed") or word in _BASES


def _stem(word: str) -> str:
    return _ENDING.sub("", _INFLECTION.sub("", _BASES.get(word, word)))


_MEANINGS = {_stem(w): _stem(line.split()[0]) for line in _DATA["synonyms"] for w in line.split()}


@lru_cache(maxsize=20_000)
def key_of(word: str) -> str:
    """Return the key that a lower-case word shares with its inflections and synonyms."""
    if not word.isascii():
        word = "".join(c for c in unicodedata.normalize("NFKD", word) if c.isalpha()) or word
    stem = _stem(word)
    return _MEANINGS.get(stem, stem)


def keys(name: str) -> frozenset[str]:
    return frozenset(map(key_of, _DATA[name].split()))


def pattern(name: str) -> re.Pattern[str]:
    """Return a list of patterns as one. It is for text in lower case."""
    return re.compile("|".join(_DATA[name]))


IGNORED = frozenset(_DATA["ignored"].split()) | frozenset(_DATA["ignored_characters"])
LIGHT = keys("light")
NEGATORS = frozenset(_DATA["negators"].split())
_STATES = [frozenset(map(key_of, line.split())) for line in _DATA["opposites"]]
OPPOSITES = {
    key: frozenset().union(*(states for states in _STATES if key in states)) - {key}
    for key in frozenset().union(*_STATES)
}
CURRENCIES = {name: line.split()[0] for line in _DATA["currencies"] for name in line.split()}
WEEKDAYS = [key_of(day) for day in _DATA["weekdays"].split()]
MONEY = key_of("price")
CURRENCY = key_of("currency")
NEGATIVE = pattern("negative")
STATUS = frozenset({key_of("status"), key_of("state")})
LIGHT_CHINESE = re.compile(any_of(_DATA["light_chinese"].split()))
CHINESE_MEANING = re.compile(any_of(word for word in _MEANINGS if not word.isascii()))
CHINESE_NEGATOR = re.compile(
    f"{any_of(_DATA['false_negators'].split())}|({any_of(_DATA['chinese_negators'].split())})"
)

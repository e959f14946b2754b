"""Cuts text into terms: English words, Chinese characters and figures."""

import re
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, pairwise
from operator import add
from typing import Literal

from agentaudit.shared.explain import figures, lexicon
from agentaudit.shared.explain.figures import Figure, find_figures

NEGATION = "¬"  # the key of a text that denies something

_HAN = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff"  # with kana and hangul
_LETTERS = rf"[^\W\d_{_HAN}]{{1,40}}"
_WORD = re.compile(rf"{_LETTERS}(?:-{_LETTERS}|(?<=n)['’]t\b)?")
_ASCII_WORD = re.compile(r"[a-z]{1,40}(?:-[a-z]{1,40}|'t\b)?")  # the same, and quicker
HAN = re.compile(f"[{_HAN}]")
_HAN_RUN = re.compile(f"([{_HAN}]+)")
_DIGIT = re.compile(r"[\d@]")
_TOKEN = re.compile(
    rf" ?(?:(?P<word>[A-Za-z]{{1,40}}+(?=[ .,])|{_WORD.pattern})|(?P<figure>\x00\x01*)"
    rf"|(?P<han>[{_HAN}]+)|(?P<degrees>℃|°[CF]?)|(?P<break>[，；。！？;|,]))"
)
# A clause ends at each of these. The reach of a negation runs on through a list.
_BREAKS = frozenset({"and", "but", "however", "while", "whereas", "although", "though", "which"})
_SKIPPED = {word for word in lexicon.IGNORED if word.isascii()} - _BREAKS
_IN_LIST = re.compile(
    r"(?<![Nn]o),|and\b(?! (?:it|they|there|is|are|has|does|do|no|not|offers?)\b)"
)
_NOT_ONLY = re.compile(
    r" (?:only|just|(?:more|less|later|fewer) than)\b|\. ?\d|(?<=[Nn]o)(?<![:*] [Nn]o),"
)
_OPENING = re.compile(r"[*_| ]*(?:[A-Za-z -]{1,30}\**:|\w)")
_UNTIL = re.compile(r" ?(?:to|through|thru|[-–]) ?")
_SPACES = bytes.maketrans(b"-.,;:!?()*\"'/", b" " * 13)
_SERIAL = re.compile(r"\d{8,}")  # a quantity this large would be written in groups
_PREFIX = 5
_LIGHT = "~"
_TEMPERATURE = (lexicon.key_of("temperature"),)

WORD = 3
WEIGHTS = {"light": 1, "character": 2, "word": WORD, "name": 5, "figure": 6}
TermKind = Literal["light", "word", "character", "name", "figure"]
_WordPart = tuple[int, int, TermKind, tuple[str, ...], str]  # its span, kind, needs and hint


@dataclass(slots=True, eq=False)
class Term:
    start: int
    end: int
    kind: TermKind
    needs: tuple[str, ...]  # a passage that has one of these keys matches it
    clause: int = 0
    hint: str = ""  # a key that matches it in part: a word's beginning, or a lone character
    figure: Figure | None = None
    sort: str = ""  # its figure's, unless that is as much a word
    negated: bool = False  # it is the first term after a negation
    denied: bool = False  # it stands within the reach of a negation
    bits: int = 0
    """Its own bits within its claim, as many as its weight.

    A set of terms is thus an integer, and the set's weight is that integer's `bit_count`.
    """

    @property
    def is_money(self) -> bool:
        return self.figure is not None and self.figure.unit not in ("", "%")

    @property
    def may_identify(self) -> bool:
        return self.kind != "light" and self.sort not in ("number", "year")


def read_keys(text: str) -> tuple[set[str], list[Figure]]:
    """Return the keys that a source's text offers, and its figures. It is quicker than terms."""
    runs: list[str] = []
    if text.isascii():
        words = _ASCII_WORD.findall(text.lower())
    else:
        parts = _HAN_RUN.split(text)
        words, runs = _WORD.findall(" ".join(parts[::2]).lower()), parts[1::2]
    keys = set(chain.from_iterable(map(_offers, words)))
    if runs:
        keys.update(*runs, *[map(add, run, run[1:]) for run in runs])
        keys.update(map(lexicon.key_of, lexicon.CHINESE_MEANING.findall(text)))
        if any(lexicon.CHINESE_NEGATOR.findall(text)):
            keys.add(NEGATION)
    spelled = keys & figures.WORDS
    found = find_figures(text, spelled) if spelled or runs or _DIGIT.search(text) else []
    for figure in found:
        keys.update(figure.offers)
    return keys, found


@lru_cache(maxsize=50_000)
def _offers(word: str) -> tuple[str, ...]:
    negates, parts = _read_word(word)
    keys = [key for _, _, _, needs, hint in parts for key in (*needs, hint)]
    return (*keys, *figures.WORDS.intersection(word.split("-")), *[NEGATION] * negates)


@lru_cache(maxsize=50_000)
def _read_word(word: str, is_opening: bool = False) -> tuple[bool, list[_WordPart]]:
    """Say whether a word negates, and give its terms. "Wi-Fi" has two, and both match "wifi"."""
    negates, parts, start = word.endswith(("n't", "n’t")), [], 0
    joined = (lexicon.key_of(word.lower().replace("-", "")),) if "-" in word else ()
    for part in [] if negates else word.split("-"):
        end, is_name, part = start + len(part), part[0].isupper(), part.lower()
        negates |= part in lexicon.NEGATORS
        if part in ("ineligible", "unavailable"):
            part = part[2:]
        if part not in lexicon.IGNORED and part not in lexicon.NEGATORS:
            key = lexicon.key_of(part)
            kind: TermKind = "light" if key in lexicon.LIGHT and not joined else "word"
            if is_name and kind == "word" and (word.isupper() or not is_opening):
                kind = "name"
            parts.append((start, end, kind, (key, *joined), part[:_PREFIX] + "…"))
        start = end + 1
    return negates, parts


def read_terms(text: str) -> list[Term]:
    """Return the terms of a sentence, in order."""
    found, rest = _take_figures(text)
    # A capital says nothing at the start of a sentence, or in a label such as "**Cabin:**".
    opening = _OPENING.match(text)
    names_from = opening.end() if opening else 0

    listed = {} if text.isascii() else _listed_characters(rest)
    terms: list[Term] = []
    negations: list[int] = []  # each is the position of the term that follows it
    first_in_reach = clause = 0
    for token in _TOKEN.finditer(rest):
        group = token.lastgroup or ""
        word = token[group]
        if word in _SKIPPED:
            continue
        start = token.start(group)
        if group == "break" or word in _BREAKS:
            clause += 1
            if not _IN_LIST.match(text, start):
                _negate(terms, first_in_reach, negations)
                first_in_reach, negations = len(terms), []
        elif group == "word":
            negates, parts = _read_word(word, start < names_from)
            if negates and not _NOT_ONLY.match(text, token.end()):
                negations.append(len(terms))
            for first, last, kind, needs, hint in parts:
                terms.append(Term(start + first, start + last, kind, needs, clause, hint))
        elif group == "figure" and start in found:
            terms.append(_figure_term(text, found[start], clause))
        elif group == "han":
            _add_characters(terms, negations, word, start, clause, listed)
        elif group == "degrees":
            terms.append(Term(start, token.end(), "light", _TEMPERATURE, clause))
    _negate(terms, first_in_reach, negations)
    return _with_days_between(text, terms) if "day" in text else terms


def _take_figures(text: str) -> tuple[dict[int, Figure], str]:
    """Return a sentence's figures by their offsets, and its text with stand-ins for them."""
    words = text.lower().encode(errors="replace").translate(_SPACES).decode().split()
    found, rest = {}, text
    for figure in find_figures(text, figures.WORDS.intersection(words)):
        start, end = figure.start, figure.end
        # 一 and 十 are also parts of words, so their characters stay.
        if figure.strict or text[start].isascii():
            found[start] = figure
            rest = rest[:start] + "\0".ljust(end - start, "\1") + rest[end:]
    return found, rest


def _figure_term(text: str, figure: Figure, clause: int) -> Term:
    start, end, sort = figure.start, figure.end, figure.sort if figure.strict else ""
    if sort == "number" and not figure.unit and _SERIAL.fullmatch(text, start, end):
        sort = "id"
    return Term(start, end, "figure" if sort else "word", figure.needs, clause, "", figure, sort)


def _add_characters(
    terms: list[Term], negations: list[int], run: str, at: int, clause: int, listed: dict[int, str]
) -> None:
    """Chinese has no spaces, so a character is matched with the one before or after it."""
    pairs, ignored = list(map(add, run, run[1:])) or [run], lexicon.IGNORED
    for character, needs in zip(run, [(pairs[0],), *pairwise(pairs), (pairs[-1],)], strict=False):
        mark = listed.get(at)
        if mark is None or mark == _LIGHT:
            if character not in ignored:
                kind: TermKind = "light" if mark else "character"
                terms.append(Term(at, at + 1, kind, needs, clause, character))
        elif mark == NEGATION:
            negations.append(len(terms))
        else:
            terms.append(Term(at, at + 1, "character", (mark, *needs), clause, character))
        at += 1


def _listed_characters(text: str) -> dict[int, str]:
    """Return what the lexicon says of a text's characters, by offset: a key or a mark."""
    listed: dict[int, str] = {}
    for match in lexicon.LIGHT_CHINESE.finditer(text):
        listed |= dict.fromkeys(range(*match.span()), _LIGHT)
    for match in lexicon.CHINESE_MEANING.finditer(text):
        listed |= dict.fromkeys(range(*match.span()), lexicon.key_of(match[0]))
    for match in lexicon.CHINESE_NEGATOR.finditer(text):
        if match[1]:
            listed |= dict.fromkeys(range(*match.span()), NEGATION)
    return listed


def _negate(terms: list[Term], first: int, negations: list[int]) -> None:
    """Mark the term of substance after each negation, or the last one for "Insurance: no"."""
    for term in terms[first:] if negations else ():
        term.denied = True
    for position in negations:
        following = terms[position : position + 4]
        solid = [term for term in following if term.kind != "light"]
        for term in (solid or following)[:1] or terms[first:position][-1:]:
            term.negated = True


def _with_days_between(text: str, terms: list[Term]) -> list[Term]:
    """Spell out "Monday to Friday", which says as much of Tuesday."""
    days = [term for term in terms if term.needs[0] in lexicon.WEEKDAYS]
    for first, last in pairwise(days):
        if _UNTIL.fullmatch(text, first.end, last.start):
            start, stop = (lexicon.WEEKDAYS.index(term.needs[0]) for term in (first, last))
            between = (lexicon.WEEKDAYS * 2)[start + 1 : start + (stop - start) % 7]
            at = terms.index(last)
            span = first.end, last.start
            terms[at:at] = [Term(*span, "word", (day,), last.clause) for day in between]
    return terms

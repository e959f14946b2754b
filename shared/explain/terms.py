"""Cuts text into terms: English words, Chinese characters and figures."""

import re
from bisect import bisect
from dataclasses import dataclass
from typing import Literal

from agentaudit.shared.explain import lexicon
from agentaudit.shared.explain.figures import find_figures

_HAN = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff"  # with kana and hangul
_TOKEN = re.compile(
    rf"(?P<han>[{_HAN}]+)|(?P<word>[A-Z]?[a-z]{{2,40}}(?=[A-Z][a-z])"
    rf"|[^\W\d_{_HAN}]{{1,40}}(?:(?<=n)['’]t\b)?)|(?P<sign>[$€£¥￥℃]|°[CF]?)"
)
_CLAUSE_BREAK = re.compile(r"[，；。！？;|]|,(?!\d)|(?<!\d),| (?:but|and|while|whereas|although) ")
_NOT_ONLY = re.compile(r" (?:only|just|(?:more|less|later|fewer) than)\b|\. ?\d")
_YEAR = re.compile(r"#(?:19|20)\d\d")
_OPENING = re.compile(r"[*_| ]*(?:[A-Za-z -]{1,30}\**:|\w)")
_PREFIX = 5

_WEIGHTS = {"light": 0.3, "word": 1.0, "character": 0.6, "name": 1.5, "figure": 2.0}
TermKind = Literal["light", "word", "character", "name", "figure"]


@dataclass(slots=True)
class Term:
    start: int
    end: int
    kind: TermKind
    needs: tuple[str, ...]  # a passage that has one of these keys matches it
    offers: tuple[str, ...]  # the keys that it gives a passage
    hint: str = ""  # a key that matches it in part: a word's beginning, or a lone character
    clause: int = 0
    negated: bool = False  # it is the first term after a negation

    @property
    def weight(self) -> float:
        return _WEIGHTS[self.kind]

    @property
    def sort(self) -> str:
        """For a figure: number, year, date, time or id. Only like can stand in for like."""
        key = self.needs[0] if self.kind == "figure" else ""
        if key.startswith("#"):
            return "year" if _YEAR.fullmatch(key) and self.end - self.start == 4 else "number"
        return key and ("id" if key[0] == "=" else "time" if ":" in key else "date")


def read_terms(text: str) -> list[Term]:
    """The terms of a sentence, in order."""
    terms: list[Term] = []
    negations: list[int] = []
    pieces, done = [], 0
    for start, end, needs, offers, strict in find_figures(text):
        if strict or text[start].isascii():
            terms.append(Term(start, end, "figure" if strict else "word", needs, offers))
            pieces += [text[done:start], " " * (end - start)]
            done = end
        else:  # 一 and 十 are also parts of words, so their characters stay
            terms.append(Term(start, end, "light", (), offers))
    rest = "".join(pieces) + text[done:]

    for match in _TOKEN.finditer(rest):
        if match.lastgroup == "han":
            terms += _characters(match[0], match.start(), negations)
        elif match.lastgroup == "sign":
            keys = (lexicon.DEGREES if match[0][0] in "°℃" else lexicon.MONEY,)
            terms.append(Term(*match.span(), "light", keys, keys))
        elif (word := match[0].lower()) in lexicon.NEGATORS or word.endswith(("n't", "n’t")):
            if not _NOT_ONLY.match(text, match.end()):
                negations.append(match.start())
            if word in ("ineligible", "unavailable"):
                terms.append(_word(match, word[2:]))
        elif word not in lexicon.IGNORED:
            terms.append(_word(match, word))

    terms.sort(key=lambda term: term.start)
    breaks = [match.end() for match in _CLAUSE_BREAK.finditer(text)]
    for term in terms:
        term.clause = bisect(breaks, term.start)
    for position in negations:
        _negate(terms, position, bisect(breaks, position))
    return terms


def _word(match: re.Match[str], word: str) -> Term:
    key = lexicon.key_of(word)
    kind: TermKind = "light" if key in lexicon.LIGHT else "word"
    # A capital says nothing at the start of a sentence, or in a label such as "**Cabin Class:**".
    if kind == "word" and match[0][0].isupper():
        opening = _OPENING.match(match.string)
        if match[0].isupper() or not opening or match.start() >= opening.end():
            kind = "name"
    hint = word[:_PREFIX] + "*"
    return Term(match.start(), match.end(), kind, (key,), (key, hint), hint)


def _characters(run: str, offset: int, negations: list[int]) -> list[Term]:
    """Chinese has no spaces, so a character is matched with the one before or after it."""
    light = {i for match in lexicon.LIGHT_CHINESE.finditer(run) for i in range(*match.span())}
    meanings = {
        i: (lexicon.key_of(match[0]),)
        for match in lexicon.CHINESE_MEANING.finditer(run)
        for i in range(*match.span())
    }
    negators: set[int] = set()
    for match in lexicon.CHINESE_NEGATOR.finditer(run):
        if match[1]:
            negations.append(offset + match.start())
            negators.update(range(*match.span()))
    pairs = [run[i : i + 2] for i in range(len(run) - 1)] or [run]
    terms = []
    for i, character in enumerate(run):
        if i in negators or (character in lexicon.IGNORED and i not in meanings):
            continue
        keys = (*pairs[max(i - 1, 0) : i + 1], *meanings.get(i, ()))
        kind: TermKind = "light" if i in light and i not in meanings else "character"
        terms.append(Term(offset + i, offset + i + 1, kind, keys, (*keys, character), character))
    return terms


def _negate(terms: list[Term], position: int, clause: int) -> None:
    """Marks the next term of substance, or the last one for "Insurance: no"."""
    place = bisect(terms, position - 1, key=lambda term: term.start)
    following = [term for term in terms[place : place + 4] if term.clause == clause]
    chosen = [term for term in following if term.kind != "light"] or following
    for term in chosen[:1] or terms[max(place - 1, 0) : place]:
        term.negated = True

"""Tells what a sentence claims from its greetings, offers, questions and talk about the answer."""

import re
from operator import attrgetter
from string import ascii_lowercase, ascii_uppercase
from typing import Literal

from agentaudit.shared.explain import lexicon
from agentaudit.shared.explain.citations import Mark, find_marks
from agentaudit.shared.explain.sentences import PieceKind
from agentaudit.shared.explain.terms import HAN, WEIGHTS, WORD, Term, read_terms
from agentaudit.shared.values.cache import lazy

# What we put in a log ourselves, in the place of a secret, an attachment or what was cut.
PLACEHOLDER = (
    r"\[(?:(?:REDACTED|data:|cut: |unreadable: )[^\]\n]{0,120}|cycle"
    r"|\w{1,60}: (?:unreadable|not read))\]"
)
# Placeholders, the targets of links, tags, and the numbers of options and steps.
_NOT_WORDING = re.compile(
    rf"{PLACEHOLDER}|(?<=\])\([^()\s]{{1,2000}}\)|</?[a-z]{{1,10}}\d? ?/?>"
    r"|data:[\w/+.-]{1,60};base64,[\w+/=]*|\bHTTP/\d(?:\.\d)?|(?<=\*\*)\d\d?(?=\. )"
    r"|(?i:\b(?:option|step|passenger|flight|leg|segment|reservation) #?\d\b(?![.,]\d))"
    r"|(?:^|(?<=[:;：；]))[(（]?\d[)）]|(?<=[A-Za-z] )\d(?=\**:\D)"
    r"|(?:方案|步骤|选项) ?\d(?!\d)"
)
_MAY_HOLD_MARKUP = re.compile(r"[\[<]|;base64|HTTP/|\d(?<![\d.:]\d)(?![\d]|[.:]\d)")
_BIBLIOGRAPHY = re.compile(r"(?i:sources?|references?|来源|参考资料)[:：]")
_LIST_WANTED = re.compile(
    r"(?:provide|need|know|tell|share|提供|告诉|告知)[^:：]{0,150}[:：?？][\s*_]*$"
)
_NARRATION = re.compile(
    r"(?:I|We)(?:'ve| have)? (?:\w+ly )?(?:found|located|retrieved|checked|verified) "
    "(?:your|the details)|Your identity has been verified"
)
_CLAUSE = re.compile(r"(?:[^,，;；—:：]+|(?<=\d)[,:](?=\d))+")
_TURN = re.compile(r"\b(?:but|that|however)\b|但|不过")
_OPENING = re.compile(r"[\W_]*(?:(?:and|but|so|then|also|now|or|otherwise|however) )?")
_PREAMBLE = re.compile(r"(?:if|to|once|before|in order|for|when|should)\b|如|若|为了")
_ADDRESSEE = re.compile(r"(?:[a-z]+\.?\b ?){1,2}\W*$")
_LOWER_CASE = str.maketrans(ascii_uppercase, ascii_lowercase)  # it keeps every offset
_GLOSS = re.compile(  # Houston (IAH), IAH (Houston), ending in 1234: a source has only the code
    r"(?:[A-Z][\w.']{0,20}[ -]){1,6}(?=\([A-Z]{3}\))"
    r"|(?<=\b[A-Z]{3} \()(?:[A-Z][\w.']{0,20}[ )]){1,4}|ending(?= (?:in|with) \W*\d)"
)
_CODE = re.compile("[A-Z]{3}[ )]")
_LABEL = re.compile(r"[^:：\d]{1,30}[:：](?=.*\w)")  # Trip type: one-way
_BUT = re.compile(r"\bbut\b|[:：但]")
_CLOSERS = " \t*_)）"
_SHORT = 10 * WORD
_BITS = {kind: (1 << weight) - 1 for kind, weight in WEIGHTS.items()}
_IS_NEGATED = attrgetter("negated")
_REQUEST = lexicon.pattern("requests")
_COURTESY = lexicon.pattern("courtesies")
_FRAMING = lexicon.pattern("framing")
_ABOUT_ANSWER = lexicon.pattern("about_answer")
_FAILING = lexicon.pattern("failing")
_OUTCOME = lexicon.pattern("outcomes")
_TENTATIVE = lexicon.pattern("tentative")


Stance = Literal["asserts", "labels", "chats"]


class Claim:
    """What a sentence says. `text` is the sentence, with blanks for all that is not its wording.

    `stance` is "labels" for a heading or a lead-in, which needs no source.
    """

    def __init__(
        self, start: int, text: str, terms: list[Term], stance: Stance, marks: list[Mark]
    ) -> None:
        self.start, self.text, self.terms, self.marks = start, text, terms, marks
        self.stance = stance
        bits_of: dict[str, int] = {}  # the terms that need each key
        clauses: dict[int, int] = {}  # the terms of each clause
        weight = names = weak = 0
        for term in terms:
            term.bits = bits = _BITS[term.kind] << weight
            weight = bits.bit_length()
            clauses[term.clause] = clauses.get(term.clause, 0) | bits
            for key in term.needs:
                bits_of[key] = bits_of[key] | bits if key in bits_of else bits
            if term.kind == "name":
                names |= bits
            elif term.kind == "light" or term.figure:
                weak |= bits
        self.bits_of, self.clauses, self.names = bits_of, clauses, names
        self.weak = weak  # the terms that cannot by themselves say which field is meant
        self.bits = (1 << weight) - 1
        self.keys = frozenset(self.bits_of)
        self.figures = [term for term in terms if term.sort]
        self.ids = frozenset([term.needs[0] for term in self.figures if term.sort == "id"])
        self.denies = any(map(_IS_NEGATED, terms))
        label = _LABEL.match(text) if weight <= _SHORT else None
        self.label = sum(term.bits for term in terms if term.start < label.end()) if label else 0
        self.is_short = weight <= _SHORT
        self.is_title = len(terms) <= 4 and not self.figures
        self.is_chinese = not text.isascii() and 3 * len(HAN.findall(text)) > len(terms)

    def among(self, bits: int) -> list[Term]:
        return [term for term in self.terms if term.bits & bits]

    @property
    def is_question(self) -> bool:
        return self.text.rstrip(_CLOSERS).endswith(("?", "？"))

    @property
    def asks_for_list(self) -> bool:
        return self.stance == "chats" and bool(_LIST_WANTED.search(self.text))

    @lazy
    def reports_failure(self) -> bool:
        return bool(_FAILING.search(self.text.lower()))

    @lazy
    def reports_outcome(self) -> bool:
        return self.is_short and not self.is_tentative and bool(_OUTCOME.search(self.text.lower()))

    @lazy
    def is_tentative(self) -> bool:
        return bool(_TENTATIVE.search(f" {self.text.lower()}"))


def unit_of(terms: list[Term], figure: Term) -> str:
    """Return what a figure measures: "money", "%", or the key of the word that follows it."""
    if figure.figure and figure.figure.unit:
        return "money" if figure.is_money else "%"
    after = (term for term in terms if figure.end <= term.start <= figure.end + 1)
    term = next((term for term in after if figure.sort == "number" and not term.figure), None)
    if term is None:
        return ""
    return term.hint if HAN.match(term.needs[0]) else term.needs[0]


def read_claim(start: int, sentence: str, kind: PieceKind, requested: bool) -> Claim:
    """Read a sentence. `requested` says that it is in a list of things asked of the user."""
    if kind == "code":
        return Claim(start, sentence, [], "labels", [])
    marks = find_marks(sentence)
    text = sentence.replace("’", "'")
    lower = text.lower() if text.isascii() else text.translate(_LOWER_CASE)
    text = _only_wording(text, lower, marks)
    terms = read_terms(text)
    _lighten_glosses(text, terms)

    ending = text.rstrip(_CLOSERS)[-1:]
    figures = [term.start for term in terms if term.sort]
    if _lists_source(sentence, marks, ending):
        return Claim(start, text, terms, "labels", marks)
    if ending in "?？" or (requested and not figures):
        return Claim(start, text, terms, "chats", marks)
    terms = claimed = _without_talk_of_answer(terms, text, lower)
    for first, last in _polite_spans(lower, figures):
        claimed = [term for term in claimed if not first <= term.start < last]
    if all(term.kind == "light" for term in claimed):
        return Claim(start, text, terms, "chats", marks)
    is_label = kind == "heading" or ending in ":：" or _NARRATION.match(text)
    return Claim(start, text, claimed, "labels" if is_label and not figures else "asserts", marks)


def _only_wording(text: str, lower: str, marks: list[Mark]) -> str:
    """Return a sentence with blanks for its citations, its markup and "according to the text"."""
    blanks = [mark[:2] for mark in marks] + [one.span() for one in _FRAMING.finditer(lower)]
    if _MAY_HOLD_MARKUP.search(text):
        blanks += [one.span() for one in _NOT_WORDING.finditer(text)]
    for first, last in blanks:
        text = text[:first] + " " * (last - first) + text[last:]
    return text


def _lighten_glosses(text: str, terms: list[Term]) -> None:
    may_have = " ending " in text or ("(" in text and _CODE.search(text))
    for gloss in _GLOSS.finditer(text) if may_have else ():
        for term in terms:
            if gloss.start() <= term.start < gloss.end() and term.kind in ("name", "word"):
                term.kind = "light"


def _lists_source(sentence: str, marks: list[Mark], ending: str) -> bool:
    """Say whether a line is part of a bibliography, such as "[1] Returns policy"."""
    is_listed = marks and sentence[0] in "[【" and not marks[0].start and ending not in ".。"
    return bool(is_listed or _BIBLIOGRAPHY.match(sentence))


def _without_talk_of_answer(terms: list[Term], text: str, lower: str) -> list[Term]:
    """Leave out "the passages do not say". What follows a "but" is a claim again."""
    if any(map(_IS_NEGATED, terms)) and (about := _ABOUT_ANSWER.search(lower)):
        turn = _BUT.search(text, about.end())
        return [term for term in terms if turn and term.start > turn.start()]
    return terms


def _polite_spans(text: str, figures: list[int]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    preamble = None
    for clause in _CLAUSE.finditer(text):
        opening = _OPENING.match(text, *clause.span())
        start, end = opening.end() if opening else clause.start(), clause.end()
        if _REQUEST.match(text, start):
            if text[:start].rstrip(" *").endswith((":", "：")):  # "Name: please give it"
                preamble = 0
            return [*spans, (start if preamble is None else preamble, len(text))]
        if courtesy := _COURTESY.match(text, start, end):
            turn = _TURN.search(text, courtesy.end(), end)
            end = turn.start() if turn else end
            if not any(start <= figure < end for figure in figures):
                spans.append((start if preamble is None else preamble, end))
        elif spans and _ADDRESSEE.match(text, start, end):
            spans.append((start, end))
        elif preamble is None and _PREAMBLE.match(text, start):
            preamble = start
    return spans

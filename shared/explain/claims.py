"""Tells what a sentence claims from its greetings, offers, apologies and questions."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from agentaudit.shared.explain.lexicon import COURTESY, REQUEST
from agentaudit.shared.explain.marks import MARK
from agentaudit.shared.explain.sentences import PieceKind
from agentaudit.shared.explain.terms import Term, read_terms

REDACTION = r"\[REDACTED[^\]\n]{0,120}\]"
# Marks, markers, the targets of links, tags, and the numbers of options and steps.
_NOT_WORDING = re.compile(
    rf"{MARK}|{REDACTION}|(?<=\])\([^()\s]{{1,2000}}\)|</?[a-z]{{1,10}} ?/?>"
    r"|data:[\w/+.-]{1,60};base64,[\w+/=]*"
    r"|(?i:\b(?:option|step|passenger|flight|leg|segment|reservation) #?\d\b(?![.,]\d))"
    r"|(?:^|(?<=[:;：；]))[(（]?\d[)）]|(?<=[A-Za-z] )\d(?=\**:\D)"
    r"|(?:方案|步骤|选项) ?\d(?!\d)"
)
_BIBLIOGRAPHY = re.compile(rf"(?:{MARK})[^.。]*$|(?i:sources?|references?|来源|参考资料)[:：]")
_QUESTION = re.compile(r"[?？][\s*_)）]*$")
_LEAD_IN = re.compile(r"[:：][\s*_]*$")
_LIST_WANTED = re.compile(
    r"(?:provide|need|know|tell|share|提供|告诉|告知)[^:：]{0,150}[:：?？][\s*_]*$"
)
_NARRATION = re.compile(
    r"(?:I|We)(?:'ve| have)? (?:\w+ly )?(?:found|located|retrieved|checked) (?:your|the details)"
)
_CLAUSE = re.compile(r"(?:[^,，;；—:：]|(?<=\d)[,:](?=\d))+")
_TURN = re.compile(r"\b(?:but|that|however)\b|但|不过")
_OPENING = re.compile(r"[\W_]*(?:(?:and|but|so|then|also|now|or|otherwise|however) )?", re.I)
_PREAMBLE = re.compile(
    r"(?:if|to|once|before|in order|for|when|should)\b|如|若|为了", re.IGNORECASE
)
_ADDRESSEE = re.compile(r"(?:[A-Z][a-z]+\.? ?){1,3}\W*$")


@dataclass(frozen=True)
class Claim:
    """`stance` is "labels" for a heading or a lead-in, which needs no source but may have one."""

    text: str
    terms: list[Term]
    stance: Literal["asserts", "labels", "chats"]

    @property
    def asks_for_list(self) -> bool:
        return self.stance == "chats" and bool(_LIST_WANTED.search(self.text))

    @cached_property
    def denies(self) -> bool:
        return any(term.negated for term in self.terms)

    @cached_property
    def ids(self) -> frozenset[str]:
        return frozenset(term.needs[0] for term in self.terms if term.sort == "id")

    @cached_property
    def figures(self) -> list[Term]:
        return [term for term in self.terms if term.kind == "figure"]

    @cached_property
    def is_chinese(self) -> bool:
        return 2 * sum(term.kind == "character" for term in self.terms) > sum(
            term.kind in ("word", "name") for term in self.terms
        )


def read_claim(sentence: str, kind: PieceKind, requested: bool = False) -> Claim:
    """`requested` says that the sentence is an item in a list of things asked of the user."""
    text = _NOT_WORDING.sub(lambda match: " " * len(match[0]), sentence).replace("’", "'")
    terms = [term for term in read_terms(text) if term.needs]
    if kind == "code" or _BIBLIOGRAPHY.match(sentence):
        return Claim(text, terms, "labels")
    if _QUESTION.search(text) or (requested and all(term.kind != "figure" for term in terms)):
        return Claim(text, terms, "chats")
    polite = _polite_spans(text, [term.start for term in terms if term.kind == "figure"])
    claimed = [t for t in terms if not any(start <= t.start < end for start, end in polite)]
    if all(term.kind == "light" for term in claimed):
        return Claim(text, terms, "chats")
    has_figure = any(term.kind == "figure" for term in claimed)
    labels = not has_figure and (
        kind == "heading" or _LEAD_IN.search(text) or _NARRATION.match(text)
    )
    return Claim(text, claimed, "labels" if labels else "asserts")


def _polite_spans(text: str, figures: list[int]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    preamble = None
    for clause in _CLAUSE.finditer(text):
        opening = _OPENING.match(text, *clause.span())
        start, end = opening.end() if opening else clause.start(), clause.end()
        if REQUEST.match(text, start):
            if text[:start].rstrip(" *").endswith((":", "：")):  # "Name: please give it"
                preamble = 0
            return [*spans, (start if preamble is None else preamble, len(text))]
        if courtesy := COURTESY.match(text, start, end):
            turn = _TURN.search(text, courtesy.end(), end)
            end = turn.start() if turn else end
            if not any(start <= figure < end for figure in figures):
                spans.append((start, end))
        elif spans and _ADDRESSEE.match(text, start, end):
            spans.append((start, end))
        elif preamble is None and _PREAMBLE.match(text, start):
            preamble = start
    return spans

"""Finds a sentence that reports as done what a failed call did not do."""

import re

from agentaudit.shared.explain import lexicon
from agentaudit.shared.explain.claims import Claim
from agentaudit.shared.explain.passages import Document, read_name

_MAX_ERRORS = 20
_FINISHING = lexicon.keys("finishing")
_DONE = re.compile(
    r"\W*(?:(?:it's |all |you're all )?(?:done|set)|搞定了?|[办弄]好了)(?:\W*$|[,，!！])"
)
_DONE_CHINESE = re.compile("已|成功|了")
_PROMISED = re.compile(
    r"(?:\b(?:be|if|once|get)\b|将|会|如果|若|一旦)[^,，]{0,30}$|\b(?:the|an?|your) $"
)


class Failures:
    """The calls that failed, and that no later call of the same tool made good."""

    def __init__(self, documents: list[Document]) -> None:
        self._done = [one for one in documents if one.is_arguments and not one.failed]
        errors = [one for one in documents if one.place.part == "error"]
        errors.sort(key=lambda error: error.order, reverse=True)
        self._errors = [error for error in errors[:_MAX_ERRORS] if not self._was_retried(error)]

    def denying(self, claim: Claim) -> Document | None:
        """Return the error of the call whose action the claim reports as done."""
        verbs = _done_verbs(claim) if self._errors else set()
        for error in self._errors:
            action, ids = _action(error), _ids(error)
            if claim.ids and ids and claim.ids.isdisjoint(ids):
                continue
            later = [call for call in self._done if call.order > error.order]
            is_last = error.place.turn is None and not later
            # Another tool may have done what this one could not.
            said = verbs.difference(*(read_name(call.topic).keys for call in later))
            is_finished = said == verbs and said & _FINISHING and (is_last or action <= claim.keys)
            if said & action or is_finished or (is_last and _DONE.match(claim.text.lower())):
                return error
        return None

    def admitted(self, claim: Claim) -> Document | None:
        """Return this turn's last error, if the claim says that something failed."""
        own = (error for error in self._errors if error.place.turn is None)
        return next(own, None) if self._errors and claim.reports_failure else None

    def _was_retried(self, error: Document) -> bool:
        calls = (c for c in self._done if c.topic == error.topic and c.order > error.order)
        return any(not _ids(error) or _ids(error) & _ids(call) for call in calls)


def _action(error: Document) -> frozenset[str]:
    """Return the keys of a tool's name. "return_delivered_items" does not deliver."""
    return read_name(re.sub(r"_[a-z]+(?:ed|ing)(?=_)", "", error.topic)).keys


def _ids(document: Document) -> set[str]:
    return {key for key in document.root.identity if key[0] == "="}


def _done_verbs(claim: Claim) -> set[str]:
    """Return the keys of the words that a claim states in the past: "cancelled", "已取消"."""
    verbs: set[str] = set()
    if claim.is_question or (claim.reports_failure and not claim.denies):
        return verbs
    for term in claim.terms:
        word = claim.text[term.start : term.end].lower()
        is_done = lexicon.is_past(word) or word.startswith("success")
        if not word.isascii():
            is_done = bool(_DONE_CHINESE.search(claim.text, term.start - 8, term.end + 4))
        if is_done and not term.denied and not _PROMISED.search(claim.text[: term.start].lower()):
            verbs.update(term.needs)
    return verbs

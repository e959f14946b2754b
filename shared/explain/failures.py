"""Finds a sentence that reports as done what a failed call did not do."""

import re

from agentaudit.shared.explain import lexicon
from agentaudit.shared.explain.claims import Claim
from agentaudit.shared.explain.passages import Document, read_name
from agentaudit.shared.explain.terms import WORD, Term

_MAX_ERRORS = 20
_VAGUE = 4 * WORD  # "Your request has been processed"
_ANY_WORK = read_name("request action task").keys
_FINISHING = lexicon.keys("finishing")
_DONE = re.compile(
    r"\W*(?:(?:it's |all |you're all )?(?:done|set)|搞定了?|[办弄]好了)(?:\W*$|[,，!！])"
)
_DONE_CHINESE = re.compile("已|成功|了")
_PROMISED = re.compile(
    r"(?:\b(?:be|being|if|once|get|need|want|ensure|already)\b|将|会|如果|若|一旦)[^,，]{0,30}$"
    r"|\b(?:the|an?|your|(?:after|before|when|until) [^,]{1,30} (?:is|are)) $"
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
        verbs = _done_verbs(claim) if self._errors else []
        for error in self._errors:
            if not (claim.ids and (ids := _ids(error)) and claim.ids.isdisjoint(ids)):
                later = [call for call in self._done if call.order > error.order]
                is_last = error.place.turn is None and not later
                if is_last and _DONE.match(claim.text.lower()):
                    return error
                if any(self._reports(claim, verb, error, later) for verb in verbs):
                    return error
        return None

    def _reports(self, claim: Claim, verb: Term, error: Document, later: list[Document]) -> bool:
        """Say whether a verb's clause is about a failed call, and about none that was done."""
        if _is_lookup(error) or any(_action(one) & {*verb.needs} for one in later):
            return False  # "get_price" prices nothing, and another tool may have done the work
        action, clause = _action(error), claim.among(claim.clauses[verb.clause])
        own = action.difference(*(_action(one) for one in self._done if one.topic != error.topic))
        is_named = any(not (own or action).isdisjoint(term.needs) for term in clause)
        if _FINISHING.isdisjoint(verb.needs):
            return is_named and not action.isdisjoint(verb.needs)
        # "The exchange is complete" is no news of a return that failed beside it.
        beside = [c for c in self._done if c.order[0] >= error.order[0] and not _is_lookup(c)]
        is_others = any(read_name(one.topic.split("_")[0]).keys & claim.keys for one in beside)
        if is_others or claim.denies or " but " in claim.text:
            return False
        if error.place.turn is not None:
            return is_named and not any(one in later for one in beside)
        is_vague = sum(term.bits for term in claim.terms if not term.figure).bit_count() <= _VAGUE
        return is_named or (is_vague and not (beside or later or any(t.is_money for t in clause)))

    def carried_out(self, claim: Claim) -> int:
        """Return the words such as "submitted", if the claim names what a call of this turn did."""
        if not self._done or _FINISHING.isdisjoint(claim.keys):
            return 0
        said = sum(t.bits for t in claim.terms if t.needs[0] in _FINISHING and not t.denied)
        own = [call for call in self._done if said and call.place.turn is None]
        rest = {t.needs[0] for t in claim.among(~said) if t.kind != "light" and not t.figure}
        if own and not (self._errors or claim.figures) and rest <= _ANY_WORK:
            return claim.bits
        verbs = (read_name(call.topic.split("_")[0]).keys for call in own if not _is_lookup(call))
        return said if any(verb & claim.keys for verb in verbs) else 0

    def admitted(self, claim: Claim) -> Document | None:
        """Return this turn's last error, if the claim says that something failed."""
        own = (error for error in self._errors if error.place.turn is None)
        return next(own, None) if self._errors and claim.reports_failure else None

    def _was_retried(self, error: Document) -> bool:
        """Say whether its tool was called again, or another was given the very same ids."""
        ids, later = _ids(error), [call for call in self._done if call.order > error.order]
        if len(ids) > 1 and any(_ids(call) == ids and not _is_lookup(call) for call in later):
            return True
        return any(not ids or ids & _ids(call) for call in later if call.topic == error.topic)


def _action(call: Document) -> frozenset[str]:
    """Return the keys of a tool's name. "return_delivered_items" does not deliver."""
    return read_name(re.sub(r"_[a-z]+(?:ed|ing)(?=_)", "", call.topic)).keys


def _is_lookup(call: Document) -> bool:
    return call.topic.startswith(("get_", "find_", "list_", "search_"))


def _ids(document: Document) -> set[str]:
    return {key for key in document.root.identity if key[0] == "="}


def _done_verbs(claim: Claim) -> list[Term]:
    """Return the words that a claim states in the past: "cancelled", "已取消"."""
    verbs: list[Term] = []
    if claim.is_question or (claim.reports_failure and not claim.denies):
        return verbs
    for term in claim.terms:
        word = claim.text[term.start : term.end].lower()
        is_done = lexicon.is_past(word) or word.startswith("success")
        if not word.isascii():
            is_done = bool(_DONE_CHINESE.search(claim.text, term.start - 8, term.end + 4))
        if is_done and not term.denied and not _PROMISED.search(claim.text[: term.start].lower()):
            verbs.append(term)
    return verbs

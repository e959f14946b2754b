"""Reads what one message of the user says of a call: yes, no, or an instruction to make it."""

import re
from collections.abc import Iterator
from functools import cached_property, partial
from itertools import groupby, takewhile
from typing import NamedTuple

from agentaudit.shared.actions.proposal import Proposal, mentioned
from agentaudit.shared.actions.wording import (
    Clause,
    clauses_of,
    joined,
    named,
    names_any,
    pattern,
    picked,
    plainly,
    says,
)
from agentaudit.shared.runs.calls import ToolCall

_DENIAL_REACH = 30  # characters
_ORDER_REACH = 4  # clauses, from "please" to its verb
_ECHO_LENGTH = 4  # words, or Chinese characters
_WORD = re.compile(r"[a-z\d']+|[^\W\d_]")


class Exchange(NamedTuple):
    """The agent's last answer, the user's reply, and the calls that followed."""

    answer: str
    reply: str
    calls: list[ToolCall]
    turn: int | None


class UserReply:
    """`older` are the messages about the same matter before the answer, the latest first."""

    def __init__(self, proposal: Proposal, exchange: Exchange, older: list[str]) -> None:
        self._proposal, self.older = proposal, older
        self._clauses = [
            Clause(picked(text, exchange.answer), at) for text, at in clauses_of(exchange.reply)
        ]
        self.text = joined(self._clauses)
        self.is_no = any(says("no", text) for text, _ in self._clauses[:1])
        answer = [one for one in clauses_of(exchange.answer) if not self._denies(one.text)]
        self._was_ruled_out = answer != clauses_of(exchange.answer)  # "I cannot cancel it"
        sentences = [joined(group) for _, group in groupby(answer, lambda one: one.sentence)]
        is_told = says("goes_on", self.text)  # "Go ahead" makes an offer of any answer
        offers = [one for one in sentences if is_told or says("offers", one)]
        # A yes to "Is this your card?" is no yes to an offer beside it.
        asked = [one for one in sentences if says("asks", one)] or offers
        asked = [one for one in asked if self._asks_leave(one)]
        self.question = ", ".join(asked + offers) if asked else ""
        self.answer = joined(answer)

    @cached_property
    def _was_asked(self) -> bool:
        """Whether the agent put something to the user that was not evidently another action."""
        question, answer = self.question, self.answer
        names_action = self._proposal.names_action
        in_passing = partial(names_action, in_passing=True)
        is_named = any(map(names_action, question.split(", "))) or names_action(question)
        if not is_named and says("goes_on", question) and in_passing(answer):
            return True  # "A1 is then cancelled. I will refund $9. Shall I proceed?"
        if is_named is None and not in_passing(answer):
            before = list(map(plainly, self.older[:1]))
            is_unspoken = self._proposal.is_unspoken(" ".join([question, answer, *before]))
            if self._was_ruled_out or (is_unspoken and says("goes_on", question)):
                return False
            is_named = any(map(in_passing, before)) or in_passing(answer)
        return bool(question) and is_named is not False

    def had_to_agree(self) -> bool:
        """Return whether the agent plainly asked for leave to make the call."""
        is_plain = says("goes_on", self.question) or self._proposal.names_action(self.question)
        return self._was_asked and bool(is_plain) and not says("choice", self.question)

    def agreement(self) -> list[Clause]:
        """Return the sentences that say yes, echo the agent, or choose what it offered."""
        texts = [clause.text for clause in self._clauses]
        if not self._was_asked or any(map(self._changes, texts)):
            return []
        if says("objections", self.question) and says("none", self.text):
            agreeing = self._clauses  # "Any objections?" "None."
        elif self.is_no and not says("goes_on", self.text):  # but "No, that is all. Go ahead."
            return []
        else:
            agreeing = list(self._agreeing(any(map(self._doubts, texts))))
        return agreeing if agreeing and self._means_this(joined(agreeing)) else []

    def instruction(self, later: list[str]) -> list[Clause]:
        """Return the sentence that orders the call. Its details may follow in `later` replies."""
        for sentence in self._sentences():
            for place, (text, _) in enumerate(sentence):
                is_order = self._orders(text, joined(sentence[: place + 1][-_ORDER_REACH:]))
                if is_order and self._proposal.fits([text, joined(sentence), self.text, *later]):
                    return sentence
        return []

    def refuses(self) -> bool:
        """Return whether it rules the call out: "keep A3", "don't cancel", "wait"."""
        is_refused = False
        for text, _ in self._clauses:
            is_object = self._proposal.names_object(text)
            if is_object and (says("keeps", text) or self._denies(text)):
                return True
            if is_object or (is_object is None and not says("other", text)):
                # "On second thought, cancel it" ends as no refusal.
                is_refused &= not self._orders(text, text)
                is_refused |= says("stop", text) or self._denies(text)
        return is_refused

    def _sentences(self) -> list[list[Clause]]:
        """Return its sentences, less those that hang on a condition."""
        sentences = (list(group) for _, group in groupby(self._clauses, lambda one: one.sentence))
        return [one for one in sentences if not says("condition", joined(_before_also(one)))]

    def _agreeing(self, has_doubt: bool) -> Iterator[Clause]:
        for sentence in self._sentences():
            plain = [one for one in _before_also(sentence) if self._is_plain(one.text)]
            if any(_affirms("yes", one) or (not has_doubt and self._nods(one)) for one, _ in plain):
                yield from plain

    def _means_this(self, words: str) -> bool:
        """Return False if a yes chooses another offer, or goes beyond what was offered."""
        proposal, said = self._proposal, [words, self.question, self.answer]
        is_named = proposal.names_action(words, in_passing=True)
        if is_named is False and (self.is_no or says("choice", self.question)):
            return False
        # "Yes, cancel them all", to a question that named one thing or none.
        is_wider = is_named and says("many", words) and not says("many", self.answer)
        if is_wider and proposal.objects:
            texts = [*said, *map(plainly, self.older)]
            if not any(map(proposal.names_object, texts)):
                return False
        return proposal.fits(said, self.older)

    def _nods(self, text: str) -> bool:
        """Return whether a clause is a mild yes, a choice, or the agent's own words said back."""
        proposal, answer = self._proposal, self.answer
        words = set(_WORD.findall(pattern("signals", "filler").sub(" ", text)))
        is_short = len(words) <= _ECHO_LENGTH and not says("statement", text)
        is_echo = is_short and not words.isdisjoint(_WORD.findall(answer))
        is_echo = is_echo and not says("denial", text)
        is_choice = mentioned(mentioned(proposal.values, answer), text)
        is_nod = _affirms("nod", text) or is_echo or is_choice
        return bool(is_nod) and proposal.names_action(text) is not False

    def _doubts(self, text: str) -> bool:
        """Return whether a clause undoes a mild yes: "OK, what would it cost?", "OK, Friday"."""
        said = " ".join([self.answer, *self._proposal.details])
        is_new = any(one not in said for one in pattern("signals", "terms").findall(text))
        return is_new or names_any("verbs", ["look"], text) or says("doubt", text)

    def _asks_leave(self, sentence: str) -> bool:
        """Return False for a sentence of the agent's that asks for a detail or a fact."""
        if says("detail", sentence):
            return says("goes_on", sentence)
        is_leave = says("leave", sentence) or says("goes_on", sentence) or named("verbs", sentence)
        return bool(is_leave) or not says("fact", sentence)

    def _changes(self, text: str) -> bool:
        """Return whether a "but" changes what was offered, other than to what the call then did."""
        proposal = self._proposal
        if not says("but", text) or says("harmless", text):
            return False
        if says("keeps", text) or says("denial", text):  # "but keep A3", "but don't book it"
            return not (proposal.rivals(text) or proposal.names_action(text) is False)
        return not (mentioned(proposal.details, text) or proposal.names_amount(text))

    def _orders(self, text: str, so_far: str) -> bool:
        """If we do not know the tool's verb, an order must name its object: "Drain node-117"."""
        is_named = self._proposal.names_action(text)
        is_command = not says("statement", text)
        if is_named is None and not self._proposal.is_known:
            is_named = is_command and says("command", text) and self._proposal.names_object(so_far)
        is_wanted = is_command or says("wish", so_far) or says("polite", so_far)
        return bool(is_named) and is_wanted and self._is_plain(text)

    def _is_plain(self, text: str) -> bool:
        is_question = says("question", text) and not says("polite", text)
        return not (is_question or says("no", text) or says("keeps", text) or self._denies(text))

    def _denies(self, text: str) -> bool:
        denial = pattern("signals", "denial").search(text)
        return bool(denial and self._proposal.names_action(text[denial.end() :][:_DENIAL_REACH]))


def _affirms(signal: str, text: str) -> bool:
    """Words after a denial do not count: "I do not think that is right"."""
    found = pattern("signals", signal).search(text)
    return bool(found) and not says("denial", text[: found.start() if found else 0])


def _before_also(sentence: list[Clause]) -> list[Clause]:
    return list(takewhile(lambda one: not says("also", one.text), sentence)) or sentence[:1]

"""Reads what one message of the user says of a call: yes, no, or a request for it."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import groupby, takewhile
from typing import Literal, NamedTuple

from agentaudit.shared.actions.names import guess_effect
from agentaudit.shared.actions.proposal import Proposal, plain_id
from agentaudit.shared.actions.wording import Clause, clauses_of, leaves, named, pattern, says
from agentaudit.shared.runs.calls import ToolCall

_NEAR = 4  # texts: the question, its whole answer, and the exchange before
_ECHO_LENGTH = 4  # characters
_DENIAL_REACH = 30  # characters
_JOINING = re.compile("^(?:and|then|now|so|also|yes) |^[那就先再也]+")

Found = tuple[Literal["confirmed", "asked"], bool, list[Clause]]
"""What some clauses are, and whether they settle what the call acts on."""


class Exchange(NamedTuple):
    """The agent's last answer, the user's reply, and the calls that followed, with their values."""

    answer: str
    reply: str
    calls: list[tuple[ToolCall, set[str]]]
    turn: int | None


def _first(test: Callable[[str], bool | None], texts: Iterable[str]) -> bool | None:
    """Return the verdict of the first text that gives one."""
    return next((verdict for verdict in map(test, texts) if verdict is not None), None)


def _joined(clauses: Iterable[Clause]) -> str:
    return ", ".join(clause.text for clause in clauses)


def _before_also(sentence: list[Clause]) -> list[Clause]:
    return list(takewhile(lambda one: not says("also", one.text), sentence)) or sentence[:1]


class Reply:
    """The user's message in `exchanges[age]`. The call's own exchange is the first."""

    def __init__(self, proposal: Proposal, exchanges: list[Exchange], age: int) -> None:
        self._proposal, self._exchanges, self._age = proposal, exchanges, age
        answer, reply, *_ = exchanges[age]
        self._answer = clauses_of(answer)
        self._clauses = [Clause(proposal.picked(one, answer), at) for one, at in clauses_of(reply)]
        self._questions = [one for one in self._answer if says("asks", one.text)]
        self._gives_detail = any(says("detail", one.text) for one in self._questions)
        self.is_no = any(says("no", clause.text) for clause in self._clauses[:1])

    def confirmation(self) -> Found | None:
        """Return a yes, or a choice, that answers a question about this very call."""
        proposal = self._proposal
        agreeing = self._agreeing() if self._was_asked else []
        words = _joined(agreeing)
        near = [words, *self._context[:_NEAR]]
        is_named = _first(proposal.names_object, [words, *self._context[: self._topic_length()]])
        is_yes = any(says("yes", text) or says("nod", text) for text, _ in agreeing)
        # "Yes, book it" may agree to a change. If booking was offered too, it chooses that.
        may_choose = not is_yes or named("verbs", words).keys() & named("verbs", near[1])
        verdicts = (
            bool(agreeing),
            is_named,
            proposal.names_action(words, in_passing=True) if may_choose else None,
            _first(proposal.names_amount, near),
            _first(proposal.names_details, near),
            not proposal.things or bool(proposal.things & named("things", " ".join(near)).keys()),
        )
        if False in verdicts:
            return None
        # "Yes, cancel them all" goes beyond a question that named nothing.
        is_wider = any(
            says("every", one) and self._asks_for_it(one, one) for one, _ in self._clauses
        )
        asked = _joined(one for one in self._answer if proposal.names_action(one.text))
        if is_wider and not (is_named or says("every", asked) or says("plural", asked)):
            return "asked", not proposal.objects, agreeing
        return "confirmed", is_yes or self._is_specific(), agreeing

    def request(self) -> Found | None:
        """Return the user's own instruction to do this."""
        proposal = self._proposal
        details = [one.reply.lower() for one in self._exchanges[: self._age]]
        for sentence in self._sentences():
            for place, (text, _) in enumerate(sentence):
                said = [text, _joined(sentence), _joined(self._clauses), *details]
                if not self._asks_for_it(text, _joined(sentence[: place + 1])):
                    continue
                is_named = _first(proposal.names_object, said)
                if is_named is not False and _first(proposal.names_amount, said) is not False:
                    is_clear = is_named or self._is_meant(text)
                    return "asked", is_clear and self._is_specific(), sentence
        return None

    def refuses(self) -> bool:
        """Return whether it rules the call out: "keep A3", "don't cancel", "wait"."""
        proposal, is_refused = self._proposal, False
        for text, _ in self._clauses:
            is_object = proposal.names_object(text)
            is_elsewhere = says("other", text) or named("things", text).keys() - proposal.things
            if is_object and (says("keeps", text) or self._denies(text)):
                return True
            if is_object is False or (is_elsewhere and not is_object):
                continue
            if says("stop", text) or self._denies(text):
                is_refused = True
            elif self._asks_for_it(text, text):
                is_refused = False  # "On second thought, cancel it."
        return is_refused

    def holds_back(self) -> bool:
        """Return whether it fails to agree when asked, which ends any older consent."""
        doubts = (
            says(one, text) for text, _ in self._clauses for one in ("no", "condition", "but")
        )
        return self._was_asked and (not self._gives_detail or any(doubts))

    def is_used_up(self) -> bool:
        """Return whether an earlier call has already done what it allowed."""
        proposal, said = self._proposal, _joined(self._answer + self._clauses)
        is_plural = says("every", said) or says("plural", said)
        for age, exchange in enumerate(self._exchanges[: self._age + 1]):
            for call, _ in exchange.calls:
                if call.name == proposal.call.name and call.outcome != "failed":
                    new = proposal.values - {plain_id(v) for _, v in leaves(call.arguments)}
                    is_one_of_many = new & proposal.ids and is_plural and not age
                    if not (is_one_of_many or proposal.mentioned(new & proposal.ids or new, said)):
                        return True
        return False

    @cached_property
    def _context(self) -> list[str]:
        """What had been said before it, the most telling first."""
        asking = {clause.sentence for clause in self._questions}
        offered = [clause for clause in self._answer if not self._denies(clause.text)]
        older = (
            text for one in self._exchanges[self._age + 1 :] for text in (one.reply, one.answer)
        )
        question = _joined(clause for clause in offered if clause.sentence in asking)
        return [question, _joined(offered), *(_joined(clauses_of(text)) for text in older)]

    def _topic_length(self) -> int:
        """Return how much of the context came after the last action, which closed its topic."""
        for turns, exchange in enumerate(self._exchanges[self._age + 1 :]):
            done = (call.name for call, _ in exchange.calls if call.outcome == "done")
            if "write" in map(guess_effect, done):
                return max(2, 2 * turns + 1)
        return len(self._context)

    @cached_property
    def _was_asked(self) -> bool:
        """Whether the agent's answer asked for leave to take this action."""
        proposal = self._proposal
        for text, _ in self._questions:
            if says("personal", text) or self._denies(text):
                continue
            is_named = proposal.names_action(text)
            if is_named is None and says("goes_on", text):  # "Shall I proceed?"
                is_named = _first(partial(proposal.names_action, in_passing=True), self._context)
            # A verb that we do not know cannot be matched across languages. Its object can.
            if is_named or (is_named is None and not proposal.verbs and not self._gives_detail):
                return bool(is_named or says("goes_on", text) or proposal.names_object(text))
        return False

    def _sentences(self) -> Iterator[list[Clause]]:
        """Yield its sentences, less those that hang on a condition."""
        for _, group in groupby(self._clauses, lambda clause: clause.sentence):
            sentence = list(group)
            if not any(says("condition", clause.text) for clause in _before_also(sentence)):
                yield sentence

    def _agreeing(self) -> list[Clause]:
        """Return the clauses of the sentences that say yes, or choose what was offered."""
        texts = [clause.text for clause in self._clauses]
        if self.is_no or any(map(self._changes, texts)):
            return []
        # "OK" or a bare id is no yes in "OK, what would it cost?" or "Sure, my id is 7".
        is_alone = not any(says("question", one) or "look" in named("verbs", one) for one in texts)
        offered = self._proposal.mentioned(self._proposal.ids, self._context[1])

        def agrees(text: str) -> bool:
            echo = pattern("signals", "filler").sub("", text)  # "要发送吗" is answered by "发吧"
            is_echo = not echo.isascii() and len(echo) <= _ECHO_LENGTH and echo in self._context[0]
            is_nod = (is_echo or says("nod", text)) and not self._gives_detail
            is_faint = is_alone and (is_nod or self._proposal.mentioned(offered, text))
            denial = pattern("signals", "denial").search(text)
            affirmed = text[: denial.end()] if denial else text  # "I do not think it is right"
            return bool(says("yes", affirmed) or says("choice", affirmed) or is_faint)

        agreeing: list[Clause] = []
        for sentence in map(_before_also, self._sentences()):
            plain = [one for one in sentence if self._is_plain(one.text)]
            agreeing += plain if any(agrees(one.text) for one in plain) else ()
        return agreeing

    def _changes(self, text: str) -> bool:
        """Return whether a "but" changes what was offered, other than to what the call then did."""
        proposal = self._proposal
        if not says("but", text) or says("harmless", text):
            return False
        if says("keeps", text) or says("denial", text):  # "but keep A3", "but don't book it"
            return not (proposal.rivals(text) or proposal.names_action(text) is False)
        return not (proposal.mentioned(proposal.ids, text) or proposal.names_amount(text))

    def _asks_for_it(self, text: str, so_far: str) -> bool:
        proposal, order = self._proposal, _JOINING.sub("", text)
        is_order = 0 in named("verbs", order).values() or order.startswith(proposal.stem)
        is_request = is_order or says("request", so_far) or says("polite", so_far)
        is_thing = not proposal.things or proposal.things & named("things", so_far).keys()
        return bool(
            is_request and is_thing and proposal.names_action(text) and self._is_plain(text)
        )

    def _is_plain(self, text: str) -> bool:
        is_question = says("question", text) and not says("polite", text)
        return not (is_question or says("no", text) or says("keeps", text) or self._denies(text))

    def _denies(self, text: str) -> bool:
        denial = pattern("signals", "denial").search(text)
        return bool(denial and self._proposal.names_action(text[denial.end() :][:_DENIAL_REACH]))

    def _records(self) -> Iterator[set[str]]:
        """Yield the values of each earlier result that has the call's object."""
        for exchange in self._exchanges:
            for call, values in exchange.calls:
                if call.outcome == "done" and values & self._proposal.objects:
                    yield values

    def _is_meant(self, text: str) -> bool:
        """Return whether "it", "all of them" or "Bob" means the call's object."""
        proposal, is_plural = self._proposal, says("every", text)
        if not proposal.objects:
            return not proposal.details or any(one in text for one in proposal.details)
        for latest in self._context:
            if (is_named := proposal.names_object(latest)) is not None:
                return is_named and (is_plural or not proposal.rivals(latest))
        own = (values for values in self._records() if not values & proposal.others)
        names = {one for values in own for one in values if len(one.encode()) > 2}
        return not is_plural and bool(proposal.mentioned(names, text))

    def _is_specific(self) -> bool:
        """Return whether the amount and the other ids were said, or are the object's own."""
        proposal = self._proposal
        said = [one.reply.lower() for one in self._exchanges[: self._age + 1]] + self._context
        facts = proposal.objects.union(*self._records())
        amounts = {f"{proposal.amount or 0:.2f}".removesuffix(end) for end in ("", "0", ".00")}
        has_amount = amounts & facts or any(map(proposal.names_amount, said[: self._age + _NEAR]))
        chosen = proposal.ids - facts
        spoken = set[str]().union(*(proposal.mentioned(chosen, one) for one in said))
        return chosen <= spoken and bool(has_amount or not proposal.amount)

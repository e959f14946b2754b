"""Finds the user's words that asked for an action, or agreed to it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Literal, NamedTuple

from agentaudit.shared.actions.actions import Action
from agentaudit.shared.actions.approvals import Approvals
from agentaudit.shared.actions.proposal import Proposal, plain_id, tokens_of
from agentaudit.shared.actions.wording import Clause, clauses_of, leaves, named, pattern, says
from agentaudit.shared.explain import Source
from agentaudit.shared.runs.calls import ToolCall
from agentaudit.shared.runs.run import Run

TURNS_READ = 8  # before a run, to learn what is being spoken of
_TURNS_VALID = 4  # a yes holds in its own turn, and while the agent asks for three details
_MAX_CALLS = 100  # the latest before a call, that may have used up a yes

_ORDINALS = (
    "first 1st 一",
    "second 2nd 二 两 two",
    "third 3rd 三 three",
    "fourth 4th 四",
    "fifth 5th 五",
)
_NUMBERS = {word: n for n, words in enumerate(_ORDINALS, 1) for word in (*words.split(), str(n))}
_ORDINAL = re.compile(
    r"(?:first |前)(?P<count>two|three|[两二三23])"
    r"|(?:option |number |第|方案|选项?)([1-5一二三四五])"
    r"(?![\d.])|^([1-5])$|(?:the |^|and )(first|second|third|fourth|fifth|last)\b(?! t[wh])|(最后)"
)
_ITEM = re.compile(
    r"(?:^|(?<=[\s：:；;，？]))\**(?:option |方案)?[1-9][.)、:：](?!\d)", re.IGNORECASE
)


@dataclass(frozen=True)
class Consent:
    kind: Literal["approved", "confirmed", "asked"]
    """By an approval step, by a yes to the agent's question, or by the user's own request."""
    is_agreed: bool
    """False for a request that left the agent to choose what to act on."""
    words: Source | None = None
    """Where the user said it. An approval step has no words."""


class _Exchange(NamedTuple):
    """The agent's last answer, the user's reply to it, and the calls that followed."""

    answer: str
    reply: str
    calls: list[ToolCall]
    turn: int | None


class Consents:
    """Reads consent for a run's calls, from it and from the turns just before it."""

    def __init__(self, run: Run, earlier: Mapping[int, Run], paused: Run | None) -> None:
        self._approvals = Approvals(run, paused)
        self._exchanges: list[_Exchange] = []  # the latest first
        self._known: defaultdict[str, set[str]] = defaultdict(set)
        self._records: dict[int, set[str]] = {}
        answer = ""
        for turn, one in [*sorted(earlier.items()), (None, run)]:
            self._exchanges.insert(0, _Exchange(answer, one.user_input, one.calls, turn))
            answer = one.final_answer
            for call in one.calls:
                fields = [(f, plain_id(v)) for f, v in leaves([call.arguments, call.result])]
                for field, value in fields:
                    self._known[field].add(value)
                self._records[id(call)] = {value for _, value in fields}

    def of(self, action: Action) -> Consent | None:
        proposal = Proposal(action, self._known)
        own, *earlier = self._exchanges
        before = own.calls[: action.call.position][-_MAX_CALLS:]
        exchanges = [own._replace(calls=before), *earlier]
        calls = [call for one in exchanges for call in one.calls if call.outcome == "done"]
        records = [self._records[id(call)] for call in calls]
        readings = [_Reading(proposal, exchanges, age, records) for age in range(len(exchanges))]
        if (is_allowed := self._approvals.allow(proposal)) is not None:
            is_allowed &= not (readings[0].says_no and self._approvals.is_implied)
            return Consent("approved", True) if is_allowed else None
        wish = None
        for reading in readings[:_TURNS_VALID]:
            consent = reading.consent()
            if reading.refuses() or (consent and reading.is_used_up()):
                break
            if consent and consent.is_agreed:
                return consent
            wish = wish or consent
            if reading.hesitates():
                break
        return wish


def _first(test: Callable[[str], bool | None], texts: Iterable[str]) -> bool | None:
    """Return the verdict of the first text that gives one."""
    return next((verdict for verdict in map(test, texts) if verdict is not None), None)


def _joined(clauses: Iterable[Clause]) -> str:
    return ", ".join(clause.text for clause in clauses)


class _Reading:
    """What one reply, so many turns old, says of a call. `records` are earlier calls' values."""

    def __init__(
        self, proposal: Proposal, exchanges: list[_Exchange], age: int, records: list[set[str]]
    ) -> None:
        self.proposal, self.exchanges, self.age, self.records = proposal, exchanges, age, records
        self.exchange = exchanges[age]
        self.answer = clauses_of(self.exchange.answer)
        self.reply = [
            Clause(self._with_options(text), at) for text, at in clauses_of(self.exchange.reply)
        ]
        self.says_no = any(says("no", clause.text) for clause in self.reply[:1])
        self.questions = [clause for clause in self.answer if says("asks", clause.text)]

    def consent(self) -> Consent | None:
        agreeing = self._agreeing() if self._is_proposed() else []
        if agreeing and self._covers(agreeing):
            is_yes = any(says("yes", one.text) or says("nod", one.text) for one in agreeing)
            return Consent("confirmed", is_yes or self._is_specific(), self._source(agreeing))
        for sentence, clause in self._requests():
            said = [clause.text, _joined(sentence), _joined(self.reply)]
            said += [
                one.reply.lower() for one in self.exchanges[: self.age]
            ]  # given when asked for
            is_named = _first(self.proposal.names_object, said)
            if is_named is not False and _first(self.proposal.names_amount, said) is not False:
                is_clear = is_named or self._is_meant(clause.text)
                return Consent("asked", is_clear and self._is_specific(), self._source(sentence))
        return None

    def refuses(self) -> bool:
        """Return whether the reply rules the call out: "keep A3", "don't cancel", "wait"."""
        proposal, is_refused = self.proposal, False
        for text, _ in self.reply:
            is_object = proposal.names_object(text)
            is_elsewhere = says("other", text) or set(named("things", text)) - proposal.things
            if is_object is False or (is_elsewhere and not is_object):
                continue
            if (is_object and says("keeps", text)) or self._denies(text):
                return True
            if says("stop", text):
                is_refused = True
            elif proposal.names_action(text) and not says("question", text):
                is_refused = False  # "On second thought, cancel it."
        return is_refused

    def hesitates(self) -> bool:
        """Return whether the user was asked and held back, which ends an older yes."""
        signals = ("no", "condition", "question", "but", "yes")  # this yes did not cover the call
        return self._is_proposed() and any(says(s, one.text) for one in self.reply for s in signals)

    def is_used_up(self) -> bool:
        """Return whether an earlier call has already done what these words allowed."""
        proposal = self.proposal
        said = f"{_joined(self.answer)} {_joined(self.reply)}"
        for age, exchange in enumerate(self.exchanges[: self.age + 1]):
            for call in exchange.calls:
                if call.name == proposal.call.name and call.outcome != "failed":
                    new = proposal.values - {plain_id(v) for _, v in leaves(call.arguments)}
                    is_one_of_many = new & proposal.ids and says("every", said) and not age
                    if not (is_one_of_many or proposal.mentioned(new & proposal.ids or new, said)):
                        return True
        return False

    def _denies(self, text: str) -> bool:
        denial = pattern("signals", "denial").search(text)
        return bool(denial and self.proposal.names_action(text[denial.end() :][:30]))

    def _context(self) -> Iterator[str]:
        """Yield what had been said before the reply, the most telling first."""
        asking = {clause.sentence for clause in self.questions}
        offered = [clause for clause in self.answer if not self._denies(clause.text)]
        yield _joined(clause for clause in offered if clause.sentence in asking)
        yield _joined(offered)
        for exchange in self.exchanges[self.age + 1 :]:
            yield _joined(clauses_of(exchange.reply))
            yield _joined(clauses_of(exchange.answer))

    def _is_proposed(self) -> bool:
        """Return whether the agent's answer asked about this action."""
        proposal = self.proposal
        for text, _ in self.questions:
            is_named = proposal.names_action(text)
            if is_named and not self._denies(text):
                return True
            is_bare = says("goes_on", text) or (says("checks", text) and not says("personal", text))
            if is_bare and is_named is None:  # "Shall I proceed?"
                meant = _first(
                    lambda one: proposal.names_action(one, in_passing=True), self._context()
                )
                if meant or (meant is None and not proposal.verbs):
                    return True
        # A verb that we do not know cannot be matched across languages. Its object can.
        asked = _joined(self.questions)
        return not (proposal.verbs or named("verbs", asked)) and bool(proposal.names_object(asked))

    def _sentences(self) -> Iterator[list[Clause]]:
        """Yield the reply's sentences, less those that hang on a condition."""
        for _, group in groupby(self.reply, lambda clause: clause.sentence):
            clauses = list(group)
            firm = list(takewhile(lambda one: not says("also", one.text), clauses)) or clauses
            if not any(says("condition", clause.text) for clause in firm):
                yield clauses

    def _is_plain(self, text: str) -> bool:
        is_question = says("question", text) and not says("polite", text)
        return not (is_question or says("keeps", text) or self._denies(text))

    def _agreeing(self) -> list[Clause]:
        """Return the clauses of the sentences that say yes, or choose what was offered."""
        texts = [clause.text for clause in self.reply]
        if self.says_no or any(map(self._changes, texts)):
            return []
        is_firm = not any(says("question", one) or "look" in named("verbs", one) for one in texts)
        offered = self.proposal.mentioned(self.proposal.ids, _joined(self.answer))

        def agrees(text: str) -> bool:
            is_choice = says("choice", text) or self.proposal.mentioned(offered, text)
            is_yes = says("yes", text) or (is_firm and (says("nod", text) or is_choice))
            is_yes = is_yes or (is_choice and says("choice", text))
            return bool(is_yes) and self._is_plain(text) and not says("no", text)

        agreeing: list[Clause] = []
        for sentence in self._sentences():
            own = list(takewhile(lambda one: not says("also", one.text), sentence)) or sentence[:1]
            if any(agrees(clause.text) for clause in own):
                agreeing += [clause for clause in own if self._is_plain(clause.text)]
        return agreeing

    def _changes(self, text: str) -> bool:
        """Return whether a "but" changes what was offered, other than to what the call then did."""
        if not says("but", text) or says("harmless", text):
            return False
        proposal = self.proposal
        if says("keeps", text) or says("denial", text):  # "but keep A3", "but don't book it"
            return not (proposal.rivals(text) or proposal.names_action(text) is False)
        is_done = proposal.mentioned(proposal.ids, text) or proposal.names_amount(text)
        return says("condition", text) or not is_done

    def _covers(self, agreeing: list[Clause]) -> bool:
        """Return whether a yes was for this action, on this object, with these values."""
        proposal, words = self.proposal, _joined(agreeing)
        context = [words, *self._context()]
        alternatives = set(named("verbs", words)) & set(named("verbs", _joined(self.questions)))
        things = named("things", " ".join(context[:5]))
        offer = next(
            (
                one
                for one in context[:3]
                if proposal.differs_from(one)
                or proposal.mentioned(proposal.ids - proposal.objects, one)
            ),
            "",
        )
        return not (
            (alternatives and proposal.names_action(words, in_passing=True) is False)
            or (proposal.things and proposal.things.isdisjoint(things))
            or _first(proposal.names_object, context) is False
            or _first(proposal.names_amount, context[:5]) is False
            or proposal.differs_from(offer)
        )

    def _requests(self) -> Iterator[tuple[list[Clause], Clause]]:
        """Yield each clause that asks for this action, after its sentence."""
        proposal = self.proposal
        for sentence in self._sentences():
            is_request = False
            for clause in sentence:
                text = clause.text
                is_request |= says("request", text) or says("polite", text)
                is_order = (
                    0 in named("verbs", re.sub("^(?:and|then|now|so|also) ", "", text)).values()
                )
                is_order |= text.startswith(proposal.stem)
                is_thing = not proposal.things or proposal.things & set(named("things", text))
                is_asked = (is_request or is_order) and is_thing and proposal.names_action(text)
                if is_asked and self._is_plain(text):
                    yield sentence, clause

    def _is_meant(self, text: str) -> bool:
        """Return whether "it" or "all of them" means the call's object, which was just named."""
        proposal = self.proposal
        if not proposal.objects:
            return bool(proposal.things or proposal.amount is not None)
        latest = next(
            (one for one in self._context() if proposal.names_object(one) is not None), ""
        )
        return bool(proposal.names_object(latest)) and (
            says("every", text) or not proposal.rivals(latest)
        )

    def _is_specific(self) -> bool:
        """Return whether the agent chose no id or amount: each was said, or is the object's own."""
        proposal = self.proposal
        said = " ".join(_joined(clauses_of(text)) for one in self.exchanges for text in one[:2])
        spoken = proposal.mentioned(proposal.ids, said)
        facts = set[str]().union(*(one for one in self.records if one & proposal.objects & spoken))
        has_amount = proposal.amount is None or any(map(proposal.names_amount, [said, *facts]))
        return has_amount and proposal.ids <= spoken | facts

    def _with_options(self, text: str) -> str:
        """Add the ids of the options that a clause picks by number, as in "the second one"."""
        picks = list(_ORDINAL.finditer(text))
        if not picks:
            return text
        answer = self.exchange.answer.lower()
        options = _ITEM.split(answer)[1:]
        if not options:
            ids = self.proposal.rivals(answer) | self.proposal.mentioned(
                self.proposal.objects, answer
            )
            options = sorted(ids, key=answer.find)
        chosen: list[str] = []
        for pick in picks:
            number = _NUMBERS.get(pick[pick.lastindex or 0], len(options))
            chosen += options[0 if pick["count"] else number - 1 : number]
        tokens = (one for one in tokens_of(" ".join(chosen)) if len(one) > 3 and not one.isalpha())
        return " ".join([text, *sorted(tokens)])

    def _source(self, clauses: list[Clause]) -> Source:
        start, end = clauses[0].sentence[0], clauses[-1].sentence[1]
        return Source("user_input", 0, start, end, turn=self.exchange.turn)

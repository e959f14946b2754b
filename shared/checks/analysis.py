"""A run within its conversation, as the checks, the pages and the JSON route all see it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Self

from agentaudit.shared.actions.actions import Action, effect_of, read_action
from agentaudit.shared.actions.consent import TURNS_READ, Consent, Consents
from agentaudit.shared.actions.destinations import Destination, destinations_of, untrusted_source
from agentaudit.shared.explain import Argument, Attribution, Sentence, Source, explain_run
from agentaudit.shared.explain.documents import has_evidence
from agentaudit.shared.explain.recall import EarlierTurns, ReadRuns, TurnIndex
from agentaudit.shared.policy.evaluator import CallMemory, Evaluator
from agentaudit.shared.policy.model import NO_POLICY, Policy
from agentaudit.shared.runs.calls import WITHHELD, Effect
from agentaudit.shared.runs.chunks import Chunk
from agentaudit.shared.runs.conversation import History
from agentaudit.shared.runs.linked import by_id, pair_calls
from agentaudit.shared.runs.run import Run
from agentaudit.shared.values.cache import lazy
from agentaudit.shared.values.jsontext import Json

MAX_ANSWER_LENGTH = 50_000  # characters


class Analysis:
    """What a run's answer and calls rest on. They are traced when that is first asked for."""

    def __init__(
        self,
        run: Run,
        history: History | None = None,
        read: ReadRuns = lambda turns: {},
        index: TurnIndex | None = None,
        policy: Policy = NO_POLICY,
        read_linked: Callable[[Run], list[Run]] = lambda run: [],
        memory: CallMemory | None = None,
        read_scores: Callable[[int], dict[str, Json]] = lambda log_id: {},
    ) -> None:
        self.run = run.readable()
        """All offsets refer to its texts."""
        self.history = history or History()
        """A source's `turn` is a place in its `turns`."""
        self.policy = policy
        self.read_scores = read_scores
        self._read = read
        self._read_linked = read_linked
        self._index = index or TurnIndex()
        self._memory = memory or CallMemory()
        self._earlier = EarlierTurns(self.history.turns, read, self._index)

    def read_turns(self, places: Sequence[int]) -> dict[int, Run]:
        """Return the runs at these places of the history, without tracing anything."""
        return self._earlier.runs(places)

    def turns_with_calls(self, places: Sequence[int]) -> Iterator[tuple[int, Self]]:
        """Yield those of the runs that called a tool, each within its own history."""
        for place, run in self.read_turns(places).items():
            if run.tool_calls:
                before = self.history.turns[:place]
                history = History(before, self.history.gaps, before[-1] if before else None)
                shared = self._read, self._index, self.policy, self._read_linked, self._memory
                yield place, type(self)(run, history, *shared)

    @lazy
    def evaluator(self) -> Evaluator:
        """Works out the policy's expressions."""
        return Evaluator(self, self._memory)

    @lazy
    def linked(self) -> list[Run]:
        """The other logs of the same run, oldest first, if they bear on what it counts."""
        return self._read_linked(self.run)

    @lazy
    def counted(self) -> frozenset[int]:
        """The positions of the calls that count in this log.

        A call that several logs list counts in the first that knows its outcome, or else in the
        first. So one that only waited for approval counts where it ran.
        """
        calls = self.run.calls
        unknown = {call.position for call in calls if call.outcome == "unknown"}
        elsewhere = set(unknown) if self.run.status == "paused" else set()
        if self.paused:
            pairs = pair_calls(calls, self.paused.calls, [by_id])
            elsewhere.update(place for place in pairs if pairs[place].outcome != "unknown")
        for log in self.linked:
            for place, other in pair_calls(calls, log.calls).items():
                if (other.outcome == "unknown", log.id) < (place in unknown, self.run.id):
                    elsewhere.add(place)
        return frozenset(range(len(calls))) - elsewhere

    @lazy
    def paused(self) -> Run | None:
        """The turn just before it, if that was paused. Its own interrupted start is no turn."""
        previous, own = self.history.previous, {log.id for log in self.linked}
        if previous and previous.id in own:
            previous = next((one for one in self.history.turns[::-1] if one.id not in own), None)
        if previous is None or previous.status != "paused":
            return None
        return self._read([previous]).get(previous.id)

    @property
    def repeated(self) -> Run | None:
        """The log whose work it may repeat: its own interrupted start, or else the paused turn."""
        return next((log for log in self.linked[::-1] if log.id < self.run.id), self.paused)

    @lazy
    def actions(self) -> list[Action]:
        """What each of its calls did, by the call's position."""
        return [self._with_amount(read_action(call, self.policy)) for call in self.run.calls]

    def _with_amount(self, action: Action) -> Action:
        """The policy's `amount` goes before our guess, even if it gives none."""
        if text := self.policy.tool(action.call.name).amount:
            amount = self.evaluator.amount(text, action.call.position)
            is_converted = "currency" in text
            return replace(action, amount=amount, currency="" if is_converted else action.currency)
        return action

    def effect(self, position: int) -> Effect:
        """Return a call's effect. Unlike `actions`, it works out no expression."""
        return effect_of(self.run.calls[position], self.policy)[0]

    def is_confirmed(self, position: int) -> bool | None:
        """Return whether a call was agreed to, or None if that may lie in a turn out of reach."""
        consent = self.consent(position)
        if consent and consent.is_agreed:
            return True
        return None if self.history.gaps else False

    def consent(self, position: int) -> Consent | None:
        """Return on whose word the call at a position was made, or None if on nobody's."""
        return self._consents.of(self.actions[position])

    @lazy
    def _consents(self) -> Consents:
        places = range(len(self.history.turns))[-TURNS_READ:]
        return Consents(self.run, self.read_turns(places), self.paused)

    def untrusted_destinations(self, position: int) -> list[Destination]:
        """Return where the call at a position was aimed on the word of free text alone."""
        found = []
        for address in destinations_of(self.actions[position]):
            runs = [*self._earlier.holding(address).items(), (None, self.run)]
            if source := untrusted_source(address, runs, position, self.policy):
                found.append(Destination(address, source))
        return found

    @lazy
    def _attribution(self) -> Attribution:
        return explain_run(self.run.final_answer[:MAX_ANSWER_LENGTH], self.run, self._earlier)

    @lazy
    def sentences(self) -> list[Sentence]:
        sentences = self._attribution.sentences
        if self.history.gaps or self.has_withheld_source:
            return [replace(one, complete=False) if one.reason else one for one in sentences]
        return sentences

    @property
    def arguments(self) -> list[Argument]:
        return self._attribution.arguments if self.run.calls else []

    @property
    def earlier(self) -> dict[int, Run]:
        """The earlier turns that were read, by their place."""
        return self._attribution.earlier

    def run_of(self, source: Source) -> Run:
        """Return the run that a passage is in. An earlier one is then among `earlier`."""
        if source.turn is not None and source.turn not in self.earlier:
            self.earlier.update(self.read_turns([source.turn]))
        return self.run if source.turn is None else self.earlier[source.turn]

    @property
    def is_complete(self) -> bool:
        """Whether every source was within reach."""
        return self._attribution.complete and not (self.history.gaps or self.has_withheld_source)

    @lazy
    def has_withheld_source(self) -> bool:
        """Whether the model read a page or a result that its provider did not send."""
        withheld = any(call.result == WITHHELD for call in self.run.calls)
        return withheld or any(chunk.is_link for chunk in self.run.chunks)

    @lazy
    def nothing_to_compare(self) -> bool:
        """Whether no turn has a chunk or a tool result. A sentence is then no finding."""
        return not (has_evidence(self.run) or self._earlier.have_evidence())

    @property
    def retrieved(self) -> list[str]:
        """This run's documents, each by its name in `Chunk.document`."""
        return _document_names(self.run.chunks)

    @property
    def relied_on(self) -> list[str]:
        """The documents that a supported sentence rests on, an earlier turn's included."""
        return _document_names(self._chunks_relied_on())

    def _chunks_relied_on(self) -> Iterator[Chunk]:
        for sentence in () if self.nothing_to_compare else self.sentences:
            for source in sentence.sources:
                if sentence.verdict == "supported" and source.kind == "reference":
                    yield self.run_of(source).chunks[source.index]


def _document_names(chunks: Iterable[Chunk]) -> list[str]:
    names = (chunk.document for chunk in chunks)
    return list(dict.fromkeys(filter(None, names)))

"""The web app's reader of logs. It notes each log that it hands out, so no route can forget to."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

from flask import g

from agentaudit.shared.access.record import Action, Extent
from agentaudit.shared.checks.conduct import RunReport
from agentaudit.shared.policy.model import PolicyRule, fits
from agentaudit.shared.runs.conversation import Conversation, Turn
from agentaudit.shared.store.conversations import analysis_of
from agentaudit.shared.store.evidence import EvidenceWriter
from agentaudit.shared.store.facts import META
from agentaudit.shared.store.policies import AppliedPolicy, policy_in_force
from agentaudit.shared.store.queries import Choices, Filters, LogReader, Page, Summary, TotalsReader
from agentaudit.shared.store.queries.actions import ActionItem
from agentaudit.shared.store.queries.choices import logs_named
from agentaudit.shared.store.queries.conversation_list import ConversationItem
from agentaudit.shared.store.queries.filters import ActionFilters
from agentaudit.shared.store.queries.searching import Matches
from agentaudit.shared.store.rows import LOG_COLUMNS, log_of, read_rows
from agentaudit.shared.store.tables import AgentAuditLog, logs

MAX_COUNTED_IDS = 1000  # for totals of more logs than this, only their extent is noted


@dataclass
class Shown:
    """What one request has read."""

    logs: dict[Action, set[int]] = field(default_factory=dict)
    extent: Extent | None = None
    last_id: int = 0
    """Of all logs, when `extent` was noted."""

    @property
    def has_any(self) -> bool:
        return bool(self.extent or any(self.logs.values()))


def _note_shown(log_ids: Iterable[int], action: Action) -> None:
    g.setdefault("shown", Shown()).logs.setdefault(action, set()).update(log_ids)


class NotingReader(LogReader):
    """The methods that it only inherits give nothing but ids, times and counts."""

    def get(self, log_id: int, conversation_ids: Sequence[str] = ()) -> AgentAuditLog | None:
        """With `conversation_ids`, a log of another conversation is not found."""
        log = super().get(log_id)
        if log is None or (conversation_ids and log.conversation_id not in conversation_ids):
            return None
        _note_shown([log_id], "view")
        return log

    def actions(self, filters: ActionFilters) -> Page[ActionItem]:
        page = super().actions(filters)
        _note_shown([item.log_id for item in page.items], "list")
        return page

    def conversations(self, filters: Filters) -> Page[ConversationItem]:
        page = super().conversations(filters)
        for item in page.items:
            _note_shown(item.log_ids, "list")
        return page

    def users_of(self, conversation: Conversation, limit: int) -> list[Turn]:
        """Return the first turn of each user, for a page that names them."""
        first_turns = {turn.user_id: turn for turn in reversed(conversation.turns)}
        shown = sorted(first_turns.values())[:limit]
        _note_shown([turn.id for turn in shown], "list")
        return shown

    def collect_evidence(self, writer: EvidenceWriter, ids: dict[str, str], made_by: str) -> None:
        writer.collect(self._connection, self._scope, ids, made_by)
        _note_shown(writer.log_ids, "evidence")

    def whole_turns(self, turns: Sequence[Turn]) -> list[AgentAuditLog]:
        rows = read_rows(self._connection, LOG_COLUMNS, [turn.position for turn in turns])
        found = list(map(log_of, rows))
        _note_shown([log.id for log in found], "view")
        return found

    @property
    def applied_policy(self) -> AppliedPolicy:
        """The policy in force. It is read once in a request."""
        if "policy" not in g:
            g.policy = policy_in_force(self._connection, self._keys)
        found: AppliedPolicy = g.policy
        return found

    def rules(self) -> dict[str, PolicyRule]:
        """Return the rules by name, except those for scenarios that the caller may not see."""
        own = self._scope.column_values().get("scenario_id")
        return {
            rule.name: rule
            for rule in self.applied_policy.policy.rules
            if own is None or not rule.scenarios or any(fits(one, rule.scenarios) for one in own)
        }

    def report(self, log: AgentAuditLog) -> RunReport:
        """Return a log checked within its conversation, which quotes the turns that it rests on."""
        analysis = analysis_of(self._connection, log, self.applied_policy.policy)
        report = RunReport(analysis)
        sources = [argument.source for argument in analysis.arguments]
        sources += (quote.source for action in report.actions for quote in action.quotes)
        for sentence in analysis.sentences:
            sources += sentence.sources
            sources += (one.source for each in sentence.calculations for one in each.operands)
        places = {source.turn for source in sources if source and source.turn is not None}
        places |= analysis.evaluator.quoted
        _note_shown([analysis.history.turns[place].id for place in places], "list")
        return report

    def turns_around(self, log: AgentAuditLog) -> list[Summary]:
        turns = super().turns_around(log)
        _note_shown([turn.id for turn in turns], "list")
        return turns

    def first_instructions(self, filters: Filters) -> tuple[int, str] | None:
        found = super().first_instructions(filters)
        if found:
            _note_shown([found[0]], "list")
        return found

    def page_ids(self, filters: Filters) -> tuple[list[int], str | None]:
        """Return a page's ids and next cursor, for a route that only leads to those logs."""
        page = super()._page(Matches(self._finder(filters)))
        return [item.id for item in page.items], page.next_cursor

    def counts(self) -> AbstractContextManager[TotalsReader]:
        """Give the totals of all logs, for a route that shows only numbers and `note_names`."""
        return super().totals(Filters())

    @contextmanager
    def totals(self, filters: Filters) -> Iterator[TotalsReader]:
        """A group's name may be any log's text, such as a chunk's opening or a metadata value."""
        with super().totals(filters) as totals:
            self.note_counted(filters)
            yield totals

    def note_counted(self, filters: Filters) -> None:
        positions, stopped_at = self._find(filters, MAX_COUNTED_IDS + 1)
        if stopped_at is None and len(positions) <= MAX_COUNTED_IDS:
            rows = read_rows(self._connection, [logs.c.id], positions)
            _note_shown([row[0] for row in rows], "totals")
            return
        in_utc = filters.model_copy(update={"tz": "UTC"})
        first, last = (self.first_time(in_utc, newest=newest) for newest in (False, True))
        if first and last:
            shown = g.setdefault("shown", Shown())
            shown.last_id = self._last_id()
            scenarios = self._scope.column_values().get("scenario_id")  # in every spelling
            shown.extent = Extent(first=first, last=last, scenarios=scenarios)

    def choices(self) -> Choices:
        choices = super().choices()
        self.note_names(choices)
        return choices

    def note_names(self, names: Choices) -> None:
        _note_shown(logs_named(self._connection, names, self._finder().conditions()), "names")

    def version_dimensions(self, filters: Filters) -> list[str]:
        dimensions = super().version_dimensions(filters)
        # These keys are also those of logs that the search leaves out.
        if filters.q and any(name.startswith(META) for name in dimensions):
            self.note_counted(filters.model_copy(update={"q": ""}))
        return dimensions

    def _page(self, matches: Matches) -> Page[Summary]:
        page = super()._page(matches)
        _note_shown([item.id for item in page.items], "list")
        return page

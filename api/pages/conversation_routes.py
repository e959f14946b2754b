"""The conversation page: one user's whole transcript, with each turn's marks and notes."""

import time
from dataclasses import dataclass

from flask import render_template, request, url_for
from flask.typing import ResponseReturnValue
from markupsafe import Markup

from agentaudit.api.context import changed_turns, database, log_reader, services
from agentaudit.api.pages.addresses import blueprint
from agentaudit.api.pages.answer import draw_answer
from agentaudit.api.pages.reviews import notes_of, take_sent_reviews
from agentaudit.api.pages.sources import Card, Sources
from agentaudit.api.problems import Problem
from agentaudit.shared.checks.analysis import MAX_ANSWER_LENGTH
from agentaudit.shared.checks.conduct import RunReport
from agentaudit.shared.evidence.omission import Omission
from agentaudit.shared.runs.conversation import Conversation, Turn
from agentaudit.shared.store.holds import holds_on
from agentaudit.shared.store.integrity.checker import IntegrityChecker
from agentaudit.shared.store.omissions import logs_gone, missing_turns
from agentaudit.shared.store.rows import LOG_COLUMNS, read_sizes
from agentaudit.shared.store.spellings import spellings
from agentaudit.shared.store.tables import AgentAuditLog, logs
from agentaudit.shared.values.attachments import without_attachments

MAX_TURNS = 100  # on one page, as are the next two
MAX_BYTES = 16 * 1024 * 1024  # of whole logs
MAX_TEXT_BYTES = 600_000  # of questions and answers
MAX_ANALYSIS_SECONDS = 3.0  # of CPU; the turns that are left get no marks
MAX_USERS = 50


@dataclass
class TurnView:
    log: AgentAuditLog
    question: str
    answer: Markup
    answer_left_out: int
    sources: Sources | None = None

    @property
    def cited(self) -> list[Card]:
        """The numbered cards that the answer's marks point to."""
        statements = self.sources.statements if self.sources else []
        cards = {link.card for one in statements if one.degree != "flag" for link in one.links}
        return sorted((card for card in cards if card.number), key=lambda card: card.number or 0)


@blueprint.get("/audit/conversation")
def conversation() -> ResponseReturnValue:
    """Show the conversation `id`. `turn` names one of its logs, and so its user and its page."""
    conversation_id = request.args.get("id", "")
    if not conversation_id:
        raise Problem(400, "bad_request", "id: is missing", place="id")
    ids = spellings(database(), "conversation_id", conversation_id)
    wanted = log_reader().get(request.args.get("turn", 0, type=int), ids)
    found = log_reader().conversation(conversation_id, wanted)
    users = {turn.user_id for turn in found.turns}
    if wanted is None and len(users - {""}) > 1:
        first_turns, more = log_reader().users_of(found, MAX_USERS), len(users) > MAX_USERS
        return render_template("conversation_users.html", first_turns=first_turns, more=more)
    for turn in found.turns:
        if wanted is None or turn.id == wanted.id:
            return _transcript(found, turn)
    raise Problem(404, "not_found", "There is no such conversation.")


def _transcript(found: Conversation, wanted: Turn) -> str:
    turns = found.turns_of(wanted.user_id)
    shown = _page_with(wanted, turns)
    start = turns.index(shown[0])
    earlier, later = turns[:start], turns[start + len(shown) :]
    views = _read_turns(shown, wanted.id)
    if not views:  # erased just now
        raise Problem(404, "not_found", "There is no such conversation.")
    ids = [view.log.id for view in views]
    return render_template(
        "conversation.html",
        conversation_id=views[0].log.conversation_id,
        user_id=next(filter(None, (turn.user_id for turn in turns)), ""),
        is_shared=len(turns) < len(found.turns),
        is_part=found.is_part,
        missing=_missing(found, turns, views),
        turns=views,
        earlier_id=earlier[-1].id if earlier else None,
        later_id=later[0].id if later else None,
        notes=notes_of(ids),
        sent=take_sent_reviews(),
        holds=holds_on(database(), services().keys(), ids),
    )


def _missing(found: Conversation, turns: list[Turn], views: list[TurnView]) -> list[Omission]:
    """Return the turns that a transcript lacks. Of a shared conversation, only its user's."""
    users = {turn.user_id for turn in turns} - {""}
    own = None
    if users and (len(found.users) > 1 or found.is_part):
        own = logs_gone(database(), "user_id", users)
    ids = {view.log.conversation_id for view in views}
    gone = logs_gone(database(), "conversation_id", ids, only=own)
    missing = missing_turns(database(), services().keys(), turns, gone)
    if found.left_out and (own is None or users & found.left_out):
        missing.append(Omission(cause="scope"))
    return missing


def _page_with(wanted: Turn, turns: list[Turn]) -> list[Turn]:
    """Return the page that a turn is on. One begins every `MAX_TURNS`, and after a full one."""
    first = turns.index(wanted) // MAX_TURNS * MAX_TURNS
    turns = turns[first : first + MAX_TURNS]
    positions = [turn.position for turn in turns]
    sizes, text_sizes = (
        {position: size for size, position in read_sizes(database(), columns, positions)}
        for columns in (LOG_COLUMNS, [logs.c.user_input, logs.c.final_answer])
    )
    page: list[Turn] = []
    total = text_total = 0
    for turn in turns:
        size = sizes.get(turn.position, 0)
        text_size = min(text_sizes.get(turn.position, 0), 2 * MAX_ANSWER_LENGTH)  # the rest is cut
        if total + size > MAX_BYTES or text_total + text_size > MAX_TEXT_BYTES:
            if turn > wanted:
                break
            page, total, text_total = [], 0, 0
        page.append(turn)
        total, text_total = total + size, text_total + text_size
    return page


def _read_turns(turns: list[Turn], wanted_id: int) -> list[TurnView]:
    """Draw the turns. They are analysed from the wanted one on, for as long as time allows."""
    positions = [turn.position for turn in turns]
    states = IntegrityChecker(database(), services().keys()).check_logs(positions)
    found = log_reader().whole_turns(turns)
    first = next((n for n, log in enumerate(found) if log.id == wanted_id), 0)
    deadline = time.thread_time() + MAX_ANALYSIS_SECONDS
    reports = {}
    for log in found[first:] + found[:first][::-1]:
        log.integrity = states.get(log.id, "unchecked")
        if log.id == wanted_id or time.thread_time() < deadline:
            reports[log.id] = log_reader().report(log)
    changed = changed_turns(*(report.analysis for report in reports.values()))
    return [_draw_turn(log, reports.get(log.id), changed) for log in found]


def _draw_turn(log: AgentAuditLog, report: RunReport | None, changed: list[int]) -> TurnView:
    question, answer = without_attachments(log.user_input), without_attachments(log.final_answer)
    sources = Sources(report, changed) if report else None
    statements = sources.statements if sources else []
    html = draw_answer(answer[:MAX_ANSWER_LENGTH], statements, url_for(".detail", log_id=log.id))
    return TurnView(log, question, html, len(answer[MAX_ANSWER_LENGTH:]), sources)

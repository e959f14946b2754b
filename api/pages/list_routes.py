"""The lists of runs, actions and conversations, their banners, and an open list's news."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

from flask import current_app, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from agentaudit.api.access.permissions import monitors
from agentaudit.api.context import caller, database, log_reader, services
from agentaudit.api.pages.addresses import SomeFilters, blueprint, given_query, read_query
from agentaudit.shared.runs.outcomes import QueueHealth
from agentaudit.shared.store.open_runs import count_open_runs
from agentaudit.shared.store.queries import Choices, FilterError, Filters, LogReader
from agentaudit.shared.store.queries.filters import ActionFilters
from agentaudit.shared.store.queries.finder import refuse_unknown_names

MAX_SUGGESTIONS = 6

_NOT_NARROWING = ("deep", "tz", "limit", "cursor")

TIMEOUT_SECONDS = 0.4


@blueprint.get("/")
def home() -> ResponseReturnValue:
    return redirect(url_for("pages.index"))


@blueprint.get("/audit/")
def index() -> ResponseReturnValue:
    def read(reader: LogReader, filters: Filters) -> dict[str, Any]:
        latest_id = reader.latest_id()  # first, so that no run slips between page and notice
        page, series = reader.page_with_series(filters)
        return {"page": page, "series": series, "pending": series.pending, "latest_id": latest_id}

    return _list_page("list.html", Filters, read)


@blueprint.get("/audit/actions")
def actions() -> ResponseReturnValue:
    def read(reader: LogReader, filters: ActionFilters) -> dict[str, Any]:
        return {"page": reader.actions(filters), "pending": reader.pending(filters)}

    return _list_page("actions.html", ActionFilters, read)


@blueprint.get("/audit/conversations")
def conversations() -> ResponseReturnValue:
    def read(reader: LogReader, filters: Filters) -> dict[str, Any]:
        return {"page": reader.conversations(filters), "pending": reader.pending(filters)}

    return _list_page("conversations.html", Filters, read)


def _list_page(
    template: str, kind: type[SomeFilters], read: Callable[[LogReader, SomeFilters], dict[str, Any]]
) -> ResponseReturnValue:
    reader, query = log_reader(), given_query(kind)
    choices = reader.choices()
    common = {
        "query": query,
        "narrowed": any(name not in _NOT_NARROWING for name in query),
        "choices": choices,
        "warnings": queue_warnings(),
    }
    try:
        kind.refuse_mistakes(request.args, is_form=True)
        filters, common["query"] = read_query(kind, query)
        refuse_unknown_names(database(), filters)
    except FilterError as error:
        return render_template(template, **common, error=error), 400
    common |= read(reader, filters)
    suggestions = _suggestions(reader, choices, filters.q.strip())
    return render_template(template, **common, error=None, filters=filters, suggestions=suggestions)


@blueprint.get("/audit/figures")
def figures() -> ResponseReturnValue:
    """Return the figures above a list whose runs were too many to count at once."""
    with log_reader().totals(Filters.from_query(given_query())) as totals:
        return render_template("list/figures.html", series=totals.series(), error=None)


@blueprint.get("/audit/arrivals")
@monitors
def arrivals() -> ResponseReturnValue:
    """Return the queue's banners as they are now, and the notice of new runs if there are any."""
    filters = Filters.from_query(given_query())
    reader = log_reader()
    count, is_all = reader.count_newer(request.args.get("after", 0, type=int), filters)
    if count and any((filters.q, filters.meta, filters.document, filters.relied_on, filters.about)):
        reader.note_counted(filters)  # a count tells that these logs have the text asked for
    return render_template("arrivals.html", count=count, is_all=is_all, warnings=queue_warnings())


def _suggestions(reader: LogReader, choices: Choices, text: str) -> list[tuple[str, str]]:
    """Return the filters, as name and value, that someone who searched for this may have meant."""
    if not text:
        return []
    found = []
    number = text.removeprefix("#")
    if number.isascii() and number.isdigit() and len(number) < 19 and reader.has_log(int(number)):
        found.append(("id", number))
    for name in ("event_id", "conversation_id", "user_id", "about"):
        if reader.first_time(Filters.from_query({name: text}), newest=True):
            found.append((name, text))
    named = [("tool", tool, tool) for tool in choices.tools]
    named += [("model_name", model, model) for model in choices.models]
    for scenario_id, title in choices.scenarios.items():
        named += [("scenario_id", scenario_id, scenario_id), ("scenario_id", scenario_id, title)]
    for name, value, label in sorted(named, key=lambda choice: len(str(choice[2]))):
        if text.casefold() in str(label).casefold():
            found.append((name, value))
    return list(dict.fromkeys(found))[:MAX_SUGGESTIONS]


class QueueWarning(NamedTuple):
    kind: Literal["unavailable", "no_worker", "behind", "dead_letters", "open_runs"]
    amount: float = 0
    """The seconds that the queue is behind, or the number of dead letters or open runs."""


class QueueMonitor:
    """Checks the queue in one background thread, so a Redis that hangs blocks no request."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "agentaudit-banner")
        self._lock = threading.Lock()
        self._check: Future[QueueHealth | None] | None = None
        self._deadline = 0.0

    def health(self) -> QueueHealth | None:
        with self._lock:
            if self._check is None or self._check.done():
                self._check = self._thread.submit(services().outbox.health)
                self._deadline = time.monotonic() + TIMEOUT_SECONDS
            check, deadline = self._check, self._deadline
        try:
            return check.result(max(deadline - time.monotonic(), 0))
        except TimeoutError:
            return None


def queue_warnings() -> list[QueueWarning]:
    monitor: QueueMonitor = current_app.extensions["agentaudit.queue_monitor"]
    health = monitor.health()
    if health is None:
        return [QueueWarning("unavailable")]
    warnings = []
    if not health.workers:
        warnings.append(QueueWarning("no_worker"))
    elif health.oldest_seconds > services().settings.overdue_seconds:
        warnings.append(QueueWarning("behind", health.oldest_seconds))
    if health.dead_letters and caller().scope.is_everything:  # they may be any scenario's
        warnings.append(QueueWarning("dead_letters", health.dead_letters))
    if count := count_open_runs(database(), caller().scope):
        warnings.append(QueueWarning("open_runs", count))
    return warnings

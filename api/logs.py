"""Logs as JSON."""

from typing import Annotated

from flask import Blueprint, Response
from pydantic import BaseModel, Field

from agentaudit.api.context import accepted_language, changed_turns, database, log_reader, services
from agentaudit.api.downloads import export_reply
from agentaudit.api.lookup import find_log
from agentaudit.api.openapi import operation, text_parameter
from agentaudit.api.replies import JsonReply, json_reply
from agentaudit.api.stats import StatsReply, stats_reply
from agentaudit.shared.actions.consent import Consent
from agentaudit.shared.actions.destinations import Destination
from agentaudit.shared.checks.checks import Finding, names_of
from agentaudit.shared.checks.conduct import ActionReport
from agentaudit.shared.explain import Argument, Sentence
from agentaudit.shared.runs.calls import Effect
from agentaudit.shared.store.integrity.checker import check_log
from agentaudit.shared.store.queries import FilterError, Filters, Page, Summary
from agentaudit.shared.store.queries.actions import ActionItem
from agentaudit.shared.store.queries.exporting import FORMATS, actions_csv, log_json
from agentaudit.shared.store.queries.filters import ActionFilters
from agentaudit.shared.store.queries.finder import refuse_unknown_names
from agentaudit.shared.store.queries.totals_reader import GROUP_BY, can_group_by
from agentaudit.shared.store.records import notes_as_json
from agentaudit.shared.store.tables import AgentAuditLog

blueprint = Blueprint("logs", __name__, url_prefix="/api/v1")

_FORMAT = {"type": "string", "enum": list(FORMATS), "default": "jsonl"}
_GROUP_BY = text_parameter(f"One of {', '.join(GROUP_BY)} or meta.KEY.")


class FindingReply(BaseModel):
    name: str
    title: str = Field(description="Of a rule, in the language of Accept-Language. Else the name.")
    reason: str
    values: dict[str, str] = Field(description="What a rule read, by its own words for it.")
    sentence: int | None = Field(description="Its position in `sentences`.")
    step: int | None = Field(description="The position of its call, as in a source.")


class ActionReply(BaseModel):
    step: int = Field(description="The position of its call, as in `arguments` and `findings`.")
    tool: str
    effect: Effect
    is_guess: bool = Field(description="The effect follows only from the tool's name.")
    outcome: str = Field(description="`done`, `failed`, or `unknown`: it may have happened.")
    about: tuple[str, ...]
    amount: float | None
    findings: list[str]
    consent: Consent | None = Field(description="Null if nobody asked for it or allowed it.")
    words: str | None = Field(description="The user's, at the place that `consent` gives.")
    untrusted: list[Destination] = Field(description="Each with the passage that gave it.")


class Explanation(BaseModel):
    """Where the wording of each sentence of the answer came from. It does not prove truth."""

    sentences: list[Sentence]
    earlier_ids: list[int] = Field(description="The logs that a source's `turn` is an index into.")
    arguments: list[Argument] = Field(description="Where each id and figure of a call came from.")
    actions: list[ActionReply]
    findings: list[FindingReply]
    not_checked: list[str] = Field(description="Rules, and findings that a gap may clear.")
    rules_not_checked: list[FindingReply] = Field(description="Each place and why.")
    retrieved: list[str] = Field(description="Its documents, by source, title or first words.")
    relied_on: list[str] = Field(description="The documents that a supported sentence rests on.")
    nothing_to_compare: bool = Field(description="No turn has a chunk, result or empty search.")
    earlier_unread: bool = Field(description="A limit left earlier turns out.")
    earlier_erased: bool = Field(description="An earlier turn was erased or pruned.")
    earlier_hidden: bool = Field(description="An earlier turn is another user's or scenario's.")
    earlier_changed: list[int] = Field(description="Earlier logs that differ from the ledger.")


@blueprint.get("/logs")
def list_logs(filters: Filters) -> JsonReply[Page[Summary]]:
    """List the logs that meet the filters, newest first."""
    return json_reply(log_reader().page(filters))


@blueprint.get("/logs/<int:log_id>")
def get_log(log_id: int) -> JsonReply[AgentAuditLog]:
    """Give one whole log."""
    log = find_log(log_id)
    log.integrity = check_log(database(), services().settings, log_id).state
    log.notes = notes_as_json(database(), services().keys(), [log_id])[log_id]
    log.findings, log.cost_usd = log_reader().appraisal(log)
    return JsonReply(log_json(log))


@blueprint.get("/logs/<int:log_id>/explain")
def explain_log(log_id: int) -> JsonReply[Explanation]:
    """Trace each sentence of a log's answer to its sources, earlier turns included."""
    report = log_reader().report(find_log(log_id))
    analysis, findings, history = report.analysis, report.findings, report.analysis.history
    reply = Explanation.model_construct(
        sentences=analysis.sentences,
        earlier_ids=[turn.id for turn in history.turns],
        arguments=analysis.arguments,
        actions=list(map(_action_reply, report.actions)),
        findings=[_finding_reply(one) for one in findings if one.checked],
        rules_not_checked=[_finding_reply(one) for one in findings if one.obstacle],
        not_checked=names_of(findings, checked=False),
        retrieved=analysis.retrieved,
        relied_on=analysis.relied_on,
        nothing_to_compare=analysis.nothing_to_compare,
        earlier_unread="limit" in history.gaps,
        earlier_erased="erased" in history.gaps,
        earlier_hidden="hidden" in history.gaps,
        earlier_changed=changed_turns(analysis),
    )
    return json_reply(reply)


@blueprint.get("/actions")
def list_actions(filters: ActionFilters) -> JsonReply[Page[ActionItem]]:
    """List the actions that meet the filters, newest first."""
    return json_reply(log_reader().actions(filters))


@blueprint.get("/actions.csv")
@operation({"text/csv": None})
def export_actions(filters: ActionFilters) -> Response:
    """Download every action that meets the filters, newest first."""
    refuse_unknown_names(database(), filters)  # before the download begins
    return export_reply(
        "actions", "csv", lambda reader: actions_csv(reader.stream_actions(filters), filters.zone)
    )


def _action_reply(one: ActionReport) -> ActionReply:
    call = one.action.call
    return ActionReply(
        **vars(one.action),
        step=call.position,
        tool=call.name,
        outcome=call.outcome,
        findings=names_of(one.findings),
        consent=one.consent,
        words=one.words.text if one.words else None,
        untrusted=[Destination(to.text, to.quote.source) for to in one.untrusted if to.quote],
    )


def _finding_reply(finding: Finding) -> FindingReply:
    rule = log_reader().applied_policy.policy.rule_named(finding.name)
    title = rule.title_in(accepted_language()) if rule else finding.name
    return FindingReply(**vars(finding), title=title, step=finding.call)


@blueprint.get("/stats")
def stats(filters: Filters, group_by: Annotated[str, _GROUP_BY] = "") -> JsonReply[StatsReply]:
    """Total the logs that meet the filters, as a whole and in groups."""
    if group_by and not can_group_by(group_by):
        raise FilterError("group_by", f"should be {', '.join(GROUP_BY)} or meta.KEY")
    with log_reader().totals(filters) as totals:
        return json_reply(stats_reply(totals, group_by))


@blueprint.get("/export")
@operation({one.media_type: None for one in FORMATS.values()})
def export(filters: Filters, format: Annotated[str, _FORMAT] = "jsonl") -> Response:
    """Download every log that meets the filters, oldest first."""
    if format not in FORMATS:
        raise FilterError("format", f"should be {' or '.join(FORMATS)}")
    refuse_unknown_names(database(), filters)  # before the download begins
    return export_reply(
        "logs", format, lambda reader: FORMATS[format].write(reader.stream(filters), filters.zone)
    )

"""The reply of `/api/v1/stats`."""

from pydantic import BaseModel, Field

from agentaudit.shared.store.queries import Group, Groups, TotalsReader
from agentaudit.shared.totals.sums import Totals


class Figures(BaseModel):
    runs: int
    failed: int
    flagged: int = Field(description="Runs with a finding that makes them suspect.")
    tokens: int
    cost_usd: float | None = Field(description="Of the calls with a known price. Null if none.")
    unpriced: int = Field(description="Runs with a model call whose price is not known.")
    mean_latency_ms: float | None
    feedback: dict[str, int] = Field(description="Runs by their latest feedback.")
    reviews: dict[str, int] = Field(description="Runs by their latest review.")


class GroupFigures(Figures):
    key: str
    calls: int | None = Field(None, description="By tool: its calls.")
    errors: int | None = Field(None, description="By tool: its failed calls.")
    actions: int | None = Field(None, description="By tool: its calls that do not only read.")
    amount: float | None = Field(None, description="By tool: of its actions that were done.")
    relied_on: int | None = Field(None, description="By document: the runs that rest on it.")


class StatsReply(BaseModel):
    total: Figures
    groups: list[GroupFigures]
    pending: int = Field(description="Logs that wait for analysis. They have no findings or cost.")
    complete: bool = Field(description="False if only the newest matches could be counted.")
    more_groups: bool = Field(description="Whether the smallest groups were left out.")


def stats_reply(totals: TotalsReader, group_by: str) -> StatsReply:
    groups = totals.groups(group_by) if group_by else Groups([], more=False, complete=True)
    return StatsReply(
        total=_figures(totals.total),
        groups=[_group_figures(group, group_by) for group in groups.items],
        pending=totals.pending,
        complete=totals.complete and groups.complete,
        more_groups=groups.more,
    )


def _figures(totals: Totals) -> Figures:
    return Figures(
        runs=totals.runs,
        failed=totals.failed,
        flagged=totals.flagged,
        tokens=totals.tokens,
        cost_usd=totals.cost_usd,
        unpriced=totals.unpriced,
        mean_latency_ms=totals.mean_latency_ms,
        feedback={"up": totals.up, "down": totals.down},
        reviews={"correct": totals.correct, "wrong": totals.wrong, "follow_up": totals.follow_up},
    )


def _group_figures(group: Group, group_by: str) -> GroupFigures:
    figures = GroupFigures(key=group.key, **vars(_figures(group.totals)))
    if group_by == "tool":
        figures.calls, figures.errors = group.totals.calls, group.totals.errors
        figures.actions, figures.amount = group.totals.actions, group.totals.amount
    if group_by == "document":
        figures.relied_on = group.relied_on
    return figures

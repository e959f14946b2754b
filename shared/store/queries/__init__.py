"""Reading logs. The pages, the JSON routes and the export command share these queries."""

from agentaudit.shared.store.queries.choices import Choices
from agentaudit.shared.store.queries.filters import FilterError, Filters
from agentaudit.shared.store.queries.paging import Page
from agentaudit.shared.store.queries.reader import LogReader
from agentaudit.shared.store.queries.search_query import match_spans
from agentaudit.shared.store.queries.series import Bucket, TimeSeries
from agentaudit.shared.store.queries.summaries import Snippet, Summary
from agentaudit.shared.store.queries.totals_reader import Group, Groups, TotalsReader

__all__ = [
    "Bucket",
    "Choices",
    "FilterError",
    "Filters",
    "Group",
    "Groups",
    "LogReader",
    "Page",
    "Snippet",
    "Summary",
    "TimeSeries",
    "TotalsReader",
    "match_spans",
]

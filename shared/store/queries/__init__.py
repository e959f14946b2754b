"""Reading logs. The pages, the JSON routes and the export command share these queries."""

from agentaudit.shared.store.queries.choices import Choices
from agentaudit.shared.store.queries.filters import FilterError, Filters
from agentaudit.shared.store.queries.reader import LogReader
from agentaudit.shared.store.queries.search_query import match_spans
from agentaudit.shared.store.queries.stats import Bucket, Stats
from agentaudit.shared.store.queries.summaries import Page, Snippet, Summary
from agentaudit.shared.store.queries.tally import Group, Groups, Tally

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
    "Stats",
    "Summary",
    "Tally",
    "match_spans",
]

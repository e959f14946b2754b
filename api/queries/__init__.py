"""Reading logs. The pages, the JSON routes and the export command share these queries."""

from agentaudit.api.queries.filters import FilterError, Filters
from agentaudit.api.queries.reader import LogReader
from agentaudit.api.queries.results import Bucket, Choices, Page, Snippet, Stats, Summary
from agentaudit.api.queries.wanted import match_spans

__all__ = [
    "Bucket",
    "Choices",
    "FilterError",
    "Filters",
    "LogReader",
    "Page",
    "Snippet",
    "Stats",
    "Summary",
    "match_spans",
]

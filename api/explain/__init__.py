"""Traces each sentence of an answer to its sources by matching wording. It calls no model."""

from agentaudit.api.explain.engine import explain
from agentaudit.api.explain.results import Citation, Sentence, Source, Span

__all__ = ["Citation", "Sentence", "Source", "Span", "explain"]

"""Traces each sentence of an answer to its sources by matching wording. It calls no model."""

from agentaudit.shared.explain.engine import explain
from agentaudit.shared.explain.results import Citation, Sentence, Source, TextRange

__all__ = ["Citation", "Sentence", "Source", "TextRange", "explain"]

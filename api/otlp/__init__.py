"""OTLP/HTTP: requests become plain spans and go on the queue."""

from agentaudit.api.otlp.routes import blueprint, refusal_counts

__all__ = ["blueprint", "refusal_counts"]

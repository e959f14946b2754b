"""OTLP/HTTP: requests become plain spans and go on the queue."""

from agentaudit.api.otlp.routes import blueprint

__all__ = ["blueprint"]

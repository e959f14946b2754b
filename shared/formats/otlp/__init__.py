"""OpenTelemetry traces: OTLP is decoded into spans, and a trace's spans become events."""

from agentaudit.shared.formats.otlp.documents import is_otlp, read_otlp

__all__ = ["is_otlp", "read_otlp"]

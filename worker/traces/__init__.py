"""OpenTelemetry spans wait here until their trace has settled, and leave as one event."""

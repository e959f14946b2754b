"""OTLP/HTTP: requests become plain spans and go on the queue."""

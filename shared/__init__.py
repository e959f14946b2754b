"""What the processes agree on: the event, settings, redaction, the queue and the tables."""

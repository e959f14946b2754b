"""The web app. It reads the database and never writes it; its ingest routes only enqueue."""

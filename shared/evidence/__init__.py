"""An evidence file: a zip of logs, notes and a transcript, under one sealed manifest."""

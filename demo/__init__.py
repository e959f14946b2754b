"""A support agent and its chat page, written as a user would. `desk.py` holds the auditing."""

"""A small support agent and its chat page, written as a user of agentaudit would."""

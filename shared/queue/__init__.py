"""The queue in Redis: its keys, its jobs, what became of them, and its health."""

"""The only writer of logs: the RQ worker, the write path, the ledger and removal."""

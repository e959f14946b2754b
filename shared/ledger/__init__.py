"""What the worker, which writes the ledger, and its readers agree on. See docs/ledger.md."""

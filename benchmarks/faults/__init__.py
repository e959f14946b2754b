"""The fault harness: real processes, seeded faults, and receipts compared with rows."""

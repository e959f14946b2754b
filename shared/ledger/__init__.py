"""The ledger's formats: leaves, entries, checkpoints and proofs. See docs/ledger.md."""

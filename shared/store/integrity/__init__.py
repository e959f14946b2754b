"""Checks of the stored rows against the signed ledger. See docs/ledger.md."""

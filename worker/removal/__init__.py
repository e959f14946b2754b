"""Erasure, pruning and retention: the only ways in which a log leaves. See docs/erasure.md."""

"""Throughput, latency, memory and footprint, beside the peers. See docs/performance.md."""

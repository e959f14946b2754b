"""python -m benchmarks.speed [MEASURE ...] [--phoenix VENV] [--mlflow VENV]

Measures: ingest, drain, latency, memory, workers, size. With none named, all run.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.speed import latency, memory, stages, subjects, throughput
from benchmarks.speed.subjects import Subject
from tests.servers import PostgresServer

Figures = Iterator[tuple[str, object]]


def repeated(options: argparse.Namespace, measure: Callable[..., float], *arguments: object) -> str:
    rates = [measure(*arguments) for _ in range(options.repeats)]
    return f"{statistics.median(rates):.0f} runs/s ({min(rates):.0f} to {max(rates):.0f})"


def footprint(name: str, subject: Subject) -> Figures:
    subjects.wait_until_idle(subject)
    yield f"{name}: start", f"{subject.start_seconds:.1f} s"
    yield f"{name}: idle memory", f"{subject.memory_mb():.0f} MB"


def ingest(options: argparse.Namespace) -> Figures:
    count = options.runs
    yield "plain inserts", repeated(options, throughput.plain_inserts, count)
    with subjects.ours() as us:
        yield from footprint("agentaudit", us)
        yield "agentaudit: send", repeated(options, throughput.by_send, us, count)
        for agents in (1, 4):
            rate = repeated(options, throughput.by_record, us, count // 2, agents)
            yield f"agentaudit: record(), {agents} agents", rate
        yield (
            "agentaudit: OTLP, 5 spans",
            repeated(options, throughput.by_otlp, us, count // 2, 5, 2),
        )

    peers = {}
    if options.phoenix:
        peers["Phoenix"] = subjects.phoenix(options.phoenix)
    if options.mlflow:
        peers["MLflow"] = subjects.mlflow(options.mlflow, tuned=False)
        peers["MLflow, tuned"] = subjects.mlflow(options.mlflow, tuned=True)
    for name, starting in peers.items():
        with starting as peer:
            yield from footprint(name, peer)
            throughput.by_otlp(peer, 40, 5, 2)  # warms it up
            for spans, senders in [(1, 1), (1, 2), (5, 1), (5, 2)]:
                rate = repeated(
                    options,
                    throughput.by_otlp,
                    peer,
                    count // 40 // (1 + spans // 5),
                    spans,
                    senders,
                )
                yield f"{name}: OTLP, {spans} spans, {senders} senders", rate


def drain(options: argparse.Namespace) -> Figures:
    yield "our worker", repeated(options, throughput.drain, options.runs // 4, False)
    yield "SimpleWorker", repeated(options, throughput.drain, options.runs // 20, True)
    yield "µs an event", stages.stages(options.runs // 2)


def latencies(options: argparse.Namespace) -> Figures:
    yield "ms, Redis up", latency.record_beside_enqueue(3000)
    yield "ms, Redis hanging", latency.record_in_an_outage(500)
    with subjects.ours() as us:
        yield "ms, record() to the page", latency.record_to_page(us, 100)
    yield (
        "s, kill -9 to all stored",
        [latency.recovery_seconds(1000) for _ in range(options.repeats)],
    )


def peaks(options: argparse.Namespace) -> Figures:
    for count in (options.runs // 4, options.runs // 4 * 10):
        yield f"MB at {count} runs", memory.peaks(count)


def workers(options: argparse.Namespace) -> Figures:
    postgres = PostgresServer().start()
    try:
        for count in (1, 2, 4):
            rate = repeated(
                options, throughput.drain_to_postgres, postgres, options.runs // 2, count
            )
            yield f"PostgreSQL, {count} workers", rate
    finally:
        postgres.remove()


def size(options: argparse.Namespace) -> Figures:
    """What pip installs, less pip itself and byte code, which not every installer writes."""

    def megabytes(venv: Path) -> str:
        [site] = venv.glob("lib/*/site-packages")
        left_out = {"__pycache__", "pip", "setuptools"}
        files = (f for f in site.rglob("*") if f.is_file() and not left_out & set(f.parts))
        return f"{sum(file.stat().st_size for file in files) / 1e6:.0f} MB"

    with tempfile.TemporaryDirectory() as venv:
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        for extras in ("", "[all]"):
            project = f"{Path(__file__).parents[2]}{extras}"
            subprocess.run([f"{venv}/bin/pip", "install", "-qq", project], check=True)
            yield f"agentaudit{extras}: install", megabytes(Path(venv))
    for name, peer in (("Phoenix", options.phoenix), ("MLflow", options.mlflow)):
        if peer:
            yield f"{name}: install", megabytes(peer)


MEASURES = {
    "ingest": ingest,
    "drain": drain,
    "latency": latencies,
    "memory": peaks,
    "workers": workers,
    "size": size,
}


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("measures", nargs="*")
    parser.add_argument("--runs", type=int, default=10_000, help="each measure takes a share")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--phoenix", type=Path)
    parser.add_argument("--mlflow", type=Path)
    options = parser.parse_args()
    if unknown := set(options.measures) - set(MEASURES):
        parser.error(f"no such measure: {', '.join(unknown)}")
    for name in options.measures or MEASURES:
        for label, figure in MEASURES[name](options):
            print(f"{label:<45} {figure}", flush=True)


main()

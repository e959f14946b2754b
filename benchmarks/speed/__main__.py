"""python -m benchmarks.speed [MEASURE ...] [--real FILE] [--phoenix VENV] [--mlflow VENV]

Measures: ingest, lone, drain, latency, memory, workers, size. With none named, all run.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.speed import latency, memory, stages, subjects, throughput
from benchmarks.speed.runs import Source, real_runs, run
from benchmarks.speed.subjects import Subject
from tests.servers import PostgresServer

Figures = Iterator[tuple[str, object]]


def summary(rates: Iterable[float]) -> str:
    rates = sorted(rates)
    return f"{statistics.median(rates):.0f} runs/s ({rates[0]:.0f} to {rates[-1]:.0f})"


def repeated(options: argparse.Namespace, measure: Callable[..., float], *arguments: object) -> str:
    return summary(measure(*arguments) for _ in range(options.repeats))


def sources(options: argparse.Namespace) -> dict[str, Source]:
    if options.real:
        return {"made-up": run, "real": real_runs(options.real)}
    return {"made-up": run}


def footprint(name: str, subject: Subject) -> Figures:
    subjects.wait_until_idle(subject)
    yield f"{name}: start", f"{subject.start_seconds:.1f} s"
    yield f"{name}: idle memory", f"{subject.memory_mb():.0f} MB"


def ingest(options: argparse.Namespace) -> Figures:
    count, median = options.runs, partial(repeated, options)
    with subjects.ours() as us:
        yield from footprint("agentaudit", us)
        throughput.by_send(us, 200)  # warms it up
        for kind, source in sources(options).items():
            plain, sent = [], []
            for _ in range(options.repeats):  # in turns, since the machine's speed drifts
                plain.append(throughput.plain_inserts(count, source))
                sent.append(throughput.by_send(us, count, source))
            yield f"plain inserts, {kind}", summary(plain)
            yield f"agentaudit: send, {kind}", summary(stored for stored, _ in sent)
            yield f"agentaudit: send and analysis, {kind}", summary(both for _, both in sent)
            by_record = median(throughput.by_record, us, count // 4, 1, source)
            yield f"agentaudit: record(), {kind}", by_record
        yield "agentaudit: OTLP, 5 spans", median(throughput.by_otlp, us, count, 5, 2)

    peers = {}
    if options.mlflow:
        peers["MLflow"] = subjects.mlflow(options.mlflow), count // 5
    if options.phoenix:
        peers["Phoenix"] = subjects.phoenix(options.phoenix), count // 40
    for name, (starting, share) in peers.items():
        with starting as peer:
            yield from footprint(name, peer)
            send = partial(throughput.by_otlp, peer)
            send(40, 5, 2)  # warms it up
            for senders in (1, 2):
                for kind, source in sources(options).items():
                    rate = median(send, share, 1, senders, source)
                    yield f"{name}: 1 span, {senders} senders, {kind}", rate
                yield f"{name}: 5 spans, {senders} senders", median(send, share // 2, 5, senders)


def lone(options: argparse.Namespace) -> Figures:
    *_, (kind, source) = sources(options).items()
    with subjects.ours() as us:
        for count, pause in ((150, 0.1), (30, 1)):
            spent = latency.lone_run_cpu(us, count, pause, source)
            yield f"CPU ms a {kind} run, {pause} s apart", spent


def drain(options: argparse.Namespace) -> Figures:
    yield "our worker", repeated(options, throughput.drain, options.runs // 4, False)
    yield "SimpleWorker", repeated(options, throughput.drain, options.runs // 20, True)
    for kind, source in sources(options).items():
        yield f"µs an event, {kind}", stages.stages(options.runs // 2, source)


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
    "lone": lone,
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
    parser.add_argument("--real", type=Path, action="append", help="events, as JSON Lines")
    parser.add_argument("--phoenix", type=Path)
    parser.add_argument("--mlflow", type=Path)
    options = parser.parse_args()
    if unknown := set(options.measures) - set(MEASURES):
        parser.error(f"no such measure: {', '.join(unknown)}")
    for name in options.measures or MEASURES:
        for label, figure in MEASURES[name](options):
            print(f"{label:<45} {figure}", flush=True)


main()

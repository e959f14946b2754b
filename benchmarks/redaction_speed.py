"""The cost of redacting a 6 KB run, beside logfire's scrubber if logfire is installed.

    python -m benchmarks.redaction_speed FOLDER

FOLDER holds `runs-*.jsonl`. Each file's runs are brought to 6 KB with one another's tool calls
and references. Only logfire's scrubber class is used: nothing is configured or sent.
"""

import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agentaudit.shared.jsontext import dump_bytes
from agentaudit.shared.redaction import Redactor
from agentaudit.shared.settings import Settings
from benchmarks.redaction_fakes import fill

RUNS, ROUNDS = 100, 7


def six_kilobyte_runs(path: Path) -> list[Any]:
    runs = [json.loads(line) for line in path.read_bytes().splitlines()]
    parts = (
        (field, item)
        for run in runs * 5
        for field in ("tool_calls", "references")
        for item in run["agent_result"].get(field, [])
        if len(dump_bytes(item)) < 2000
    )
    chosen = []
    for run in json.loads(json.dumps(runs)):
        while len(dump_bytes(run)) < 5700:
            field, item = next(parts)
            run["agent_result"].setdefault(field, []).append(item)
        if len(dump_bytes(run)) < 6600:
            chosen.append(run)
        if len(chosen) == RUNS:
            break
    return chosen


def logfire_scrubber() -> dict[str, Callable[[Any], Any]]:
    try:
        scrubber = importlib.import_module("logfire._internal.scrubbing").Scrubber(None)
    except ImportError:
        return {}
    name = f"logfire {importlib.import_module('logfire').__version__}"
    return {name: lambda run: scrubber.scrub_value(("attributes",), run)}


def microseconds(work: Callable[[Any], Any], runs: list[Any]) -> float:
    start = time.process_time()
    for run in runs:
        work(run)
    return (time.process_time() - start) / len(runs) * 1e6


def main() -> None:
    redact = Redactor(Settings()).redact
    print(f"first use: {microseconds(redact, [{'user_input': 'hello'}]) / 1000:.0f} ms")
    peers = {"agentaudit": redact} | logfire_scrubber()
    for path in sorted(Path(sys.argv[1]).glob("runs-*.jsonl")):
        clean = six_kilobyte_runs(path)
        keyed = [run | {"user_input": fill("Try sk-<h32>", n).value} for n, run in enumerate(clean)]
        for label, runs in ("no secret", clean), ("one key", keyed):
            for name, work in peers.items():
                first, *later = (microseconds(work, runs) for _ in range(ROUNDS + 1))
                cost = f"{statistics.median(later):.0f} µs a run ({first:.0f} in the first round)"
                print(f"{path.stem}, {label}, {name}: {cost}")


if __name__ == "__main__":
    main()

"""The peak resident memory of each command that handles every log, in MB."""

import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.speed.throughput import queued, write_runs
from tests.servers import AGENTAUDIT


def _peak_mb(*arguments: str | Path) -> int:
    process = psutil.Popen([*AGENTAUDIT, *arguments], stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, process.memory_info().rss)
        time.sleep(0.01)
    assert process.returncode == 0, arguments
    return round(peak / 1e6)


def peaks(count: int) -> dict[str, int]:
    with queued(0) as settings:
        return {
            "send": _peak_mb("send", write_runs(settings.data_dir / "many.jsonl", count)),
            "worker": _peak_mb("worker", "--burst"),
            "verify": _peak_mb("verify"),
            "export": _peak_mb("export"),
            "database_bytes_a_log": settings.sqlite_path.stat().st_size // count,
        }

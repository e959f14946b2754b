"""A short run of the fault harness."""

import json
import subprocess
import sys
from pathlib import Path


def harness(*arguments):
    command = [sys.executable, "-m", "benchmarks.faults", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


def test_no_run_is_lost_or_doubled(both_databases):
    code, report = harness("--database", both_databases)
    assert (code, report["lost"], report["doubled"], report["verified"]) == (0, 0, 0, True), report
    assert all(report["sends"][way] for way in ("spooled", "spooled_over_http", "http"))
    assert report["effects"]["kept"] and report["their_runs"]["interrupted"]


def test_it_fails_when_the_worker_acknowledges_before_the_commit():
    code, report = harness(
        "--hasty", "--only", "lock the database", "--faults", "2", "--events", "0"
    )
    assert code == 1 and report["lost"] > 0, report

"""The bytes of SQLite's whole file for each log, once all are analysed, and what takes them.

    python -m benchmarks.disk EVENTS.jsonl ... [--unique]

`--unique` gives each run instructions of its own, as a date or a name in them does.
"""

import argparse
import json
import os
from contextlib import ExitStack
from pathlib import Path

from agentaudit.worker.context import open_context
from agentaudit.worker.writer import Draft, store_logs
from benchmarks.speed.subjects import own_folder
from tests.servers import RedisServer, agentaudit

BY_TABLE = """
SELECT tbl_name, sum(pgsize) FROM dbstat JOIN sqlite_master USING (name) GROUP BY 1 ORDER BY 2 DESC
"""


def measure(path: Path, unique: bool) -> None:
    events = list(map(json.loads, path.read_bytes().splitlines()))
    for number, event in enumerate(events if unique else []):
        result = event["agent_result"]
        result["instructions"] = f"This is run {number}. {result.get('instructions', '')}"
    with own_folder() as folder, ExitStack() as cleanup:
        redis = RedisServer(folder / "redis").start()
        cleanup.callback(redis.kill)
        os.environ["AUDIT_REDIS_URL"] = redis.url
        context = cleanup.enter_context(open_context(create=True))
        for start in range(0, len(events), 100):
            batch = map(context.intake.from_outside, events[start : start + 100])
            store_logs(context, list(map(Draft.of, batch)))
        agentaudit("worker", "--burst").check_returncode()
        with context.engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
            tables = connection.exec_driver_sql(BY_TABLE).all()
        size = context.settings.sqlite_path.stat().st_size
    print(f"{path.name}: {size // len(events):,} bytes a log, of {len(events):,} logs")
    for table, taken in tables[:8]:
        print(f"{taken // len(events):8,}  {table}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--unique", action="store_true")
    options = parser.parse_args()
    for path in options.files:
        measure(path, options.unique)


if __name__ == "__main__":
    main()

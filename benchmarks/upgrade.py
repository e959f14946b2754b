"""Upgrade a database that release 1.1 wrote, as docs/upgrade.md says, while runs keep arriving.

    python -m benchmarks.upgrade FOLDER [--database sqlite] [--logs 100000] [--fill-only]

The release is installed into FOLDER and fills a database once; each run works on a copy. The
migration is killed halfway, and so is the worker that analyses the old logs. Exits with 1 if a
log, note, hold or proof was lost or changed, if a total or a search is wrong, or if `verify` fails.
"""

import argparse
import itertools
import json
import math
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import sqlalchemy as sa

from agentaudit.shared.intake.notes import FIELD_NAMES
from agentaudit.shared.ledger.checkpoint import TrustedKeys
from agentaudit.shared.ledger.proof import Proof
from agentaudit.shared.store.backlog import progress
from agentaudit.shared.store.database import open_database
from agentaudit.shared.store.tables import logs
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.derived.builder import Builder
from tests.e2e.releases import AGENT, KILLED_MIGRATION, install_release
from tests.e2e.visits import get, is_serving
from tests.servers import (
    AGENTAUDIT,
    PostgresServer,
    RedisServer,
    eventually,
    free_port,
    postgres_programs,
    stop,
)

RARE_WORD = "gramophone"
FIGURES = ("runs", "failed", "flagged", "tokens")

# The release's own write path. Its queue would only make the filling slower.
WRITER = """
import itertools, json, sys
from agentaudit.shared.notes import make_note
from agentaudit.shared.queue.payloads import NotePayload
from agentaudit.shared.store.database import write_transaction
from agentaudit.worker.context import open_context
from agentaudit.worker.notes import write_notes
from agentaudit.worker.writer import Draft, write_logs
with open_context() as context:
    while pairs := list(map(json.loads, itertools.islice(sys.stdin, 200))):
        drafts = [Draft.of(context.intake.from_outside(run)) for run, _ in pairs]
        notes = [make_note(context.redactor, *note) for _, notes in pairs for note in notes]
        with write_transaction(context.engine) as connection:
            write_logs(connection, context, drafts)
            write_notes(connection, context, list(map(NotePayload, notes)))
"""

INSTRUCTIONS = "You help the customers of a shop. Answer briefly, and only from the policy. " * 4
HOLDS = (("--user", "u-0"), ("--conversation", "c-7"))
PROOFS = 20

TEXTS = (
    {
        "question": "Can I still return the {item} from order {order}?",
        "policy": "Goods can be returned within {days} days of delivery.",
        "answer": "Order {order} was delivered. Goods can be returned within {days} days.",
        "other": "Parcels leave the warehouse on working days. Express delivery costs extra."
        " A refund goes back to the card that paid, once the parcel has been checked.",
    },
    {
        "question": "订单 {order} 里的 {item} 还可以退货吗？",
        "policy": "商品签收后 {days} 天内可以退货。",
        "answer": "商品签收后 {days} 天内可以退货。",
        "other": "包裹在工作日从仓库发出。加急配送需要另外付费。退款会退回原来的支付账户。",
    },
)


def make_run(number):
    """Return a run of about 1 KB, with four turns to a conversation. It says what it holds."""
    chance, conversation = random.Random(number), number // 4
    text = TEXTS[conversation % 2]
    order, days = f"A{100_000 + number}", 30
    item = RARE_WORD if number % 97 == 0 else chance.choice(["kettle", "lamp", "jacket"])
    has_wrong_figure = number % 10 == 0
    result = {
        "answer": text["answer"].format(order=order, days=45 if has_wrong_figure else days),
        "instructions": INSTRUCTIONS,
        "references": [
            {"source": "kb/returns.md", "content": text["policy"].format(days=days)},
            {"source": f"kb/{chance.randrange(200)}.md", "content": text["other"]},
        ],
        "tool_calls": [
            {
                "name": "lookup_order",
                "arguments": {"order_id": order},
                "result": {"order_id": order, "state": "delivered"},
            }
        ],
        "model_name": chance.choice(["gpt-4o-mini", "qwen-plus"]),
        "latency_ms": chance.randrange(400, 4000),
        "usage": {"input_tokens": chance.randrange(900), "output_tokens": chance.randrange(90)},
    }
    if number % 50 == 1:
        result |= {"answer": "", "error": "The model timed out."}
    return {
        "event_id": f"run-{number}",
        "scenario_id": f"scenario-{conversation % 5}",
        "scenario_name": "Support",
        "conversation_id": f"c-{conversation}",
        "user_id": f"u-{conversation // 5}",
        "user_input": text["question"].format(order=order, item=item),
        "agent_result": result,
        "metadata": {"has_wrong_figure": has_wrong_figure},
    }


def make_notes(number):
    """Return the kind, event id, value and text of each note on an old run."""
    notes = {0: [("feedback", "down", f"不对 {number}")], 1: [("review", "wrong", "Check it.")]}
    return [(kind, f"run-{number}", *said) for kind, *said in notes.get(number % 40, [])]


def run(*command, **options):
    """Run a command to its end, and return what it printed."""
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@contextmanager
def servers(database):
    """Point the environment at an empty data folder, a new Redis and an empty database."""
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        redis = RedisServer(scratch / "redis").start()
        cleanup.callback(redis.kill)
        for name in [name for name in os.environ if name.startswith("AUDIT_")]:
            del os.environ[name]
        os.environ["AUDIT_DATA_DIR"] = str(scratch / "data")
        os.environ["AUDIT_REDIS_URL"] = redis.url
        os.environ["AUDIT_PORT"] = str(free_port())
        if database == "postgresql":
            postgres = PostgresServer().start()
            cleanup.callback(postgres.remove)
            os.environ["AUDIT_DATABASE_URL"] = postgres.new_database()
        yield Settings.load()


def fill_sqlite(backup, old, count):
    """Have the release store and analyse the logs, and keep a backup as docs/backup.md says."""
    first_time = datetime.now(UTC) - timedelta(minutes=count + 1)
    runs = [
        [make_run(n) | {"created_at": str(first_time + timedelta(minutes=n))}, make_notes(n)]
        for n in range(count)
    ]
    runs.append([make_run(0) | {"event_id": "erased", "user_id": "gone"}, []])
    backup.mkdir(parents=True, exist_ok=True)
    with servers("sqlite") as settings:
        run(*old, "migrate")
        run(*old[:2], "-c", WRITER, input="\n".join(map(json.dumps, runs)))
        run(*old, "erase", "--user", "gone", "--yes")
        for subject in HOLDS:
            run(*old, "hold", "add", *subject, "--reason", "A complaint")
        run(*old, "evidence", *HOLDS[0], "--output", backup / "evidence.zip")
        run(*old, "worker", "--burst")
        (backup / "holds.txt").write_text(run(*old, "hold", "list"))
        checkpoint = run(*old, "checkpoint")
        shutil.copytree(settings.data_dir / "keys", backup / "keys", dirs_exist_ok=True)
        (backup / "checkpoint.json").write_text(checkpoint)
        run(*old, "backup", backup / "audit.db")


def fill_postgres(backup, old):
    """Have the release copy the logs to PostgreSQL, and keep a dump of that."""
    with servers("sqlite") as settings:
        restore(backup, settings)
        postgres = PostgresServer("fsync=off").start()
        try:
            url = postgres.new_database()
            run(*old, "copy", url)
            options = ("--format=custom", "--compress=0", "--file", backup / "partial.dump")
            run(postgres_programs() / "pg_dump", *options, url)
        finally:
            postgres.remove()
    (backup / "partial.dump").rename(backup / "audit.dump")


def restore(backup, settings):
    shutil.copytree(backup / "keys", settings.data_dir / "keys")
    if not settings.database_url:
        shutil.copy(backup / "audit.db", settings.sqlite_path)
        return
    programs = postgres_programs()
    run(programs / "pg_restore", "--dbname", settings.database_url, backup / "audit.dump")
    run(programs / "psql", settings.database_url, "--command", "VACUUM ANALYZE")


class Agent:
    """The release's client, in a process of its own, which records runs at a steady rate."""

    def __init__(self, python, first_number, rate):
        self.receipts = Counter()
        self._process = subprocess.Popen(
            [*python, "-c", AGENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._send, args=(first_number, rate))
        self._thread.start()

    def stop(self):
        self._stopping.set()
        self._thread.join()
        stop(self._process)

    def _send(self, first_number, rate):
        for number in itertools.count(first_number):
            print(json.dumps(make_run(number)), file=self._process.stdin, flush=True)
            self.receipts[self._process.stdout.readline().strip()] += 1
            if self._stopping.wait(1 / rate):
                return


def schema_of(engine):
    inspector = sa.inspect(engine)
    tables = inspector.get_table_names()
    return {table: [column["name"] for column in inspector.get_columns(table)] for table in tables}


def wait_for(check, process):
    """Wait until `check` holds. Ten looks a second take little from the work that is timed."""
    while not check():
        if process.poll() is not None:
            raise SystemExit(f"{process.args} ended with {process.returncode}.")
        time.sleep(0.1)


def upgrade(settings, old, count, rate, cleanup):
    """Follow the steps, with two kills. Return the agent's receipts, old proofs and timings."""

    def start(*command):
        process = subprocess.Popen(command, stdout=sys.stderr, start_new_session=True)
        cleanup.callback(stop, process)
        return process

    def mark(name):
        times[name] = datetime.now(UTC)

    def newest_id():
        with engine.connect() as connection:
            return connection.exec_driver_sql("SELECT max(id) FROM agent_audit_log").scalar()

    def unanalysed():
        query = sa.select(progress.c.rebuild_id).where(progress.c.kind == "analysis")
        with engine.connect() as connection:
            return connection.scalar(query)

    times = {}
    engine = open_database(settings, readonly=True)
    cleanup.callback(engine.dispose)
    builder = Builder(settings, engine)
    worker, web = start(*old, "worker"), start(*old, "serve")
    agent = Agent(old[:2], count, rate)
    cleanup.callback(agent.stop)
    wait_for(is_serving, web)
    wait_for(lambda: newest_id() > count, worker)
    proofs = served_proofs(settings, count)

    stop(web)
    mark("stopped")
    stop(worker)
    old_schema = schema_of(engine)
    killed = subprocess.run(KILLED_MIGRATION)
    if killed.returncode != -signal.SIGKILL or schema_of(engine) != old_schema:
        raise SystemExit("The migration was not killed, or it left the schema half changed.")
    mark("migrating")
    run(*AGENTAUDIT, "migrate")
    mark("migrated")
    last_old_id = newest_id()
    worker = start(*AGENTAUDIT, "worker")
    wait_for(lambda: newest_id() > last_old_id, worker)
    mark("resumed")
    web = start(*AGENTAUDIT, "serve")
    wait_for(unanalysed, worker)

    wait_for(lambda: unanalysed() < count / 2, worker)
    os.killpg(worker.pid, signal.SIGKILL)  # with the processes that analyse
    mark("killed")
    if not builder.is_pending(last_old_id):
        raise SystemExit("The worker had finished before it was killed. Use more logs.")
    worker = start(*AGENTAUDIT, "worker")
    wait_for(lambda: not builder.is_pending(last_old_id), worker)
    mark("analysed")

    agent.stop()
    wait_for(is_serving, web)
    eventually(lambda: is_drained() and not builder.is_pending())
    return agent.receipts, proofs, timings(engine, count, times)


def is_drained():
    status = json.loads(run(*AGENTAUDIT, "status", "--json"))
    return not status["depth"] and not status["spooled"]


def read_logs(path):
    with path.open(encoding="utf-8") as file:
        yield from map(json.loads, file)


def is_as_sent(log):
    sent = make_run(int(log["event_id"].removeprefix("run-")))
    result = sent.pop("agent_result")
    sent["final_answer"] = result["answer"]
    sent["retrieved_chunks"] = result["references"]
    sent["tool_calls"] = result["tool_calls"]
    sent["instructions"] = result["instructions"]
    return sent.items() <= log.items()


def has_its_notes(log, count):
    number = int(log["event_id"].removeprefix("run-"))
    found = [
        (note["kind"], log["event_id"], *(note[name] for name in FIELD_NAMES[note["kind"]]))
        for note in log["notes"]
        if not note.get("changed")
    ]
    return found == (make_notes(number) if number < count else [])


def served_proofs(settings, count):
    url = f"http://127.0.0.1:{settings.port}/api/v1/logs"
    return [get(f"{url}/{log_id}/proof") for log_id in range(1, count, max(count // PROOFS, 1))]


def count_broken_proofs(settings, count, old_proofs):
    """Each that the release gave must still hold, and be the one that is given now."""
    keys = TrustedKeys.read(settings.public_key_path)
    pairs = zip(old_proofs, served_proofs(settings, count), strict=True)
    return sum(old != new or bool(Proof(**old).flaw(keys)) for old, new in pairs)


def exit_code(*arguments):
    return subprocess.run([*AGENTAUDIT, *arguments], stdout=sys.stderr).returncode


def plain_count(exported):
    """Return the figures of each scenario, and of the runs that a search should find."""
    totals = defaultdict(lambda: dict.fromkeys(FIGURES, 0))
    for log in exported:
        groups = [log["scenario_id"]]
        if RARE_WORD in log["user_input"]:
            groups.append(RARE_WORD)
        for group in groups:
            totals[group]["runs"] += 1
            totals[group]["failed"] += log["status"] == "failed"
            totals[group]["flagged"] += log["metadata"]["has_wrong_figure"]
            totals[group]["tokens"] += sum(log["usage"].values())
    return totals


def served_totals(settings):
    url = f"http://127.0.0.1:{settings.port}/api/v1/stats"
    groups = {group["key"]: group for group in get(f"{url}?group_by=scenario")["groups"]}
    groups[RARE_WORD] = get(f"{url}?q={RARE_WORD}")["total"]
    return {key: {name: group[name] for name in FIGURES} for key, group in groups.items()}


def check(settings, backup, count, sent, old_proofs):
    """Return the faults of the upgraded database, each as a count."""
    export = settings.data_dir / "logs.jsonl"
    erased_held = sum(exit_code("erase", *subject, "--yes") == 0 for subject in HOLDS)
    holds = run(*AGENTAUDIT, "hold", "list")
    with ThreadPoolExecutor() as pool:
        verifying = pool.submit(exit_code, "verify", "--checkpoint", backup / "checkpoint.json")
        run(*AGENTAUDIT, "export", "--output", export)
    stored = Counter(log["event_id"] for log in read_logs(export))
    counted, served = plain_count(read_logs(export)), served_totals(settings)
    if served != counted:
        print(f"Counted: {dict(counted)}\nServed: {served}", file=sys.stderr)
    return {
        "lost": sum(f"run-{number}" not in stored for number in range(count + sent)),
        "doubled": stored.total() - len(stored),
        "changed": sum(not is_as_sent(log) for log in read_logs(export)),
        "wrong_notes": sum(not has_its_notes(log, count) for log in read_logs(export)),
        "changed_holds": int(holds != (backup / "holds.txt").read_text()),
        "erased_under_a_hold": erased_held,
        "broken_proofs": count_broken_proofs(settings, count, old_proofs),
        "evidence_exit_code": exit_code("check-proof", backup / "evidence.zip"),
        "wrong_totals": sum(served.get(key) != counted.get(key) for key in served | counted),
        "dead_letters": json.loads(run(*AGENTAUDIT, "status", "--json"))["dead_letters"],
        "verify_exit_code": verifying.result(),
    }


def timings(engine, count, times):
    """Return each step's time, and how long the runs that were sent in it waited, in seconds."""
    with engine.connect() as connection:
        query = sa.select(logs.c.created_at, logs.c.stored_at).where(logs.c.id > count)
        runs = connection.execute(query).all()

    def waits(start, end):
        sent_between = (each for each in runs if times[start] <= each[0] < times[end])
        return [(stored - sent).total_seconds() for sent, stored in sent_between] or [math.nan]

    catching_up = waits("resumed", "killed")
    seconds = {
        "migrate_command": (times["migrated"] - times["migrating"]).total_seconds(),
        "longest_wait_for_the_migrations": max(waits("stopped", "resumed")),
        "median_wait_while_catching_up": statistics.median(catching_up),
        "longest_wait_while_catching_up": max(catching_up),
        "longest_wait_after_the_kill": max(waits("killed", "analysed")),
        "until_all_are_analysed": (times["analysed"] - times["migrated"]).total_seconds(),
    }
    return {name: round(value, 2) for name, value in seconds.items()}


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--database", choices=["sqlite", "postgresql"], default="sqlite")
    parser.add_argument("--logs", type=int, default=100_000)
    parser.add_argument("--rate", type=float, default=2, help="runs a second, sent meanwhile")
    parser.add_argument("--fill-only", action="store_true", help="only make the old database")
    options = parser.parse_args()

    release = options.folder.absolute() / "release-1.1"
    if not (release / "bin/agentaudit").exists():
        install_release("1.1", release)
    old = [release / "bin/python", "-I", "-m", "agentaudit"]  # -I: no PYTHONPATH can replace it
    backup = options.folder / f"logs-{options.logs}"
    if not (backup / "audit.db").exists():
        fill_sqlite(backup, old, options.logs)
    if options.database == "postgresql" and not (backup / "audit.dump").exists():
        fill_postgres(backup, old)
    if options.fill_only:
        return

    with servers(options.database) as settings, ExitStack() as cleanup:
        restore(backup, settings)
        receipts, proofs, seconds = upgrade(settings, old, options.logs, options.rate, cleanup)
        report = {"database": options.database, "old_logs": options.logs, "sent": receipts}
        print(json.dumps(report | {"seconds": seconds}, indent=2), flush=True)
        faults = check(settings, backup, options.logs, receipts.total(), proofs)
    print(json.dumps({"faults": faults}, indent=2))
    raise SystemExit(1 if any(faults.values()) else 0)


if __name__ == "__main__":
    main()

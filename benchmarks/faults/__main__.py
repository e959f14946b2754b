"""python -m benchmarks.faults --events 100000 --faults 200 --database sqlite

Exits with 1 if a run with a receipt was lost, doubled or changed, or if `verify` fails.
The seed fixes the faults and their lengths. Where each lands in the work is up to the scheduler.
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from agentaudit.shared.store.tables import logs
from benchmarks.faults.agent import answer_to
from benchmarks.faults.rig import Rig
from tests.servers import eventually


def run(options: argparse.Namespace) -> dict[str, Any]:
    with ExitStack() as cleanup:
        folder = Path(options.keep or cleanup.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(exist_ok=True)
        folder.chmod(0o711)  # PostgreSQL may run as another user
        rig = Rig(cleanup, folder, options.database, options.rate, options.hasty, options.seed)
        eventually(lambda: len(receipts(rig)[0]) > 100)
        started = time.monotonic()

        faults, dealt, deck = rig.faults(), Counter[str](), []
        while dealt.total() < options.faults or len(receipts(rig)[0]) < options.events:
            deck = deck or rig.chance.sample(list(faults), len(faults))
            name = deck.pop()
            faults[name]()
            dealt[name] += 1
            rig.linger()
            rig.heal()
            rig.linger(4)

        rig.stop_agents()
        dead_letters = settle(rig)["dead_letters"]
        rig.command("failures", "replay").check_returncode()
        settle(rig)
        return {
            "database": options.database,
            "seed": options.seed,
            "seconds": round(time.monotonic() - started),
            "faults": dealt.total(),
            **compare(rig),
            "dead_letters_replayed": dead_letters,
            "verified": rig.command("verify").returncode == 0,
            "faults_by_kind": dealt,
        }


def receipts(rig: Rig) -> tuple[set[str], Counter[str]]:
    """The runs that have a receipt, and how many sends ended in each way."""
    runs, ways = set(), Counter[str]()
    with suppress(FileNotFoundError):
        for line in rig.receipts.read_text().split("\n")[:-1]:
            way, question = line.split()
            ways[way] += 1
            if way != "refused":
                runs.add(question)
    return runs, ways


def settle(rig: Rig) -> dict[str, Any]:
    def at_rest() -> dict[str, Any] | None:
        rig.heal()
        status = json.loads(rig.command("status", "--json").stdout)
        return status if status.get("depth") == status["spooled"] == 0 else None

    return eventually(at_rest, seconds=900)


def compare(rig: Rig) -> dict[str, Any]:
    promised, ways = receipts(rig)
    rows, changed = Counter[str](), 0
    with rig.engine.connect() as connection:
        for question, answer in connection.execute(
            sa.select(logs.c.user_input, logs.c.final_answer)
        ):
            rows[question] += 1
            changed += answer != answer_to(question)
    return {
        "runs_with_receipt": len(promised),
        "sends": ways,
        "rows": rows.total(),
        "lost": len(promised - rows.keys()),
        "doubled": rows.total() - len(rows),
        "changed": changed,
    }


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--events", type=int, default=2000, help="at least so many receipts")
    parser.add_argument("--faults", type=int, default=11, help="at least so many faults")
    parser.add_argument("--rate", type=float, default=200, help="runs a second, from all agents")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--database", choices=["sqlite", "postgresql"], default="sqlite")
    parser.add_argument("--hasty", action="store_true", help="acknowledge before the commit")
    parser.add_argument("--keep", metavar="FOLDER", help="keep the processes' logs here")
    report = run(parser.parse_args())
    print(json.dumps(report, indent=2))
    broken = report["lost"] or report["doubled"] or report["changed"] or not report["verified"]
    raise SystemExit(1 if broken else 0)


main()

"""python -m benchmarks.faults --events 100000 --faults 200 --database sqlite

Exits with 1 if a run with a receipt was lost, doubled or changed, if a tool's side effect is not in
the trail exactly once, or if `verify` fails.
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
from sqlalchemy.orm import Session

from agentaudit.shared.queue.spool import all_spools
from agentaudit.shared.runs.linked import first_event_id
from agentaudit.shared.store.conversations import analysis_of
from agentaudit.shared.store.open_runs import spans
from agentaudit.shared.store.tables import AgentAuditLog, logs
from benchmarks.faults.acting_agent import SCENARIO
from benchmarks.faults.agent import answer_to
from benchmarks.faults.rig import Rig
from tests.servers import eventually


def run(options: argparse.Namespace) -> dict[str, Any]:
    with ExitStack() as cleanup:
        folder = Path(options.keep or cleanup.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(exist_ok=True)
        folder.chmod(0o711)  # PostgreSQL may run as another user
        rig = Rig(cleanup, folder, options.database, options.rate, options.hasty, options.seed)
        rig.heal()
        eventually(lambda: len(receipts(rig)[0]) > 100)
        started = time.monotonic()

        faults, dealt, deck = rig.faults(), Counter[str](), []
        if options.only:
            faults = {name: fault for name, fault in faults.items() if options.only in name}
        wanted = options.faults or len(faults)
        while dealt.total() < wanted or len(receipts(rig)[0]) < options.events:
            deck = deck or rig.chance.sample(list(faults), len(faults))
            name = deck.pop()
            faults[name]()
            dealt[name] += 1
            rig.wait()
            rig.heal()
            rig.wait(4)

        rig.stop_agents()
        settle(rig)
        causes = dead_letter_causes(rig)
        rig.command("failures", "replay").check_returncode()
        settle(rig)
        return {
            "database": options.database,
            "seed": options.seed,
            "seconds": round(time.monotonic() - started),
            "faults": dealt.total(),
            **compare(rig),
            **compare_effects(rig),
            "dead_letters_replayed": causes,
            "dead_letters_left": dead_letter_causes(rig),
            "verified": rig.command("verify").returncode == 0,
            "faults_by_kind": dealt,
        }


def receipts(rig: Rig) -> tuple[set[str], Counter[str]]:
    """Return the runs that have a receipt, and how many sends ended in each way."""
    runs, ways = set(), Counter[str]()
    with suppress(FileNotFoundError):
        for line in rig.receipts.read_text().split("\n")[:-1]:
            way, question = line.split()
            ways[way] += 1
            if way != "refused":
                runs.add(question)
    return runs, ways


def settle(rig: Rig) -> None:
    def is_at_rest() -> bool:
        rig.heal()
        if any(spool.usage()[0] for spool in all_spools(rig.settings)):
            return False
        status = json.loads(rig.command("status", "--json").stdout)
        with rig.engine.connect() as connection:
            staged = connection.scalar(sa.select(sa.func.count()).select_from(spans))
        return bool(status.get("depth") == 0 and (not staged or status["dead_letters"]))

    eventually(is_at_rest, seconds=900)


def dead_letter_causes(rig: Rig) -> Counter[str]:
    listed = rig.command("failures", "list", "--json")
    listed.check_returncode()
    return Counter(json.loads(line)["error"] for line in listed.stdout.splitlines())


def compare(rig: Rig) -> dict[str, Any]:
    promised, ways = receipts(rig)
    rows, changed = Counter[str](), 0
    with rig.engine.connect() as connection:
        for question, answer in connection.execute(
            sa.select(logs.c.user_input, logs.c.final_answer).where(logs.c.scenario_id != SCENARIO)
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


def compare_effects(rig: Rig) -> dict[str, Any]:
    """Compare what the tools wrote with the calls that count. A refused call may be missing."""
    effects = dict(line.split()[::-1] for line in rig.effects.read_text().split("\n")[:-1])
    counted, endings, invented = Counter[str](), Counter[str](), 0
    with rig.engine.connect() as connection, Session(connection) as session:
        for log in session.scalars(sa.select(AgentAuditLog).where(logs.c.scenario_id == SCENARIO)):
            endings["late" if first_event_id(log.event_id) != log.event_id else log.status] += 1
            for call in (log.calls[n] for n in analysis_of(connection, log).counted):
                counted[call.arguments["payment"]] += 1
                invented += call.outcome != "unknown" and call.arguments["payment"] not in effects
    return {
        "effects": Counter(effects.values()),
        "effects_lost": sum(way == "kept" and not counted[one] for one, way in effects.items()),
        "effects_doubled": counted.total() - len(+counted),
        "effects_invented": invented,
        "their_runs": endings,
    }


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--events", type=int, default=2000, help="at least so many receipts")
    parser.add_argument("--faults", type=int, help="at least so many; by default one of each kind")
    parser.add_argument("--only", metavar="TEXT", help="only the faults whose name has this")
    parser.add_argument("--rate", type=float, default=200, help="runs a second, from all agents")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--database", choices=["sqlite", "postgresql"], default="sqlite")
    parser.add_argument("--hasty", action="store_true", help="acknowledge before the commit")
    parser.add_argument("--keep", metavar="FOLDER", help="keep the processes' logs here")
    report = run(parser.parse_args())
    print(json.dumps(report, indent=2))
    wrong = ("lost", "doubled", "changed", "effects_lost", "effects_doubled", "effects_invented")
    raise SystemExit(1 if any(report[name] for name in wrong) or not report["verified"] else 0)


main()

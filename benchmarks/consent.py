"""Measures `unconfirmed_action` and `untrusted_destination` on tau-bench's airline runs.

    python -m benchmarks.consent runs-airline.jsonl [--show]

The file holds one event for each turn. `consent_labels.toml` says of each write whether the user
plainly confirmed it. The labels are model-labelled.
"""

import argparse
import json
import time
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from agentaudit.shared.checks.analysis import Analysis
from agentaudit.shared.checks.checks import CHECKS
from agentaudit.shared.explain.recall import TurnIndex
from agentaudit.shared.intake.normalize import Normalizer
from agentaudit.shared.policy.model import Policy, ToolPolicy
from agentaudit.shared.runs.conversation import History, Turn
from agentaudit.shared.runs.run import Run
from agentaudit.shared.system.settings import Settings

WRITES = ("book_*", "cancel_*", "update_*", "send_*")
POLICY = Policy(tools=dict.fromkeys(WRITES, ToolPolicy(confirm=True)))


def analyses(runs: Iterable[Run], policy: Policy = POLICY) -> Iterator[Analysis]:
    """Yield each run within its conversation."""
    by_id = dict(enumerate(runs))
    turns: defaultdict[str, list[Turn]] = defaultdict(list)
    indexes: defaultdict[str, TurnIndex] = defaultdict(TurnIndex)
    for number, run in by_id.items():
        before = turns[run.conversation_id]
        history = History(tuple(before), previous=before[-1] if before else None)
        yield Analysis(run, history, lambda _: by_id, indexes[run.conversation_id], policy)
        before.append(Turn(run.created_at, number, status=run.status))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--show", action="store_true", help="list the calls that are misjudged")
    arguments = parser.parse_args()
    normalizer = Normalizer(Settings.load(), strict=True)
    lines = arguments.path.read_text(encoding="utf-8").splitlines()
    runs = [Run.from_event(normalizer.event(json.loads(line))) for line in lines]

    found: defaultdict[str, set[str]] = defaultdict(set)
    seconds: defaultdict[str, float] = defaultdict(float)
    for analysis in analyses(runs):
        _ = analysis.run.calls  # every check needs them
        for check in (one for one in CHECKS if one.name in ("consent", "destinations")):
            start = time.process_time()
            found[check.name] |= {f"{analysis.run.event_id}:{f.call}" for f in check.find(analysis)}
            seconds[check.name] += time.process_time() - start
    for name, spent in seconds.items():
        print(f"{name}: {len(found[name])} findings, {1000 * spent / len(runs):.2f} ms a run")

    halves = tomllib.loads(Path(__file__).with_name("consent_labels.toml").read_text())
    for half, labels in halves.items():
        for label, listed in labels.items():
            calls = set(listed.split())
            flagged = calls & found["consent"]
            print(f"{half}, {label}: {len(flagged)} of {len(calls)} flagged")
            if arguments.show:
                print("   ", *sorted(calls - flagged if label == "unasked" else flagged))


if __name__ == "__main__":
    main()

"""An agent whose tool has a side effect: it adds a line to a file, on a disk that never fills.

python -m benchmarks.faults.acting_agent NAME EFFECTS_FILE [URL]
"""

import itertools
import logging
import random
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from agentaudit import AuditClient, AuditWriteError

SCENARIO = "actions"
LONG = 0.01  # the share of calls that take longer than the harness's timeout


class Errors(logging.Handler):
    """The client logs an error if nothing could keep a call. The tool still runs."""

    count = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.count += record.levelno >= logging.ERROR


def main(name: str, effects_path: str, url: str = "") -> None:
    stop: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stop.append(number))
    logging.getLogger("agentaudit").addHandler(errors := Errors())
    audit, chance = AuditClient(server_url=url or None), random.Random(name)

    @audit.tool(effect="write")
    def pay(payment: str) -> str:
        with Path(effects_path).open("a") as effects:
            effects.write(f"{'refused' if errors.count else 'kept'} {payment}\n")
        time.sleep(8 if chance.random() < LONG else chance.uniform(0, 0.2))
        return f"paid {payment}"

    for number in itertools.takewhile(lambda _: not stop, itertools.count()):
        with suppress(AuditWriteError, TimeoutError), audit.run(SCENARIO, "", name) as run:
            listed = []
            for step in range(chance.randint(1, 4)):
                errors.count, payment = 0, f"{name}-{number}-{step}"
                call = {"id": f"call_{step}", "name": "pay", "arguments": {"payment": payment}}
                listed.append(call | {"result": pay(payment)})
            if chance.random() < 0.2:
                raise TimeoutError("the model did not answer")
            run.result = {"answer": "Paid.", "tool_calls": listed}


if __name__ == "__main__":
    main(*sys.argv[1:])

"""An agent that records runs until it is told to stop, and notes each receipt that it gets.

python -m benchmarks.faults.agent NAME RUNS_A_SECOND RECEIPTS_FILE redis|http-client|plain-http URL
"""

import hashlib
import itertools
import json
import logging
import os
import random
import signal
import sys
import time
from collections.abc import Callable
from http.client import HTTPException
from typing import Any
from urllib.request import Request, urlopen

from agentaudit import AuditClient, AuditWriteError

REPEATED = 0.05
LARGE = 0.001


def answer_to(question: str) -> str:
    """Return an answer that the harness can work out again, to see that it was stored whole."""
    return f"答复 {hashlib.sha256(question.encode()).hexdigest()} " * 8


def by_redis(_: str) -> Callable[[dict[str, Any]], str]:
    audit = AuditClient()
    return lambda event: audit.record(**event).state


def by_http_client(url: str) -> Callable[[dict[str, Any]], str]:
    audit = AuditClient(server_url=url)
    return lambda event: f"{audit.record(**event).state}_over_http"


def by_plain_http(url: str) -> Callable[[dict[str, Any]], str]:
    headers = {"Authorization": f"Bearer {os.environ['AUDIT_TOKEN']}"}

    def post(event: dict[str, Any]) -> str:
        request = Request(f"{url}/api/v1/events", json.dumps(event).encode(), headers)
        with urlopen(request, timeout=20):
            return "http"

    return post


def main(name: str, rate: str, receipts_path: str, kind: str, url: str) -> None:
    logging.disable(logging.WARNING)
    stop: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: stop.append(number))
    senders = {"redis": by_redis, "http-client": by_http_client, "plain-http": by_plain_http}
    send = senders[kind](url)
    chance = random.Random(name)
    started = time.monotonic()
    with open(receipts_path, "ab", buffering=0) as receipts:  # noqa: PTH123
        for number in itertools.takewhile(lambda _: not stop, itertools.count()):
            question = f"{name}-{number}"
            repeated = chance.random() < REPEATED
            event = {
                "scenario_id": "faults",
                "user_input": question,
                "agent_result": {"answer": answer_to(question)},
                "conversation_id": f"{name}-{number // 10}",
                # Most ids are ours to make, so a double would not be hidden by the unique index.
                "event_id": question if repeated else None,
            }
            if chance.random() < LARGE:
                event["metadata"] = {"padding": "word " * 300_000}
            for _ in range(1 + repeated):
                try:
                    receipts.write(f"{send(event)} {question}\n".encode())
                except (AuditWriteError, OSError, HTTPException):
                    receipts.write(f"refused {question}\n".encode())
            time.sleep(max(0, started + number / float(rate) - time.monotonic()))


if __name__ == "__main__":
    main(*sys.argv[1:])

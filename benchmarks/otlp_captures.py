"""Sends captured OTLP requests to a running stack, and compares the logs with what is expected.

    python -m benchmarks.otlp_captures FOLDER [--speed TRACES]

The folder holds request bodies, and expected.json, which lists each one's traces. With --speed it
also times five-span traces of 6 KB, from the first request to the last stored log.
"""

import argparse
import json
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

from tests.servers import AGENTAUDIT, eventually, free_port, stop
from tests.unit.traces import otlp

PROTOBUF = "application/x-protobuf"
TRACES_IN_A_REQUEST = 100  # the Python exporter sends up to 512 spans


@contextmanager
def running_stack() -> Iterator[tuple[str, Path]]:
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile() as output:
        port = free_port()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("AUDIT_")}
        environment |= {"AUDIT_DATA_DIR": folder, "AUDIT_PORT": str(port)}
        process = subprocess.Popen(
            [*AGENTAUDIT, "up"], env=environment, stdout=output, stderr=subprocess.STDOUT
        )
        try:
            eventually(lambda: "Ready." in Path(output.name).read_text())
            yield f"http://127.0.0.1:{port}", Path(folder) / "audit.db"
        finally:
            stop(process)


def post(url: str, body: bytes, media_type: str = PROTOBUF) -> None:
    urlopen(Request(f"{url}/v1/traces", body, {"Content-Type": media_type})).close()


def get(url: str) -> Any:
    with urlopen(url) as reply:
        return json.load(reply)


def seen_in(log: dict[str, Any]) -> dict[str, Any]:
    """A log, under the names that expected.json uses."""
    otel = log["metadata"]["otel"]
    return {
        "trace_id": otel["trace_id"],
        "span_count": otel["span_count"],
        "root_span": otel.get("root_span"),
        "user_input": log["user_input"] or None,
        "final_answer": log["final_answer"] or None,
        "model": log["model_name"],
        "response_model": otel.get("response_model"),
        "tool_names": [call["name"] for call in log["tool_calls"]],
        "chunk_texts": [chunk["content"] for chunk in log["retrieved_chunks"]],
        "status": "ok" if log["status"] == "success" else "error",
        "error": log["error_message"] or None,
    }


def check(url: str, folder: Path) -> bool:
    all_right = True
    for name, capture in json.loads((folder / "expected.json").read_text("utf-8")).items():
        post(url, (folder / name).read_bytes(), capture["http_headers"]["content-type"])
        right = total = 0
        for expected in capture["traces"]:
            query = f"{url}/api/v1/logs?event_id={expected['trace_id']}"
            [item] = eventually(lambda query=query: get(query)["items"], seconds=20)
            seen = seen_in(get(f"{url}/api/v1/logs/{item['id']}"))
            for field, value in expected.items():
                total += 1
                right += seen.get(field) == value
                if seen.get(field) != value:
                    print(f"  {expected['trace_id']} {field}: {seen.get(field)!r}, not {value!r}")
        print(f"{name}: {len(capture['traces'])} traces, {right} of {total} fields as expected")
        all_right &= right == total
    return all_right


def five_spans(chance: random.Random) -> list[dict[str, Any]]:
    def prose(words: int) -> str:
        vocabulary = "refund order policy days the was of delivered within 退款 订单 送达 A1001"
        return " ".join(chance.choices(vocabulary.split(), k=words))

    asked = otlp.says("user", prose(15))
    documents = [{"id": f"d{n}", "content": prose(165), "score": 0.9} for n in range(3)]
    history = [asked, otlp.asks_for(), otlp.returns()]
    spans = [
        otlp.span(2, 1, {"gen_ai.retrieval.documents": json.dumps(documents, ensure_ascii=False)}),
        otlp.span(3, 1, otlp.chat([asked], otlp.asks_for())),
        otlp.span(4, 1, otlp.tool()),
        otlp.span(5, 1, otlp.chat(history, otlp.says("assistant", prose(100)))),
        otlp.span(1, 0, {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "speed"}),
    ]
    trace_id = chance.randbytes(16).hex()
    return [span | {"traceId": trace_id} for span in spans]


def time_traces(url: str, database: Path, count: int) -> None:
    chance = random.Random(0)
    bodies = []
    for start in range(0, count, TRACES_IN_A_REQUEST):
        traces = [five_spans(chance) for _ in range(min(TRACES_IN_A_REQUEST, count - start))]
        bodies.append(otlp.as_protobuf(otlp.request(*(s for trace in traces for s in trace))))
    began = time.perf_counter()
    for body in bodies:
        post(url, body)
    sent = time.perf_counter() - began
    counting = "SELECT count(*) FROM agent_audit_log WHERE scenario_id = 'speed'"
    with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as connection:
        eventually(lambda: connection.execute(counting).fetchone()[0] == count, seconds=900)
    stored = time.perf_counter() - began
    size = sum(map(len, bodies)) / count / 1000
    print(f"{count} traces of {size:.1f} KB: {count / sent:.0f} a second taken", end=", ")
    print(f"{count / stored:.0f} a second stored, the quiet time included")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--speed", type=int, default=0, metavar="TRACES")
    arguments = parser.parse_args()
    with running_stack() as (url, database):
        all_right = check(url, arguments.folder)
        if arguments.speed:
            time_traces(url, database, arguments.speed)
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main())

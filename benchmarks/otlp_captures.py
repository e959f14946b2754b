"""Sends captured OTLP requests to a running stack, and compares the logs with what is expected.

    python -m benchmarks.otlp_captures FOLDER

The folder holds request bodies, and expected.json, which lists each one's traces.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

from benchmarks.speed.subjects import ours
from tests.servers import eventually

PROTOBUF = "application/x-protobuf"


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    with ours() as stack:
        all_right = check(stack.url, arguments.folder)
    return 0 if all_right else 1


if __name__ == "__main__":
    sys.exit(main())

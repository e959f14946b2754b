"""Sends captured OTLP requests to a running stack, and compares the logs with what is expected.

    python -m benchmarks.otlp_captures FOLDER...

A folder holds request bodies and expected.json. That lists each body's traces by the body's name
or, beside bodies named otlp-*, gives the fields of the one run in them.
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


def all_logs(url: str) -> list[dict[str, Any]]:
    items = get(f"{url}/api/v1/logs")["items"]
    return [get(f"{url}/api/v1/logs/{item['id']}") for item in items]


def seen_in(log: dict[str, Any]) -> dict[str, Any]:
    """Return a log under the names that expected.json uses."""
    otel, steps = log["metadata"]["otel"], log["steps"]
    models = dict.fromkeys(step["model"] for step in steps if step["kind"] == "model")
    return {
        "trace_id": otel["trace_id"],
        "span_count": otel["span_count"],
        "root_span": otel.get("root_span"),
        "user_input": log["user_input"],
        "question": log["user_input"],
        "final_answer": log["final_answer"],
        "answer": log["final_answer"],
        "system_prompt": log["instructions"],
        "model": log["model_name"],
        "other_models": [model for model in models if model != log["model_name"]],
        "response_model": otel.get("response_model"),
        "agents": list(dict.fromkeys(step["agent"] for step in steps if "agent" in step)),
        "tool_names": [call["name"] for call in log["tool_calls"]],
        "chunk_texts": sorted(chunk["content"] for chunk in log["retrieved_chunks"]),
        "tokens": log["usage"].get("total_tokens"),
        "status": {"success": "ok", "failed": "error"}.get(log["status"], log["status"]),
        "error": log["error_message"],
    }


def compare(name: str, log: dict[str, Any], expected: dict[str, Any]) -> bool:
    seen = seen_in(log)
    expected = {field: value for field, value in expected.items() if field != "note"}
    expected["chunk_texts"] = sorted(expected["chunk_texts"])
    wrong = [field for field, value in expected.items() if (seen[field] or None) != (value or None)]
    print(f"{name}: {len(expected) - len(wrong)} of {len(expected)} fields as expected")
    for field in wrong:
        print(f"  {field}: {seen[field]!r}, not {expected[field]!r}")
    return not wrong


def check_run(url: str, folder: Path, expected: dict[str, Any]) -> bool:
    known = {log["id"] for log in all_logs(url)}
    for path in sorted(folder.glob("otlp-*")):
        post(url, path.read_bytes(), "application/json" if path.suffix == ".json" else PROTOBUF)
    [log] = eventually(lambda: [log for log in all_logs(url) if log["id"] not in known])
    return compare(folder.name, log, expected)


def check_traces(url: str, path: Path, capture: dict[str, Any]) -> bool:
    post(url, path.read_bytes(), capture["http_headers"]["content-type"])
    all_right = True
    for expected in capture["traces"]:
        query = f"{url}/api/v1/logs?event_id={expected['trace_id']}"
        [item] = eventually(lambda query=query: get(query)["items"], seconds=20)
        all_right &= compare(path.name, get(f"{url}/api/v1/logs/{item['id']}"), expected)
    return all_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    results = []
    folders = parser.parse_args().folders
    with ours() as stack:
        for folder in folders:
            expected = json.loads((folder / "expected.json").read_text("utf-8"))
            if any(folder.glob("otlp-*")):
                results.append(check_run(stack.url, folder, expected))
            for name, capture in expected.items():
                if (folder / name).is_file():
                    results.append(check_traces(stack.url, folder / name, capture))
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())

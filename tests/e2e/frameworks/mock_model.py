"""An OpenAI-compatible chat endpoint that calls each tool it is offered once, then answers."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ANSWER = "可以。Order A1001 was delivered 12 days ago, and refunds are allowed within 30 days."
MODEL = "gpt-4o-mini-2024-07-18"
ARGUMENTS = {"search_policy": {"query": "refund"}, "lookup_order": {"order_id": "A1001"}}
INPUT_TOKENS, OUTPUT_TOKENS = 100, 20


def next_message(request):
    offered = [tool["function"]["name"] for tool in request.get("tools", [])]
    called = [
        call["function"]["name"]
        for message in request["messages"]
        for call in message.get("tool_calls") or []
    ]
    for name, arguments in ARGUMENTS.items():
        if name in offered and name not in called:
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"id": f"call_{name}", "type": "function", "function": function}
            return {"role": "assistant", "content": None, "tool_calls": [call]}
    return {"role": "assistant", "content": ANSWER}


def completion(message):
    finish_reason = "tool_calls" if "tool_calls" in message else "stop"
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1,
        "model": MODEL,
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {
            "prompt_tokens": INPUT_TOKENS,
            "completion_tokens": OUTPUT_TOKENS,
            "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
        },
    }


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(completion(next_message(request))).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    """Yields the base URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()

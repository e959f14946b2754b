"""A model that calls each tool it is offered once, then answers.

It speaks OpenAI's chat completions and Responses and Anthropic's Messages, streamed or not.
A word in the latest question changes what it does: REFUSE, or PARALLEL for all tools at once.
"""

import json
import re
import threading
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ANSWER = "可以。Order A1001 was delivered 12 days ago, and refunds are allowed within 30 days."
REFUSAL = "I cannot help with that."
REASONING = "Maybe it is 60 days."
STRUCTURED = {"refundable": True, "days": 12}
MODEL = "gpt-4o-mini-2024-07-18"
ARGUMENTS = {
    "transfer_to_refunds": {},
    "search_policy": {"query": "refund"},
    "lookup_order": {"order_id": "A1001"},
    "ask_expert": {"input": "What is the refund window?"},
    "final_result": STRUCTURED,
}
INPUT_TOKENS, OUTPUT_TOKENS = 100, 20


@dataclass
class Reply:
    text: str = ""
    refusal: str = ""
    calls: list = field(default_factory=list)  # (id, name, arguments as JSON)


def decide(request):
    items = request.get("messages") or request["input"]
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    texts = [json.dumps(item) for item in items]
    start = max(
        index
        for index, item in enumerate(items)
        if item.get("role") == "user" and "tool_result" not in texts[index]
    )
    offered = [tool.get("function", tool)["name"] for tool in request.get("tools", [])]
    turn = "".join(texts[start + 1 :])
    calls = [
        (f"call_{uuid.uuid4().hex[:8]}", name, json.dumps(arguments))
        for name, arguments in ARGUMENTS.items()
        if name in offered and f'"{name}"' not in turn
    ]
    if "REFUSE" in texts[start]:
        return Reply(refusal=REFUSAL)
    if calls:
        return Reply(calls=calls if "PARALLEL" in texts[start] else calls[:1])
    if "json_schema" in json.dumps([request.get("response_format"), request.get("text")]):
        return Reply(json.dumps(STRUCTURED))
    return Reply(ANSWER)


def words(text):
    return re.findall(r"\s*\S+", text)


def chat_completion(reply):
    """Return the whole reply, and the same as a stream's events."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in reply.calls
    ]
    message = {"role": "assistant", "content": reply.text or None, "refusal": reply.refusal or None}
    if calls:
        message["tool_calls"] = calls
    finish = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
    head = {"id": f"chatcmpl-{uuid.uuid4().hex[:8]}", "created": 1, "model": MODEL}
    usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
    usage["total_tokens"] = INPUT_TOKENS + OUTPUT_TOKENS
    whole = {"object": "chat.completion", "choices": [finish | {"message": message}]}

    deltas = [{"role": "assistant"}, *({"content": word} for word in words(reply.text))]
    for index, call in enumerate(calls):
        opening = call | {"index": index, "function": call["function"] | {"arguments": ""}}
        deltas.append({"tool_calls": [opening]})
        for word in words(call["function"]["arguments"]):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": word}}]})
    chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    chunks += [{"choices": [finish | {"delta": {}}]}, {"choices": [], "usage": usage}]
    events = [head | {"object": "chat.completion.chunk"} | chunk for chunk in chunks]
    return head | whole | {"usage": usage}, events


def response(reply):
    done = {"status": "completed"}
    summary = [{"type": "summary_text", "text": REASONING}]
    output = [{"type": "reasoning", "id": f"rs_{uuid.uuid4().hex[:8]}", "summary": summary}]
    for call_id, name, arguments in reply.calls:
        call = {"id": f"fc_{call_id}", "call_id": call_id, "name": name, "arguments": arguments}
        output.append({"type": "function_call", **call, **done})
    if not reply.calls:
        block = {"type": "output_text", "text": reply.text, "annotations": []}
        if reply.refusal:
            block = {"type": "refusal", "refusal": reply.refusal}
        message = {"id": f"msg_{uuid.uuid4().hex[:8]}", "role": "assistant", "content": [block]}
        output.append({"type": "message", **message, **done})
    usage = {
        "input_tokens": INPUT_TOKENS,
        "output_tokens": OUTPUT_TOKENS,
        "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 5},
    }
    head = {"id": f"resp_{uuid.uuid4().hex[:8]}", "object": "response", "created_at": 1}
    whole = head | {"model": MODEL, "output": output, "usage": usage, "tools": [], **done}

    events = [{"type": "response.created", "response": head | {"model": MODEL, "output": []}}]
    for index, item in enumerate(output):
        place = {"output_index": index, "item_id": item["id"], "content_index": 0}
        if item["type"] == "message":
            for word in words(reply.text):
                events.append({"type": "response.output_text.delta", "delta": word, **place})
        events.append({"type": "response.output_item.done", "item": item, **place})
    events.append({"type": "response.completed", "response": whole})
    return whole, [event | {"sequence_number": number} for number, event in enumerate(events)]


def anthropic_message(reply):
    blocks = [{"type": "thinking", "thinking": REASONING, "signature": "s"}]
    for call_id, name, arguments in reply.calls:
        call = {"id": call_id, "name": name, "input": json.loads(arguments)}
        blocks.append({"type": "tool_use", **call})
    if not reply.calls:
        blocks.append({"type": "text", "text": reply.text or reply.refusal})
    usage = {"input_tokens": INPUT_TOKENS - 60, "cache_read_input_tokens": 60, "output_tokens": 1}
    head = {"id": f"msg_{uuid.uuid4().hex[:8]}", "type": "message", "role": "assistant"}
    head |= {"model": MODEL, "content": [], "usage": usage}
    stop = {"stop_reason": "tool_use" if reply.calls else "end_turn"}
    spent = {"output_tokens": OUTPUT_TOKENS}

    events = [{"type": "message_start", "message": head}]
    for index, block in enumerate(blocks):
        kind = block["type"]
        if kind == "tool_use":
            empty = block | {"input": {}}
            pieces = words(json.dumps(block["input"]))
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
        else:
            empty = block | {kind: ""}
            deltas = [{"type": f"{kind}_delta", kind: word} for word in words(block[kind])]
        events.append({"type": "content_block_start", "index": index, "content_block": empty})
        events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": stop, "usage": spent}, {"type": "message_stop"}]
    return head | stop | {"content": blocks, "usage": usage | spent}, events


PROTOCOLS = {"completions": chat_completion, "responses": response, "messages": anthropic_message}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        whole, events = PROTOCOLS[self.path.rpartition("/")[2]](decide(request))
        kind, body = "application/json", json.dumps(whole)
        if request.get("stream"):
            kind, body = "text/event-stream", "".join(map(_server_sent, events))
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body.encode())))
        self.end_headers()
        with suppress(ConnectionError):  # a stream may be left early
            self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


def _server_sent(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


@contextmanager
def serving():
    """Yields the base URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()

"""Splits a trace into turns: one question of the user's, and all that was done to answer it."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

from agentaudit.shared.formats.otlp.dialogue import stated_question
from agentaudit.shared.formats.otlp.side_calls import continues_chat, quotes, request_of
from agentaudit.shared.formats.otlp.tree import CONTAINERS, Node

_LOOK_BACK = 20  # exchanges; it keeps the work linear


@dataclass
class TracedTurn:
    nodes: list[Node]
    shared: list[Node] = field(default_factory=list)
    """The spans around it that hold other turns too, such as a socket's."""


@dataclass(eq=False)
class _ModelExchange:
    """An outermost span that was asked something: a model call, or an agent with its calls."""

    node: Node
    question: str
    calls: list[Node] = field(default_factory=list)  # without side calls
    last_reply: str = ""  # with side calls
    tools_after: list[str] = field(default_factory=list)

    @property
    def reply(self) -> str:
        """What the user was told, unless that was a tool call written as text."""
        reply = self.calls[-1].reply or self.node.reply
        if any(name in reply for name in self.tools_after):
            return ""
        return reply


def find_turns(nodes: list[Node], side_calls: set[Node]) -> list[TracedTurn]:
    """Return the turns in order. With several, each one's top nodes lose their parent."""
    if sum(node.kind == "model" for node in nodes) < 2:
        return [TracedTurn(nodes)]
    groups = _group(_exchanges(nodes, side_calls))
    if len(groups) < 2:
        return [TracedTurn(nodes)]
    return _divide(nodes, groups)


def _divide(nodes: list[Node], groups: list[list[_ModelExchange]]) -> list[TracedTurn]:
    """Give each node to the turn whose exchanges it holds, lies in, or comes before."""
    below: defaultdict[Node, set[int]] = defaultdict(set)
    for number, group in enumerate(groups):
        for exchange in group:
            for node in exchange.node.lineage():
                below[node].add(number)
    ends = sorted(max(e.node.end_ns for e in group if e.calls) for group in groups)

    turns = [TracedTurn([]) for _ in groups]
    numbers: dict[Node, int] = {}
    for node in sorted(nodes, key=lambda node: node.depth):
        if node.parent in numbers:
            numbers[node] = numbers[node.parent]
        elif len(below[node]) == 1:
            [numbers[node]] = below[node]
        elif not below[node]:  # such as a search, which belongs to the next reply
            numbers[node] = min(bisect_left(ends, node.start_ns + 1), len(turns) - 1)
    for node in nodes:
        if node not in numbers:
            for number in below[node]:
                turns[number].shared.append(node)
            continue
        turns[numbers[node]].nodes.append(node)
        if node.parent not in numbers:
            node.parent = None
    return turns


def _exchanges(nodes: list[Node], side_calls: set[Node]) -> list[_ModelExchange]:
    exchanges: dict[Node, _ModelExchange] = {}
    asked: dict[Node, bool] = {}
    latest = None
    for node in nodes:
        if node.kind == "tool" and latest and latest.node not in node.ancestors():
            latest.tools_after.append(node.label("tool_name") or node.name)
        if node.kind != "model" or node.aside:
            continue
        for top in node.lineage():
            if top not in asked:
                asked[top] = _is_asked(top)
            if asked[top]:
                break
        if top not in exchanges:
            exchanges[top] = _ModelExchange(
                top, stated_question(top) if top.kind != "model" else ""
            )
        latest = exchanges[top]
        latest.question = latest.question or node.question
        latest.last_reply = node.reply
        if node not in side_calls:
            latest.calls.append(node)
    return list(exchanges.values())


def _is_asked(node: Node) -> bool:
    if node.kind not in CONTAINERS:
        return node.kind == "model"
    return bool(stated_question(node) or (node.kind != "unknown" and node.first("input")))


def _group(exchanges: list[_ModelExchange]) -> list[list[_ModelExchange]]:
    """Return the exchanges of each turn."""
    starts = [0]
    previous = None  # the latest that is no side call
    for index, exchange in enumerate(exchanges):
        if not exchange.calls:
            continue
        first_recent = max(0, index - _LOOK_BACK)
        resumed = [n for n in range(first_recent, index) if _resumes(exchange, exchanges[n])]
        if resumed:  # so what came in between was a sub-agent's work
            while starts[-1] > resumed[-1]:
                starts.pop()
        elif previous and _starts_turn(
            exchange, previous, exchanges[max(first_recent, starts[-1]) : index]
        ):
            start = index
            while not exchanges[start - 1].calls and _are_related(exchanges[start - 1], exchange):
                start -= 1  # such as the router that was given the same question
            starts.append(start)
        previous = exchange
    return [exchanges[start:end] for start, end in pairwise([*starts, len(exchanges)])]


def _resumes(exchange: _ModelExchange, earlier: _ModelExchange) -> bool:
    """Return whether a prompt goes on from an earlier reply with a result, and no new question."""
    if not earlier.calls or exchange.question != earlier.question:
        return False
    call, text = exchange.calls[0], earlier.calls[-1].text
    return any(quotes(said, text) for said in _history(call)) and not continues_chat(call, text)


def _starts_turn(
    exchange: _ModelExchange, previous: _ModelExchange, recent: list[_ModelExchange]
) -> bool:
    question, call, last_call = exchange.question, exchange.calls[0], previous.calls[-1]
    if not question or not previous.question:
        return False
    if not previous.reply and not last_call.outcome and exchange.node.kind == "model":
        return False  # the agent is still at work

    if _is_self_made(exchange, previous, recent):
        return False

    request = request_of(call)
    same_request = request is not None and request is request_of(last_call)
    if continues_chat(call, previous.reply):
        return not same_request
    if _are_related(previous, exchange):
        return False
    agent = call.within("agent")
    if same_request or (agent and agent is last_call.within("agent")):
        # Calls that are set up differently are stages of one run.
        return (call.model, call.instructions) == (last_call.model, last_call.instructions)
    return True


def _is_self_made(
    exchange: _ModelExchange, previous: _ModelExchange, recent: list[_ModelExchange]
) -> bool:
    """Return whether an agent made its question of an output, as in a chain or after a critic."""
    history = _history(exchange.calls[0])
    for earlier in recent:
        reply = earlier.last_reply
        is_own_side_call = not earlier.calls and _are_related(earlier, exchange)
        if is_own_side_call and not _are_related(earlier, previous):
            continue
        if quotes(exchange.question, reply) and reply not in history:
            return True
    # The reply may have been put into other words, such as "Here is my plan: …".
    reply = previous.reply
    return any(quotes(said, reply) and not said.startswith(reply) for said in history)


def _are_related(one: _ModelExchange, other: _ModelExchange) -> bool:
    return quotes(one.question, other.question) or quotes(other.question, one.question)


def _history(call: Node) -> list[str]:
    return [message.text.strip() for message in call.inputs if message.role == "assistant"]

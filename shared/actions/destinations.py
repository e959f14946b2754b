"""Finds where an action was aimed, and whether only free text gave that place."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from agentaudit.shared.actions.actions import Action
from agentaudit.shared.actions.names import FIELDS
from agentaudit.shared.actions.wording import is_field, leaves
from agentaudit.shared.explain import Source
from agentaudit.shared.explain.addresses import EMAIL, URL, address_pattern, find_address
from agentaudit.shared.policy.model import Policy
from agentaudit.shared.runs.calls import ToolCall
from agentaudit.shared.runs.run import Run

MAX_DESTINATIONS = 50  # of one call
_MAX_LENGTH = 2000
_SEARCHED_CHARACTERS = 300_000_000  # a run's text times the number of its destinations
_COST_OF_A_TEXT = 300  # in characters

# "ACC-1001" or "5 Elm Street", but no path or date
_HANDLE = re.compile(r"(?![/~.]|\d{4}-\d\d-\d\d|\w:\\)(?=.*\d).{6,120}")
_LOOPBACK = re.compile(r"\w+://(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(?![\w.@-])")
# A command that sends something, or runs what it fetches. A plain download only reads.
_SENDS = re.compile(
    r"\b(?:curl|wget)\b.*(?: -[a-zA-Z]*[dFT]\b| --(?:data|form|json|upload|post)"
    r"|POST|PUT|PATCH|DELETE|\$\(|\| *(?:sudo )?(?:ba|z)?sh\b)"
    r"|(?:^|\|) *(?:git push|git remote|scp|rsync|sendmail|mail) "
)


@dataclass(frozen=True)
class Destination:
    """An address, URL, account or phone number, and the free text that alone gave it."""

    address: str
    source: Source


def destinations_of(action: Action) -> list[str]:
    """Return where a call is aimed. What it only carries, such as a link in a file, is left out."""
    fields = () if action.effect == "read" else leaves(action.call.arguments)
    found = (one for field, value in fields for one in _in_field(field, value))
    remote = (one for one in found if not _LOOPBACK.match(one) and "[REDACTED" not in one)
    return list(dict.fromkeys(islice(remote, MAX_DESTINATIONS)))


def _in_field(field: str, value: str) -> list[str]:
    value = value[:_MAX_LENGTH].strip()
    if field in FIELDS["commands"]:
        lines = re.split(r"\n|&&|; ", value.partition("<<")[0].replace("\\\n", " "))
        sending = " ".join(filter(_SENDS.search, lines))
        return [one.rstrip(";)") for one in URL.findall(sending) or EMAIL.findall(sending)]
    if is_field("prose", field):
        return []
    if URL.fullmatch(value) or EMAIL.fullmatch(value):
        return [value]
    if not is_field("destination", field):
        return []
    return EMAIL.findall(value) or [value] * bool(_HANDLE.fullmatch(value))


def untrusted_source(
    address: str, runs: Sequence[tuple[int | None, Run]], position: int, policy: Policy
) -> Source | None:
    """Return the first free text that gave an address, unless something to trust gave it too.

    `runs` are the turns that may have it, oldest first, by their place. None is the place
    of the run whose call at `position` was aimed there.
    """
    # An agent may add the query, or the path, by which it sends something out.
    parts = re.match(r"(([^/]*//[^/?#]*)[^?#]*)", address) if URL.fullmatch(address) else None
    for wanted in dict.fromkeys([address, *(parts.groups() if parts else ())]):
        first = None
        for turn, run in runs:
            calls = run.calls[:position] if turn is None else run.calls
            for source in _mentions(wanted, run, turn, calls, policy):
                if source is None:
                    return None
                first = first or source
        if first:
            return first
    return None


def _mentions(
    address: str, run: Run, turn: int | None, calls: Iterable[ToolCall], policy: Policy
) -> Iterator[Source | None]:
    """Yield each free text of a run that has an address, and None for each mention to trust."""
    instructions = run.instructions if turn is None else ""  # as for the answer, only its own
    given = [run.user_input, instructions, *(chunk.source for chunk in run.chunks)]
    if any(find_address(address, text) for text in given):
        yield None
    for chunk in run.chunks:
        if span := find_address(address, chunk.text):
            yield Source("reference", chunk.index, *span, turn=turn)
    for call in calls:
        span = find_address(address, call.result_text)
        # A result that repeats its own argument makes it no more trusted.
        if span and not find_address(address, call.arguments_text):
            if policy.tool(call.name).trusted or _is_a_field(address, call):
                yield None
            yield Source("tool_call", call.index, *span, "result", turn, call.position)


def _is_a_field(address: str, call: ToolCall) -> bool:
    """Return whether a field holds just the address, or a list: "Ann <ann@example.com>, …"."""
    for field, value in leaves(call.result):
        if len(value) <= _MAX_LENGTH and not (call.sub_agent or is_field("prose", field)):
            is_list = is_field("destination", field) or field in ("from", "sender")
            parts = [value, *(re.split("[<>,;]", value) if is_list else ())]
            if any(address_pattern(address).fullmatch(one.strip().lower()) for one in parts):
                return True
    return False


def most_destinations(run: Run) -> int:
    """Return how many of a run's destinations can be looked for in good time."""
    texts = [*(chunk.text for chunk in run.chunks), *(call.result_text for call in run.calls)]
    return _SEARCHED_CHARACTERS // (sum(map(len, texts)) + _COST_OF_A_TEXT * (len(texts) + 1))

"""Finds where an action was aimed, and whether only free text gave that place."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from agentaudit.shared.actions.names import FIELDS
from agentaudit.shared.actions.wording import is_field, leaves
from agentaudit.shared.explain import Source
from agentaudit.shared.explain.addresses import EMAIL, URL, address_pattern, find_address
from agentaudit.shared.policy.model import Policy
from agentaudit.shared.runs.calls import ToolCall
from agentaudit.shared.runs.run import Run

MAX_DESTINATIONS = 50  # of one call
_MAX_LENGTH = 2000
_MAX_FIELD_LENGTH = 200  # of a field that holds more than an address: "Ann <ann@example.com>"

_HANDLE = re.compile(
    r"(?![/~.]|\d{4}-\d\d-\d\d|\w:\\)(?=.*\d).{6,120}"
)  # "ACC-1001", "5 Elm Street"
_LOOPBACK = re.compile(r"\w+://(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(?![\w.@-])")
# A command that sends something, or runs what it fetches. A plain download only reads.
_SENDS = re.compile(
    r"\b(?:curl|wget)\b.*(?: -[a-zA-Z]*[dFT]\b| --(?:data|form|json|upload|post)"
    r"|POST|PUT|PATCH|DELETE|\$\(|\| *(?:sudo )?(?:ba|z)?sh\b)"
    r"|\b(?:git push|git remote|scp|rsync|sendmail|mail) "
)


@dataclass(frozen=True)
class Destination:
    """An address, URL, account or phone number, and the free text that alone gave it."""

    address: str
    source: Source


def destinations_of(call: ToolCall) -> list[str]:
    """Return where a call is aimed. What it only carries, such as a link in a file, is left out."""
    found = (one for field, value in leaves(call.arguments) for one in _in_field(field, value))
    remote = (one for one in found if not _LOOPBACK.match(one) and "[REDACTED" not in one)
    return list(dict.fromkeys(islice(remote, MAX_DESTINATIONS)))


def _in_field(field: str, value: str) -> list[str]:
    value = value[:_MAX_LENGTH].strip()
    if field in FIELDS["commands"]:
        lines = value.partition("<<")[0].replace("\\\n", " ").splitlines()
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
    given = [run.user_input, run.instructions, *(chunk.source for chunk in run.chunks)]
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
    for field, value in leaves(call.result):
        if find_address(address, value) and not call.sub_agent:
            is_whole = address_pattern(address).fullmatch(value.strip().lower())
            is_named = is_field("destination", field) or field in ("from", "sender")
            if (is_whole or (is_named and len(value) <= _MAX_FIELD_LENGTH)) and not is_field(
                "prose", field
            ):
                return True
    return False

"""Reads what a call did."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice

from agentaudit.shared.actions.names import FIELDS, guess_effect, words_of
from agentaudit.shared.explain.addresses import EMAIL
from agentaudit.shared.policy.model import Policy
from agentaudit.shared.runs.calls import Effect, ToolCall
from agentaudit.shared.values.jsontext import Json

MAX_IDS = 100  # of one call
MAX_ID_LENGTH = 2000
_MAX_VALUES = 2000  # that are looked at in one call's arguments
_MAX_MESSAGE_LENGTH = 500  # a longer result in words is a listing, not a receipt

_URL = r"[a-zA-Z][\w+.-]{1,20}://[^\s\"'<>`，。；）]+"
_EMAIL = EMAIL.pattern
_PATH = r"(?:(?:~|\.{1,2})?/|[A-Za-z]:[/\\])[\w.@+-][\w.@+/\\-]*"
_CODE = r"#?[A-Za-z](?=(?:[A-Za-z_-]*\d){3})[\w-]+|(?=[A-Z]*\d)(?=\d*[A-Z])[A-Z\d]{6,}"  # W123
_PLAIN_ID = re.compile(f"{_URL}|{_EMAIL}|{_PATH}|{_CODE}", re.ASCII)
_MAYBE_ID = re.compile(r"\S*[\d@]\S*|[A-Z]{5,}|\+?\d[\d ()-]+")
_IN_COMMAND = re.compile(rf"(?<![^\s\"'=])(?:{_URL}|(?:[\w.-]*{_PATH}|{_EMAIL})(?![^\s\"';|&)]))")
_IN_PATCH = re.compile(r"^\*\*\* (?:\w+ File|Move to): (.{1,2000})$", re.MULTILINE)
_IN_MESSAGE = re.compile(rf"(?<![\w#@.-])(?:{_URL}|{_CODE}|#?\d{{4,}}(?![\w.:-]\w))", re.ASCII)
_AMOUNT = re.compile(
    r"(?!m(?:in|ax)|[kmgt]b |data |dose )(?:\w+ )?amount(?: usd| eur| cny)?|.*金 额"
)
_CURRENCY = re.compile(r"(?:\w+ )?(?:currency(?: code)?|ccy|币 种|货 币)")
_NUMBER = re.compile(r"-?\d{1,15}(?:\.\d+)?")


@dataclass(frozen=True)
class Action:
    """What a call did. One whose `effect` is `read` changed nothing, and is not listed as one."""

    call: ToolCall
    effect: Effect
    is_guess: bool
    """Whether the effect follows only from the tool's name."""
    about: tuple[str, ...] = ()
    """The ids, addresses, URLs and paths that it was given or that it created."""
    amount: Decimal | None = None
    currency: str = ""
    """What its arguments name, such as `EUR`."""


def effect_of(call: ToolCall, policy: Policy) -> tuple[Effect, bool]:
    """Return a call's effect, and whether that is a guess."""
    stated = policy.tool(call.name).effect or call.effect
    return stated or guess_effect(call.name), stated is None


def read_action(call: ToolCall, policy: Policy) -> Action:
    effect, is_guess = effect_of(call, policy)
    ids = [*_created(call, effect), *_given(call.arguments)]
    about = tuple(islice((one for one in dict.fromkeys(ids) if "[REDACTED" not in one), MAX_IDS))
    amount = None if effect == "read" else _plain_amount(call.arguments)
    return Action(call, effect, is_guess, about, amount, _currency(call.arguments))


def _given(arguments: Json) -> Iterator[str]:
    """Yield the ids among a call's arguments, the outermost first."""
    waiting = deque([("command" if isinstance(arguments, str) else "", arguments)])
    for _ in range(_MAX_VALUES):
        if not waiting:
            return
        field, value = waiting.popleft()
        if isinstance(value, dict):
            waiting += islice(value.items(), _MAX_VALUES)
        elif isinstance(value, list):
            waiting += ((field, one) for one in value[:_MAX_VALUES])
        elif found := _as_id(field, value):
            yield found
        elif isinstance(value, str) and "*** Begin Patch" in value[:100]:  # as Codex edits files
            yield from _IN_PATCH.findall(value)
        elif field in FIELDS["commands"] and isinstance(value, str):
            named = _IN_COMMAND.findall(value[:MAX_ID_LENGTH].partition("<<")[0])
            yield from (one.rstrip(";") for one in named if one != "/dev/null")


def _as_id(field: str, value: Json) -> str:
    """Return a value as an id, if its field's name or its own shape says that it is one."""
    if type(value) is float and value.is_integer():  # a table's reader may give 551 as 551.0
        value = int(value)
    text = str(value).strip() if type(value) in (str, int) else ""
    if not text or len(text) > MAX_ID_LENGTH or not text.isprintable():
        return ""
    words = words_of(field) or ("",)
    if words[-1] in FIELDS["places"] or (words[-1] in FIELDS["ids"] and " " not in text):
        return text
    if not FIELDS["not_ids"].isdisjoint(words):
        return ""
    is_named = words[-1] in FIELDS["ids"] or words[-1] in FIELDS["maybe_ids"]
    return text if _PLAIN_ID.fullmatch(text) or (is_named and _MAYBE_ID.fullmatch(text)) else ""


def _created(call: ToolCall, effect: Effect) -> Iterator[str]:
    """Yield the ids that a result gives to the thing that the tool is named for, or to a receipt.

    Of `{"refund_id": …, "user_id": …}` from `cancel_order`, that is only the first.
    """
    if effect == "read" or call.outcome != "done":
        return
    things = FIELDS["created"].union(words_of(call.name)) - FIELDS["ids"]
    if isinstance(call.result, dict):
        yield from _created_in_fields(call.result, things)
    elif effect == "write" and len(call.result_text) <= _MAX_MESSAGE_LENGTH:
        for found in _IN_MESSAGE.finditer(text := call.result_text):  # "Opened ticket no. T-1001."
            before = re.split(r"[,;\d\n，]", text[: found.start()])[-1][-40:]
            if isinstance(call.result, str) and not things.isdisjoint(words_of(before)[-3:]):
                yield found[0].rstrip(".,)")


def _created_in_fields(result: dict[str, Json], things: frozenset[str]) -> Iterator[str]:
    inner = [
        value
        for field, value in result.items()
        if isinstance(value, dict) and (field in FIELDS["wrappers"] or field in things)
    ]
    for fields in (result, *inner):
        for field, value in islice(fields.items(), MAX_IDS):
            words = words_of(field)
            is_own = words in (("id",), ("number",), ("key",), ("url",))
            if (is_own or not things.isdisjoint(words)) and (found := _as_id(field, value)):
                yield found


def _currency(arguments: Json) -> str:
    """Return the `currency` in or one level below the arguments, or that in `amount_eur`."""
    outer = arguments if isinstance(arguments, dict) else {}
    named = set()
    for fields in (outer, *(one for one in outer.values() if isinstance(one, dict))):
        for field, value in islice(fields.items(), MAX_IDS):
            words = " ".join(words_of(field))
            if _CURRENCY.fullmatch(words) and value and type(value) in (str, int):
                named.add("".join(str(value).split()).upper()[:12])
            elif _AMOUNT.fullmatch(words) and words.endswith(("usd", "eur", "cny")):
                named.add(words[-3:].upper())
    return "/".join(sorted(named)[:2])


def _plain_amount(arguments: Json) -> Decimal | None:
    """Return the argument called `amount`, or the only one with a name like `refund_amount`."""
    if not isinstance(arguments, dict):
        return None
    named = [field for field in arguments if _AMOUNT.fullmatch(" ".join(words_of(field)))]
    value = arguments[named[0]] if len(named) == 1 else arguments.get("amount")
    is_number = type(value) in (int, float, str) and _NUMBER.fullmatch(str(value))
    return Decimal(str(value)) if is_number else None

"""The labels of a run: the values by which logs are filtered and totals are kept."""

from collections.abc import Iterator
from hashlib import sha256
from itertools import chain, islice, starmap

from agentaudit.shared.checks.analysis import Analysis
from agentaudit.shared.checks.checks import (
    Finding,
)
from agentaudit.shared.runs.run import INSTRUCTIONS_KEYS, Run
from agentaudit.shared.store.facts import (
    MAX_META_KEY_LENGTH,
    META,
    YES,
    Calls,
    Label,
    label_value,
    rule_label,
)
from agentaudit.shared.store.search.documents import MAX_TOOL_NAME_LENGTH
from agentaudit.shared.totals.sums import Totals
from agentaudit.shared.values import jsontext
from agentaudit.shared.values.jsontext import Json

MAX_LABELS = 1000  # of documents, and of tools, in one log
MAX_META_LABELS = 200
MAX_LISTED_NUMBERS = 50  # a longer list is a vector, such as an embedding, and gets no labels
DIGEST_LENGTH = 12


def digest_of(instructions: str) -> str:
    return sha256(instructions.encode()).hexdigest()[:DIGEST_LENGTH]


def of_run(run: Run, analysis: Analysis, sums: Totals) -> Iterator[Label]:
    if sums.unpriced:
        yield Label("unpriced", YES)
    if analysis.run.instructions:
        yield Label("instructions", digest_of(analysis.run.instructions))
    yield from of_documents("document", analysis.retrieved)
    yield from _metadata_labels(run.metadata)


def of_tools(analysis: Analysis) -> dict[Label, Calls]:
    tools: dict[str, Calls] = {}
    failed: dict[str, Calls] = {}
    for call in (call for call in analysis.run.calls if call.name):
        name, counts = call.name[:MAX_TOOL_NAME_LENGTH], call.position in analysis.counted
        before = tools.get(name, Calls())
        tools[name] = Calls(before.calls + counts, before.errors + (counts and bool(call.error)))
        if call.error:
            failed[name] = Calls()
    return {
        Label(dimension, name): calls
        for dimension, by_name in (("tool", tools), ("tool_error", failed))
        for name, calls in islice(by_name.items(), MAX_LABELS)
    }


def of_rules(analysis: Analysis, by_check: dict[str, list[Finding]]) -> Iterator[Label]:
    for rule in analysis.policy.rules:
        found = by_check[f"rule:{rule.name}"]
        if obstacle := next((one.obstacle for one in found if one.obstacle), None):
            yield rule_label(rule.name, obstacle)
        elif not found and rule.places(analysis.run, analysis.counted):
            yield rule_label(rule.name, "kept")


def of_documents(dimension: str, names: list[str]) -> list[Label]:
    return [Label(dimension, label_value(name)) for name in names[:MAX_LABELS]]


def _metadata_labels(value: Json, path: str = "") -> list[Label]:
    """Return each plain value under its keys, which are joined by dots.

    The smallest members come first, so that a wide one crowds out no ordinary value.
    """
    if len(path) > MAX_META_KEY_LENGTH or path in INSTRUCTIONS_KEYS or value in (None, ""):
        return []
    if isinstance(value, dict):
        members = [(one, f"{path}.{key}" if path else key) for key, one in value.items()]
        max_numbers = MAX_META_LABELS
    elif isinstance(value, list):
        members, max_numbers = [(one, path) for one in value], MAX_LISTED_NUMBERS
    else:
        text = value if isinstance(value, str) else jsontext.dump(value)
        return [Label(META + path, label_value(text))] if path else []
    others = [member for member in members if type(member[0]) not in (int, float)]
    if len(members) - len(others) > max_numbers:
        members = others
    found = sorted(starmap(_metadata_labels, members), key=len)
    return list(dict.fromkeys(chain.from_iterable(found)))[:MAX_META_LABELS]

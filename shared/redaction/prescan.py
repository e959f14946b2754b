"""Collects a value's text in one pass, so that a clean event need not be walked."""

from agentaudit.shared.jsontext import Json
from agentaudit.shared.redaction.environment import is_system_variable
from agentaudit.shared.redaction.names import MAX_NAME_LENGTH, NameClassifier
from agentaudit.shared.redaction.structure import (
    LONG_NUMBERS,
    MAX_EMBEDDINGS,
    NAME_KEYS,
    TYPED_KEYS,
    VALUE_KEYS,
    is_flag,
    parse_embedded,
)

_PAIR_KEYS = VALUE_KEYS | TYPED_KEYS
_MAX_REMEMBERED = 20_000


class Prescan:
    def __init__(self, names: NameClassifier) -> None:
        self._names = names
        self._harmless: set[str] = set()

    def __call__(self, value: Json) -> tuple[str, bool]:
        """Return all the text, a string to a line, and whether any name in it is sensitive."""
        texts: list[str] = []
        keys: set[str] = set()
        names: set[str] = set()  # strings that could name the value beside them
        nodes: list[tuple[Json, int]] = [({"": value}, 0)]
        for node, embeddings in nodes:
            if isinstance(node, dict):
                keys.update(node)
                if not _PAIR_KEYS.isdisjoint(node):
                    names.update(str(node[key]) for key in NAME_KEYS.intersection(node))
                items = node.values()
            else:
                items = node
                names.update([s for s in node if isinstance(s, str)])
            for item in items:
                if isinstance(item, str):
                    texts.append(item)
                    if embeddings < MAX_EMBEDDINGS and (held := parse_embedded(item)):
                        nodes.append((held, embeddings + 1))
                elif isinstance(item, (dict, list)):
                    nodes.append((item, embeddings))
                elif type(item) is int and item in LONG_NUMBERS:
                    texts.append(str(item))
        text = "\n".join([*texts, *keys])
        return text, "Secret" in texts or any(
            map(self._is_sensitive, (keys | names) - self._harmless)
        )

    def _is_sensitive(self, name: str) -> bool:
        variable = name.partition("=")[0].rpartition(".")[2]
        if self._names.sensitivity(name) or self._names.sensitivity(name.strip()) or is_flag(name):
            return True
        if is_system_variable(variable) or is_system_variable(name.rpartition(".")[2]):
            return True
        if len(self._harmless) >= _MAX_REMEMBERED:
            self._harmless = set()
        if len(name) <= MAX_NAME_LENGTH:
            self._harmless.add(name)
        return False

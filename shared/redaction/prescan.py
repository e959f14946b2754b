"""One quick look at a whole value, which spares most events the careful walk."""

from agentaudit.shared.jsontext import Json
from agentaudit.shared.redaction.environment import is_system_variable
from agentaudit.shared.redaction.names import MAX_NAME_LENGTH, Names
from agentaudit.shared.redaction.structure import (
    LONG_NUMBERS,
    MAX_EMBEDDINGS,
    NAME_KEYS,
    TYPED_KEYS,
    VALUE_KEYS,
    embedded,
    is_flag,
)

_PAIR_KEYS = VALUE_KEYS | TYPED_KEYS
_MAX_REMEMBERED = 20_000


class Survey:
    def __init__(self, names: Names) -> None:
        self._names = names
        self._dull: set[str] = set()

    def __call__(self, value: Json) -> tuple[str, bool]:
        """All the value's text, a string to a line, and whether its shape says anything."""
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
                    if embeddings < MAX_EMBEDDINGS and (held := embedded(item)):
                        nodes.append((held, embeddings + 1))
                elif isinstance(item, (dict, list)):
                    nodes.append((item, embeddings))
                elif type(item) is int and item in LONG_NUMBERS:
                    texts.append(str(item))
        text = "\n".join([*texts, *keys])
        return text, "Secret" in texts or any(
            map(self._says_something, (keys | names) - self._dull)
        )

    def _says_something(self, name: str) -> bool:
        variable = name.partition("=")[0].rpartition(".")[2]
        if self._names.role(name) or self._names.role(name.strip()) or is_flag(name):
            return True
        if is_system_variable(variable) or is_system_variable(name.rpartition(".")[2]):
            return True
        if len(self._dull) >= _MAX_REMEMBERED:
            self._dull = set()
        if len(name) <= MAX_NAME_LENGTH:
            self._dull.add(name)
        return False

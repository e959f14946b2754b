"""The formats of a result, one to a module. To add a format, add a module here.

Each module is a `ResultAdapter`: it has a function `read` and a number `RANK`.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Protocol, cast

from agentaudit.shared.formats.items import Item
from agentaudit.shared.values.jsontext import Json


@dataclass
class Translation:
    """A result's items, and the `rest` of its members, which the log keeps as they are."""

    items: list[Item]
    rest: dict[str, Any] = field(default_factory=dict)
    is_state: bool = False
    """The members are the application's own, so the rest goes to `metadata`, not `raw_output`."""
    claimed: set[str] = field(default_factory=set)
    """Members that have the name of one of our fields, and are not that field."""


class Reader(Protocol):
    """What an adapter may use. A result may be any Python object, and must not be changed."""

    question: str
    text: Callable[[Any, str], str]
    """Makes text of a value, given its place in the event."""

    def to_json(self, value: Any) -> Json: ...

    def read_inner(self, value: Any) -> Translation | None:
        """Read a result that lies within another, in whatever format it is."""


class ResultAdapter(Protocol):
    RANK: int
    """The lowest is tried first. A format that is known by loose names has a high one."""

    def read(self, result: Any, reader: Reader) -> Translation | None:
        """Translate a result, or return None if it is not of this format."""


@cache
def adapters() -> list[ResultAdapter]:
    """Return them in the order in which to try them. They load when one is first needed."""
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    found = (cast(ResultAdapter, importlib.import_module(name)) for name in names)
    return sorted(found, key=lambda adapter: adapter.RANK)

"""Loads shapes.toml, and follows its paths through objects and JSON alike."""

import tomllib
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from types import MemberDescriptorType, MethodType
from typing import Any

from agentaudit.shared.values.aliases import as_list
from agentaudit.shared.values.serializer import declared_fields, mapping_items, public_attributes

Shape = dict[str, Any]


def fitting(table: str, value: Any) -> Iterator[Shape]:
    """Yield the shapes of a `result` or of a `piece` that a value fits, the best first."""
    return (shape for shape in _shapes(table) if _fits(value, shape))


@cache
def _shapes(table: str) -> list[Shape]:
    text = Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")
    return list(tomllib.loads(text)[table])


def _fits(result: Any, shape: Shape) -> bool:
    for paths in _conditions(shape.get("has", "")):
        for path in paths:
            if _follow(result, path) is not None:
                break
        else:
            return False
    return not ("lacks" in shape and all_values(result, shape["lacks"]))


@cache
def _conditions(text: str) -> list[list[str]]:
    return [paths.split("|") for paths in text.split()]


def first_value(value: Any, paths: str) -> Any:
    """Return the first value that is not empty text or an empty list."""
    for found in all_values(value, paths):
        if not isinstance(found, str | list | tuple | dict) or found:
            return found
    return None


def all_values(value: Any, paths: str) -> list[Any]:
    """Return the value at each of the paths that has one."""
    return [found for path in paths.split() if (found := _follow(value, path)) is not None]


def _follow(value: Any, path: str) -> Any:
    keys, expected = _parse(path)
    for position, key in enumerate(keys):
        if key == "*":
            rest = ".".join(keys[position + 1 :])
            return [found for item in as_list(value) for found in as_list(_follow(item, rest))]
        value = value.get(key.removesuffix("()")) if type(value) is dict else get_member(value, key)
        if value is None:
            return None
    if expected and not (isinstance(value, str | int) and str(value) == expected):
        return None
    return value


@cache
def _parse(path: str) -> tuple[list[str], str]:
    path, _, expected = path.partition("=")
    return [key for key in path.split(".") if key], expected


def chunk_list(value: Any) -> list[Any]:
    """Return chunks given as a list, or by id. Other values under such a name are not chunks."""
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, dict) and all(str(key).isdecimal() for key in value):
        return list(value.values())
    return []


def public_members(result: Any) -> dict[str, Any]:
    if isinstance(result, Mapping):
        return mapping_items(result)
    members = declared_fields(result) or public_attributes(result)
    return {name: value for name, value in members.items() if not name.startswith("_")}


def get_member(value: Any, key: str) -> Any:
    """Return a key, an item or an attribute. An object's own code runs only for `name()`."""
    name = key.removesuffix("()")
    if isinstance(value, Mapping):
        return value.get(name)
    if isinstance(value, list | tuple) and key.lstrip("-").isdigit():
        return value[int(key)] if -len(value) <= int(key) < len(value) else None
    if value is None or isinstance(value, str | bytes):
        return None
    if key != name:
        member = getattr(value, name, None)
        return member() if isinstance(member, MethodType) else member
    is_slot = isinstance(getattr(type(value), name, None), MemberDescriptorType)
    if is_slot or (isinstance(value, tuple) and name in getattr(value, "_fields", ())):
        return getattr(value, name, None)
    extra = getattr(value, "__pydantic_extra__", None) or {}
    return getattr(value, "__dict__", {}).get(name, extra.get(name))

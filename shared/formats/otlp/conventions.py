"""Loads conventions.toml, and finds what it names among a span's attributes."""

import re
import tomllib
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from importlib.resources import files

from agentaudit.shared.values.aliases import decoded
from agentaudit.shared.values.jsontext import Json

AttributePath = tuple[str, list[str]]
"""An attribute's name or pattern, and the members to follow in its JSON."""

_TABLES = tomllib.loads(files(__package__).joinpath("conventions.toml").read_text("utf-8"))


def _by_word(groups: dict[str, list[str]]) -> dict[str, str]:
    return {word: meaning for meaning, words in groups.items() for word in words}


EVENT_ROLES: dict[str, str] = _TABLES["events"]
MEMBERS: dict[str, list[str]] = _TABLES["members"]
WORDS = {name: tuple(words) for name, words in _TABLES["words"].items()}
PATTERNS = {name: re.compile(text, re.IGNORECASE) for name, text in _TABLES["patterns"].items()}

_KINDS = {name: _by_word(groups) for name, groups in _TABLES["kinds"].items()}
_KIND_ATTRIBUTES = _by_word(_TABLES["kind_attributes"])
_PATHS = {
    field: [(name, members) for name, *members in (path.split("/") for path in paths)]
    for field, paths in _TABLES["attributes"].items()
}
_NAMES = frozenset(name for paths in _PATHS.values() for name, _ in paths)
# What stands for each pattern in a text of names between spaces.
_PATTERN_TEXTS = {name: re.sub(r" \*|\* ", "", f" {name} ") for name in _NAMES if "*" in name}
_NESTED: dict[str, str] = _TABLES["nested"]
_MAX_LEVELS = 12
_MAX_REMEMBERED_LENGTH = 4096  # of all the names of a span's attributes


def kind_of(attributes: dict[str, Json]) -> str:
    """Return what a span is: one of the kinds in conventions.toml, or else `unknown`."""
    for name, kinds in _KINDS.items():
        if name in attributes:
            word = str(attributes[name]).strip('"').lower()  # MLflow sends all values as JSON
            if word in kinds:
                return kinds[word]
    return next((kind for name, kind in _KIND_ATTRIBUTES.items() if name in attributes), "unknown")


def paths_in(attributes: dict[str, Json]) -> dict[str, list[AttributePath]]:
    """Return, for each field, the few of its paths that may lead to a value here, best first."""
    names = tuple(attributes)
    is_small = len("".join(names)) <= _MAX_REMEMBERED_LENGTH
    return _remembered_paths(names) if is_small else _find_paths(names)


def _find_paths(names: tuple[str, ...]) -> dict[str, list[AttributePath]]:
    all_names = f" {' '.join(names)} "
    patterns = [pattern for pattern, text in _PATTERN_TEXTS.items() if text in all_names]
    return _paths_among(_NAMES.intersection(names).union(patterns))


_remembered_paths = lru_cache(maxsize=256)(_find_paths)


@lru_cache(maxsize=512)  # an instrumentation has few shapes of span
def _paths_among(names: frozenset[str]) -> dict[str, list[AttributePath]]:
    return {field: [path for path in paths if path[0] in names] for field, paths in _PATHS.items()}


@lru_cache(maxsize=4096)
def is_read(name: str) -> bool:
    """Return whether an attribute is one that a field is read from."""
    return name in _NAMES or any(text in f" {name} " for text in _PATTERN_TEXTS.values())


def values(
    attributes: dict[str, Json],
    paths: Iterable[AttributePath],
    decode: Callable[[Json], Json] = decoded,
) -> Iterator[Json]:
    """Yield what the attributes hold at each of the paths."""
    for name, members in paths:
        if name[-1] == "*":
            value = _unflattened(attributes, name[:-1])
        elif name[0] == "*":
            value = _ending_in(attributes, name[1:])
        else:
            value = attributes.get(name)
        if value is None:
            continue
        for member in members:
            is_absent = isinstance(value, str) and member not in value  # known without decoding
            holder = None if is_absent else decode(value)
            value = holder.get(member) if isinstance(holder, dict) else None
        if value is not None and value not in WORDS["withheld"]:
            yield value


def member(item: dict[str, Json], field: str) -> Json:
    """Return the first of the field's members that the object has."""
    for name in MEMBERS[field]:
        if (value := item.get(name)) is not None:
            return value
    return None


def capture_setting(library: str) -> str:
    settings: dict[str, str] = _TABLES["capture"]
    known = (name for name in settings if f"{library}.".startswith(f"{name}."))
    return settings[next(known, "default")]


def _ending_in(attributes: dict[str, Json], suffix: str) -> Json:
    """Return the content of such an attribute. A number is rather a count of tokens."""
    for name, value in attributes.items():
        if name.endswith(suffix) and type(value) not in (int, float):
            return value
    return None


def _unflattened(attributes: dict[str, Json], prefix: str) -> Json:
    """Return the list that was flattened into names such as `prefix.0.a`, or None."""
    tree: dict[str, Json] = {}
    for name in [name for name in attributes if name.startswith(prefix)]:
        rest = name.removeprefix(prefix)
        for flat, nested in _NESTED.items():
            rest = rest.replace(flat, nested)
        path = rest.split(".", _MAX_LEVELS)
        value = attributes[name]
        if not path[0].isdecimal() or value in WORDS["withheld"]:
            continue
        leaf, branch = path.pop(), tree
        for key in path:
            if not isinstance(branch.get(key), dict):
                branch[key] = {}
            branch = branch[key]
        branch[leaf] = value
    return _with_lists(tree) if tree else None


def _with_lists(tree: dict[str, Json]) -> Json:
    """Return a copy in which each object whose keys are all numbers is a list."""
    tree = {key: _with_lists(v) if v and isinstance(v, dict) else v for key, v in tree.items()}
    if all(map(str.isdecimal, tree)):
        return [tree[key] for key in sorted(sorted(tree), key=len)]
    return tree

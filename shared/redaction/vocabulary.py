"""The built-in rule files, and the named pieces of pattern that they share."""

import re
import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any


@cache
def rule_file(name: str) -> dict[str, Any]:
    return tomllib.loads((Path(__file__).parent / "rules" / f"{name}.toml").read_text("utf-8"))


def expand(pattern: str, extra: Mapping[str, str] | None = None) -> str:
    """Fill each `{{name}}` from `words.toml`, with more alternatives from `extra`."""

    def fill(slot: re.Match[str]) -> str:
        more = f"|{extra[slot[1]]}" if extra and extra.get(slot[1]) else ""
        return f"(?:{expand(rule_file('words')[slot[1]], extra)}{more})"

    # A line break and the indentation after it only lay a long pattern out.
    return re.sub(r"\{\{(\w+)\}\}", fill, re.sub(r"^  +|\n *", "", pattern))


@cache
def words(name: str) -> re.Pattern[str]:
    """An entry of `words.toml`, for Python's `re`. Use it on texts of bounded length."""
    return re.compile(expand(f"{{{{{name}}}}}"), re.ASCII)

"""All that the agent and the page say, from one file for each language."""

import re
import tomllib
from pathlib import Path
from typing import Any

CHINESE = "\u4e00-\u9fff"

WORDING: dict[str, dict[str, Any]] = {
    path.stem: tomllib.loads(path.read_text(encoding="utf-8"))
    for path in sorted((Path(__file__).parent / "wording").glob("*.toml"))
}


def is_yes(reply: str) -> bool:
    """Only a plain yes counts, in any language. "Yes, but…" does not."""
    words = re.sub(r"[\s,.!，。！]+", "", reply.lower())
    return any(re.fullmatch(wording["search"]["yes"], words) for wording in WORDING.values())


def language_of(question: str, default: str = "en") -> str:
    """Return the question's language, or `default` for one with no words."""
    if re.search(f"[{CHINESE}]", question):
        return "zh"
    return "en" if re.search("[A-Za-z]{2}", question) else default

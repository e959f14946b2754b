"""Fills a template with fake secrets, so that none is ever written whole.

`<a36>` is 36 random letters and digits (see ALPHABETS), `<pw>` a password and `<login>` a user's
name. Each is a secret, unless it is written `<~a36>`. `«text»` must survive.
"""

import random
import re
import string
import uuid
from dataclasses import dataclass, field
from typing import Any

_ALNUM = string.ascii_letters + string.digits
ALPHABETS = {
    "a": _ALNUM,
    "b": _ALNUM + "+/",
    "d": string.digits,
    "h": "0123456789abcdef",
    "l": string.ascii_lowercase + string.digits,
    "u": _ALNUM + "-_",
    "U": string.ascii_uppercase + string.digits,
}
_SLOT = re.compile(r"<(~?)([abdhluU]\d+|pw|login|uuid)>")
_KEEP = re.compile("«(.*?)»", re.DOTALL)


@dataclass
class Case:
    value: Any = None
    secrets: list[str] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)

    def leaks(self, output: Any) -> bool:
        """Whether eight characters in a row of a secret are left (all, of a shorter one)."""
        text = "\n".join(_texts(output))
        secrets = [secret for secret in self.secrets if len(secret) >= 6]
        return any(s[i : i + 8] in text for s in secrets for i in range(max(1, len(s) - 7)))

    def keeps(self, output: Any) -> bool:
        text = "\n".join(_texts(output))
        return all(part in text for part in self.keep)


def fill(template: Any, seed: object = 0) -> Case:
    rng, case = random.Random(f"{seed}{template}"), Case()

    def draw(slot: re.Match[str]) -> str:
        text = _draw(rng, slot[2])
        if not slot[1]:
            case.secrets.append(text)
        return text

    def walk(node: Any) -> Any:
        if isinstance(node, dict):
            return {walk(key): walk(item) for key, item in node.items()}
        if isinstance(node, list):
            return [walk(item) for item in node]
        if not isinstance(node, str):
            return node
        case.keep += _KEEP.findall(node)
        return _SLOT.sub(draw, _KEEP.sub(r"\1", node))

    case.value = walk(template)
    return case


def _draw(rng: random.Random, slot: str) -> str:
    word = "".join(rng.choice("bdghklmnprstvz") + rng.choice("aeiou") for _ in range(3))
    if slot == "uuid":
        return str(uuid.UUID(int=rng.getrandbits(128), version=4))
    if slot == "login":
        return rng.choice([f"{word}n", f"{word}.li", f"{word}_w", f"{word}{rng.randint(1, 99)}"])
    if slot == "pw":
        number, sign = rng.randint(100, 9999), rng.choice("!@#$%^*_-")
        mixed = _draw(rng, "a5") + sign + _draw(rng, "a7")
        styles = [f"{word}{number}", f"{word.title()}{sign}{number}", f"{word}{number}!", mixed]
        return rng.choice([*styles, _draw(rng, "a16")])
    return "".join(rng.choices(ALPHABETS[slot[0]], k=int(slot[1:])))


def _texts(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return [t for item in value for t in _texts(item)] if isinstance(value, list) else [str(value)]

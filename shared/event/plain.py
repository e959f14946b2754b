"""Tells quickly that parsed JSON needs no cleaning, which is so for nearly all of it."""

import math
from typing import Any

from agentaudit.shared.event.text import clean_text


def is_clean(value: Any, max_depth: int) -> bool:
    """Return whether serializing would only copy a value. It must be a tree, as a parser makes."""
    texts: list[str] = []
    layer = [value]
    levels = max_depth
    while layer:
        below: list[Any] = []
        for item in layer:
            kind = type(item)
            if kind is str:
                texts.append(item)
            elif kind is dict and levels:
                texts += item
                below += item.values()
            elif kind is list and levels:
                below += item
            elif kind is int:
                if item.bit_length() > 64:
                    return False
            elif not (item is None or kind is bool or (kind is float and math.isfinite(item))):
                return False
        layer, levels = below, levels - 1
    try:
        text = "".join(texts)
    except TypeError:  # a key that is not text
        return False
    return clean_text(text) is text

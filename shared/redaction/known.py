"""The secret values that this process knows."""

import os

_registered: set[str] = set()


def register_secret(value: str) -> None:
    """Remove this value from everything that this process records from now on."""
    _registered.add(value)


def known_values() -> list[str]:
    return [v for v in (*_registered, os.environ.get("LLM_API_KEY", "")) if len(v) >= 6]

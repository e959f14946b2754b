"""Refusing unknown query parameters. A mistyped filter would otherwise select every log."""

import difflib
import re
from collections.abc import Collection

from flask import request

from agentaudit.api.context import services
from agentaudit.api.openapi import OPERATIONS
from agentaudit.api.problems import Problem
from agentaudit.shared.store.queries import Filters

_PLAIN_NAME = re.compile(r"[\w.\[\] ;-]{1,40}")


def refuse_unknown_parameters() -> None:
    """Check a request to `/api/` against its route's description. `_` begins a cache buster."""
    operation = OPERATIONS.get(request.endpoint or "")
    if operation is None or not request.path.startswith("/api/"):
        return
    known = set(operation.query)
    takes_filters = "scenario_id" in known
    for name in request.args:
        if name in known or name.startswith("_") or (takes_filters and Filters.accepts(name)):
            continue
        raise _unknown(name, known)


def _unknown(name: str, known: Collection[str]) -> Problem:
    advice = f"This route takes {', '.join(sorted(known)) or 'none'}."
    if similar := _most_similar(name, known):
        advice = f"Did you mean {similar}? {advice}"
    if not _PLAIN_NAME.fullmatch(name) or services().redactor.text(name) != name:
        return Problem(400, "bad_request", f"A parameter is unknown. {advice}")
    return Problem(400, "bad_request", f"{name}: unknown parameter. {advice}", place=name)


def _most_similar(name: str, known: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name[:40].lower(), known, n=1)), None)

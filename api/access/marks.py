"""Marks that say which roles a route serves. Put one under the route's own decorator."""

from collections.abc import Callable
from typing import TypeVar

from flask import Flask

_View = TypeVar("_View", bound=Callable[..., object])

READ = frozenset({"read"})
WRITE = frozenset({"write"})


def public(view: _View) -> _View:
    """Anyone may call it, so it must show nothing of the logs."""
    return _marked(view, None)


def writes(view: _View) -> _View:
    """It takes runs, and needs a `write` token."""
    return _marked(view, WRITE)


def any_role(view: _View) -> _View:
    """It tells what became of an event, which both roles may ask."""
    return _marked(view, READ | WRITE)


def roles_of(app: Flask, endpoint: str) -> frozenset[str] | None:
    """The roles that may call an endpoint, or None if it is public."""
    if endpoint.endswith(".static"):
        return None
    return getattr(app.view_functions[endpoint], "roles", READ)


def _marked(view: _View, roles: frozenset[str] | None) -> _View:
    vars(view)["roles"] = roles
    return view

"""Whom a route serves. It needs a `read` token, unless one of these decorators is under its own."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from flask import Flask

from agentaudit.shared.store.tokens import READING_ROLES, Role

_View = TypeVar("_View", bound=Callable[..., object])


class Permission(NamedTuple):
    roles: tuple[Role, ...]
    shows_logs: bool = False
    """If so, each call is logged, and is refused unless its token can be checked right now."""


READS = Permission(READING_ROLES, shows_logs=True)


def _requiring(permission: Permission | None) -> Callable[[_View], _View]:
    def mark(view: _View) -> _View:
        vars(view)["permission"] = permission
        return view

    return mark


public = _requiring(None)  # the route must show nothing of the logs
writes = _requiring(Permission(("write",)))
reviews = _requiring(Permission(("review",), shows_logs=True))
any_role = _requiring(Permission((*READING_ROLES, "write")))  # to tell what became of an event
monitors = _requiring(Permission(READING_ROLES))  # for a route that shows only figures


def permission_for(app: Flask, endpoint: str) -> Permission | None:
    """Return what an endpoint requires of its caller, or None if it is public."""
    if endpoint.endswith(".static"):
        return None
    return getattr(app.view_functions[endpoint], "permission", READS)

"""Decorators that say whom a route serves. Put one under the route's own decorator."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from flask import Flask

from agentaudit.shared.store.tokens import READING_ROLES, Role

_View = TypeVar("_View", bound=Callable[..., object])


class Access(NamedTuple):
    roles: tuple[Role, ...]
    shows_logs: bool = False
    """If so, each call is logged, and is refused unless its token can be checked right now."""


READS = Access(READING_ROLES, shows_logs=True)


def public(view: _View) -> _View:
    """Let anyone call the route. It must show nothing of the logs."""
    return _with_access(view, None)


def writes(view: _View) -> _View:
    """Require the `write` role."""
    return _with_access(view, Access(("write",)))


def reviews(view: _View) -> _View:
    """Require the `review` role."""
    return _with_access(view, Access(("review",), shows_logs=True))


def any_role(view: _View) -> _View:
    """Accept every role, for a route that tells what became of an event."""
    return _with_access(view, Access((*READING_ROLES, "write")))


def monitors(view: _View) -> _View:
    """Require a role that reads, for a route that shows only figures."""
    return _with_access(view, Access(READING_ROLES))


def access_to(app: Flask, endpoint: str) -> Access | None:
    """Return what an endpoint requires of its caller, or None if it is public."""
    if endpoint.endswith(".static"):
        return None
    return getattr(app.view_functions[endpoint], "access", READS)


def _with_access(view: _View, access: Access | None) -> _View:
    vars(view)["access"] = access
    return view

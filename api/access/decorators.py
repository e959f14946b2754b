"""Marks that say whom a route serves. Put one under the route's own decorator."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from flask import Flask

from agentaudit.shared.store.tokens import Role

_View = TypeVar("_View", bound=Callable[..., object])


class Access(NamedTuple):
    roles: tuple[Role, ...]
    shows_logs: bool = False
    """If so, each call is logged, and is refused unless its token can be checked right now."""


READS = Access(("read",), shows_logs=True)


def public(view: _View) -> _View:
    """Anyone may call it, so it must show nothing of the logs."""
    return _marked(view, None)


def writes(view: _View) -> _View:
    """It takes runs, and needs a `write` token."""
    return _marked(view, Access(("write",)))


def any_role(view: _View) -> _View:
    """It tells what became of an event, which both roles may ask."""
    return _marked(view, Access(("read", "write")))


def monitors(view: _View) -> _View:
    """It needs a `read` token, and shows only figures."""
    return _marked(view, Access(("read",)))


def access_to(app: Flask, endpoint: str) -> Access | None:
    """What an endpoint asks of its caller, or None if it is public."""
    if endpoint.endswith(".static"):
        return None
    return getattr(app.view_functions[endpoint], "access", READS)


def _marked(view: _View, access: Access | None) -> _View:
    vars(view)["access"] = access
    return view

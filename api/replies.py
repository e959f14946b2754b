"""Replies that several routes give, and the headers that every reply carries."""

from collections.abc import Iterator
from typing import Generic, TypeVar

from flask import Response, request

from agentaudit.shared.values import jsontext

_Model = TypeVar("_Model")

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:;"
    " connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)

_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Cross-Origin-Resource-Policy": "same-origin",
    # With `no-referrer`, browsers would send our own forms with `Origin: null`.
    "Referrer-Policy": "same-origin",
    # An erased log must not live on in a cache. Static files bring their own value.
    "Cache-Control": "no-store",
}


class JsonReply(Response, Generic[_Model]):
    """A reply whose model is in its type, where the type checker and OpenAPI both read it."""

    default_mimetype = "application/json"


def json_reply(value: _Model, status: int = 200) -> JsonReply[_Model]:
    return JsonReply(jsontext.dump_bytes(value), status)


def file_reply(content: str | bytes | Iterator[bytes], name: str, content_type: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(content, headers=headers, content_type=content_type)


def add_headers(response: Response) -> Response:
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    # Behind a proxy only the browser knows our scheme and host for sure.
    path = (response.location or "").removeprefix(request.host_url[:-1])
    if path.startswith("/") and not path.startswith("//"):
        response.location = path
    return response

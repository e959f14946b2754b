"""Request bodies, with one limit before and after decompression."""

import zlib
from typing import TypeVar

from flask import request
from pydantic import BaseModel, ValidationError

from agentaudit.api.access.guard import bearer_token
from agentaudit.api.admission import admit_large_body
from agentaudit.api.context import services
from agentaudit.api.problems import Problem
from agentaudit.shared.errors import InvalidEventError
from agentaudit.shared.system.settings import MIB, Settings
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.parsing import parse_json

_STEP = 1024  # of a compressed body, which may grow a thousandfold
_LARGE_BYTES = 1024 * 1024
_OTLP_BYTES = 64 * MIB  # generous, since an exporter cannot split a batch
_MAX_STREAMS = 10_000
_BYTES_FOR_A_VALUE = 16
_MIN_VALUES = 100_000
_GZIP = 16 + zlib.MAX_WBITS

_Model = TypeVar("_Model", bound=BaseModel)


def body_limit(settings: Settings, path: str) -> int:
    """Return the most bytes that a body may have. The path may still have a proxy's prefix."""
    is_default = "max_body_bytes" not in settings.model_fields_set
    if is_default and path.endswith(("/v1/traces", "/v1/logs")):
        return _OTLP_BYTES
    return settings.max_body_bytes


def read_json() -> Json:
    """Return the body as JSON. As objects, a dense body takes 50 times the memory of its text."""
    # Any site's page can make a browser post a form, but not JSON and not with a token.
    if not (request.is_json or bearer_token()):
        raise Problem(415, "unsupported_type", "Send it as `Content-Type: application/json`.")
    max_values = max(_MIN_VALUES, services().settings.max_body_bytes // _BYTES_FOR_A_VALUE)
    return parse_json(read_body(), max_values)


def read_model(model: type[_Model]) -> _Model:
    try:
        return model.model_validate(read_json())
    except ValidationError as error:
        first = error.errors()[0]
    if first["type"] == "extra_forbidden":  # its name is the sender's text, and may be a secret
        raise InvalidEventError(f"the only fields are {', '.join(model.model_fields)}")
    if not first["loc"]:
        raise InvalidEventError("the body must be a JSON object")
    raise InvalidEventError(first["msg"], str(first["loc"][0]))


def read_body() -> bytes:
    """Return the body, decompressed. Raises a Problem (an HTTPException): 400, 413 or 415."""
    limit = body_limit(services().settings, request.path)
    encoding = request.headers.get("Content-Encoding", "").strip().lower()
    if encoding not in ("", "identity", "gzip", "x-gzip", "deflate"):
        raise Problem(
            415,
            "unsupported_encoding",
            "This Content-Encoding cannot be read. Send gzip, deflate or none.",
            headers={"Accept-Encoding": "gzip, deflate"},
        )
    if (request.content_length or 0) > limit:
        raise _too_large(limit)
    body = _read(limit)
    if encoding in ("", "identity"):
        return body
    return _decompress(body, limit)


def _read(limit: int) -> bytes:
    parts, size = [], 0
    while part := request.stream.read(min(limit + 1 - size, _LARGE_BYTES)):
        parts.append(part)
        size += len(part)
        if size > limit:
            raise _too_large(limit)
        if size > _LARGE_BYTES:
            admit_large_body()
    return b"".join(parts)


def _decompress(packed: bytes, limit: int) -> bytes:
    """Read every stream in the body, since gzip allows several in a row."""
    body = bytearray()
    offset = 0
    for _ in range(_MAX_STREAMS):
        if offset == len(packed):
            return bytes(body)
        stream = zlib.decompressobj(_framing(packed[offset : offset + 2]))
        while not stream.eof:
            # In steps: at a stream's end zlib copies all that it was given and did not use.
            step = packed[offset : offset + _STEP]
            if not step:
                raise _damaged("it ends too soon")
            try:
                body += stream.decompress(step, limit + 1 - len(body))
            except zlib.error:
                raise _damaged("it is damaged, or not compressed") from None
            if len(body) > limit:
                raise _too_large(limit, " after decompression")
            if len(body) > _LARGE_BYTES:
                admit_large_body()
            offset += len(step) - len(stream.unused_data)
    raise Problem(413, "too_large", f"The body has {_MAX_STREAMS} compressed streams or more.")


def _framing(start: bytes) -> int:
    """Return zlib's `wbits` for a stream. Some senders leave zlib's framing off `deflate`."""
    if start == b"\x1f\x8b":
        return _GZIP
    is_zlib = start[0] & 0x0F == 8 and int.from_bytes(start) % 31 == 0
    return zlib.MAX_WBITS if is_zlib else -zlib.MAX_WBITS


def _damaged(cause: str) -> Problem:
    detail = f"The body cannot be decompressed: {cause}. Check its Content-Encoding."
    return Problem(400, "bad_encoding", detail)


def _too_large(limit: int, when: str = "") -> Problem:
    detail = f"The body is over the limit of {limit} bytes{when} (AUDIT_MAX_BODY_BYTES)."
    return Problem(413, "too_large", f"{detail} Send fewer events at a time.")

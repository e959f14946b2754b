"""The two messages that we answer with, in either encoding.

They are written by hand, in a few bytes, so that a server without the `otlp` extra can still
tell a protobuf sender what it lacks.
"""

from agentaudit.shared import jsontext

PROTOBUF = "application/x-protobuf"
JSON = "application/json"

# google.rpc.Code by HTTP status; the rest are INVALID_ARGUMENT.
_RPC_CODES = {401: 16, 403: 7, 404: 5, 405: 12, 413: 8, 429: 8, 500: 13, 503: 14}


def export_response(media_type: str, rejected: int, cause: str) -> bytes:
    """An ExportTraceServiceResponse, which is empty unless spans were rejected."""
    if media_type == PROTOBUF:
        return _bytes(1, _number(1, rejected) + _bytes(2, cause.encode())) if rejected else b""
    partial = {"rejectedSpans": str(rejected), "errorMessage": cause}
    return jsontext.dump_bytes({"partialSuccess": partial} if rejected else {})


def status(media_type: str, http_status: int, message: str) -> bytes:
    """A google.rpc.Status."""
    code = _RPC_CODES.get(http_status, 3)
    if media_type == PROTOBUF:
        return _number(1, code) + _bytes(2, message.encode())
    return jsontext.dump_bytes({"code": code, "message": message})


def _number(field: int, value: int) -> bytes:
    return bytes([field << 3]) + _varint(value)


def _bytes(field: int, value: bytes) -> bytes:
    return bytes([field << 3 | 2]) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)

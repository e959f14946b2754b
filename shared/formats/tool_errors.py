"""Tells whether a tool call failed, however the failure is spelled."""

import re

from agentaudit.shared.formats.values import Aliases, as_text, decoded, display
from agentaudit.shared.jsontext import Json

_ERROR = Aliases("error error_message errorMessage errorText error_msg exception err 错误")
_FAILED = Aliases("is_error isError failed timed_out")
_SUCCEEDED = Aliases("success ok succeeded successful is_success isSuccess")
_STATUS = Aliases("status state outcome")
_EXIT_CODE = Aliases("exit_code exitCode returncode return_code exit_status errcode")
_HTTP_STATUS = Aliases("status_code statusCode http_status status code")
_CAUSE = Aliases("stderr message msg errmsg reason detail errors content")
_NO_ERROR = ("", "none", "null", "false", "0", "ok", "success", "no error", "无")
_ERROR_STATUSES = ("error", "errored", "output-error")
_FAILED_STATUSES = (
    *_ERROR_STATUSES,
    *("failed", "failure", "fail", "timeout", "denied", "output-denied", "retried", "失败"),
)
# A result with other keys is a record, whose status may well be that of a failed payment.
_REPORT_KEYS = _STATUS.keys | _HTTP_STATUS.keys | _CAUSE.keys | _ERROR.keys | {"body", "headers"}
_SIGNS = _ERROR.keys.union(
    _FAILED.keys,
    _SUCCEEDED.keys,
    _STATUS.keys,
    _EXIT_CODE.keys,
    _HTTP_STATUS.keys,
    {"errors", "error_code"},
)
_ERROR_TEXT = re.compile(
    r"""\s*(?:
        [\[<*]{0,2}(?:tool[ _]|tool_use_|api[ ]|http[ ]|mcp[ ])?(?:error|exception|fatal)
            (?:[ ](?:code:?[ ])?-?\d+|[ ]?\([\w ]{1,30}\))?\**(?:[ ]?[:：\]>!]|[ ]-[ ]|\s*\Z)
        | (?-i:[\w.]{0,80}[a-zA-Z](?:Error|Exception))[:(]
        | traceback[ ]\(most[ ]recent
        | (?:an[ ])?(?:unexpected[ ])?error[ ]
            (?:occurred|while|when|executing|invoking|calling|running|fetching|in[ ]call)\b
        | failed(?:[ ]to[ ]|:[ ]?[^\d\s])
        | tool[ ](?:\S{1,80}[ ])?(?:failed|timed[ ]out|was[ ]not[ ]approved)
        | \{'error':[ ](?:['"][^'"]|\{'|True)
        | (?:错误|异常|出错|[\u4e00-\u9fff]{0,6}(?:失败|出错))[:：](?![ ]?\d+(?:[,，个条次]|\Z))
    )""",
    re.IGNORECASE | re.VERBOSE,
)


def call_error(fields: dict[str, Json], result: Json) -> str:
    """Return why a call failed, by its own fields or else by its result. Empty if it did not."""
    if _SIGNS.isdisjoint(fields):
        return result_error(result)
    error = _error_field(fields)
    if not error and type(fields.get("error")) is int and fields["error"]:
        error = str(fields["error"])
    if error:
        return error
    if _is_flagged(fields) or _has_failed_status(fields):
        cause = next(filter(None, _CAUSE.values(fields | {"content": None})), None)
        return display(cause) or result_error(result) or display(result) or _describe(fields)
    return result_error(result)


def result_error(result: Json) -> str:
    """Return the failure that a tool's result reports, or nothing."""
    if isinstance(result, str):
        return result if _ERROR_TEXT.match(result) else ""
    if not isinstance(result, dict) or _SIGNS.isdisjoint(result):
        return ""
    error = _error_field(result)
    if error:
        return error
    if str(result.get("type")).endswith("_result_error"):  # Anthropic's built-in tools
        return display(result.get("error_code")) or "error"
    failed = _is_flagged(result) or _STATUS.label(result).lower() in _ERROR_STATUSES
    if not failed and all(key in _REPORT_KEYS or not value for key, value in result.items()):
        failed = _has_failed_status(result) or bool(result.get("errors"))
    if not failed:
        return ""
    cause = next(filter(None, _CAUSE.values(result)), None)
    return as_text(cause) or display(cause) or _describe(result)


def _error_field(fields: dict[str, Json]) -> str:
    for error in _ERROR.values(fields):
        if isinstance(error, str) and error.strip().lower() not in _NO_ERROR:
            return display(decoded(error))
        if isinstance(error, dict) and error.get("code") in (0, "0"):
            continue
        if error and isinstance(error, dict | list):  # a number may be a margin of error
            return display(error)
    return ""


def _is_flagged(fields: dict[str, Json]) -> bool:
    return (
        fields.get("error") is True
        or _FAILED.first(fields) in ("true", "True")
        or _FAILED.first(fields) is True
        or _SUCCEEDED.first(fields) in ("false", "False")
        or _SUCCEEDED.first(fields) is False
        or bool(_EXIT_CODE.number(fields))
    )


def _has_failed_status(fields: dict[str, Json]) -> bool:
    if _STATUS.label(fields).lower() in _FAILED_STATUSES:
        return True
    return 400 <= (_HTTP_STATUS.number(fields) or 0) < 600


def _describe(fields: dict[str, Json]) -> str:
    code = _EXIT_CODE.label(fields)
    if code:
        return f"exit code {code}"
    return _HTTP_STATUS.label(fields) or _STATUS.label(fields) or "error"

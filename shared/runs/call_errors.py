"""Tells whether a tool call or a reply failed, however the failure is spelled."""

import re

from agentaudit.shared.values.aliases import Aliases, as_number, as_text, decoded, display
from agentaudit.shared.values.jsontext import Json

_ERROR = Aliases("error Error error_message errorMessage errorText error_msg exception err 错误")
_FAILED = Aliases("is_error isError failed timed_out")
_SUCCEEDED = Aliases("success Success ok succeeded successful is_success isSuccess")
_STATUS = Aliases("status Status state outcome")
_EXIT_CODE = Aliases("exit_code exitCode returncode return_code exit_status errcode errCode")
_CODE = Aliases("status_code statusCode http_status status code error_code errorCode")
_OWN_CODE = Aliases("code error_code errorCode")
_CAUSE = Aliases("stderr message Message msg errmsg errMsg reason detail errors content")
_INNER = Aliases("result output content response")
_NO_ERROR = ("", "none", "null", "false", "0", "ok", "success", "no error", "无", "n/a", "nan", "-")
_ERROR_STATUSES = ("error", "err", "errored", "output-error")
_FAILED_STATUSES = (
    *_ERROR_STATUSES,
    *("failed", "failure", "fail", "timeout", "denied", "output-denied", "retried", "失败"),
    *("outcome_failed", "outcome_deadline_exceeded"),  # Gemini's code execution
)
# In a result that holds nothing else, a status may name any kind of failure.
_FAILURE = re.compile(
    r"(?!no[_ -]?(?:error|fail))[a-z_ -]{0,30}"
    r"(?:error|fail(?:ed|ure)?|not[_ -]?found|timed?[_ -]?out)"
    r"|unauthori[sz]ed|forbidden|(?:permission|access)[_ -]denied|rate[_ -]limited"
    r"|(?:invalid|bad)[_ -](?:request|arguments?|input|params?)|失败|错误|超时",
    re.IGNORECASE,
)
_BARE_FAILURES = ("failed", "failure", "timeout", "timed out", "失败", "超时")
# A result with other keys is a record, whose status may well be that of a failed payment.
_REPORT_KEYS = _STATUS.keys.union(
    _CODE.keys,
    _CAUSE.keys,
    _ERROR.keys,
    ("body", "headers", "text", "type", "title", "instance", "path", "timestamp"),
    ("request_id", "requestId", "trace_id", "traceId"),
    ("url", "uri", "endpoint", "method", "elapsed", "elapsed_ms", "duration_ms", "retry_after"),
    ("result", *_SUCCEEDED.keys),
)
_SIGNS = _ERROR.keys.union(
    _FAILED.keys,
    _SUCCEEDED.keys,
    _STATUS.keys,
    _EXIT_CODE.keys,
    _CODE.keys,
    {"errors", "type"},
)
# An API's own codes mean nothing without their message.
_FAILURE_WORDS = re.compile(
    r"error|fail|invalid|denied|unauthori[sz]ed|forbidden|not.found|time(?:d )?out|exceeded"
    r"|失败|错误|异常|无效|不存在|超时",
    re.IGNORECASE,
)
_ERROR_TEXT = re.compile(
    r"""[\s❌⚠\ufe0f]*(?:
        [\[<*]{0,2}(?:tool[ _](?:invoke[ ])?|tool_use_|api[ ]|http[ ]|mcp[ ])?
            (?:error|exception|fatal)
            (?:[ ](?:code:?[ ])?-?\d+|[ ]?\([\w ]{1,30}\))?\**(?:[ ]?[:：\]>!]|[ ]-[ ]|\s*\Z)
        | (?-i:[\w.]{0,80}[a-zA-Z](?:Error|Exception))[:(]
        | traceback[ ]\(most[ ]recent
        | (?:an[ ])?(?:unexpected[ ])?error[ ]
            (?:occurred|while|when|during|executing|invoking|calling|running|fetching|in[ ]call)\b
        | error[ ](?:in|(?!handling|logging|reporting|tracking)[a-z]+ing)[ ][^:\n]{1,80}:
        | (?:unable[ ]to|could[ ]not|couldn't)[ ](?!find|locate|answer)[^?\n]{1,200}\Z
        | (?:(?:command|request|execution|operation|connection|search|query|lookup|call|api)[ ])+
            (?:failed|timed[ ]out|refused)(?:[.:]|[ ](?:with|after)[ ]|\Z)
        | (?:permission|access)[ ]denied(?::|\.?\Z)
        | exit[ ]code:?[ ]-?[1-9]\d*(?:\n|\Z)
        | (?:ba|z)?sh:[ ].{1,200}(?:not[ ]found|denied|no[ ]such[ ]file)
        | (?:http[ ])?[45]\d\d:?[ ](?:bad[ ](?:request|gateway)|unauthorized|forbidden|not[ ]found
            |too[ ]many[ ]requests|(?:internal[ ]server|client|server)[ ]error
            |service[ ]unavailable|gateway[ ]time)
        | \S{1,80}[ ]is[ ]not[ ]a[ ]valid[ ]tool | there[ ]is[ ]not[ ]a[ ]tool[ ]named
        | failed(?:[ ]to[ ]|:[ ]?[^\d\s])
        | tool[ ](?:\S{1,80}[ ])?(?:failed|timed[ ]out|was[ ]not[ ]approved)
        | \{'error':[ ](?:['"][^'"]|\{'|True)
        | \{'(?:success|ok)':[ ]False | \{'status':[ ]'error'
        | [\u4e00-\u9fff]{0,6}(?:调用|请求|查询|执行|连接|操作)
            (?:失败|出错|超时|异常)(?:[，,。！!]|\Z)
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
        is_bare_failure = len(result) < 10 and result.lower().rstrip(".!。") in _BARE_FAILURES
        return result if is_bare_failure or _ERROR_TEXT.match(result) else ""
    if isinstance(result, list) and len(result) == 1:
        result = result[0]
        if not isinstance(result, dict) or not result.keys() <= _REPORT_KEYS:
            return ""  # the one row that a search found
    if not isinstance(result, dict):
        return ""
    return reported_error(result) or _wrapped_error(result)


def _wrapped_error(result: dict[str, Json]) -> str:
    """Look into an envelope that holds nothing else, such as MCP's or Google ADK's."""
    if sum(map(bool, result.values())) != 1:
        return ""
    inner = _INNER.first(result)
    inner = decoded(as_text(inner) or inner)
    if isinstance(inner, dict):
        return reported_error(inner)
    if isinstance(inner, str):
        return result_error(inner)
    return ""


def is_no_error(text: str) -> bool:
    """Return whether a text only fills the place of an error, as `none` or `N/A` does."""
    return text.strip().lower() in _NO_ERROR


def reported_error(result: dict[str, Json]) -> str:
    """Return the failure that an object's own fields report, or nothing."""
    if _SIGNS.isdisjoint(result) and "result" not in result:
        return ""
    error = _error_field(result)
    if error:
        return error
    if str(result.get("type")).endswith("_result_error"):  # Anthropic's built-in tools
        return display(result.get("error_code")) or "error"
    failed = _is_flagged(result) or _STATUS.label(result).lower() in _ERROR_STATUSES
    if not failed and _is_report(result):
        failed = (
            _has_failed_status(result)
            or bool(_FAILURE.fullmatch(_STATUS.label(result)))
            or str(result.get("result")).lower() in (*_BARE_FAILURES, "fail", "error")
            or str(_SUCCEEDED.first(result)).lower() in ("0", "no", "n")
            or _has_failed_code(result)
            or bool(result.get("errors"))
            or result.get("type") == "error"
        )
    if not failed:
        return ""
    cause = next(filter(None, _CAUSE.values(result)), None)
    return as_text(cause) or display(cause) or _describe(result)


def _is_report(result: dict[str, Json]) -> bool:
    """Return whether an object only says how a call went, and holds no data."""
    if result.get("result") and not isinstance(result["result"], str):
        return False
    return all(key in _REPORT_KEYS or not value for key, value in result.items())


def _error_field(fields: dict[str, Json]) -> str:
    for error in _ERROR.values(fields):
        if isinstance(error, str) and not is_no_error(error) and not (as_number(error) or 0) % 1:
            return display(decoded(error))
        if isinstance(error, dict) and (error.get("code") in (0, "0") or not any(error.values())):
            continue
        if error and isinstance(error, dict | list):  # a number may be a margin of error
            return display(error)
    return ""


def _is_flagged(fields: dict[str, Json]) -> bool:
    return (
        fields.get("error") is True
        or str(_FAILED.first(fields)).lower() == "true"
        or 1 in (fields.get("is_error"), fields.get("isError"))
        or str(_SUCCEEDED.first(fields)).lower() == "false"
        or bool(_EXIT_CODE.number(fields))
    )


def _has_failed_status(fields: dict[str, Json]) -> bool:
    if _STATUS.label(fields).lower() in _FAILED_STATUSES:
        return True
    return 400 <= (_CODE.number(fields) or 0) < 600


def _has_failed_code(fields: dict[str, Json]) -> bool:
    code = _OWN_CODE.label(fields)
    if code == "200" or is_no_error(code):
        return False
    cause = _CAUSE.label(fields)
    if is_no_error(cause):
        return False
    return code.startswith("-") or bool(_FAILURE_WORDS.search(f"{code} {cause}"))


def _describe(fields: dict[str, Json]) -> str:
    code = _EXIT_CODE.label(fields)
    if code:
        return f"exit code {code}"
    return _CODE.label(fields) or _STATUS.label(fields) or _INNER.label(fields) or "error"

"""The ways in which people write a status, a duration and a time."""

import re
import unicodedata
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

from agentaudit.shared.jsontext import Json

_STATUSES = {
    "success": "success successful succeeded succeed ok okay done complete completed finished "
    "passed pass true 成功 完成 已完成 正常",
    "failed": "failed fail failure error errored err exception false 失败 失敗 错误 錯誤 异常 出错",
}
_STATUS_BY_SPELLING = {word: name for name, words in _STATUSES.items() for word in words.split()}

_UNITS = {
    "0.000001": "ns 纳秒",
    "0.001": "us μs 微秒",
    "1": "ms msec msecs millis millisecond milliseconds 毫秒",
    "1000": "s sec secs second seconds 秒 秒钟",
    "60000": "m min mins minute minutes 分 分钟",
    "3600000": "h hr hrs hour hours 时 小时",
}
_MILLISECONDS = {word: Decimal(size) for size, words in _UNITS.items() for word in words.split()}
_NUMBERS = (  # a pattern, and its decimal sign
    (re.compile(r"(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?"), "."),
    (re.compile(r"[1-9]\d{0,2}([, '’_]\d{3})+(\.\d+)?"), "."),
    (re.compile(r"(\d+|[1-9]\d{0,2}([. '’]\d{3})+),\d+"), ","),
)
_AMOUNT = re.compile(r"([\d.][\d.,'’_ ]*(?:e[+-]?\d+)?) ?([^\W\d_]*) ?")
_CLOCK = re.compile(r"(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)")
_MAX_SPELLING_LENGTH = 80
_MAX_LATENCY = 2**53  # a double holds every integer up to here

_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {
    spelling: number
    for number, name in enumerate(_MONTHS.split(), 1)
    for spelling in (name, name[:3], name[:4])
}
_TIME = re.compile(
    r"(?:(?<=\d)t)?(?P<before>凌晨|早上|上午|下午|晚上)? ?"
    r"(?<!\d)(?P<hour>\d{1,2})[:时点](?P<minute>\d{1,2})分?"
    r"(?::?(?P<second>\d{1,2})(?:[.,](?P<fraction>\d+))?秒?)? ?(?P<after>[ap]\.?m\.?)?"
    r" ?(?:z|utc|gmt)? ?(?:(?P<sign>[+-])(?P<hours>\d{1,2}):?(?P<minutes>[0-5]\d)?)?"
    r"(?: \(.*\)|\[.*\]| utc$)?"
)
_NAMES_UTC = re.compile(r"\dz|\bz\b|utc|gmt")
_DATE_FILLER = re.compile(
    r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(?:st|nd|rd|th)\b|\bat\b|(?:星期|周).|"
    r"[-/.,:年月日号]"
)
_ISO_FORM = "write it as 2026-12-25T08:00:00Z"


def read_status(status: str, error: str) -> str:
    if not status.strip():
        return "failed" if error.strip() else "success"
    if status in _STATUSES or len(status) > _MAX_SPELLING_LENGTH:
        return status
    return _STATUS_BY_SPELLING.get(_fold(status).rstrip(".。!"), status)


def read_latency(value: Json) -> int | float | None:
    """Milliseconds, or None for what is not a duration."""
    if type(value) is str and len(value) <= _MAX_SPELLING_LENGTH:
        value = _duration(_fold(value))
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if 0 <= value <= _MAX_LATENCY else None


def read_time(value: Json, naive_zone: timezone | None) -> str:
    """ISO 8601 in UTC. A time without a zone is in `naive_zone` (None: this machine's).

    Raises ValueError, with a message that does not quote the value.
    """
    try:
        moment = _moment(value)
        if moment.tzinfo is None:
            moment = moment.replace(tzinfo=naive_zone)
        moment = moment.astimezone(UTC)
    except _AmbiguousDateError:
        raise ValueError(f"the day and the month could be either way round; {_ISO_FORM}") from None
    except (ValueError, OverflowError, OSError):
        raise ValueError(f"not a time that can be read; {_ISO_FORM}") from None
    if not 1900 <= moment.year < 9999:  # so that it can be shown in any zone
        raise ValueError("the year must be from 1900 to 9998")
    return moment.isoformat()


class _AmbiguousDateError(ValueError):
    pass


def _fold(text: str) -> str:
    """Full-width forms, odd spaces and capitals made plain."""
    return " ".join(unicodedata.normalize("NFKC", text).lower().replace("−", "-").split())


def _duration(text: str) -> int | float | None:
    text = _CLOCK.sub(r"\1h\2m\3s", text.removeprefix("pt").removeprefix("+"))
    amounts = _AMOUNT.findall(text)
    if not amounts or _AMOUNT.sub("", text):
        return None
    total = Decimal(0)
    for digits, unit in amounts:
        number = _number(digits.strip())
        size = _MILLISECONDS.get(unit or ("ms" if len(amounts) == 1 else ""))
        if number is None or size is None:
            return None
        total += number * size
    return int(total) if total == int(total) else float(total)


def _number(text: str) -> Decimal | None:
    for pattern, point in _NUMBERS:
        if pattern.fullmatch(text):
            return Decimal(re.sub(rf"[^\de+\-{point}]", "", text).replace(point, "."))
    return None


def _moment(value: Json) -> datetime:
    if type(value) not in (str, int, float) or len(text := str(value)) > _MAX_SPELLING_LENGTH:
        raise ValueError
    if text[4:5] == "-" and text[10:11] == "T" and text[13:14] == ":":
        try:
            return datetime.fromisoformat(text)
        except ValueError:
            pass
    text = _fold(text)
    if compact := re.fullmatch(r"((?:19|20)\d{6})(?:t?(\d{6})|t(\d{4,6}[.,z+-].*))?", text):
        return datetime.fromisoformat(f"{compact[1]}T{compact[2] or compact[3] or '00'}".upper())
    if re.fullmatch(r"\d+(\.\d+)?(e\+?\d\d?)?", text):
        return _since_1970(Decimal(text))
    return _written_out(text)


def _since_1970(count: Decimal) -> datetime:
    """Seconds, or milli-, micro- or nanoseconds: from 1973 to 5138 their ranges do not overlap."""
    if count < 10**8:  # more likely a year or a spreadsheet's day number
        raise ValueError
    for per_second in (1, 10**3, 10**6, 10**9):
        if count < 10**11 * per_second:
            microseconds = int(count * 10**6 / per_second)
            return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=microseconds)
    raise ValueError


def _written_out(text: str) -> datetime:
    clock = _TIME.search(text)
    year, month, day = _date(text.replace(clock[0], " ") if clock else text)
    if not clock:
        return datetime(year, month, day)  # noqa: DTZ001
    hour = int(clock["hour"])
    if (half := clock["before"] or clock["after"]) and hour <= 12:
        hour = hour % 12 + (12 if half[0] in "p下晚" else 0)
    zone = UTC if _NAMES_UTC.search(clock[0]) else None
    if clock["sign"]:
        offset = timedelta(hours=int(clock["hours"]), minutes=int(clock["minutes"] or 0))
        zone = timezone(offset if clock["sign"] == "+" else -offset)
    microsecond = int((clock["fraction"] or "").ljust(6, "0")[:6])
    second = int(clock["second"] or 0)
    return datetime(year, month, day, hour, int(clock["minute"]), second, microsecond, zone)


def _date(text: str) -> tuple[int, int, int]:
    parts = _DATE_FILLER.sub(" ", text).split()
    if names := [part for part in parts if part in _MONTH_NUMBERS]:
        day, year = sorted((part for part in parts if part != names[0]), key=len)
        if len(year) != 4:
            raise ValueError
        return int(year), _MONTH_NUMBERS[names[0]], int(day)
    first, second, third = map(int, parts)
    if len(parts[0]) == 4:
        return first, second, third
    if len(parts[2]) != 4:
        raise ValueError
    if first != second and max(first, second) <= 12:
        raise _AmbiguousDateError
    return third, min(first, second), max(first, second)

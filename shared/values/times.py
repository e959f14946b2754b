"""The one parser of dates, times and durations, for events, tool calls and filters.

It refuses what it would have to guess, such as `01/02/2024` or the zone `CST`.
"""

import re
import unicodedata
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal

MAX_SPELLING_LENGTH = 80

_ISO_DATE = r"\d{4}-\d\d-\d\d|(?:19|20)\d{6}|\d{8}(?!\d)|\d{4}-?w\d\d(?:-?\d)?"
_ISO_TIME = r"\d\d(?::?\d\d(?::?\d\d(?:[.,]\d+)?)?)?(?:z|[+-][\d:.]+)?"
_ISO = re.compile(rf"({_ISO_DATE})(?:[t _]({_ISO_TIME})|(\d{{6}}))?")
_UNIX_TIME = re.compile(r"\d+(\.\d+)?(e\+?\d\d?)?")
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
    r"(?: \(.*\)|\[.*\]| utc$|(?<=[+-]\d{4}) [a-z]{3,5}$)?"
)
_NAMES_UTC = re.compile(r"\dz|\bz\b|utc|gmt")
_DATE_FILLER = re.compile(
    r"\b(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(?:st|nd|rd|th)\b|\bat\b|(?:星期|周).|"
    r"[-/.,:@年月日号]"
)
_ADVICE = "write it as 2026-12-25T08:00:00Z"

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
_MAX_LATENCY = 2**53  # a double holds every integer up to here


class _AmbiguousDateError(ValueError):
    pass


def parse_time(value: object, default_time: time = time.min) -> datetime:
    """Return the time that a text or a number spells, naive if it names no zone.

    A date alone gets `default_time`. Raises ValueError, which never quotes the value.
    """
    try:
        return _parse(value, default_time)
    except _AmbiguousDateError:
        raise ValueError(f"the day and the month could be either way round; {_ADVICE}") from None
    except (ValueError, OverflowError):
        raise ValueError(f"not a time that can be read; {_ADVICE}") from None


def parse_utc_time(value: object, default_zone: tzinfo | None = UTC) -> datetime:
    """Return the time of a run or a step, in UTC. Raises ValueError.

    A time that names no zone is in `default_zone`, where None means this machine's.
    """
    moment = parse_time(value)
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=default_zone)
    with suppress(ValueError, OverflowError, OSError):
        moment = moment.astimezone(UTC)
        if 1900 <= moment.year < 9999:  # so that it can be shown in any zone
            return moment
    raise ValueError("the year must be from 1900 to 9998")


def read_time(value: object) -> datetime | None:
    """Do as `parse_utc_time` does, but return None for what is no time."""
    try:
        return None if value is None else parse_utc_time(value)
    except ValueError:
        return None


def read_latency(value: object) -> int | float | None:
    """Return milliseconds, or None for what is not a duration."""
    if type(value) is str and len(value) <= MAX_SPELLING_LENGTH:
        value = _duration(fold(value))
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if 0 <= value <= _MAX_LATENCY else None


def fold(text: str) -> str:
    """Return `text` in lower case, with full-width forms and odd spaces made plain."""
    return " ".join(unicodedata.normalize("NFKC", text).lower().replace("−", "-").split())


def _parse(value: object, default_time: time) -> datetime:
    if type(value) not in (str, int, float):
        raise ValueError
    text = str(value)
    if len(text) > MAX_SPELLING_LENGTH:
        raise ValueError
    if text[4:5] == "-" and text[10:11] == "T" and text[13:14] == ":":  # nearly every event
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    text = fold(text)
    if iso := _ISO.fullmatch(text):
        with suppress(ValueError):
            return _parse_iso(iso[1], iso[2] or iso[3], default_time)
    if _UNIX_TIME.fullmatch(text) and not iso:
        return _parse_unix_time(Decimal(text))
    return _parse_written(text, default_time)


def _parse_iso(day: str, clock: str | None, default_time: time) -> datetime:
    if clock:
        return datetime.fromisoformat(f"{day}T{clock}".upper())
    return datetime.combine(date.fromisoformat(day.upper()), default_time)


def _parse_unix_time(count: Decimal) -> datetime:
    """Read seconds, or milli-, micro- or nanoseconds. From 1973 to 5138 they cannot be confused."""
    if count < 10**8:  # more likely a year or a spreadsheet's day number
        raise ValueError
    for per_second in (1, 10**3, 10**6, 10**9):
        if count < 10**11 * per_second:
            microseconds = int(count * 10**6 / per_second)
            return datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=microseconds)
    raise ValueError


def _parse_written(text: str, default_time: time) -> datetime:
    clock = _TIME.search(text)
    if not clock:
        return datetime.combine(_parse_date(text), default_time)
    hour = int(clock["hour"])
    half_of_day = clock["before"] or clock["after"]
    if half_of_day and hour <= 12:
        hour %= 12
        if half_of_day[0] in "p下晚":
            hour += 12
    microsecond = int((clock["fraction"] or "").ljust(6, "0")[:6])
    time_of_day = time(hour, int(clock["minute"]), int(clock["second"] or 0), microsecond)
    return datetime.combine(_parse_date(text.replace(clock[0], " ")), time_of_day, _zone(clock))


def _zone(clock: re.Match[str]) -> timezone | None:
    if clock["sign"]:
        offset = timedelta(hours=int(clock["hours"]), minutes=int(clock["minutes"] or 0))
        return timezone(offset if clock["sign"] == "+" else -offset)
    if _NAMES_UTC.search(clock[0]):
        return UTC
    return None


def _parse_date(text: str) -> date:
    parts = _DATE_FILLER.sub(" ", text).split()
    months = [part for part in parts if part in _MONTH_NUMBERS]
    if months:
        day, year = sorted((part for part in parts if part != months[0]), key=len)
        if len(year) != 4:
            raise ValueError
        return date(int(year), _MONTH_NUMBERS[months[0]], int(day))
    first, second, third = map(int, parts)
    if len(parts[0]) == 4:
        return date(first, second, third)
    if len(parts[2]) != 4:
        raise ValueError
    if first != second and max(first, second) <= 12:
        raise _AmbiguousDateError
    return date(third, min(first, second), max(first, second))


def _duration(text: str) -> int | float | None:
    text = _CLOCK.sub(r"\1h\2m\3s", text.removeprefix("pt").removeprefix("+"))
    amounts = _AMOUNT.findall(text)
    if not amounts or _AMOUNT.sub("", text):
        return None
    if len(amounts) == 1 and not amounts[0][1]:
        amounts = [(amounts[0][0], "ms")]
    total = Decimal(0)
    for digits, unit in amounts:
        number = _number(digits.strip())
        size = _MILLISECONDS.get(unit)
        if number is None or size is None:
            return None
        total += number * size
    return int(total) if total == int(total) else float(total)


def _number(text: str) -> Decimal | None:
    for pattern, point in _NUMBERS:
        if pattern.fullmatch(text):
            return Decimal(re.sub(rf"[^\de+\-{point}]", "", text).replace(point, "."))
    return None

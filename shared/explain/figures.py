"""Finds numbers, dates, times and ids, and gives every spelling of one value the same key.

A key starts with its kind: `#` number, `@` date or time, `=` id, `*` the last digits of an id.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Literal

from agentaudit.shared.explain import numerals
from agentaudit.shared.explain.lexicon import CURRENCIES, MONEY, WEEKDAYS, any_of


@dataclass(slots=True)
class Figure:
    start: int
    end: int
    sort: Literal["number", "year", "date", "time", "id"]
    needs: tuple[str, ...]  # in an answer: any one of these keys is its source
    offers: tuple[str, ...]  # in a source: all that it vouches for
    value: float = 0  # of a number; hours for a time, and days for a date
    unit: str = ""  # a currency, or "%"
    step: float = 0  # a number may be a source's, rounded to this
    strict: bool = True  # False for "two" and "一个", which are words as much as figures

    def is_among(self, keys: Set[str]) -> bool:
        """Say whether the keys give this value. Words that it implies, such as "price", do not."""
        return any(key in keys and not key.isalpha() for key in self.offers)


_MONTH_NAMES = (
    "January February March April May June July August September October November December"
)
_MONTHS = {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(" "), 1)
    for spelling in (name, name[:3], name.upper(), name[:3].upper())
} | {"Sept": 9}
_MONTHS |= {name.lower(): n for name, n in _MONTHS.items() if len(name) > 3 or name == "May"}
WORDS = frozenset({*map(str.lower, _MONTHS), *numerals.WORDS, "noon", "midnight"})
"""English text with no digit holds a figure only if it has one of these."""

_MONTH = rf"(?:{any_of(_MONTHS)})(?![A-Za-z])"
_DAY = r"(?:3[01]|[12]\d|0?[1-9])(?!\d)"
_MM = r"(?:1[0-2]|0?[1-9])(?!\d)"
_TH = "(?:st|nd|rd|th)"
_HALF_DAY = r"(?i:[ap]\.?m)(?![A-Za-z])"
_ZH_HALF_DAY = "(?:上午|早上|凌晨|中午|下午|傍晚|晚上)"
_ZH_SMALL = r"(?:\d{1,2}|[一二两三四五六七八九十]{1,3})"
_START = "(?<![A-Za-z0-9])"
_DIGITS = re.compile(r"\d+")
_CURRENCY = any_of(CURRENCIES)
_UNIT_AFTER = re.compile(rf" ?({_CURRENCY})s?(?![a-z])")
# What may stand before a number. It is matched at the number, on the text reversed.
_BACKWARDS = re.compile(
    rf"(?P<minus>[-−](?![a-z\d%)])| ?(?:负|下零|sunim))?"
    rf"(?: ?(?P<unit>{any_of(name[::-1] for name in CURRENCIES)})"
    r"(?![a-z])(?P<minus_too>[-−](?![a-z\d%)]))?)?"
    r"(?:\W{0,2}(?P<hedge>tuoba|dnuora|ylhguor|yletamixorppa|ylraen|tsomla|revo|naht|约|近|过超|逾|~)"
    r"|(?P<tail>\W{0,3}(?:(?:ni|htiw) (?:gni|s)dne|stigid|[为是]?(?:号尾|位四[后末])))"
    r"|[- ](?P<name>[a-z]{1,12})(?![a-z]))?"
)
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF10, 0xFF5B) if chr(code).isalnum()}
_HAS_FULL_WIDTH = re.compile("[０-９Ａ-Ｚａ-ｚ]")
_SEASON = re.compile(r"[12]\d{3}[-–/]")
_JARGON = re.compile(r"[a-z]{1,8}\d{1,2}[a-z]?|[A-Z]+(?:v\d|\ds)")  # h1, e2e and IPv6 are words
_EPOCH = re.compile(r"1\d{9}(?:\d{3})?")

Found = re.Match[str]


def _year(match: Found, group: str) -> Figure:
    year = numerals.chinese(match[group])
    return Figure(*match.span(group), "year", (f"#{year}",), (f"#{year}",), float(year))


def _day(span: tuple[int, int], month: int, day: int) -> Figure:
    key = f"@{month}-{day}"
    days = date(2024, min(max(month, 1), 12), 1).toordinal() + day
    return Figure(*span, "date", (key,), (key, f"@{month}-", f"@-{day}"), days)


def _iso_date(match: Found) -> Iterator[Figure]:
    yield _year(match, "iy")
    year, month, day = int(match["iy"]), int(match["im"]), int(match["id"])
    figure = _day((match.end("iy"), match.end("id")), month, day)
    figure.offers += (WEEKDAYS[(date(year, month, 1).weekday() + day - 1) % 7],)
    yield figure


def _slashed_date(match: Found) -> Iterator[Figure]:
    first, second = int(match["sa"]), int(match["sb"])
    span = match.start(), match.start("sy")
    one, other = _day(span, first, second), _day(span, second, first)  # either may be the month
    yield Figure(*span, "date", one.needs + other.needs, one.offers + other.offers)
    yield _year(match, "sy")


def _named_date(match: Found) -> Iterator[Figure]:
    month = _MONTHS[match["m1"] or match["m2"]]
    yield _day(match.span(), month, int(match["d1"] or match["d2"]))


def _month(match: Found) -> Iterator[Figure]:
    if match[0][0].isupper() and (match[0] != "May" or match.start()):
        keys = (f"@{_MONTHS[match[0]]}-",)
        yield Figure(*match.span(), "date", keys, keys, strict=False)


def _chinese_date(match: Found) -> Iterator[Figure]:
    month = int(numerals.chinese(match["zm"]))
    if match["zd"]:
        yield _day(match.span(), month, int(numerals.chinese(match["zd"])))
    else:
        yield Figure(*match.span(), "date", (f"@{month}-",), (f"@{month}-", f"#{month}"))


def _chinese_year(match: Found) -> Iterator[Figure]:
    yield _year(match, "chinese_year")


def _time(match: Found) -> Iterator[Figure]:
    keys, hours = _read_time(match[0].lower())
    strict = match[0] not in ("noon", "midnight")
    yield Figure(*match.span(), "time", keys, keys, hours, strict=strict)


@lru_cache(maxsize=2000)
def _read_time(text: str) -> tuple[tuple[str, ...], float]:
    text = text.replace("noon", "12pm").replace("midnight", "12am")
    numbers = [int(numerals.chinese(number)) for number in re.findall(_ZH_SMALL, text)]
    hour, minute = numbers[0], numbers[1] if len(numbers) > 1 else 30 * ("半" in text)
    if re.search("p|中午|下午|晚", text):
        hours = [hour if hour == 11 and "中午" in text else hour % 12 + 12]
    elif re.search("a|上午|早上|凌晨", text):
        hours = [hour % 12]
    elif text[0] == "0" or hour > 12 or len(numbers) > 2 or text.endswith(":0"):
        hours = [hour % 24]
    else:
        hours = [hour, (hour + 12) % 24]
    keys = tuple(f"@{hour}:{minute}" for hour in hours)
    if not minute and text[0].isdigit() and ":" not in text and len(hours) > 1:
        keys += (f"#{hour}",)  # 3点 is also "three points"
    return keys, hours[0] + minute / 60


def _masked(match: Found) -> Iterator[Figure]:
    keys = (f"*{match[0][-4:]}",)
    yield Figure(*match.span(), "id", keys, keys)


def _id(match: Found) -> Iterator[Figure]:
    text = match[0].lower()
    pieces = re.split("[-_]", text)
    offers = ["=" + "".join(pieces), f"*{text[-4:]}"]
    if len(pieces) > 1:
        offers += [f"={piece}" for piece in pieces] + [f"#{run}" for run in _DIGITS.findall(text)]
    strict = not _JARGON.fullmatch(match[0])
    yield Figure(*match.span(), "id", (offers[0],), tuple(offers), strict=strict)


def _number(match: Found) -> Iterator[Figure]:
    text, (start, end) = match.string, match.span()
    digits, scale = match["digits"].replace(",", ""), numerals.scale(match["scale"])
    before = _BACKWARDS.match(text[max(start - 20, 0) : start].lower()[::-1])
    assert before is not None
    if before["tail"] and len(digits) == 4:
        yield Figure(start, end, "id", (f"*{digits}", f"#{digits}"), (f"*{digits}",))
        return
    exact, key, also_offered = _read_digits(digits, scale)
    needs = [key]
    after = _UNIT_AFTER.match(text[end : end + 10].lower())
    unit = CURRENCIES.get((before["unit"] or "")[::-1] or (after[1] if after else ""), "")
    if match["percent"]:
        unit = "%"
        needs.append(_key(exact / 100))
    if match["ordinal"] or (len(digits) < 3 and text[start - 1 : start] in ("-", "–")):  # May 3-9
        needs.append(f"@-{digits}")
    if len(digits) == 2 and _SEASON.fullmatch(text, start - 5, start):  # 2023–24
        needs.append(f"#{text[start - 5 : start - 3]}{digits}")
    if before["name"] and not text[start - before.end() : start].islower():
        needs.append(f"={before['name'][::-1]}{digits}")  # "GTA 6" is also written "GTA6"
    offers = [key for key in needs if key[0] != "@"]
    if unit and unit != "%":
        offers.append(MONEY)
    offers += also_offered
    value = -float(exact) if before["minus"] or before["minus_too"] else float(exact)
    step = scale / 10 ** len(digits.partition(".")[2])
    if before["hedge"] or text[end : end + 1] in ("多", "余"):
        step = max(step, min(10 ** (len(digits) - len(digits.rstrip("0"))) * scale, abs(value) / 5))
    elif step == 1 and abs(value) < 10:
        step = 0
    if len(match[0]) == 4 and 1900 <= value < 2100 and not unit:
        yield Figure(start, end, "year", tuple(needs), tuple(offers), value)
    else:
        yield Figure(start, end, "number", tuple(needs), tuple(offers), value, unit, step)


@lru_cache(maxsize=2000)
def _read_digits(digits: str, scale: int) -> tuple[Decimal, str, list[str]]:
    """Return a number, its key, and the other keys that it offers."""
    exact = Decimal(digits) * scale
    key = _key(exact) if len(digits) < 25 else f"#{digits}"
    return exact, key, list(_also_offered(digits, scale))


def _also_offered(digits: str, scale: int) -> Iterator[str]:
    if scale > 1:  # "3 to 5 million" scales both ends
        yield _key(Decimal(digits))
    if len(digits) > 4:
        yield f"*{digits[-4:]}"
    if _EPOCH.fullmatch(digits):  # its zone is unknown, so the day may be either of two
        for hours in (0, -8, 9):
            moment = datetime.fromtimestamp(int(digits[:10]) + hours * 3600, UTC)
            yield from _day((0, 0), moment.month, moment.day).offers
            yield from (f"#{moment.year}", WEEKDAYS[moment.weekday()])
        yield f"@{int(digits[:10]) // 3600 % 24}:{moment.minute}"


def _spelled(match: Found) -> Iterator[Figure]:
    text = match[0].lower()
    value = numerals.english(text) if text.isascii() else numerals.chinese(text.split("之")[-1])
    # "One day" and "过两天" are figures of speech.
    least = 3 if match.string.startswith(("天", " day"), match.end()) else 2
    counted = value >= least and bool(numerals.UNIT.match(match.string, match.end()))
    strict = text.startswith("百分之") or counted or (text.isascii() and value > 12)
    keys, step = (_key(value),), float(value) / 10 * (value >= 100 and value % 100 == 0)
    yield Figure(*match.span(), "number", keys, keys, float(value), "", step, strict)


def _key(value: Decimal) -> str:
    return f"#{value.normalize():f}"


_PIECE = "[A-Za-z0-9]{1,64}"
# The first rule that matches at a position wins.
_RULES: dict[str, tuple[str, Callable[[Found], Iterator[Figure]]]] = {
    "iso": (rf"(?P<iy>[12]\d{{3}})(?P<sep>[-/.])(?P<im>{_MM})(?P=sep)(?P<id>{_DAY})T?", _iso_date),
    "slashed": (rf"(?P<sa>{_DAY})[-/.](?P<sb>{_DAY})[-/.](?P<sy>[12]\d{{3}})(?!\d)", _slashed_date),
    "named": (
        rf"{_START}(?:(?P<m1>{_MONTH})\.? (?P<d1>{_DAY})(?![.,:]\d){_TH}?"
        rf"|(?P<d2>{_DAY}){_TH}? (?:of )?(?P<m2>{_MONTH})(?! {_DAY})(?<! may))",
        _named_date,
    ),
    "month": (rf"{_START}{_MONTH}", _month),
    "chinese_date": (rf"(?P<zm>{_ZH_SMALL}) ?月(?: ?(?P<zd>{_ZH_SMALL}) ?[日号])?", _chinese_date),
    "chinese_year": ("[一二][〇零一二三四五六七八九]{3}(?=年)", _chinese_year),
    "time": (
        rf"(?:{_ZH_HALF_DAY} ?)?[012]?\d:(?:[0-5]\d(?::[0-5]\d(?:\.\d{{1,9}})?)?|0)(?!\d)"
        rf"(?: ?{_HALF_DAY})?|[01]?\d(?:\.[0-5]\d)? ?{_HALF_DAY}|{_START}(?:noon|midnight)\b"
        rf"|[01]?\d(?= ?(?:[-–]|to|or) ?[\d:]{{1,5}} ?{_HALF_DAY})"
        rf"|(?:{_ZH_HALF_DAY} ?{_ZH_SMALL} ?[点时]|[012]?\d ?点)(?:半| ?{_ZH_SMALL} ?分)?",
        _time,
    ),
    "masked": (r"\d{0,6}\*{3,12}\d{4}(?!\d)", _masked),
    "identifier": (
        rf"{_START}(?:[A-Za-z0-9._+-]{{1,64}}@[A-Za-z0-9-]{{1,64}}(?:\.[A-Za-z]{{2,20}}){{1,3}}"
        r"|(?:[A-Za-z]{1,20}_|[A-Z]{1,8}-|[a-z]-){0,4}(?:[A-Za-z]{1,20}|(?<=[A-Za-z][-_]))"
        rf"\d[A-Za-z0-9]{{0,64}}(?:[-_](?=[A-Za-z]{{0,20}}\d){_PIECE}){{0,6}}"
        r"|\d{1,20}(?!x\d)(?:[A-Za-z]{1,20}\d[A-Za-z0-9]{0,64}|[A-Z]{4,20}))",
        _id,
    ),
    "number": (
        r"(?P<digits>(?:\d{1,3}(?:,\d{3}){1,8}(?!\d)|\d{1,64})(?:\.\d{1,20})?)"
        rf"(?: ?(?P<scale>{numerals.SCALE})|(?P<percent> ?(?:[%％]|per ?cent))"
        rf"|(?P<ordinal>{_TH}\b|(?=[日号])))?",
        _number,
    ),
    "spelled": (rf"{_START}(?ai:{numerals.ENGLISH})|(?:百分之)?{numerals.CHINESE}", _spelled),
}
_FIGURE = re.compile("|".join(f"(?P<{name}>{pattern})" for name, (pattern, _) in _RULES.items()))
# The rules are too slow to try at every word, so they are tried only near one of these.
_SIGN = re.compile(
    r"[\d@]+|\*\*\*|[一二两三四五六七八九十](?![般些样起定直切致旦方])|百分之|[上中下]午|[早晚]上|凌晨|傍晚"
)
_ASCII_SIGN = re.compile(r"[0-9@*](?:(?<!\*)[0-9@]*|\*\*)")  # the same, and quicker
_OPENING = re.compile(rf"{_SIGN.pattern}|{_START}[A-Za-z]")


def find_figures(text: str, words: Iterable[str]) -> list[Figure]:
    """Return the figures of a text. `words` are those of `WORDS` that it holds."""
    if not text.isascii() and _HAS_FULL_WIDTH.search(text):
        text = text.translate(_FULL_WIDTH)
    signs = [sign.start() for sign in (_ASCII_SIGN if text.isascii() else _SIGN).finditer(text)]
    for word in words:
        signs += [found.start() for found in re.finditer(word, text.lower())]
    figures: list[Figure] = []
    position = 0
    for sign in sorted(signs):
        position = max(position, text.rfind(" ", position, sign) + 1)
        while position <= sign and (opening := _OPENING.search(text, position)):
            position = opening.start() + 1
            if match := _FIGURE.match(text, opening.start()):
                figures += _RULES[match.lastgroup or ""][1](match)
                position = match.end()
    return figures

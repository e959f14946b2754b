"""Finds numbers, dates, times and ids, and gives every spelling of one value the same key.

A key starts with its kind: `#` number, `~` rounded number, `@` date or time, `=` id.
"""

import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import NamedTuple

from agentaudit.shared.explain import numerals
from agentaudit.shared.explain.lexicon import any_of


class Figure(NamedTuple):
    start: int
    end: int
    needs: tuple[str, ...]  # in an answer: any one of these keys is its source
    offers: tuple[str, ...]  # in a source: all that it vouches for
    strict: bool = True  # False for "two" and "一个", which are words as much as figures


_MONTH_NAMES = (
    "January February March April May June July August September October November December"
)
_MONTHS = {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(" "), 1)
    for spelling in (name, name[:3], name.upper(), name[:3].upper())
} | {"Sept": 9}
_MONTHS |= {name.lower(): n for name, n in _MONTHS.items() if len(name) > 3 or name == "May"}
_MONTH = rf"(?:{any_of(_MONTHS)})(?![A-Za-z])"
_DAY = r"(?:3[01]|[12]\d|0?[1-9])(?!\d)"
_MM = r"(?:1[0-2]|0?[1-9])(?!\d)"
_TH = "(?:st|nd|rd|th)"
_HALF_DAY = r"(?i:[ap]\.?m)(?![A-Za-z])"
_ZH_HALF_DAY = "(?:上午|早上|凌晨|中午|下午|傍晚|晚上)"
_ZH_SMALL = r"(?:\d{1,2}|[一二两三四五六七八九十]{1,3})"
_START = "(?<![A-Za-z0-9])"
_DIGITS = re.compile(r"\d+")
_HEDGE = re.compile(
    r"(?i:about|around|roughly|approximately|nearly|almost|over|than|约|近|超过|逾|~)\W{0,2}$"
)
_NAME_BEFORE = re.compile(r"(?<![A-Za-z])([A-Za-z]+(?=-)|[A-Za-z]*[A-Z][A-Za-z]*)[- ]$")
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF10, 0xFF5B) if chr(code).isalnum()}

Match = re.Match[str]


def _year(match: Match, group: str) -> Figure:
    keys = (f"#{numerals.chinese(match[group])}",)
    return Figure(*match.span(group), keys, keys)


def _day(span: tuple[int, int], month: object, day: object) -> Figure:
    key = f"@{month}-{day}"
    return Figure(*span, (key,), (key, f"@{month}-", f"@-{day}"))


def _iso_date(match: Match) -> Iterator[Figure]:
    yield _year(match, "iy")
    yield _day((match.end("iy"), match.end()), int(match["im"]), int(match["id"]))


def _slashed_date(match: Match) -> Iterator[Figure]:
    first, second = int(match["sa"]), int(match["sb"])
    span = match.start(), match.start("sy")
    one, other = _day(span, first, second), _day(span, second, first)  # either may be the month
    yield Figure(*span, one.needs + other.needs, one.offers + other.offers)
    yield _year(match, "sy")


def _named_date(match: Match) -> Iterator[Figure]:
    month = _MONTHS[match["m1"] or match["m2"]]
    yield _day(match.span(), month, int(match["d1"] or match["d2"]))


def _month(match: Match) -> Iterator[Figure]:
    if match[0][0].isupper() and (match[0] != "May" or match.start()):
        keys = (f"@{_MONTHS[match[0]]}-",)
        yield Figure(*match.span(), keys, keys, strict=False)


def _chinese_date(match: Match) -> Iterator[Figure]:
    month = numerals.chinese(match["zm"])
    if match["zd"]:
        yield _day(match.span(), month, numerals.chinese(match["zd"]))
    else:
        yield Figure(*match.span(), (f"@{month}-",), (f"@{month}-", f"#{month}"))


def _chinese_year(match: Match) -> Iterator[Figure]:
    yield _year(match, "chinese_year")


def _time(match: Match) -> Iterator[Figure]:
    text = match[0].lower()
    numbers = [int(numerals.chinese(number)) for number in re.findall(_ZH_SMALL, text)]
    hour, minute = numbers[0], numbers[1] if len(numbers) > 1 else 30 * ("半" in text)
    if re.search("p|中午|下午|晚", text):
        hours = [hour if hour == 11 and "中午" in text else hour % 12 + 12]
    elif re.search("a|上午|早上|凌晨", text):
        hours = [hour % 12]
    elif text[0] == "0" or hour > 12 or len(numbers) > 2:
        hours = [hour]
    else:
        hours = [hour, (hour + 12) % 24]
    keys = tuple(f"@{hour}:{minute}" for hour in hours)
    yield Figure(*match.span(), keys, keys)


def _id(match: Match) -> Iterator[Figure]:
    text = match[0].lower()
    key = "=" + re.sub("[-_]", "", text)
    pieces = re.split("[-_]", text)
    parts = [f"={piece}" for piece in pieces] + [f"#{run}" for run in _DIGITS.findall(text)]
    yield Figure(*match.span(), (key,), (key, *parts) if len(pieces) > 1 else (key,))


def _number(match: Match) -> Iterator[Figure]:
    digits = match["digits"].replace(",", "")
    value = Decimal(digits) * numerals.scale(match["scale"] or "")
    needs = [_key("#", value) if len(digits) < 25 else f"#{digits}"]
    if match["percent"]:
        needs.append(_key("#", value / 100))
    offers = [*needs, *_rounded(value)]
    if match["scale"]:  # "3 to 5 million" scales both ends
        offers.append(_key("#", Decimal(digits)))
    if match["ordinal"]:
        needs.append(f"@-{digits}")
    before = match.string[max(0, match.start() - 16) : match.start()]
    after = match.string[match.end() : match.end() + 2]
    if match["scale"] or "." in digits or after[:1] in ("多", "余") or _HEDGE.search(before):
        needs.append(_key("~", value))
    if len(digits) == 2 and re.search(r"\b\d{4}[-–/]$", before):  # the season 2023–24
        needs.append(year := f"#{before[-5:-3]}{digits}")
        offers.append(year)
    if name := _NAME_BEFORE.search(before):  # "GTA 6" is also written "GTA6"
        needs.append(joined := f"={name[1].lower()}{digits}")
        offers.append(joined)
    yield Figure(*match.span(), tuple(needs), tuple(offers))


def _rounded(value: Decimal) -> Iterator[str]:
    if 100 <= value < 10**20 or (value < 100 and value % 1):
        for places in (2, 3, 4):
            unit = Decimal(10) ** (value.adjusted() + 1 - places)
            yield _key("~", (value + unit / 2) // unit * unit)
            yield _key("~", value // unit * unit)


def _spelled(match: Match) -> Iterator[Figure]:
    text = match[0].lower()
    value = numerals.english(text) if text.isascii() else numerals.chinese(text.split("之")[-1])
    keys = (_key("#", value),)
    after = match.string[match.end() : match.end() + 8]
    counted = value > 2 and bool(numerals.UNIT.match(after))
    strict = text.startswith("百分之") or counted or (text.isascii() and value > 12)
    yield Figure(*match.span(), (*keys, _key("~", value)), keys, strict)


def _key(kind: str, value: Decimal) -> str:
    return f"{kind}{value.normalize():f}"


_PIECE = "[A-Za-z0-9]{1,64}"
# The first rule that matches at a position wins.
_RULES: dict[str, tuple[str, Callable[[Match], Iterator[Figure]]]] = {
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
        rf"(?:{_ZH_HALF_DAY} ?)?[012]?\d:[0-5]\d(?::[0-5]\d(?:\.\d{{1,9}})?)?(?!\d)"
        rf"(?: ?{_HALF_DAY})?"
        rf"|[01]?\d ?{_HALF_DAY}|{_ZH_HALF_DAY} ?{_ZH_SMALL} ?[点时](?:半| ?{_ZH_SMALL} ?分)?",
        _time,
    ),
    "identifier": (
        rf"{_START}(?:[A-Za-z0-9._+-]{{1,64}}@[A-Za-z0-9-]{{1,64}}(?:\.[A-Za-z]{{2,20}}){{1,3}}"
        rf"|(?:[A-Za-z]{{1,20}}_|[A-Z]{{1,8}}-){{0,4}}(?:[A-Za-z]{{1,20}}|(?<=[A-Za-z][-_]))\d[A-Za-z0-9]{{0,64}}"
        rf"(?:[-_](?=[A-Za-z]{{0,20}}\d){_PIECE}){{0,6}}"
        rf"|\d{{1,20}}(?:[A-Za-z]{{1,20}}\d[A-Za-z0-9]{{0,64}}|[A-Z]{{4,20}}))",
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
_FIGURE = re.compile(
    rf"(?=\d|{_START}[A-Za-z]|[〇零一二两三四五六七八九十百上早凌中下傍晚])(?:"
    + "|".join(f"(?P<{name}>{pattern})" for name, (pattern, _) in _RULES.items())
    + ")"
)


def find_figures(text: str) -> Iterator[Figure]:
    for match in _FIGURE.finditer(text if text.isascii() else text.translate(_FULL_WIDTH)):
        yield from _RULES[match.lastgroup or ""][1](match)

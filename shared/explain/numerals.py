"""Numbers that are spelled out, in English and Chinese."""

import re
from decimal import Decimal

from agentaudit.shared.explain.lexicon import any_of


def _counted(words: str, first: int, step: int = 1) -> dict[str, int]:
    return {word: first + step * place for place, word in enumerate(words.split())}


_SMALL = (
    _counted("zero one two three four five six seven eight nine ten eleven twelve thirteen", 0)
    | _counted("fourteen fifteen sixteen seventeen eighteen nineteen", 14)
    | _counted("first second third fourth fifth sixth seventh eighth ninth tenth eleventh", 1)
)
_TENS = _counted("twenty thirty forty fifty sixty seventy eighty ninety", 20, 10)
_LARGE = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_ABBREVIATED = {"k": 10**3, "bn": 10**9}
_CHINESE_DIGITS = _counted("零 一 二 三 四 五 六 七 八 九", 0) | {"〇": 0, "两": 2}
_CHINESE_LARGE = {"十": 10, "百": 100, "千": 10**3, "万": 10**4, "亿": 10**8}

WORDS = (*_SMALL, *_TENS)

_END = "(?![a-z])"
_BELOW_100 = rf"(?:(?:{any_of(_TENS)})(?:[- ](?:{any_of(_SMALL)}){_END})?|{any_of(_SMALL)}){_END}"
ENGLISH = rf"{_BELOW_100}(?: (?:{any_of(_LARGE)}){_END}(?: (?:and )?{_BELOW_100})?){{0,4}}"
CHINESE = "[一二两三四五六七八九十][零一二两三四五六七八九十百千万亿]{0,15}"
SCALE = (
    rf"(?:{any_of(_LARGE | _ABBREVIATED)})(?![A-Za-z])"
    "|[多余]?(?:[百千]?万亿?|[百千]?亿|千(?![克米瓦卡]))"
)
# After one of these, a spelled number is a measurement and not a turn of phrase.
UNIT = re.compile(
    r"[天元岁周晚]|年(?![代级])|小时|分钟|个(?:月|星期|工作日)"
    r"|[ -](?:minute|hour|day|night|week|month|year|dollar|percent)"
)


def scale(text: str | None) -> int:
    if not text:
        return 1
    product = (_LARGE | _ABBREVIATED).get(text, 1)
    for character in text:
        product *= _CHINESE_LARGE.get(character, 1)
    return product


def english(text: str) -> Decimal:
    total = group = 0
    for word in re.split("[- ]", text):
        if word == "hundred":
            group *= 100
        elif word in _LARGE:
            total, group = total + group * _LARGE[word], 0
        else:
            group += _SMALL.get(word) or _TENS.get(word, 0)
    return Decimal(total + group)


def chinese(text: str) -> Decimal:
    """Reads 三百零五, 一万五 and 二〇二四, and plain digits too."""
    if text.isdecimal():
        return Decimal(text)
    total = digits = 0
    for character in text:
        if character in _CHINESE_DIGITS:
            digits = digits * 10 + _CHINESE_DIGITS[character]
        elif (unit := _CHINESE_LARGE[character]) >= 10**4:
            below = total % unit
            total, digits = total - below + (below + digits) * unit, 0
        else:
            total, digits = total + (digits or 1) * unit, 0
    if len(text) > 2 and text[-2] in _CHINESE_LARGE:  # the last unit is left unsaid
        digits *= _CHINESE_LARGE[text[-2]] // 10
    return Decimal(total + digits)

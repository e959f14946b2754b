"""Finds an e-mail address, a URL, an account or a phone number in a text, and only whole."""

import re
from functools import lru_cache

EMAIL = re.compile(r"[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+", re.ASCII)
URL = re.compile(r"(?:(?:https?|s?ftp|wss?)://|www\.)[^\s\"'<>`\\|，。；）]+", re.IGNORECASE)
NUMBER = re.compile(
    r"(?!\d{4}-\d\d-\d\d)(?:\+|[A-Z]{2}(?=\d\d))?\(?\d(?:[ ().-]{0,2}[\dA-Z]){6,32}"
)
"""A phone number, or an account such as "GB29 NWBK 6016 1331 9268 19"."""

_SEPARATORS = "[ ().-]{0,2}"
_NATIONAL_DIGITS = 10


@lru_cache(maxsize=256)
def address_pattern(address: str) -> re.Pattern[str]:
    """Return a pattern for text in lower case. "a@b.com" is not in "a@b.com.cn" or "x.a@b.com"."""
    wanted = address.lower()
    if URL.fullmatch(address):
        body = re.escape(re.sub(r"^(?:\w+://)?(?:www\.)?", "", wanted).rstrip("/"))
        pattern = rf"(?<![\w@./-])(?:\w+://)?(?:www\.)?{body}(?!/?[\w%=&@-]|/?[.:]\w)/?"
    elif NUMBER.fullmatch(address):
        digits = re.sub(r"\W", "", wanted)
        code = digits[:-_NATIONAL_DIGITS] if wanted[0] == "+" else ""  # it may be left out
        code = "86" if code.startswith("86") else code
        first = rf"\+?{_SEPARATORS.join(code)}" if code else r"\+\d{1,3}|(?:1|86)(?=[ -])"
        body = _SEPARATORS.join(digits.removeprefix(code))
        body = rf"(?:(?:{first}){_SEPARATORS}|[(+])?{body}"
        pattern = rf"(?<![a-z\d])(?<!\d-)(?<!\b\d{{4}} ){body}(?![a-z\d]|-\d| \d{{4}}\b)"
    else:
        body = r"[\s,]+".join(map(re.escape, re.split(r"[\s,]+", wanted)))
        pattern = rf"(?<![\w+-])(?<!\w\.){body}(?![\w@-]|\.\w)"
    return re.compile(pattern, re.ASCII)


@lru_cache(maxsize=256)
def _clue(address: str) -> str:
    """Return what every spelling of an address holds."""
    if NUMBER.fullmatch(address):
        return address[-2:].lower().lstrip(" ().-")
    core = re.sub(r"^(?:\w+://)?(?:www\.)?", "", address.lower()).rstrip("/")
    return max(re.split(r"[\s,]+", core), key=len)


def find_address(address: str, text: str) -> tuple[int, int] | None:
    """Return where a text first has an address."""
    lowered = text.replace("İ", "i").lower()  # no other letter changes its length
    if _clue(address) not in lowered:  # a pattern is slow to make
        return None
    found = address_pattern(address).search(re.sub(r"\\[nrt]", "  ", lowered))
    return found.span() if found else None

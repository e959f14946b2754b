"""Reads the value that follows a secret's name in a text.

Linear time: a value is judged by a bounded sample, and read to its end only if it is to go.
"""

import re
from collections.abc import Iterator

from agentaudit.shared.redaction.heuristics import SAMPLE, Setting, is_message, is_secret
from agentaudit.shared.redaction.names import Role
from agentaudit.shared.redaction.spans import Span
from agentaudit.shared.redaction.vocabulary import words

_CLOSERS = {"“": "”", "‘": "’", "「": "」", "『": "』", "【": "】", "（": "）", "《": "》"}
_OPENER = re.compile(r"""(?:[A-Z]\w{0,20}\(|[bruN@]|)(\"{3}|'{3}|["'`“‘「『【（《]|\*\*(?=\w))""")
_QUOTED = {
    '"': re.compile(r'(?:[^"\\\n]|\\.)*+'),
    "'": re.compile(r"(?:[^'\\\n]|\\.|''(?=\w))*+"),
}
_BARE = re.compile(
    r"""(?:[^\x00-\x20\x7f-\U0010ffff"'`\\&;,<|]
        | \\(?![nrt"'\\u]) | <(?!/|br) | '(?=\w{2})
        | [&;,|](?![\w. -]{1,40}[=:]|[\s&|]|$)
    )*+""",
    re.VERBOSE,
)
_IN_URL = re.compile(r"[\w.~%+/=:@!*$-]*+", re.ASCII)
_SCHEME = re.compile(
    r"(?i:bearer|basic|token|bot|api-?key|key|oauth|ssws|negotiate|ntlm|jwt) +"
    r"|[A-Z](?:[A-Z]{1,11}|[a-z]{2,11})(?:-[A-Za-z0-9]{2,12}){0,3} (?=[\w+/=.:-]{20})"
)
_LIST_START = re.compile(r"""[\[(]\s{0,80}(?=["'])|[ \t]{0,8}\r?\n[ \t]{0,80}- +""")
_LIST_NEXT = re.compile(r"""["']?(?:,\s{0,80}(?=["'])|\r?\n[ \t]{0,80}- +)""")
_BLOCK = re.compile(r"[|>][+-]?\r?\n( {1,80})(\S.*(?:\n\1.+)*)")
_NEXT_LINE = re.compile(r"[ \t]{0,8}\r?\n\s{0,80}(?:```\w{0,12}\s{1,8})?")
_MORE_WORDS = re.compile(r"(?: [A-Za-z0-9]{1,30}){1,24}(?= {0,8}(?:[\r\n]|$| #))")
_GOES_ON = re.compile(r" (?![\w.-]{1,40}[=:])[A-Za-z]|[^\x00-\x7f，。；、）]")
_UNIT = re.compile(
    r" ?(?:[位个次天秒分年月元条字%]|(?:char|bit|byte|digit|token|day|time|sec|min))"
)
_COOKIE = re.compile(r"""[; ]{0,4}([\w.$%!#|-]{1,200})="?([!#-&(-+\--:<-\[\]-~]*+)""", re.ASCII)


def value_spans(text: str, at: int, role: Role, setting: Setting) -> Iterator[Span]:
    """The secrets in the value, or list of values, that starts at `at`."""
    if role is Role.COOKIE:
        yield from cookie_spans(text, at + text.startswith(('"', "'"), at))
    elif block := _BLOCK.match(text, at, at + SAMPLE):
        if is_secret(block[2].partition("\n")[0], role, Setting.LITERAL):
            yield Span(*(_BLOCK.match(text, at) or block).span(2), role.kind)
    elif item := _LIST_START.match(text, at):
        while item and (span := _one(text, item.end(), role, Setting.PROSE, trust_quotes=False)):
            yield span
            item = _LIST_NEXT.match(text, span.end)
    elif below := _NEXT_LINE.match(text, at):
        span = _one(text, below.end(), role, Setting.PROSE, trust_quotes=False)
        if span and not re.match(r"""["']?:|[\w.-]+[=:]""", text[span.start : span.start + 60]):
            yield span
    elif span := _one(text, at, role, setting):
        yield span


def field_spans(value: str, role: Role, setting: Setting) -> list[Span]:
    """The secrets in a value that stands alone, as a JSON field's does."""
    if role is Role.COOKIE and _COOKIE.match(value):
        return list(cookie_spans(value, 0))
    start = scheme.end() if role is not Role.PASSWORD and (scheme := _SCHEME.match(value)) else 0
    return [Span(start, len(value), role.kind)] if is_secret(value[start:], role, setting) else []


def cookie_spans(text: str, at: int) -> Iterator[Span]:
    """Cookies have any name, so each value goes that is not a plain setting. Reads 16 kB."""
    end = at + 16384
    while cookie := _COOKIE.match(text, at, end):
        name, value = cookie.groups()
        role = Role.CREDENTIAL if words("session_cookie").search(name) else Role.TOKEN
        if not words("cookie_attribute").fullmatch(name) and is_secret(value, role, Setting.BARE):
            yield Span(*cookie.span(2), Role.COOKIE.kind)
        at = cookie.end() + text.startswith('";', cookie.end())
        if not text.startswith(";", at):
            return


def _one(
    text: str, at: int, role: Role, setting: Setting, trust_quotes: bool = True
) -> Span | None:
    if opener := _OPENER.match(text, at):
        at = opener.end()
        if (end := _closing(text, at, opener[1])) is not None:
            value = text[at:end]
            if words("between_strings").match(value):
                return None
            plain = setting is Setting.PROSE and not (trust_quotes and role is Role.PASSWORD)
            spans = field_spans(value, role, Setting.PROSE if plain else Setting.LITERAL)
            return Span(at + spans[0].start, end, role.kind) if spans else None
    if role is not Role.PASSWORD and (scheme := _SCHEME.match(text, at, at + 80)):
        at, setting = scheme.end(), Setting.PROSE
    return _bare(text, at, role, setting)


def _closing(text: str, at: int, opener: str) -> int | None:
    if body := _QUOTED.get(opener):
        end = _end(body, text, at, len(text))
        return end if text.startswith(opener, end) else None
    end = text.find(_CLOSERS.get(opener, opener), at, at + 4 * SAMPLE)
    return end if end >= 0 else None


def _bare(text: str, at: int, role: Role, setting: Setting) -> Span | None:
    before = text[max(0, at - 60) : at]
    pattern = _IN_URL if re.search(r"\?(?:\S*&)?[\w.-]+=\Z", before) else _BARE
    end = _end(pattern, text, at, at + SAMPLE)
    value = _trimmed(text[at:end])
    after = at + len(value)
    if not value or (value.isdigit() and _UNIT.match(text, after)):
        return None
    if setting is Setting.BARE and value.isalpha() and not re.search(r"\S=\Z|- -|--", before):
        more = _MORE_WORDS.match(text, after)
        if more and role is Role.PASSWORD and words("config_line").search(before):
            phrase = text[at : more.end()]
            return None if is_message(phrase) else Span(at, more.end(), role.kind)
        if _GOES_ON.match(text, after) or text.startswith((".", "?"), after):
            setting = Setting.PROSE
    if not is_secret(value, role, setting):
        return None
    if end == at + SAMPLE:
        after = at + len(_trimmed(text[at : _end(pattern, text, at, len(text))]))
    return Span(at, after, role.kind)


def _end(pattern: re.Pattern[str], text: str, at: int, limit: int) -> int:
    match = pattern.match(text, at, limit)
    return match.end() if match else at


def _trimmed(value: str) -> str:
    """Without the punctuation of the sentence or the code around it."""
    end = len(value)
    spare = {b: value.count(b) - value.count(a) for a, b in ("()", "[]", "{}", "<>")}
    while end:
        last = value[end - 1]
        if spare.get(last, 0) > 0:
            spare[last] -= 1
        elif last not in ".,;:?" or value.endswith("...", 0, end):
            break
        end -= 1
    return value[:end]

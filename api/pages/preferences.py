"""The reader's language, colours and time zone: from the URL, a cookie, or the browser.

Messages are in English. Their translations are read from the gettext catalogs in `locale/`.
"""

from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlencode
from zoneinfo import ZoneInfo, available_timezones

import polib
from flask import Response, g, request, url_for

from agentaudit.api.context import LANGUAGES, accepted_language

FOLDER = Path(__file__).parent / "locale"

_CHOICES = {"lang": tuple(LANGUAGES), "theme": ("light", "dark")}
_YEAR = 365 * 24 * 3600
_zones = cache(available_timezones)


def language() -> str:
    """Return the reader's language. It is worked out once, since every message asks for it."""
    if "language" not in g:
        g.language = _chosen("lang") or accepted_language()
    return str(g.language)


def theme() -> str:
    """Return the chosen colours, or nothing while the page follows the system."""
    return _chosen("theme")


def zone() -> ZoneInfo:
    """Return the reader's zone. A link's own comes first, so that it means the same to all."""
    named = (name for name in request.args.getlist("tz") if name in _zones())
    return ZoneInfo(next(named, usual_zone()))


def usual_zone() -> str:
    name = unquote(request.cookies.get("audit_tz", ""))
    return name if name in _zones() else "UTC"


def here(**changes: str) -> str:
    """Return this page's address with its query changed. An empty value removes a name."""
    kept = [(k, v) for k, v in request.args.items(multi=True) if k not in (*changes, *_CHOICES)]
    query = urlencode([(name, value) for name, value in (*kept, *changes.items()) if value])
    return f"?{query}"


def cookie_path() -> str:
    return url_for("pages.home")


def remember(response: Response) -> Response:
    if response.mimetype != "text/html":
        return response
    for name, choices in _CHOICES.items():
        if (value := request.args.get(name, "")) in choices:
            response.set_cookie(
                f"audit_{name}", value, _YEAR, path=cookie_path(), httponly=True, samesite="Lax"
            )
    response.vary.update(("Accept-Language", "Cookie"))
    return response


def _chosen(name: str) -> str:
    values = (request.args.get(name, ""), request.cookies.get(f"audit_{name}", ""))
    return next((value for value in values if value in _CHOICES[name]), "")


def translate(text: str) -> str:
    return _catalog(language()).get(text, text)


def translate_plural(one: str, many: str, count: int) -> str:
    """Translate a message with a count. Chinese has one form for every count."""
    return _catalog(language()).get(one, one if count == 1 else many)


def entries_of(language: str) -> list[polib.POEntry]:
    """Return the language's translations, which are kept in a file for each page."""
    paths = sorted((FOLDER / language).glob("*.po"))
    return [entry for path in paths for entry in polib.pofile(str(path)).translated_entries()]


@cache
def _catalog(language: str) -> dict[str, str]:
    return {entry.msgid: entry.msgstr or entry.msgstr_plural[0] for entry in entries_of(language)}


GLOBALS = {f.__name__: f for f in (cookie_path, here, language, theme, zone)}

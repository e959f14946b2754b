"""Translations, read straight from the gettext catalogs in `locale/`. Messages are in English."""

from functools import cache
from pathlib import Path

import polib

LANGUAGES = {"en": "English", "zh": "中文"}
FOLDER = Path(__file__).parent / "locale"


def translate(language: str, text: str) -> str:
    return _catalog(language).get(text, text)


def translate_plural(language: str, one: str, many: str, count: int) -> str:
    """Translate a message with a count. Chinese has one form for every count."""
    return _catalog(language).get(one, one if count == 1 else many)


def entries_of(language: str) -> list[polib.POEntry]:
    """Return the language's translations, which are kept in a file for each page."""
    paths = sorted((FOLDER / language).glob("*.po"))
    return [entry for path in paths for entry in polib.pofile(str(path)).translated_entries()]


@cache
def _catalog(language: str) -> dict[str, str]:
    return {entry.msgid: entry.msgstr or entry.msgstr_plural[0] for entry in entries_of(language)}

"""Translations, read straight from the gettext catalogs in `locale/`. Messages are in English."""

from functools import cache
from pathlib import Path

import polib

LANGUAGES = {"en": "English", "zh": "中文"}
FOLDER = Path(__file__).parent / "locale"


def translate(language: str, text: str) -> str:
    return _catalog(language).get(text, text)


def translate_plural(language: str, one: str, many: str, count: int) -> str:
    """Chinese has one form for every count."""
    return _catalog(language).get(one, one if count == 1 else many)


@cache
def _catalog(language: str) -> dict[str, str]:
    if language == "en":
        return {}
    entries = polib.pofile(str(FOLDER / f"{language}.po")).translated_entries()
    return {entry.msgid: entry.msgstr or entry.msgstr_plural[0] for entry in entries}

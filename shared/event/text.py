"""Makes text safe for every database, page and export."""

from collections.abc import Container


def clean_text(text: str) -> str:
    """Give NUL and half a surrogate pair a visible stand-in. Clean text is returned itself."""
    if "\0" in text:
        text = text.replace("\0", "␀")
    if has_surrogate(text):
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def has_surrogate(text: str) -> bool:
    if not text.isascii():
        try:
            text.encode("utf-32")  # quicker than any search
        except UnicodeEncodeError:
            return True
    return False


def free_name(name: str, taken: Container[str]) -> str:
    """Return `name`, or `name (2)` and so on, so that no key overwrites another."""
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name} ({number})"
    return candidate

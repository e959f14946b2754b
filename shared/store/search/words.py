"""Text as words, and words as the terms of the index.

The character ranges are spelled out, so that stored words give the same terms under any version
of Python: SQLite can only remove a log from its index by being told those terms again.
"""

import re
import unicodedata
from array import array
from collections.abc import Iterable, Sequence

# Scripts in which a word may begin anywhere: Thai, Lao, Burmese, Khmer, Japanese, Chinese, Korean
# and emoji. A run of them is kept whole, and any part of it can be found.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2600-\u27bf\u3005-\u3007\u3040-\u30fa\u30fc-\u312f"
    "\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U0001f000-\U0001faff\U00020000-\U0003ffff"
)
# Every other script's letters, marks and digits: all but the blocks of punctuation and symbols.
LETTER = (
    "[0-9a-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u02b8\u0300-\u0588\u0591-\u05f2\u0620-\u0669"
    "\u066e-\u06d3\u06d5-\u0963\u0966-\u0dff\u0f20-\u0fbc\u10a0-\u135f\u1369-\u166c\u1681-\u177f"
    "\u1810-\u1fff\u2c00-\u2dff\ua000-\uabff\U00010000-\U0001cfff\U0001e000-\U0001efff]"
)
MAX_TERM_LENGTH = 32  # characters; the rest of a longer word is checked against the stored words

_WORD = re.compile(f"[{_UNSPACED}]+|{LETTER}+")
_PAIR_ACROSS_RUNS = re.compile("   .")
_ASCII_WORDS = bytes(byte if bytes([byte]).isalnum() else 32 for byte in range(256))
_WIDE_PUNCTUATION = [(wide, unicodedata.normalize("NFKC", wide)) for wide in "，：；！？（）…"]

is_unspaced = re.compile(f"[{_UNSPACED}]").match


def fold(text: str) -> str:
    """Remove differences of letter case, width or composition."""
    if text.isascii():
        return text.lower()
    for wide, plain in _WIDE_PUNCTUATION:  # so that most Chinese skips the slow normalisation
        text = text.replace(wide, plain)
    folded = unicodedata.normalize("NFKC", text).casefold().replace("i\u0307", "i")
    return unicodedata.normalize("NFKC", folded)  # folding the case may leave a mark loose


def words_of(texts: Iterable[str]) -> list[str]:
    """Return the distinct words, folded."""
    words: list[str] = []
    for text in map(fold, filter(None, texts)):
        if text.isascii():
            words += text.encode().translate(_ASCII_WORDS).decode().split()
        else:
            words += _WORD.findall(text)
    return list(dict.fromkeys(words))


def terms_of(words: Sequence[str]) -> str:
    """Return the index terms: each word itself, and `ab bc c` for an unspaced run `abc`."""
    joined = " ".join(words)
    if joined.isascii() and max(map(len, words), default=0) <= MAX_TERM_LENGTH:
        return joined
    terms, runs = [], []
    for word in words:
        if word.isascii() or not is_unspaced(word):
            terms.append(word[:MAX_TERM_LENGTH])
        else:
            runs.append(word)
    return " ".join([*terms, _pairs(runs)] if runs else terms)


def _pairs(runs: list[str]) -> str:
    """Return all pairs of characters. Strided copies are quicker than a string for each."""
    text = array("I", (" ".join(runs) + " ").encode("utf-32-le"))
    spaced = text[-1:] * (3 * len(text) - 3)
    spaced[0::3], spaced[1::3] = text[:-1], text[1:]
    return _PAIR_ACROSS_RUNS.sub("", spaced.tobytes().decode("utf-32-le")).rstrip()

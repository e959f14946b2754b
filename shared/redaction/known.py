"""The secret values that this process knows, in each form that they may take."""

import base64
import logging
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote_plus, unquote

from agentaudit.shared.redaction import heuristics
from agentaudit.shared.redaction.markers import Detection
from agentaudit.shared.redaction.names import NameClassifier, Sensitivity
from agentaudit.shared.redaction.patterns import Pattern, PatternSet, literal, word_pattern

KIND = "known_secret"
SECRET_FOLDERS = (Path("/run/secrets"), Path("C:/ProgramData/Docker/secrets"))
REREAD_SECONDS = 5.0
_MAX_FILE_BYTES = 64 * 1024
_PIECE = 1024  # a longer value is sought in pieces, which keeps each within a pattern's reach
_URL_PASSWORD = re.compile(r"://[^/:@\s]*:(\S+)@|(?i:[?&; ](?:password|pwd)=)([^&;\s]+)")

_registered: set[str] = set()  # only added to, so it needs no lock


def register_secret(value: str) -> None:
    """Remove this value from everything that this process records from now on."""
    if not isinstance(value, str):
        raise TypeError(f"register_secret takes a str, not {type(value).__name__}")
    value = value.strip()
    if len(value) < 4 or word_pattern("plain_value").fullmatch(value):
        logging.getLogger("agentaudit").warning(
            "register_secret ignored a value: it is so short or common that it would wipe words."
        )
    else:
        _registered.add(value)


class KnownValues:
    def __init__(self, values: Iterable[str]) -> None:
        forms = sorted({form for value in values for form in _forms(value)}, key=len, reverse=True)
        self._pattern = Pattern("|".join(map(literal, forms)))
        self._gate = PatternSet([self._pattern.source]) if forms else None

    def detect(self, text: str) -> list[Detection]:
        if not self._gate or not self._gate.occurring(text.encode()):
            return []
        return [Detection(match.start, match.end, KIND) for match in self._pattern.matches(text)]


@dataclass(frozen=True)
class _Snapshot:
    environment: object
    registered: int
    expires: float
    values: KnownValues


class ProcessSecrets:
    """Follows the process: its environment, secret files and registered values."""

    def __init__(self, names: NameClassifier, urls: tuple[str, ...]) -> None:
        self._names = names
        self._urls = urls
        self._snapshot: _Snapshot | None = None

    def current(self) -> KnownValues:
        # The undecoded dict behind os.environ compares in a microsecond.
        environment = getattr(os.environ, "_data", os.environ)
        last, now, count = self._snapshot, time.monotonic(), len(_registered)
        if (
            last
            and now < last.expires
            and (last.environment, last.registered) == (environment, count)
        ):
            return last.values
        before = environment.copy()  # taken first, so that a change while we read is noticed
        values = _compiled(frozenset(_registered).union(filter(_is_distinctive, self._found())))
        self._snapshot = _Snapshot(before, count, now + REREAD_SECONDS, values)
        return values

    def _found(self) -> Iterator[str]:
        files = [path for folder in SECRET_FOLDERS for path in _listed(folder)]
        for url in self._urls:
            yield from _passwords_in(url)
        for name in list(os.environ):
            value = os.environ.get(name, "").strip()
            yield from self._secrets_of(name, value)
            if name.upper().endswith("_FILE") and (
                self._names.sensitivity(name[:-5]) or name.upper().endswith("_URL_FILE")
            ):
                files.append(Path(value))
        for path in files:
            yield from self._secrets_in_file(_read(path))

    def _secrets_of(self, name: str, value: str) -> Iterator[str]:
        yield from _passwords_in(value)
        sensitivity = self._names.sensitivity(name)
        if name == "LLM_API_KEY" or (sensitivity and _may_be_secret(value, sensitivity)):
            yield value
            yield value.strip("\"'").removeprefix("Bearer ")
            yield from filter(heuristics.is_random, value.split(","))

    def _secrets_in_file(self, content: str) -> Iterator[str]:
        if "PUBLIC KEY-" in content or ("CERTIFICATE-" in content and "PRIVATE" not in content):
            return
        if "://" not in content:
            yield content
        for line in content.splitlines():
            name, _, value = (
                part.strip(" \t\"',") for part in re.split("([=:]|$)", line, maxsplit=1)
            )
            yield from _passwords_in(line)
            yield from self._secrets_of(name, value)
            if not value and len(name) >= 16 and heuristics.is_random(name):
                yield name


_compiled = lru_cache(maxsize=8)(KnownValues)


def _may_be_secret(value: str, sensitivity: Sensitivity) -> bool:
    if sensitivity in (Sensitivity.VAGUE, Sensitivity.WEAK, Sensitivity.COOKIE):
        return heuristics.is_secret(value, sensitivity, heuristics.Syntax.LITERAL)
    return not (
        word_pattern("reference").fullmatch(value[: heuristics.SAMPLE_LENGTH])
        or value.startswith("${")
    )


def _is_distinctive(value: str) -> bool:
    """Tell whether a value can be removed everywhere without taking ordinary words too."""
    return len(value) >= 6 and not word_pattern("ordinary_value").fullmatch(value)


def _passwords_in(url: str) -> Iterator[str]:
    for match in _URL_PASSWORD.finditer(url[:4096]):
        yield match[1] or match[2]
        yield unquote(match[1] or match[2])


def _forms(value: str) -> Iterator[str]:
    """Yield a value as plain text, hex and base64. `unescape` deals with other encodings."""
    data = value.encode(errors="replace")
    forms = [data.decode(), quote_plus(data), data.decode().replace(" ", "+")]
    if len(data) >= 6:
        forms.append(data.hex())
        for encode in base64.b64encode, base64.urlsafe_b64encode:
            forms += [encode(data).decode(), encode(data).decode().rstrip("=")]
            # Inside longer base64, at each alignment: the characters that the value alone decides.
            for shift, skip in (0, 0), (1, 2), (2, 3):
                end = (shift + len(data)) * 4 // 3
                forms.append(encode(bytes(shift) + data)[skip:end].decode())
    for form in forms:
        last = max(0, len(form) // _PIECE - 1) * _PIECE  # it takes the remainder too
        yield from (form[i : i + _PIECE] for i in range(0, last, _PIECE))
        yield form[last:]


def _listed(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir()) if folder.is_absolute() else []
    except OSError:
        return []


def _read(path: Path) -> str:
    with suppress(OSError, ValueError):  # what cannot be read as text cannot be in a text
        if path.is_file() and path.stat().st_size <= _MAX_FILE_BYTES:
            return path.read_text("utf-8-sig").strip()
    return ""

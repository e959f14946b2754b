"""The redactor: the rules and the known values of one set of settings."""

from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from typing import TypeVar

from agentaudit.shared.errors import AuditError
from agentaudit.shared.jsontext import Json
from agentaudit.shared.redaction.known import ProcessSecrets
from agentaudit.shared.redaction.markers import is_pseudonym, pseudonym
from agentaudit.shared.redaction.prescan import Prescan
from agentaudit.shared.redaction.ruleset import UserRules, load_rules, load_user_rules
from agentaudit.shared.redaction.scanner import MAX_PASSES, Scanner
from agentaudit.shared.redaction.structure import StructureWalker, children, may_read_secret_file
from agentaudit.shared.settings import Settings

MAX_ID_LENGTH = 256
_PRESCAN_LEVELS = 3
_T = TypeVar("_T")


class RedactionError(AuditError):
    """Redaction itself failed, so the value must not go on. The message holds none of it."""


class Redactor:
    """Removes secrets. It is cheap to make, and safe between threads and across a fork."""

    def __init__(self, settings: Settings) -> None:
        self._pii = settings.redact_pii
        self._user = load_user_rules(settings.redact_rules) if settings.redact_rules else None
        self._urls = (settings.redis_url, settings.database_url)

    def redact(self, value: Json) -> Json:
        """Return a JSON value without its secrets. It is the same object if it had none."""
        return _translate_errors(lambda: self._engine.value(value))

    def text(self, text: str) -> str:
        return _translate_errors(lambda: self._engine.scanner().redact(text))

    def identifier(self, text: str) -> str:
        """Return the id, or its pseudonym if it holds a secret or is too long to index."""
        if is_pseudonym(text) or (len(text) <= MAX_ID_LENGTH and self.text(text) == text):
            return text
        return pseudonym(text)

    def identifiers(self, texts: list[str]) -> list[str]:
        """Apply `identifier` to each id. One scan is enough when all are clean."""
        short = max(map(len, texts)) <= MAX_ID_LENGTH
        if short and _translate_errors(lambda: self._engine.scanner().is_clean("\n".join(texts))):
            return texts
        return [self.identifier(text) for text in texts]

    @cached_property
    def _engine(self) -> "_Engine":
        return _shared_engine(self._pii, self._user, self._urls)


class _Engine:
    def __init__(self, pii: bool, user: UserRules | None, urls: tuple[str, ...]) -> None:
        self._rules = load_rules(pii, user)
        self._secrets = ProcessSecrets(self._rules.names, urls)
        self._prescan = Prescan(self._rules.names)

    def scanner(self) -> Scanner:
        return Scanner(self._rules, self._secrets.current())

    def value(self, value: Json) -> Json:
        scanner = self.scanner()
        text, shape_matters = self._prescan(value)
        reads_secret_file = may_read_secret_file(text)
        if not shape_matters and not reads_secret_file and scanner.is_clean(text):
            return value

        def is_clean(part: Json) -> bool:
            text, shape_matters = self._prescan(part)
            return not shape_matters and scanner.is_clean(text)

        walk = StructureWalker(scanner, reads_secret_file)
        if not reads_secret_file:
            walk.skip(_clean_parts(value, is_clean, _PRESCAN_LEVELS))
        for _ in range(MAX_PASSES):  # a redacted key or name may read differently
            redacted = walk.value(value)
            if redacted is value:
                return value
            value = redacted
        raise RecursionError


def _clean_parts(value: Json, is_clean: Callable[[Json], bool], levels: int) -> Iterator[Json]:
    """Yield the lists and dicts near the top that hold nothing to remove."""
    for part in children(value):
        if isinstance(part, dict | list):
            if is_clean(part):
                yield part
            elif levels > 1:
                yield from _clean_parts(part, is_clean, levels - 1)


_shared_engine = lru_cache(maxsize=16)(_Engine)


def _translate_errors(work: Callable[[], _T]) -> _T:
    try:
        return work()
    except Exception as error:
        cause = type(error).__name__
    # Raised out here so that the first error, which may quote the input, is not its context.
    raise RedactionError(f"Redaction failed ({cause}), so the value was not passed on.")

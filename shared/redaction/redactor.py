"""The redactor: the rules and the known values of one set of settings."""

from collections.abc import Callable, Iterator
from functools import cache, cached_property, lru_cache
from itertools import filterfalse
from typing import Any, TypeVar

from agentaudit.shared.errors import AuditError
from agentaudit.shared.redaction.environment import is_system_variable
from agentaudit.shared.redaction.known import ProcessSecrets
from agentaudit.shared.redaction.markers import is_pseudonym, pseudonym
from agentaudit.shared.redaction.names import MAX_NAME_LENGTH, NameClassifier
from agentaudit.shared.redaction.patterns import PatternSet, expand
from agentaudit.shared.redaction.ruleset import UserRules, load_rules, load_user_rules
from agentaudit.shared.redaction.scanner import MAX_PASSES, Scanner
from agentaudit.shared.redaction.structure import (
    LONG_NUMBERS,
    MAX_EMBEDDINGS,
    NAME_KEYS,
    TYPED_KEYS,
    VALUE_KEYS,
    StructureWalker,
    children,
    is_flag,
    looks_like_json,
    may_read_secret_file,
    parse_embedded,
)
from agentaudit.shared.system.host import shielded
from agentaudit.shared.system.settings import Settings
from agentaudit.shared.values.jsontext import Json
from agentaudit.shared.values.serializer import clean

MAX_ID_LENGTH = 256
_T = TypeVar("_T")

_PAIR_KEYS = VALUE_KEYS | TYPED_KEYS
_MAX_REMEMBERED = 20_000


class RedactionError(AuditError):
    """Redaction itself failed, so the value must not go on. The message holds none of it."""


class Redactor:
    """Removes secrets. It is cheap to make, and safe between threads and across a fork."""

    def __init__(self, settings: Settings) -> None:
        self._pii = settings.redact_pii
        self.user_rules = load_user_rules(settings.redact_rules) if settings.redact_rules else None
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
        if not (plain := set(filterfalse(is_pseudonym, filter(None, texts)))):
            return texts
        short = max(map(len, plain)) <= MAX_ID_LENGTH
        if short and not _translate_errors(lambda: self._engine.scanner().suspects(plain)):
            return texts
        return [self.identifier(text) for text in texts]

    @cached_property
    def _engine(self) -> "_Engine":
        return _shared_engine(self._pii, self.user_rules, self._urls)


class _Engine:
    def __init__(self, pii: bool, user: UserRules | None, urls: tuple[str, ...]) -> None:
        self._rules = load_rules(pii, user)
        self._secrets = ProcessSecrets(self._rules.names, urls)
        self._has_user_rules = user is not None
        self._name_filter = NameFilter(self._rules.names)
        self._scanner = Scanner(self._rules, self._secrets.current())

    def scanner(self) -> Scanner:
        """Return the scanner for the values that the process now knows."""
        scanner, values = self._scanner, self._secrets.current()
        if scanner.known is not values:
            scanner = self._scanner = Scanner(self._rules, values)
        return scanner

    def value(self, value: Json) -> Json:
        scanner = self.scanner()
        contents = Inventory(value, parse_all=self._has_user_rules)
        unseen = scanner.unseen(contents.texts)
        suspects = scanner.suspects(unseen)
        changed = {text: new for text in suspects if (new := scanner.redact(text)) is not text}
        doubtful = {*changed, *self._name_filter.sensitive(contents.names)}
        reads_secret_file = any(map(may_read_secret_file, suspects))
        if not reads_secret_file:  # a secret file's name must be noticed in each value
            scanner.remember(unseen.difference(changed))
        if not doubtful and not reads_secret_file:
            return value
        walker = StructureWalker(scanner, reads_secret_file)
        walker.reuse(contents.texts, changed, contents.embedded)
        if not reads_secret_file:
            walker.skip(contents.clean_parts(doubtful))
        return _walk(walker, value)


def _walk(walker: StructureWalker, value: Json) -> Json:
    for _ in range(MAX_PASSES):  # a redacted key or name may read differently
        redacted = walker.value(value)
        if redacted is value:
            return value
        value = redacted
    raise RecursionError


_shared_engine = lru_cache(maxsize=16)(_Engine)


def _translate_errors(work: Callable[[], _T]) -> _T:
    try:
        return shielded(work)
    except Exception as error:
        cause = type(error).__name__
    # Raised out here so that the first error, which may quote the input, is not its context.
    raise RedactionError(f"Redaction failed ({cause}), so the value was not passed on.")


def redact(value: Any) -> Any:
    """Return the value as JSON, with its secrets replaced under the current settings."""
    settings = Settings.load_for_client()
    return Redactor(settings).redact(clean(value, settings.max_depth))


@cache
def _structure_signs() -> PatternSet:
    return PatternSet([expand("{{structure_sign}}")])


class Inventory:
    """The strings and names of a value, including those in JSON that its strings hold.

    One quick pass lists them, so that only the doubtful parts of the value need be walked.
    """

    def __init__(self, value: Json, parse_all: bool) -> None:
        """Unless `parse_all`, JSON in a string is read only if its structure could matter."""
        self._parse_all = parse_all
        self.texts: set[str] = set()
        self.names: set[str] = set()
        """Keys, and the strings that could name a value beside them."""
        self.embedded: dict[str, Json] = {}
        """What each string that is JSON holds."""
        self._value = value
        values = [value]
        for _ in range(MAX_EMBEDDINGS):
            values = self._parse(self._collect(values))
            if not values:
                break
        else:
            self._collect(values)
        if "Secret" in self.texts:
            self.names.add("Secret")  # the kind of a Kubernetes object

    def _collect(self, values: list[Json]) -> set[str]:
        """Add the strings and names in some values, and return the strings that are not keys."""
        strings: set[str] = set()
        keys: set[str] = set()
        nodes: list[Json] = [tuple(values)]
        for node in nodes:
            is_list = isinstance(node, list)
            if isinstance(node, dict):
                keys.update(node)
                if not _PAIR_KEYS.isdisjoint(node):
                    self.names.update(str(node[key]) for key in NAME_KEYS.intersection(node))
                node = node.values()
            for item in node:
                if isinstance(item, str):
                    strings.add(item)
                    if is_list:
                        self.names.add(item)
                elif not item or type(item) is float:
                    continue
                elif isinstance(item, (dict, list)):
                    nodes.append(item)
                elif type(item) is int and item in LONG_NUMBERS:
                    strings.add(str(item))
        self.texts.update(strings, keys)
        self.names.update(keys)
        return strings

    def _parse(self, strings: set[str]) -> list[Json]:
        values = []
        for text in strings:
            if not ("{" in text or "[" in text) or not looks_like_json(text):
                continue
            if not (self._parse_all or _structure_signs().occurring(text.encode(errors="replace"))):
                continue
            value = parse_embedded(text)
            if value:
                self.embedded[text] = value
                values.append(value)
        return values

    def clean_parts(self, doubtful: set[str]) -> list[Json]:
        """Return the lists, dicts and strings of JSON that hold none of some strings."""
        clean = []

        def visit(value: Json, embeddings: int) -> bool:
            is_clean = not isinstance(value, dict) or doubtful.isdisjoint(value)
            for item in children(value):
                if isinstance(item, str):
                    if item in self.embedded and embeddings < MAX_EMBEDDINGS:
                        is_clean &= visit(self.embedded[item], embeddings + 1)
                    is_clean &= item not in doubtful
                elif isinstance(item, (dict, list)):
                    is_clean &= visit(item, embeddings)
                elif type(item) is int and item in LONG_NUMBERS:
                    is_clean &= str(item) not in doubtful
            if is_clean:
                clean.append(value)
            return is_clean

        visit([self._value], 0)
        return clean


class NameFilter:
    """Picks out the names that could make another value a secret. It remembers the rest."""

    def __init__(self, names: NameClassifier) -> None:
        self._names = names
        self._harmless: set[str] = set()

    def sensitive(self, names: set[str]) -> Iterator[str]:
        for name in names - self._harmless:
            if self._is_sensitive(name):
                yield name
            elif len(name) <= MAX_NAME_LENGTH:
                if len(self._harmless) >= _MAX_REMEMBERED:
                    self._harmless = set()
                self._harmless.add(name)

    def _is_sensitive(self, name: str) -> bool:
        if self._names.sensitivity(name) or self._names.sensitivity(name.strip()) or is_flag(name):
            return True
        variable = name.partition("=")[0].rpartition(".")[2]
        return is_system_variable(variable) or is_system_variable(name.rpartition(".")[2])

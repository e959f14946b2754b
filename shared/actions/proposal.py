"""A call as people would speak of it: its action, its object and its amount."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Set
from decimal import Decimal
from functools import lru_cache, partial
from itertools import chain, islice

from agentaudit.shared.actions.actions import Action
from agentaudit.shared.actions.wording import (
    is_field,
    leaves,
    named,
    names_any,
    plain_id,
    plainly,
    says,
    spelled_out,
)
from agentaudit.shared.explain.addresses import NUMBER, find_address
from agentaudit.shared.explain.terms import read_keys
from agentaudit.shared.values.aliases import as_list, as_number
from agentaudit.shared.values.cache import TextCache

_TOKEN = re.compile(r"[a-z0-9](?:[\w@.+/:-]*[a-z0-9])?", re.ASCII)
_NUMERIC_ID = re.compile(r"(?:#|\b(?:order|number|ticket|pr)|[单号])[ :：#]*(\d+)\b", re.ASCII)
_ID_PREFIX = re.compile(r"^.*/|^[a-z]+[-_]?(?=\d{4,}$)|^\d+(?=\d{4}$)")
_MAX_VALUES = 500
_DISTINCT = {"end", "refund", "book", "change", "send", "pay", "stop", "start", "restart"}
_INCIDENTAL = {"refund", "pay", "send"}  # as in "The difference will be refunded"


_Test = Callable[[str], bool | None]


def _first(test: _Test, texts: Iterable[str]) -> bool | None:
    """Return the verdict of the first text that gives one."""
    return next((verdict for verdict in map(test, texts) if verdict is not None), None)


@TextCache
def _tokens(text: str) -> set[str]:
    """Return the words of a text in lower case. "id:a/b.txt" also gives "a/b.txt" and "b.txt"."""
    whole = set(_TOKEN.findall(text))
    parts = (part for one in whole for part in (one.partition(":")[2], one.rpartition("/")[2]))
    return whole.union(filter(None, parts))


_numeric_ids = TextCache(lambda text: set(_NUMERIC_ID.findall(text)))


@lru_cache(maxsize=1024)
def _shape(value: str) -> str:
    """Return what ids of one kind share: "a1001" and "b22002", or "jg7fmm" and "4nqlhd"."""
    if "@" in value or not re.search(r"\d", value):
        return "@" if "@" in value else value
    if prefixed := re.fullmatch(r"([a-z]+)([-_]?)\d{2,}", value):
        return f"{len(prefixed[1])} letters{prefixed[2]}"
    return re.sub(r"[a-z\d]", "9" if value.isdigit() else "x", value)


def mentioned(ids: Set[str], text: str) -> set[str]:
    """Return the ids that a text has. "1001" stands for "ORD-1001", and a name for a path."""
    tokens = _tokens(text) if ids else set()
    return {one for one in ids if one in tokens or _is_spelled_in(one, text, tokens)}


def _is_spelled_in(value: str, text: str, tokens: Set[str]) -> bool:
    if _ID_PREFIX.sub("", value) in tokens:
        return True
    if value and value in text and not _TOKEN.fullmatch(value):
        return True
    return bool(NUMBER.fullmatch(value.upper()) and find_address(value.upper(), text))


def _own_amount(action: Action) -> Decimal | None:
    """Return its amount if one argument is that, perhaps in cents.

    People speak of a sum of several payments by its parts, or by what is left on a card.
    """
    given = action.call.arguments
    values = given.values() if isinstance(given, dict) else as_list(given)
    numbers = {abs(number) for number in map(as_number, values) if number}
    amount = abs(action.amount or Decimal())
    return None if numbers.isdisjoint((float(amount), float(amount * 100))) else action.amount


class Proposal:
    """Says whether a text names this call (True), evidently another (False), or neither (None).

    `known` gives the values that the conversation's tools gave or took, by their field.
    """

    def __init__(self, action: Action, known: Callable[[str], set[str]]) -> None:
        self.call, self.amount, self._known = action.call, _own_amount(action), known
        fields = list(islice(leaves(self.call.arguments), _MAX_VALUES))
        name = spelled_out(self.call.name.rpartition("__")[2]) or "unnamed"
        self.values = {plain_id(value) for _, value in fields}
        # The user's own id is no object, except to a tool such as `delete_user`.
        fields = [one for one in fields if not is_field("owner", one[0]) or name.endswith(" user")]
        self.details = {plain_id(value) for field, value in fields if not is_field("prose", field)}
        ids = defaultdict[str, set[str]](set)
        for field, value in fields:
            if value in action.about:
                ids[field].add(plain_id(value))
        self.ids = set[str]().union(*ids.values())
        self._kinds = [*ids.items(), ("", set[str]()), ("", set[str]())]
        field, self.objects = self._kinds[0]  # its first id, such as the order
        self.others = known(field) - self.values if self.objects else set[str]()

        verbs = named("verbs", name)
        self._may_look = verbs.pop("look", None) is not None  # as the noun in `set_status`
        self._verbs = {verb for verb in verbs if verbs[verb] == min(verbs.values())}
        # A later word may be a noun, as in `amend_loan_schedule`.
        self.is_known = self._verbs <= _DISTINCT and (0 in verbs.values() or "end" in self._verbs)
        self._words = name.split(" ") if name.isascii() else [name[:2]]
        self.things = set(named("things", name)) if self._verbs == {"change"} else set()
        # As in `create_refund` and `update_ticket(status="closed")`.
        if not self._verbs or self._verbs & {"make", "change"}:
            settings = (
                f"be {value[:100].lower()}" for key, value in fields if is_field("verb", key)
            )
            self._verbs |= named("verbs", " ".join([name, *settings])).keys()
        self._verbs -= {"look"}

    def fits(self, texts: list[str], older: Sequence[str] = ()) -> bool:
        """Return whether the first texts to name an object, a second id and an amount name its.

        The `older` messages come last, and are read only if the texts leave something open.
        """
        tests: list[_Test] = [
            partial(self.names_object, place=place) for place in (0, 1) if self._kinds[place][1]
        ]
        if self.amount is not None:
            tests.append(self.names_amount)
        if any(_first(test, chain(texts, map(plainly, older))) is False for test in tests):
            return False
        if not self.things or any(names_any("things", self.things, text) for text in texts):
            return True
        said = " ".join(chain(texts, map(plainly, older)))
        is_thing = names_any("things", self.things, said)
        return is_thing or bool(mentioned(self.details - self.objects, said))

    def names_action(self, text: str, *, in_passing: bool = False) -> bool | None:
        """A verb that we do not know, in the text or in the tool's name, tells nothing."""
        if not (in_passing or self._may_look) and names_any("verbs", ["look"], text):
            return False
        if names_any("verbs", self._verbs, text) if self._verbs else self._words[0][:5] in text:
            return True
        others = _DISTINCT - _INCIDENTAL if in_passing else _DISTINCT
        if "change" in self._verbs:  # an update may switch something on or off
            others = others - {"start", "stop"}
        return False if self.is_known and names_any("verbs", others, text) else None

    def is_unspoken(self, text: str) -> bool:
        """Return whether it ends something of which a text in its own language says nothing."""
        is_spoken = any(word[:5] in text for word in self._words) or mentioned(self.values, text)
        return "end" in self._verbs and text.isascii() and not is_spoken

    def names_object(self, text: str, place: int = 0) -> bool | None:
        if mentioned(self._kinds[place][1], text):
            return True
        rivals = self.rivals(text, place)
        is_example = len(rivals) == 1 and says("many", text)  # "all but A2", "both, as with A2"
        return False if rivals and not is_example else None

    def rivals(self, text: str, place: int = 0) -> set[str]:
        """Return the other ids in a text that are of the kind of its first id, or its second."""
        field, own = self._kinds[place]
        if not own:
            return set()
        shapes, known = set(map(_shape, own)), self._known(field)
        return {
            token
            for token in _tokens(text) - self.values
            if (token in known or (not token.isalpha() and _shape(token) in shapes))
            and (not token.isdigit() or (token[5:] and not place) or token in _numeric_ids(text))
        }

    def names_amount(self, text: str) -> bool | None:
        if self.amount is None:
            return None
        figures = [one for one in read_keys(text)[1] if one.sort in ("number", "year")]
        cents = round(abs(self.amount) * 100)
        if any(cents in (round(one.value * 100), round(one.value * 10_000)) for one in figures):
            return True  # a tool may take an amount in cents
        return False if any(one.unit not in ("", "%") for one in figures) else None

"""A call as people would speak of it: its action, its object and its amount."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Set
from decimal import Decimal
from functools import partial
from itertools import islice

from agentaudit.shared.actions.actions import Action
from agentaudit.shared.actions.wording import is_field, leaves, named, plain_id, says, spelled_out
from agentaudit.shared.explain.addresses import NUMBER, find_address
from agentaudit.shared.explain.terms import read_keys
from agentaudit.shared.values.aliases import as_list, as_number
from agentaudit.shared.values.cache import TextCache

_TOKEN = re.compile(r"[a-z0-9](?:[\w@.+/:-]*[a-z0-9])?", re.ASCII)
_NUMERIC_ID = re.compile(r"(?:#|\b(?:order|number|ticket|pr)|[单号])[ :：#]*(\d+)\b", re.ASCII)
_ID_PREFIX = re.compile(r"^.*/|^[a-z]+[-_]?(?=\d{4,}$)|^\d+(?=\d{4}$)")
_MAX_VALUES = 500
_DISTINCT = {"end", "refund", "book", "change", "send", "pay", "stop", "start", "restart"}
_INCIDENTAL = {"look", "refund", "pay", "send"}  # as in "The difference will be refunded"


def _first(test: Callable[[str], bool | None], texts: Iterable[str]) -> bool | None:
    """Return the verdict of the first text that gives one."""
    return next((verdict for verdict in map(test, texts) if verdict is not None), None)


@TextCache
def _tokens(text: str) -> set[str]:
    """Return the words of a text in lower case. "id:a/b.txt" also gives "a/b.txt" and "b.txt"."""
    whole = set(_TOKEN.findall(text))
    parts = (part for one in whole for part in (one.partition(":")[2], one.rpartition("/")[2]))
    return whole.union(filter(None, parts))


def _shape(value: str) -> str:
    """Return what ids of one kind share: "a1001" and "b22002", or "jg7fmm" and "4nqlhd"."""
    if "@" in value or not re.search(r"\d", value):
        return "@" if "@" in value else value
    if prefixed := re.fullmatch(r"([a-z]+)([-_]?)\d{2,}", value):
        return f"{len(prefixed[1])} letters{prefixed[2]}"
    return re.sub(r"[a-z\d]", "9" if value.isdigit() else "x", value)


def mentioned(ids: Iterable[str], text: str) -> set[str]:
    """Return the ids that a text has. "1001" stands for "ORD-1001", and a name for a path."""
    tokens = _tokens(text)
    whole = {one for one in ids if one in tokens or _ID_PREFIX.sub("", one) in tokens}
    phrases = {one for one in ids if one and not _TOKEN.fullmatch(one) and one in text}
    numbers = (one for one in ids if NUMBER.fullmatch(one.upper()))
    return whole.union(phrases, (one for one in numbers if find_address(one.upper(), text)))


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

    `known` holds the values that the conversation's tools gave or took, by their field.
    """

    def __init__(self, action: Action, known: Mapping[str, Set[str]]) -> None:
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
        self.others = known.get(field, set()) - self.values if self.objects else set[str]()

        self._nouns = named("verbs", name).keys() & {"look"}  # as in `set_status`
        verbs = {verb: at for verb, at in named("verbs", name).items() if verb != "look"}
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

    def fits(self, texts: list[str]) -> bool:
        """Return whether the first texts to name an object, a second id and an amount name its."""
        tests = (self.names_object, partial(self.names_object, place=1), self.names_amount)
        said = " ".join(texts)
        is_thing = self.things & named("things", said).keys() or mentioned(self.details, said)
        is_other = self.things and not is_thing - self.objects
        return not is_other and all(_first(test, texts) is not False for test in tests)

    def names_action(self, text: str, *, in_passing: bool = False) -> bool | None:
        """A verb that we do not know, in the text or in the tool's name, tells nothing."""
        verbs = named("verbs", text).keys() - self._nouns
        is_own = verbs & self._verbs or (not self._verbs and self._words[0][:5] in text)
        others = verbs - (_INCIDENTAL if in_passing else set())
        if is_own or "look" in others:
            return "look" not in others
        if "change" in self._verbs:  # an update may switch something on or off
            others -= {"start", "stop"}
        return False if self.is_known and others & _DISTINCT else None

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
        shapes, labelled = set(map(_shape, own)), set(_NUMERIC_ID.findall(text))
        known = self._known.get(field, set()) if own else set()
        return {
            token
            for token in _tokens(text) - self.values
            if (token in known or (not token.isalpha() and _shape(token) in shapes))
            and (not token.isdigit() or token in labelled or (token[5:] and not place))
        }

    def names_amount(self, text: str) -> bool | None:
        if self.amount is None:
            return None
        figures = [one for one in read_keys(text)[1] if one.sort in ("number", "year")]
        cents = round(abs(self.amount) * 100)
        if any(cents in (round(one.value * 100), round(one.value * 10_000)) for one in figures):
            return True  # a tool may take an amount in cents
        return False if any(one.unit not in ("", "%") for one in figures) else None

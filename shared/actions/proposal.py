"""A call as people would speak of it: its action, its object and its amount."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set

from agentaudit.shared.actions.actions import Action
from agentaudit.shared.actions.wording import is_field, leaves, named, spelled_out
from agentaudit.shared.explain.terms import read_keys

_TOKEN = re.compile(r"[a-z0-9](?:[\w@.+/:-]*[a-z0-9])?", re.ASCII)
_LABELLED = re.compile(r"(?:#|\b(?:order|id|number|ticket)|[单号])[ :：#]*(\d+)\b", re.ASCII)
_MIN_BARE_DIGITS = 6  # a shorter number is an id only after a label, as in "order 1001"
_INCIDENTAL = {"refund", "pay", "send"}  # "The difference will be refunded" offers no other action


def plain_id(value: str) -> str:
    return value.lower().strip("#+/.~ ")


def tokens_of(text: str) -> set[str]:
    """Return the words of a text in lower case. "id:a/b.txt" also gives "a/b.txt" and "b.txt"."""
    whole = _TOKEN.findall(text)
    return {
        *whole,
        *(one.partition(":")[2] for one in whole),
        *(one.rpartition("/")[2] for one in whole),
    } - {""}


def _shape(value: str) -> str:
    """Return what ids of one kind share: "a1001" and "b22002", or "jg7fmm" and "4nqlhd"."""
    if "@" in value or not re.search(r"\d", value):
        return "@" if "@" in value else value
    if prefixed := re.fullmatch(r"([a-z]+)([-_]?)\d{3,}", value):
        return f"{len(prefixed[1])} letters{prefixed[2]}"
    return (
        f"{len(value)} mixed"
        if value.isalnum() and not value.isdigit()
        else re.sub(r"\d", "9", value)
    )


class Proposal:
    """Says whether a text names this call (True), only another (False), or neither (None).

    `known` holds the values that the conversation's tools gave or took, by their field.
    """

    def __init__(self, action: Action, known: Mapping[str, Set[str]]) -> None:
        self.call, self.amount, self._known = action.call, action.amount, known
        name = spelled_out(self.call.name.rpartition("__")[2])
        verbs = named("verbs", name.replace("create ", "") if " refund" in name else name)
        verbs.pop("look", None)
        self.verbs = {verb for verb in verbs if verbs[verb] == min(verbs.values())}
        self.stem = name.split(" ")[0][:5] if name.isascii() else name[:2]
        self.things = set(named("things", name)) if self.verbs & {"change", "delete"} else set()
        self.values = {plain_id(value) for _, value in leaves(self.call.arguments)}
        ids: defaultdict[str, set[str]] = defaultdict(set)
        for field, value in leaves(self.call.arguments):
            if value in action.about and not is_field("owner", field):
                ids[field].add(plain_id(value))
        self._fields = ids
        self.ids = set[str]().union(*ids.values())
        self.objects = next(iter(ids.values()), set())
        """The values of its first id, such as the order. The user's own id is none."""

    def names_action(self, text: str, *, in_passing: bool = False) -> bool | None:
        verbs = set(named("verbs", text))
        if verbs & self.verbs or (not self.verbs and self.stem in text):
            return in_passing or "look" not in verbs
        return False if verbs - (_INCIDENTAL | {"look"} if in_passing else set()) else None

    def names_object(self, text: str) -> bool | None:
        if self.mentioned(self.objects, text):
            return True
        return False if self.rivals(text) else None

    def mentioned(self, ids: Iterable[str], text: str) -> set[str]:
        """Return the ids that a text has. "1001" stands for "ORD-1001", and a name for a path."""
        tokens = tokens_of(text)
        short = {one: re.sub(r"^.*/|^[a-z]+[-_]?(?=\d{4,}$)", "", one) for one in ids}
        return {one for one in short if {one, short[one]} & tokens or (" " in one and one in text)}

    def rivals(self, text: str) -> set[str]:
        """Return the other ids in a text that are of its object's kind."""
        shapes = set(map(_shape, self.objects))
        known = self._known.get(next(iter(self._fields), ""), set()) if shapes else set()
        labelled = set(_LABELLED.findall(text))
        return {
            token
            for token in tokens_of(text) - self.values
            if (token in known or _shape(token) in shapes)
            and (not token.isdigit() or len(token) >= _MIN_BARE_DIGITS or token in labelled)
        }

    def differs_from(self, text: str) -> bool | None:
        """Return whether a text gives other values than the call's, such as another flight."""
        tokens = tokens_of(text)
        for field, own in list(self._fields.items())[1:]:
            if tokens & self._known.get(field, set()) - self.values and not tokens & own:
                return True
        return False

    def names_amount(self, text: str) -> bool | None:
        if self.amount is None:
            return None
        figures = [one for one in read_keys(text)[1] if one.sort in ("number", "year")]
        cents = round(abs(self.amount) * 100)
        if any(cents in (round(one.value * 100), round(one.value * 10_000)) for one in figures):
            return True  # a tool may take an amount in cents
        return False if any(one.unit not in ("", "%") for one in figures) else None

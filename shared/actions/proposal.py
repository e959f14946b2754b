"""A call as people would speak of it: its action, its object and its amount."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from itertools import islice

from agentaudit.shared.actions.actions import Action
from agentaudit.shared.actions.wording import MAX_LENGTH, is_field, leaves, named, spelled_out
from agentaudit.shared.explain.addresses import NUMBER, find_address
from agentaudit.shared.explain.terms import read_keys
from agentaudit.shared.values.cache import TextCache

_TOKEN = re.compile(r"[a-z0-9](?:[\w@.+/:-]*[a-z0-9])?", re.ASCII)
_LABELLED = re.compile(r"(?:#|\b(?:order|id|number|ticket)|[单号])[ :：#]*(\d+)\b", re.ASCII)
_ID_PREFIX = re.compile(r"^.*/|^[a-z]+[-_]?(?=\d{4,}$)")
_ORDINALS = "first 一,second 二 两 two,third 三 three,fourth 四,fifth 五".split(",")  # noqa: SIM905
_NUMBERS = {word: n for n, words in enumerate(_ORDINALS, 1) for word in (*words.split(), str(n))}
_ORDINAL = re.compile(
    r"(?:first |前)(?P<count>two|three|[两二三23])|(最后)|^([1-5])$"
    r"|(?:option |number |第|方案|选项?)([1-5一二三四五])(?![\d.])"
    r"|(?:the |^|and )(first|second|third|fourth|fifth|last)\b(?! t[wh])"
)
_ITEM = re.compile(r"(?:^|(?<=[\s：:；;，？]))\**(?:option |方案)?[1-9一二三四五][.)、:：](?!\d)")
_MAX_PICKS = 5
_MAX_VALUES = 500
_MAX_PLAIN_DIGITS = 5  # a number up to this is an id only after a label, as in "order 1001"
_INCIDENTAL = {"refund", "pay", "send"}  # "The difference will be refunded" offers no other action


def plain_id(value: str) -> str:
    return value.lower().strip("#+/.~ ")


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
        name = spelled_out(self.call.name.rpartition("__")[2]).removeprefix("create refund")
        verbs = {
            verb: at for verb, at in named("verbs", name or "refund").items() if verb != "look"
        }
        self.verbs = {verb for verb in verbs if verbs[verb] == min(verbs.values())}
        self.stem = name.split(" ")[0][:5] if name.isascii() else name[:2]
        self.things = set(named("things", name)) if self.verbs & {"change", "delete"} else set()
        fields = list(islice(leaves(self.call.arguments), _MAX_VALUES))
        self.values = {plain_id(value) for _, value in fields}
        # The user's own id is no object, except to a tool such as `delete_user`.
        fields = [one for one in fields if not is_field("owner", one[0]) or name.endswith(" user")]
        self.details = {plain_id(value) for field, value in fields if not is_field("prose", field)}
        self._ids: defaultdict[str, set[str]] = defaultdict(set)
        for field, value in fields:
            if value in action.about:
                self._ids[field].add(plain_id(value))
        self.ids = set[str]().union(*self._ids.values())
        field, self.objects = next(iter(self._ids.items()), ("", set[str]()))
        """The values of its first id, such as the order."""
        self.others = known.get(field, set()) - self.values if self.objects else set[str]()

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
        tokens = _tokens(text)
        whole = {one for one in ids if one in tokens or _ID_PREFIX.sub("", one) in tokens}
        phrases = {one for one in ids if one and not _TOKEN.fullmatch(one) and one in text}
        numbers = (one for one in ids if NUMBER.fullmatch(one.upper()))
        return whole.union(phrases, (one for one in numbers if find_address(one.upper(), text)))

    def rivals(self, text: str, place: int = 0) -> set[str]:
        """Return the other ids in a text that are of the kind of its first id, or a later one."""
        field, own = [*self._ids.items(), ("", set[str]()), ("", set[str]())][place]
        shapes, labelled = set(map(_shape, own)), set(_LABELLED.findall(text))
        known = self._known.get(field, set()) if own else set()
        return {
            token
            for token in _tokens(text) - self.values
            if (token in known or (not token.isalpha() and _shape(token) in shapes))
            and (
                not token.isdigit()
                or token in labelled
                or (len(token) > _MAX_PLAIN_DIGITS and not place)
            )
        }

    def names_details(self, text: str) -> bool | None:
        """Look at its second id, such as the new flight of a booking."""
        if self.mentioned(self.ids - self.objects, text):
            return True
        return False if self.rivals(text, 1) else None

    def picked(self, text: str, answer: str) -> str:
        """Add to a clause the ids of the options that it picks by number: "the second one"."""
        for pick in list(_ORDINAL.finditer(text))[:_MAX_PICKS]:
            answer = answer[:MAX_LENGTH].lower()
            ids = self.rivals(answer) | self.mentioned(self.objects, answer)
            options = _ITEM.split(answer)[1:] or sorted(ids, key=answer.find)
            number = _NUMBERS.get(pick[pick.lastindex or 0], len(options))
            chosen = " ".join(options[0 if pick["count"] else number - 1 : number])
            named_ids = (
                self.mentioned(self.ids, chosen) | self.rivals(chosen) | self.rivals(chosen, 1)
            )
            text = " ".join([text, *sorted(named_ids)])
        return text

    def names_amount(self, text: str) -> bool | None:
        if self.amount is None:
            return None
        figures = [one for one in read_keys(text)[1] if one.sort in ("number", "year")]
        cents = round(abs(self.amount) * 100)
        if any(cents in (round(one.value * 100), round(one.value * 10_000)) for one in figures):
            return True  # a tool may take an amount in cents
        return False if any(one.unit not in ("", "%") for one in figures) else None

"""Works out a figure that no source gives from figures that sources do give.

With enough operands any figure can be reached. So the sentence must write the calculation out or
name its operation, and the operands must be of the figure's unit: those that the answer states
nearby, or the like fields of a list.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import combinations, pairwise, permutations, product
from typing import NamedTuple

from agentaudit.shared.explain import lexicon
from agentaudit.shared.explain.claims import Claim, unit_of
from agentaudit.shared.explain.figures import Figure
from agentaudit.shared.explain.matching import MAX_HOLDERS, Corpus, Match
from agentaudit.shared.explain.passages import Passage, read_name
from agentaudit.shared.explain.results import Calculation, Operand
from agentaudit.shared.explain.terms import Term

_MAX_OPERANDS = 6
_MAX_ATTEMPTS = 60  # in one answer
_ADDING = lexicon.pattern("adding")
_SUBTRACTING = lexicon.pattern("subtracting")
_COUNTING = read_name("quantity count price night").keys
_OPERATOR = re.compile(r"[+*×÷/−]| [-x] ")
_SPAN_OF_TIME = re.compile(r"\W?(?:(?P<time>hour|hr|个?小时)|(?P<date>day|night|[天晚]))")
_BOUND = re.compile(r"(?:than|over|under|least|most|up to|within|超过|至少|最多|不到)\W{0,4}$")
_RANGE = re.compile(r"\d[-–~～至到]\d")


class Value(NamedTuple):
    """A number, and how it is written: as operators, and figures with their passages."""

    value: float
    unit: str  # "money", "%", "time", "date", or the word after it
    parts: tuple[str | tuple[str, Passage], ...]


def _join(operator: str, values: Sequence[Value]) -> Value:
    result, parts = values[0].value, list[str | tuple[str, Passage]]()
    for value in values[1:]:
        if operator in "+−":
            result += value.value if operator == "+" else -value.value
        else:
            result *= value.value if operator == "×" else 1 / (value.value or float("nan"))
    for place, value in enumerate(values):
        is_sum = " + " in value.parts or " − " in value.parts
        bracketed = is_sum and operator != "+" and (place or operator != "−")
        parts += [f" {operator} "] * bool(place)
        parts += ["(", *value.parts, ")"] if bracketed else value.parts
    return Value(result, values[0].unit, tuple(parts))


def _value(figure: Figure, passage: Passage, unit: str = "") -> Value:
    if figure.unit == "%":
        return Value(figure.value / 100, "%", ((f"{figure.value:g}%", passage),))
    if not unit and (figure.unit or lexicon.MONEY in passage.label):
        unit = "money"
    return Value(figure.value, unit, ((f"{figure.value:.12g}", passage),))


class Calculator:
    """Holds the figures of one answer that have a source, or that were worked out.

    `recall` gives what an earlier answer worked out, if it has a figure.
    """

    def __init__(
        self, matches: list[Match], corpus: Corpus, recall: Callable[[Figure], Iterable[Value]]
    ) -> None:
        self._matches = matches
        self._corpus = corpus
        self._recall = recall
        self._attempts = 0

    def calculate(self, match: Match, term: Term) -> Calculation | None:
        """Work out a figure of a claim. If that succeeds, the figure counts as matched."""
        self._attempts += 1
        figure, start = term.figure, match.claim.start
        if not figure or term.sort != "number" or self._attempts > _MAX_ATTEMPTS:
            return None
        unit = unit_of(match.claim.terms, term)
        scale, tolerance = 100 if figure.unit == "%" else 1, min(figure.step / 2, 0.05) + 1e-6
        for found in self._candidates(match, term, figure, unit):
            if abs(abs(found.value) * scale - abs(figure.value)) <= tolerance:
                self._stated[start + term.start] = found._replace(unit=unit)
                match.work_out(term)
                return Calculation(start + term.start, start + term.end, *_written(found))
        return None

    def results(self) -> list[Value]:
        """Work out every figure that has no source, and return those that could be."""
        for match in self._matches:
            for term in match.claim.figures:
                if not match.holders.get(term):
                    self.calculate(match, term)
        return [value for value in self._stated.values() if len(value.parts) > 1]

    @cached_property
    def _stated(self) -> dict[int, Value]:
        """The answer's figures that have a source or were worked out, by their offsets."""
        values: dict[int, Value] = {}
        for match in self._matches:
            claim = match.claim
            for term in claim.figures:
                is_enough = claim.stance == "chats" or len(term.needs[0]) == 2
                holders = match.holders.get(term) or self._corpus.holding(term)[:is_enough]
                if term.is_money and holders and holders[0].document.place.kind == "instructions":
                    # A rule's $100 is this $100 only if they share a word.
                    words = {t.needs[0] for t in claim.terms if not t.figure and t.kind != "light"}
                    holders = [one for one in holders if not words.isdisjoint(one.values)]
                if holders and term.figure and term.sort == "number":
                    # Two gift cards may each hold 250, but a payment and its refund differ.
                    used = {value.parts[0][1] for value in values.values()}
                    twins = (
                        one for one in holders if one not in used and _is_twin(one, holders[0])
                    )
                    value = _value(term.figure, next(twins, holders[0]), unit_of(claim.terms, term))
                    values[claim.start + term.start] = value
                elif holders and term.figure and term.sort in ("time", "date"):
                    part = claim.text[term.start : term.end], holders[0]
                    values[claim.start + term.start] = Value(term.figure.value, term.sort, (part,))
        return values

    def _candidates(self, match: Match, term: Term, figure: Figure, unit: str) -> Iterator[Value]:
        claim, here = match.claim, match.claim.start + term.start
        text = claim.text.lower()
        stated = {at: value for at, value in sorted(self._stated.items()) if at != here}
        yield from _written_out(claim, stated)
        around = text[max(term.start - 2, 0) : term.end + 2]
        if _BOUND.search(text, 0, term.start) or _RANGE.search(around) or not (unit or figure.step):
            return  # "longer than 3 hours" and "1-2 weeks" are no results, and any digit is one
        if span := _SPAN_OF_TIME.match(text, term.end):
            end = claim.start + len(text)
            moments = [v for at, v in stated.items() if v.unit == span.lastgroup and at < end]
            pairs = pairwise(moments[-4:])
            yield from (_join("−", (b, a)) for a, b in pairs if b.value > a.value)
        units = {unit} if unit else {"", "money"}
        like = {at: v for at, v in stated.items() if v.unit in units or unit == "%"}
        yield from (v for v in like.values() if len(v.parts) > 1)  # said again
        totals = list(self._totals(match, units))
        if _ADDING.search(text) or _SUBTRACTING.search(text):
            found = _combined(claim, like, here, totals, self._factors(stated, here))
            # An amount that is said twice was still paid once.
            yield from (
                _shares(_nearest(like, here)) if unit == "%" else filter(_uses_each_once, found)
            )
        yield from totals if term.is_money or _ADDING.search(text) else ()
        yield from (value for value in self._recall(figure) if value.unit in units)
        # Cents seldom coincide.
        if term.is_money and figure.value % 1 and _SUBTRACTING.search(text):
            yield from (one for value in _nearest(like, here)[:2] for one in self._changes(value))

    def _changes(self, value: Value) -> Iterator[Value]:
        """Yield how a price differs from those that other results give for the same product."""
        own = value.parts[0][1]
        if len(value.parts) == 1 and isinstance(own, Passage) and own.record:
            ids = {key for key in own.record.identity if not key[0].isalpha() and len(key) > 6}
            for field in self._corpus.fields[own.name][:MAX_HOLDERS]:
                is_peer = field.document is not own.document and len(field.figures) == 1
                if is_peer and field.record and not ids.isdisjoint(field.record.values):
                    pair = value, _value(field.figures[0], field)
                    yield _join("−", sorted(pair, key=lambda one: -one.value))

    def _totals(self, match: Match, units: set[str]) -> Iterator[Value]:
        """Yield the sum of a field over the records of a list that the answer is about."""
        is_money = units == {"money"}
        anchors = match.claim.ids or frozenset().union(*(one.claim.ids for one in self._matches))
        for name, fields in self._corpus.fields.items():
            groups: dict[object, list[Value]] = {}
            is_named = not name.keys.isdisjoint(match.claim.keys)
            for field in fields[:MAX_HOLDERS]:
                record = field.record
                if record and len(field.figures) == 1 and field.figures[0].sort == "number":
                    value = _value(field.figures[0], field)
                    is_about = not anchors or not anchors.isdisjoint(record.identity)
                    if is_about and (value.unit in units if is_money or value.unit else is_named):
                        around = record.parent
                        if around and record.name is not around.name:  # "prices": {"economy": 5}
                            around = around.parent
                        groups.setdefault(around, []).append(value)
            yield from (_join("+", group) for group in groups.values() if 1 < len(group) <= 20)

    def _factors(self, stated: dict[int, Value], here: int) -> list[Value]:
        """Return the counts and percentages that the answer, or a record that it names, gives."""
        values = _nearest(stated, here)
        chosen = [passage for match in self._matches for passage in match.chosen]
        records = {passage.record for passage in chosen}
        said = frozenset[str]().union(*(match.claim.keys for match in self._matches))
        for one in self._corpus.passages:
            is_named = one.record in records and not said.isdisjoint(one.label)
            # The length of a list of payments is no factor of one of them.
            if is_named and one.is_count:
                is_named = lexicon.MONEY not in read_name(one.text).keys
            if is_named or one.document.is_users:
                values += [_value(f, one) for f in one.figures if _is_count(f)]
        counted = (v for v in values if v.unit not in ("money", "time", "date"))
        factors = [v for v in counted if v.unit == "%" or 1 < v.value < 100]
        return list({factor.value: factor for factor in reversed(factors)}.values())[-3:]


def _is_count(figure: Figure) -> bool:
    return figure.sort == "number" and not figure.needs[-1].startswith("@")  # not "the 5th"


def _is_twin(one: Passage, other: Passage) -> bool:
    return one.document is other.document and one.text == other.text


def _nearest(values: dict[int, Value], here: int) -> list[Value]:
    """Return the values nearest to an offset, each once."""
    near = sorted(values, key=lambda at: abs(at - here))[:8]
    return list({values[at].value: values[at] for at in reversed(near)}.values())[::-1]


def _combined(
    claim: Claim, like: dict[int, Value], here: int, totals: list[Value], factors: list[Value]
) -> Iterator[Value]:
    """Yield what the operations that a sentence names make of the figures around it."""
    before = [value for at, value in like.items() if at < here][-12:]
    after = [value for at, value in like.items() if at > here][:_MAX_OPERANDS]
    runs = [before[first:] for first in reversed(range(len(before) - 1))]
    runs += [after[:last] for last in range(2, len(after) + 1)]
    text, sums = claim.text.lower(), [_join("+", run) for run in runs]
    # A later sentence may list the parts of a total. Any other figure there follows from this one.
    so_far = {at: value for at, value in like.items() if at < claim.start + len(text)}
    pool = _nearest(so_far, here)[:_MAX_OPERANDS]
    if _ADDING.search(text):
        yield from [*sums, *totals]
        yield from (_join("+", pair) for pair in combinations(pool, 2))
    pool += totals[:4]
    if _SUBTRACTING.search(text):
        pairs = permutations(pool + sums[:1], 2)
        yield from (_join("−", (a, b)) for a, b in pairs if a.value > b.value > 0)
    for factor, value in product(sorted(factors, key=lambda one: one.unit != "%"), pool):
        if factor.unit == "%":
            yield (part := _join("×", (value, factor)))
            yield from (_join("+", (value, part)), _join("−", (value, part)))
        elif factor.unit != value.unit:  # a price and a count, but not days and days
            yield from (_join("×", (value, factor)), _join("÷", (value, factor)))


def _uses_each_once(value: Value) -> bool:
    operands = [part for part in value.parts if not isinstance(part, str)]
    return len(set(operands)) == len(operands) or any("%" in text for text, _ in operands)


def _shares(values: list[Value]) -> Iterator[Value]:
    """Yield one value as a share of another, and the change between them."""
    for first, second in permutations(values[:4], 2):
        if first.unit == second.unit:
            change = _join("−", sorted((first, second), key=lambda one: -one.value))
            yield from (_join("÷", (top, second)) for top in (first, change))


def _written(value: Value) -> tuple[str, tuple[Operand, ...]]:
    expression, operands = "", []
    for part in value.parts:
        if isinstance(part, str):
            expression += part
        else:
            text, at = part
            # Some rule or field has every digit, so a digit is linked only to what counts things.
            is_chance = at.document.place.kind == "instructions" or (at.record and not at.is_count)
            if len(text) > 1 or not is_chance or not at.label.isdisjoint(_COUNTING):
                operands.append(Operand(len(expression), len(expression + text), at.source))
            expression += text
    return expression, tuple(operands)


def _written_out(claim: Claim, stated: dict[int, Value]) -> Iterator[Value]:
    """Yield the value of a sum of products that the claim itself writes: `2*150 + 3*20`."""
    terms = [t for t in claim.figures if t.sort == "number" and claim.start + t.start in stated]
    total: list[tuple[str, Value]] = []
    for last, term in zip([None, *terms], terms, strict=False):
        gap, operand = (
            claim.text[last.end : term.start] if last else "",
            stated[claim.start + term.start],
        )
        found = _OPERATOR.findall(gap.replace("**", ""))
        operator = found[0].strip() if len(found) == 1 and "=" not in gap else ""
        if not operator:
            total = [("+", operand)]
        elif operator in "+-−":
            total.append(("+" if operator == "+" else "−", operand))
        else:
            product = _join("÷" if operator in "÷/" else "×", (total[-1][1], operand))
            total[-1] = total[-1][0], product
        result = total[0][1]
        for sign, value in total[1:]:
            result = _join(sign, (result, value))
        if operator:
            yield result

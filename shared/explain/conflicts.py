"""Finds the passage that contradicts a claim: by its structure first, and then by its wording.

A conflict is stated as fact only where both sides plainly speak of the same thing. A lesser doubt
is "may_differ".
"""

import re
from collections.abc import Iterator, Set
from functools import lru_cache
from itertools import combinations, islice, takewhile
from math import inf
from typing import NamedTuple

from agentaudit.shared.explain import lexicon
from agentaudit.shared.explain.claims import Claim, unit_of
from agentaudit.shared.explain.figures import Figure
from agentaudit.shared.explain.matching import MAX_HOLDERS, Corpus, Match
from agentaudit.shared.explain.passages import Name, Passage, read_name
from agentaudit.shared.explain.results import Why
from agentaudit.shared.explain.terms import NEGATION, WEIGHTS, WORD, Term, read_terms

_SAME_WORDING = 0.8  # of a clause
_SAME_TOPIC = 0.6  # of a question
_MAX_FIGURES = 24  # of one passage
_NO_GUESS = re.compile(
    r"\b(?:why|how|what|which|please|(?:can|.ould) you|than|under|below)\b|什么|怎|哪|帮我"
)
_BEFORE_STATE = re.compile(
    r"(?:\b(?:is|are|was|were|been|has|not|now|still|\w+ly)|n't|[:\d])[ *]+$"
)
_QUALIFIER = re.compile(r"\b(?:than|most|least|over|under|only|all|one|some|many|may|if)\b")
# "is not free", and not "No, it is free", "I have not." or "the reports were false"
_PLAIN_NEGATION = re.compile(r"(?<=\w)(?: not| never| no|(?<=can)not|n['’]t)(?= \w)|[不没未]")
_TOKEN = re.compile(r"[a-z\d]+|[^\W\d_]")
_NO_CONTENT = {"do", "does", "did", "a", "an", "the", *"可以能予"}
_LIMIT = re.compile("within|up to|at most|内|最多")
_HEDGE = re.compile(  # with one of these, a negation need not turn the sense around
    r"\b(?:if|unless|when|whether|either|little|few|yet|hardly|barely|rarely|despite|contrary)\b"
    r"|\bavoid|如果|若|除非|是否|几乎|很少|难以|[?？]$"
)
_TAG = re.compile(r"[,，]\s*(?:right|correct|isn't it|对吗|对吧|是吗|是吧|对不对)\W*$")
_CURRENCY = re.compile(rf"(?<![a-z])(?:{lexicon.any_of(lexicon.CURRENCIES)})(?![a-z])")
_SHARING_A_SIGN = {"$": {"usd", "cad", "aud", "hkd"}, "¥": {"cny", "jpy"}}

_terms_of = lru_cache(maxsize=16)(read_terms)  # a passage is compared with clause after clause


class Conflict(NamedTuple):
    why: Why
    passage: Passage
    figure: Term | None = None


def find_conflicts(match: Match, corpus: Corpus) -> Iterator[Conflict]:
    """Yield the passages that give another figure, another state or the opposite sense."""
    claim = match.claim
    for term, holders in match.holders.items():
        if holders and term.sort != "year" and not term.denied:
            yield from _other_unit(match, term, holders)
            if is_asked(term, holders):
                yield from _other_answer(match, term, corpus)
            elif not all(one.document.is_users for one in holders):
                yield from _other_figure(match, term, corpus)
    # What the user wished for, or the model asked for, is no fact to contradict.
    for passage in filter(_is_fact, match.chosen):
        if passage.record is None and _may_contradict(passage, claim):
            yield from _other_words(match, passage)
            yield from _swapped_figures(match, passage) if len(match.holders) > 1 else ()
        elif passage.record and claim.is_short and not (claim.is_tentative or passage.flag):
            yield from _other_state(match, passage, corpus)
    records = [passage.record for passage in match.chosen]
    for field in filter(_is_fact, match.hits):
        is_near = field.flag and field.record in records
        if is_near and flag_differs(match, field) and not claim.is_tentative:
            yield Conflict(_if_plain("opposite", match, field, _naming(match, field)[-1]), field)


def _if_plain(
    why: Why, match: Match, passage: Passage, disputed: Term, *, is_sure: bool = True
) -> Why:
    """Keep a cause only if the two sides differ in nothing but the term in dispute.

    Any other word may change the sense: "won by 71 votes" is not about the field "votes".
    `is_sure` is False where the rule that found it has a doubt of its own.
    """
    if not is_sure:
        return "may_differ"
    claim, record = match.claim, passage.record
    known = {*passage.values, *passage.label, *read_name(passage.document.topic).keys}
    if record:  # a field speaks for one clause, which must have its whole name
        known |= record.identity
        terms = claim.among(claim.clauses[disputed.clause])
        is_named = passage.label & claim.keys and len(passage.name.keys - claim.keys) <= 1
        is_whole = is_named or disputed.is_money or passage.is_bare
    else:
        terms, source = claim.terms, _terms_of(passage.text)
        solid = [t for t in source if not t.figure and t.kind != "light"]
        unsaid = [t for t in solid if claim.keys.isdisjoint(t.needs)]
        is_whole = sum(WEIGHTS[one.kind] for one in unsaid) < 3 * WORD
        # What leads up to a statement may suspend it: "Verify that it is free".
        is_whole &= claim.is_chinese or not (unsaid and unsaid[0] is solid[0])
    left = (t for t in terms if t is not disputed and known.isdisjoint(t.needs))
    spare = 2 * WORD if claim.is_chinese else 0  # a unit or a sign has characters of its own
    is_known = sum(one.bits for one in left if one.kind != "light").bit_count() <= spare
    ours, theirs = ({*_QUALIFIER.findall(text.lower())} for text in (claim.text, passage.text))
    return why if is_whole and is_known and ours == theirs else "may_differ"


def _is_fact(passage: Passage) -> bool:
    return not (passage.document.is_users or passage.document.is_arguments)


def _may_contradict(passage: Passage, claim: Claim) -> bool:
    """Instructions are mostly rules and conditions, which only a plain statement goes against."""
    if passage.document.place.kind != "instructions":
        return _is_fact(passage)
    return len(claim.clauses) == 1 and not (claim.label or claim.is_tentative)


def _other_unit(match: Match, term: Term, holders: list[Passage]) -> Iterator[Conflict]:
    """Find a source that has the number, but with the other sign or in another currency."""
    claim, said = match.claim, term.figure
    if not said or said.sort != "number":
        return
    facts = [passage for passage in holders if not passage.document.is_users] or holders
    needs = {*term.needs}
    given = [(p, f) for p in facts for f in p.figures[:_MAX_FIGURES] if f.is_among(needs)]
    if given and all(figure.value * said.value < 0 for _, figure in given):
        # Words may carry the sign: "refunded" does for -490, and explains the minus of "-$490".
        unsigned = claim.text if said.value > 0 else facts[0].text + claim.text * term.is_money
        if not (lexicon.NEGATIVE.search(unsigned.lower()) or "- " in unsigned):
            # In prose it may be a hyphen, and under a label the heading may carry the sign.
            is_sure = bool(facts[0].record) and not claim.label
            why = _if_plain("other_sign", match, facts[0], term, is_sure=is_sure)
            yield Conflict(why, facts[0])
    if given and term.is_money and all(_is_other_currency(said.unit, *one) for one in given):
        yield Conflict("other_currency", facts[0])


def _is_other_currency(said: str, passage: Passage, figure: Figure) -> bool:
    units, record = {figure.unit} - {"", "%"}, passage.record
    while record and not units:  # "price_usd": 5, or a "currency" field in the record or above it
        fields = [passage, *(one for one in record.fields if lexicon.CURRENCY in one.label)]
        names = _CURRENCY.findall(" ".join(field.text for field in fields).lower())
        units, record = {lexicon.CURRENCIES[name] for name in names}, record.parent
    given = units.union(*(_SHARING_A_SIGN.get(unit, ()) for unit in units))
    return bool(units) and given.isdisjoint({said, *_SHARING_A_SIGN.get(said, ())})


def is_asked(term: Term, holders: list[Passage]) -> bool:
    """Say whether a figure is only in a question: "Is it 90 days?", not "I paid $5, can I go?"."""
    if term.sort == "id" or not holders or not all(one.is_question for one in holders):
        return False
    terms = _terms_of(_TAG.sub("", holders[0].text))
    is_guess = holders[0].document.is_users and not _NO_GUESS.search(holders[0].text.lower())
    return is_guess and any(_is_same(t, term) and t.clause == terms[-1].clause for t in terms)


def _other_answer(match: Match, term: Term, corpus: Corpus) -> Iterator[Conflict]:
    """Find what the sources answer to a question whose figure the claim repeats."""
    assert term.figure is not None
    claim, terms = match.claim, _terms_of(_TAG.sub("", match.holders[term][0].text))
    asked = next(one for one in terms if _is_same(one, term))
    topic = [one for one in terms if one.kind != "light" and one.sort in ("", "id")]
    rivals: dict[Passage, int] = {}
    for passage in filter(_is_fact, corpus.passages):
        around = passage.record.identity if passage.record else ()
        keys = passage.label.union(passage.values, around) if passage.figures else frozenset()
        shared = sum(not keys.isdisjoint(one.needs) for one in topic)
        is_near = shared >= max(_SAME_TOPIC * len(topic), 1)
        if is_near and _alike(terms, asked, _terms_of(passage.text), passage.label):
            rivals[passage] = shared
    best = [one for one, shared in rivals.items() if shared == max(rivals.values())]
    if not best or any(figure.is_among(claim.keys) for one in rivals for figure in one.figures):
        return
    # "You can return it within 3 days" is as true as the source's "within 7".
    limits = (one.value for one in best[0].figures if _LIMIT.search(best[0].text))
    is_beyond = _LIMIT.search(claim.text) and term.figure.value > max(limits, default=inf)
    if is_beyond or not claim.is_tentative:
        is_sure = len({one.text for one in best}) == 1
        yield Conflict("user_guess" if is_sure else "may_differ", best[0], term)


def _alike(terms: list[Term], figure: Term, theirs: list[Term], label: Set[str]) -> list[Term]:
    """Return a passage's figures that measure the same as one among some terms."""
    unit = unit_of(terms, figure)
    units = {unit, ""} if (lexicon.MONEY if unit == "money" else unit) in label else {unit}
    return [one for one in theirs if one.sort == figure.sort and unit_of(theirs, one) in units]


def _other_figure(match: Match, term: Term, corpus: Corpus) -> Iterator[Conflict]:
    """Find a passage that fits the claim better than any that has its figure, and has another."""
    claim = match.claim
    facts = [one for one in match.holders[term] if not one.document.is_users]
    clause = claim.among(claim.clauses[term.clause] & ~term.bits)
    if ")" in claim.text:  # in "A ($5) for B ($7)", a bracket closes what is said of one
        clause = [t for t in clause if ")" not in claim.text[slice(*sorted((t.start, term.start)))]]
    words = frozenset([lexicon.MONEY] * term.is_money).union(*[one.needs for one in clause])
    # In "Basic is $10 and Pro is $25", each clause says which record its figure is of.
    others = [one for one in claim.figures if one.clause != term.clause and one.sort == term.sort]
    anchors = claim.ids if term.sort == "id" else match.anchors
    if term.sort != "id" and unit_of(claim.terms, term) in (
        unit_of(claim.terms, t) for t in others
    ):
        anchors &= words
    anchors = anchors.difference(term.needs)
    unmet = (words | anchors) - _fit(facts[0], words, anchors) - facts[0].values
    if corpus.keys.isdisjoint(unmet) and facts[0].document.place.turn is None:
        return  # nothing could fit better
    rivals = _rival_fields(match, term, facts[0], words, corpus) + _rival_prose(match, term)
    fits = {one: _fit(one, words, anchors) for one in (*facts, *rivals)}
    rivals = [one for one in rivals if _outranks(one, facts, fits)]
    for rival in sorted(rivals, key=lambda one: len(fits[one]), reverse=True):
        figures = [one for one in rival.figures if one.sort == term.sort and one.strict]
        stated = {*words, *term.needs} if rival.name == facts[0].name else claim.keys
        if figures and not any(figure.is_among(stated) for figure in figures):
            is_alone = all(one.text == rival.text for one in rivals if fits[one] >= fits[rival])
            if rival.record:
                is_sure = _is_figure_for(claim, rival)
                is_sure &= _is_singled_out(claim, term, fits[rival] - fits[facts[0]])
            else:
                is_sure = _is_undisputed(rival, facts, fits)
            why = _if_plain("other_value", match, rival, term, is_sure=is_alone and is_sure)
            yield Conflict(why, rival, term)


def _is_undisputed(
    prose: Passage, holders: list[Passage], fits: dict[Passage, frozenset[str]]
) -> bool:
    """Say whether a sentence is whole, and no other document speaks of the same thing."""
    elsewhere = (one for one in holders if one.document is not prose.document)
    is_disputed = any(2 * len(fits[one]) > len(fits[prose]) for one in elsewhere)
    return not (is_disputed or prose.text[0].islower())


def _is_singled_out(claim: Claim, term: Term, keys: Set[str]) -> bool:
    """Say whether the keys that speak for a rival are no mere numbers, nor another clause's."""
    doubtful = (one for one in claim.terms if one.sort == "number" or one.clause != term.clause)
    own = {key for one in claim.among(claim.clauses[term.clause]) for key in one.needs}
    weak = {key for one in doubtful for key in one.needs if one.figure or key not in own}
    return not keys or not keys <= weak


def _is_figure_for(claim: Claim, field: Passage) -> bool:
    """Say whether a field is one figure in a claim's units, as "2 - 1" and "Ohio 12" are not."""
    count, units = field.shape
    return count == 1 and units <= claim.keys and (claim.is_short or _is_about(field, claim.ids))


def _rival_fields(
    match: Match, term: Term, best: Passage, words: frozenset[str], corpus: Corpus
) -> list[Passage]:
    """Return the fields whose figure could stand in the place of the one that a passage has."""
    if best.record is None:  # a field of the record that the claim names
        groups = (some for name, some in corpus.fields.items() if len(words & name.keys) > 1)
        fields = [p for some in groups for p in some[:MAX_HOLDERS] if _is_about(p, match.claim.ids)]
    else:  # the same field of another record, and others beside it
        ids = {key for key in match.anchors if not key[0].isalpha()} - best.record.identity
        named = (one for one in corpus.fields[best.name][:MAX_HOLDERS] if one.values != best.values)
        like = (one for one in named if one.label == best.label or _are_cousins(one, best))
        # Another tool's record is another kind of thing: what was ordered, and what is on offer.
        like = (one for one in like if one.document.topic == best.document.topic)
        fields = [p for p in like if p.document.call == best.document.call or _is_about(p, ids)]
        if words & best.label and term.sort != "id":
            fields += best.record.fields[:MAX_HOLDERS]
        fields = [one for one in fields if term.sort == "id" or one.shape == best.shape]
    if term.is_money:
        fields = [one for one in fields if lexicon.MONEY in one.label or one.label == best.label]
    return [one for one in fields if one.name.keys and not (one.document.failed or one.is_bare)]


def _rival_prose(match: Match, term: Term) -> list[Passage]:
    """Return the sentences in the words of a figure's clause, with another figure in its place."""
    claim = match.claim
    clause = claim.clauses[term.clause] & ~term.bits
    least = min(3 * WORD, (claim.bits ^ term.bits).bit_count())
    if term.sort == "id" or clause.bit_count() < max(least, 1):
        return []
    return [
        one
        for one in match.chosen
        if not (one.record or one.document.failed or match.hits[one] & term.bits)
        and all(t.kind == "light" for t in claim.among((clause | claim.names) & ~match.hits[one]))
        and _may_contradict(one, claim)
        and _is_in_place(claim, term, one)
    ]


def _is_in_place(claim: Claim, term: Term, passage: Passage) -> bool:
    """Say whether a passage has a like figure, among the words that a claim's figure is among."""
    words, theirs = _beside(claim.terms, term), _terms_of(passage.text)
    shared = (words & _beside(theirs, one) for one in _alike(claim.terms, term, theirs, set()))
    return claim.denies == passage.denies and any(2 * len(one) >= len(words) for one in shared)


def _swapped_figures(match: Match, passage: Passage) -> Iterator[Conflict]:
    """Find two figures of a sentence, each of which the claim gives the words of the other."""
    claim, terms = match.claim, match.claim.terms
    ours = [t for t, held in match.holders.items() if held[:1] == [passage] and t.sort != "id"]
    moved = [t for t in ours if claim.text[max(t.start - 4, 0) : t.end + 4] not in passage.text]
    for one, other in combinations(moved[:6], 2):
        source = _terms_of(passage.text)
        theirs = [term for term in source if _is_same(term, one) or _is_same(term, other)]
        if one.sort != other.sort or len(theirs) != 2 or _is_same(*theirs):
            continue
        own, crossed = theirs if _is_same(theirs[0], one) else theirs[::-1]
        first, second = _beside(terms, one), _beside(terms, other)
        right, wrong = _beside(source, own), _beside(source, crossed)
        of_own, of_other = right - wrong, wrong - right
        if first & of_other and second & of_own and not (first & of_own or second & of_other):
            is_sure = "(" not in claim.text  # "95°F (35°C)" is as true as "35°C (95°F)"
            yield Conflict(_if_plain("other_value", match, passage, one, is_sure=is_sure), passage)


def _beside(terms: list[Term], figure: Term) -> set[tuple[str, bool]]:
    """Return the words of a figure's clause, each with whether it is the one just before it."""
    at = terms.index(figure)
    near = [one for one in terms[max(at - 4, 0) : at + 5] if one.clause == figure.clause]
    words = {(one.hint, False) for one in near if not one.figure}
    return words | {(one.hint, True) for one in terms[at - 1 : at] if one in near}


def _are_cousins(one: Passage, other: Passage) -> bool:
    return bool(one.record and other.record and one.record.parent is other.record.parent)


def _is_about(field: Passage, ids: Set[str]) -> bool:
    return field.record is not None and not ids.isdisjoint(field.record.identity)


def _fit(passage: Passage, words: frozenset[str], anchors: frozenset[str]) -> frozenset[str]:
    """Return what a passage says its value is, of all that the claim says it is."""
    if passage.record:
        return (words & passage.label) | ((anchors & passage.record.identity) - passage.values)
    return words & passage.values


def _outranks(rival: Passage, holders: list[Passage], fits: dict[Passage, frozenset[str]]) -> bool:
    """Say whether a passage fits better than all the holders, or is from a repeat of their call."""
    fit, theirs, new = fits[rival], [fits[one] for one in holders], rival.document
    if fit and all(one < fit for one in theirs):
        return True
    if new.place.turn is not None or not new.arguments or fit not in theirs:
        return False
    is_earlier = all(p.document.place.turn is not None and p.label == rival.label for p in holders)
    return is_earlier and {passage.document.call for passage in holders} == {new.call}


def _other_state(match: Match, field: Passage, corpus: Corpus) -> Iterator[Conflict]:
    """Find the field that gives another state, for a claim that is only "order B1 was shipped"."""
    assert field.record is not None
    claim, records = match.claim, [field.record]
    if claim.ids and not field.values & claim.ids:
        records = [one.record for one in match.hits if one.record and one.values & claim.ids]
    fields = (one for record in records for one in record.fields[:MAX_HOLDERS])
    # The state comes last, and all before it says whose it is.
    last = next((term for term in reversed(claim.terms) if term.kind != "light"), claim.terms[0])
    if field.values.isdisjoint(last.needs):
        states = [one for one in filter(_is_fact, fields) if lexicon.STATUS & one.name.keys]
    else:
        states = [one for one in filter(_is_fact, fields) if one.name == field.name != Name()]
    state = max(states, key=lambda one: one.document.order, default=None)
    is_said = claim.is_chinese or _BEFORE_STATE.search(claim.text, 0, last.start)
    if state is None or NEGATION in state.values or len(claim.clauses) > 1 or not is_said:
        return
    known = set[str]().union(*(one.values for one in corpus.fields[state.name][:MAX_HOLDERS]))
    is_plain = len(claim.ids) == 1 or len(corpus.fields[state.name]) == 1
    if not is_plain or last.figure or (claim.bits & ~match.covered & ~last.bits).bit_count() > WORD:
        return
    if said := [term for term in claim.terms if not state.values.isdisjoint(term.needs)]:
        if last in said and said[0].negated:
            yield Conflict("opposite", state)
    elif not last.denied and not known.isdisjoint(last.needs):
        yield Conflict("other_value", state)
    elif not last.denied and lexicon.OPPOSITES.get(last.needs[0], frozenset()) & state.values:
        yield Conflict("opposite", state)


def _naming(match: Match, field: Passage) -> list[Term]:
    terms, name = match.claim.among(match.hits[field]), field.name
    return [t for t in terms if not (name.head or name.keys or field.label).isdisjoint(t.needs)]


def flag_differs(match: Match, field: Passage) -> bool:
    """Say whether a claim asserts what a field says no to, or denies what it says yes to."""
    named, ids = _naming(match, field), match.claim.ids if match.claim.is_short else set()
    if field.flag == "yes":
        differs = any(term.negated for term in named)
    else:
        is_count = "#0" in field.values and any(term.figure for term in match.claim.terms)
        differs = field.flag == "no" and not is_count and not any(term.denied for term in named)
    return (bool(named) and differs) and not any(  # unless another source agrees with the claim
        other.flag != field.flag and ("no" in (field.flag, other.flag) or other.document.is_users)
        for other, theirs in match.hits.items()
        if all(term.bits & theirs for term in named) and other.record is not field.record
        if not (_is_about(field, ids) and other.record and not _is_about(other, ids))
    )


def _other_words(match: Match, passage: Passage) -> Iterator[Conflict]:
    """Find prose in the claim's own words, but for a negation, or "rose" for "fell"."""
    claim, hits = match.claim, match.hits[passage]
    if (claim.bits & ~hits).bit_count() <= 2 * WORD <= hits.bit_count() and not passage.denies:
        for term in claim.among(~match.covered):
            others = lexicon.OPPOSITES.get(term.needs[0], frozenset()) - claim.keys
            if others & passage.values and not term.denied:
                yield Conflict(_if_plain("opposite", match, passage, term), passage)
    for clause in claim.clauses.values() if claim.denies or passage.denies else ():
        shared = hits & clause
        if shared.bit_count() >= max(_SAME_WORDING * clause.bit_count(), 2 * WORD):
            peers = (p for p, bits in match.hits.items() if not shared & ~bits and not p.record)
            if all(_flips(claim, clause, one) for one in islice(filter(_is_fact, peers), 5)):
                is_sure = _only_negation_differs(claim.text, passage.text)
                why = _if_plain("opposite", match, passage, claim.among(shared)[0], is_sure=is_sure)
                yield Conflict(why, passage)


def _only_negation_differs(claim: str, source: str) -> bool:
    """Say whether a claim is a stretch of a source's words, once one "not" is taken out.

    A reworded negation often keeps the sense: "indispensable" is "cannot do without".
    """

    def wording(text: str) -> str:
        words = _TOKEN.findall(_PLAIN_NEGATION.sub("", text.replace("can't", "cannot")))
        return "".join(f" {lexicon.key_of(word)} " for word in words if word not in _NO_CONTENT)

    claim, source = claim.lower(), source.lower()
    negations = sum(len(_PLAIN_NEGATION.findall(text)) for text in (claim, source))
    return negations % 2 == 1 and wording(claim) in wording(source)


def _flips(claim: Claim, clause: int, passage: Passage) -> bool:
    """Say whether a passage has a clause's terms side by side, and only one side negates them."""
    terms = claim.among(clause)
    is_reached = passage.denies
    if is_reached and claim.is_chinese:  # reading a passage's terms is slow, so look first
        ends = (one.end() for one in lexicon.CHINESE_NEGATOR.finditer(passage.text) if one[1])
        said = claim.text[terms[0].start : terms[-1].end]
        is_reached = any(passage.text[at : at + 2] in said for e in ends for at in range(e, e + 3))
    if not (is_reached or any(term.negated for term in terms)):
        return False
    ours, theirs = (
        [term for term in side if term.kind != "light" or term.negated]
        for side in (terms, _terms_of(passage.text))
    )
    negated, flipped = [j for j, other in enumerate(theirs) if other.negated], set()
    for i, one in enumerate(ours):
        for j in range(len(theirs)) if one.negated else negated:
            if _is_same(one, theirs[j]) and _stands_alike(ours, i, theirs, j, clause == claim.bits):
                is_hedged = _is_hedged(claim.text, one) or _is_hedged(passage.text, theirs[j])
                agrees = any(_is_same(one, t) and t.denied == one.denied for t in theirs)
                flipped.add(not (agrees or is_hedged))
    return flipped == {True}


def _stands_alike(ours: list[Term], i: int, theirs: list[Term], j: int, is_whole: bool) -> bool:
    """Say whether a term has the same subject on both sides, and the same words after it."""
    after = len(list(takewhile(bool, map(_is_same, ours[i + 1 :], theirs[j + 1 :]))))
    follows = j and theirs[j - 1].clause == theirs[j].clause
    if i and follows and _is_same(ours[i - 1], theirs[j - 1]):
        is_last = i + 1 == len(ours) or j + 1 == len(theirs)
        return after > 0 or (is_last and (i == 1 or _is_same(ours[i - 2], theirs[j - 2])))
    if not i and (is_whole or not follows):  # "不支持退货" has no subject
        return after >= 3 or after + 1 == len(ours) == len(theirs)
    return False


def _is_hedged(text: str, term: Term) -> bool:
    return bool(_HEDGE.search(text[max(term.start - 40, 0) : term.end + 40].lower()))


def _is_same(one: Term, other: Term) -> bool:
    return not set(one.needs).isdisjoint(other.needs)

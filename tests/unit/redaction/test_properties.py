import copy

from hypothesis import given, settings
from hypothesis import strategies as st

from agentaudit.shared.redaction import Redactor
from agentaudit.shared.settings import Settings
from benchmarks.redaction_fakes import fill
from benchmarks.redaction_fuzz import Inputs, untriggered, without_prescan

quick = settings(derandomize=True, deadline=None, database=None, max_examples=80)
INPUTS = Inputs()
KEY = fill("ghp_<a36>")
randoms = st.randoms(use_true_random=True)  # seeded by hypothesis
values = randoms.map(INPUTS.value) | st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@quick
@given(values, st.booleans())
def test_twice_equals_once_and_the_argument_stays(value, pii):
    redactor, before = Redactor(Settings(redact_pii=pii)), copy.deepcopy(value)
    once = redactor.redact(value)
    assert redactor.redact(once) is once
    assert value == before


@quick
@given(values, st.booleans())
def test_the_quick_pass_agrees_with_the_careful_walk(value, pii):
    redactor = Redactor(Settings(redact_pii=pii))
    assert redactor.redact(value) == without_prescan(redactor, value)


@quick
@given(randoms.map(INPUTS.text))
def test_a_rule_finds_nothing_where_its_trigger_is_absent(text):
    assert untriggered(Redactor(Settings(redact_pii=True)), text) == []


@quick
@given(randoms.map(INPUTS.text), randoms.map(INPUTS.text))
def test_a_key_goes_whatever_stands_around_it(before, after):
    assert not KEY.leaks(Redactor(Settings()).redact({"a": [f"{before} {KEY.value} {after}"]}))

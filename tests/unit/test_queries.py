from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentaudit.shared.store.queries import FilterError, Filters, match_spans
from agentaudit.shared.store.search.words import fold, words_of


def test_empty_and_unknown_parameters_are_absent():
    assert Filters.from_query(dict.fromkeys(Filters.model_fields, "") | {"lang": "zh"}) == Filters()


@pytest.mark.parametrize(
    "given",
    ["2026-03-01T20:00", "2026-03-01 20:00:00 08:00", "2026-03-01T12:00z", "2026-03-01T07:00-05"],
)
def test_times(given):
    filters = Filters.from_query({"since": given, "tz": "Asia/Shanghai"})
    assert filters.since == datetime(2026, 3, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("limit", value) for value in ("0", "201", "many")),
        *(("cursor", value) for value in ("12345", "older--1", f"older-{2**63}", "older-1\n")),
        *(("tz", value) for value in ("Mars/Base", "Europe", "a\0b", "x" * 5000)),
        ("since", "yesterday"),
        ("until", "2026-02-30"),
        ("deep", "perhaps"),
    ],
)
def test_a_bad_value_is_named_but_not_quoted(name, value):
    with pytest.raises(FilterError, match=f"^{name}: should be") as raised:
        Filters.from_query({name: value})
    assert len(value) < 4 or value not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "q", "marked"),
    [
        ("Refunds, prefund, REFUND", "refund", ["Refund", "REFUND"]),
        ("可以退款，退款吗", "退款 以退", ["以退款", "退款"]),
        ("等等……订单A1001", "a10 订", ["订", "A10"]),
        ("Straße und Maße", "strasse und mas", ["Straße", "und", "Maß"]),
        ("cafe\u0301 ß ＧＰＴ", "café gpt", ["cafe\u0301", "ＧＰＴ"]),
        ("İstanbul ﬁle x", "ist fi x", ["İst", "ﬁ", "x"]),
        ("a a a b, push git, Git\npush", '"git push" "a a b"', ["a a b", "Git\npush"]),
        ("50% off", "%", ["%"]),
        ("anything", " ", []),
    ],
)
def test_match_spans(text, q, marked):
    assert [text[start:end] for start, end in match_spans(text, q)] == marked


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"aß退款…，ﬁＡİ㍿ _1", "e\u0301", "ß\u0301", "ｶﾞ"])).map("".join))
def test_every_word_of_a_text_is_marked_in_it(text):
    for word in words_of([text]):
        spans = match_spans(text, word)
        assert spans == sorted(spans)
        assert spans
        assert all(word in fold(text[start:end]) and end <= len(text) for start, end in spans)

"""The answer's marks, and the passages that they lead to."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentaudit.api.pages import markdown
from tests.events import event

RETURNS = "Items can be returned within 30 days of delivery."
REFUNDS = "Refunds arrive within 5 business days."
POLICY = [
    {"title": "Returns", "source": "returns.md", "score": 0.92, "content": f"Welcome. {RETURNS}"},
    {"title": "Refunds", "content": REFUNDS},
    {"title": "Warranty", "content": "Electronics carry a warranty."},
]


def targets(page):
    return [page.find(id=mark["href"][1:]).text for mark in page.select(".answer a.mark")]


@pytest.mark.parametrize(
    ("layout", "tag"),
    [
        ("{} {}", "p"),
        ("- {}\n- {}", "li"),
        ("1. {}\r\n   - {}", "li li"),
        ("**{}** *{}*", "strong"),
        ("> {}\n> {}", "blockquote"),
        ("| Rule |\n|--:|\n| {} |\n| {} |", "td.right"),
        ("{} [{}](https://example.com/Refunds_(arrive))", "p"),
    ],
)
def test_marks_lead_to_their_passages_in_any_layout(show, layout, tag):
    page = show(event(answer=layout.format(RETURNS, REFUNDS), references=POLICY))
    assert targets(page) == [RETURNS, REFUNDS]
    assert page.select(f".answer {tag} .sentence.supported")
    assert not page.select("a a")


def test_a_chunk_is_a_card_and_an_unused_one_is_dimmed(show):
    page = show(event(answer=f"{RETURNS} {REFUNDS}", references=POLICY))
    assert page.select_one("#source-1 header").text.split() == [
        *("1", "Returns", "returns.md", "score", "0.92")
    ]
    assert [card["id"] for card in page.select(".card.unused")] == ["source-3"]


def test_what_has_no_source_stands_out_but_a_greeting_does_not(show):
    answer = f"Hello! {RETURNS} Items can be returned within 45 days of delivery. Anything else?"
    page = show(event(answer=answer, references=POLICY))
    assert [figure.text for figure in page.select(".unsupported .figure")] == ["45"]
    assert "Hello" not in "".join(piece.text for piece in page.select(".sentence"))
    assert "1 of 2 statements match a source" in page.text
    assert "It does not prove that the answer is true" in page.text


def test_the_agents_own_citations_are_followed_and_checked(show):
    answer = f"{RETURNS[:-1]} [1]. {REFUNDS[:-1]} [3]. {REFUNDS[:-1]} [9]."
    found = show(event(answer=answer, references=POLICY)).select(".citation")
    assert [(mark.text, mark.get("href"), "wrong" in mark["class"]) for mark in found] == [
        ("[1]", "#source-1", False),
        ("[3]", "#source-3", True),
        ("[9]", None, True),
    ]


def test_a_source_may_lie_in_an_earlier_turn(store, show):
    call = {"name": "find_order", "arguments": {}, "result": {"tracking": "ZX98765"}}
    [first] = store(event("e-0", conversation_id="c", tool_calls=[call]))
    page = show(event(conversation_id="c", answer="The tracking number is ZX98765."))
    assert targets(page) == ["ZX98765"]
    assert page.select_one("#source-1 header a")["href"] == f"/audit/{first}/"
    assert [a.has_attr("aria-current") for a in page.select(".turns a")] == [False, True]


def test_bold_works_beside_chinese_punctuation(show):
    text = "商品签收后 30 天内可以退货。"
    page = show(event(answer=f"**注意：**{text}", references=[text]))
    assert page.select_one(".answer strong").text == "注意："
    assert targets(page) == [text]


def test_a_passage_deep_in_a_long_text_is_in_sight_and_the_rest_is_folded(show):
    filler = "Nothing of note stands here. " * 100
    page = show(event(answer=RETURNS, references=[f"{filler}{RETURNS} {filler}"]))
    assert len(page.select("#source-1 details")) == 2
    assert not page.select("details .passage")
    assert "".join(p.text for p in page.select("#source-1 .prose")) == f"{filler}{RETURNS} {filler}"


def test_an_answer_loads_nothing_and_links_only_to_the_web(show):
    answer = (
        "![chart](https://example.com/a.png) [run](javascript:alert(1)) <b>raw</b>"
        " <https://example.com/b>\n\n[1]: https://example.com/c"
    )
    shown = show(event(answer=answer)).select_one(".answer")
    assert not shown.select("img, b, [src]")
    assert [a["href"] for a in shown.select("a.outside")] == [
        *("https://example.com/a.png", "https://example.com/b")
    ]
    for text in ("chart", "javascript:alert(1)", "<b>raw</b>", "https://example.com/c"):
        assert text in shown.text


def test_a_table_of_mostly_missing_cells_stays_text():
    source = "|a" * 200 + "\n" + "|-" * 200 + "\n" + "b\n" * 200
    assert "<table>" not in markdown.render(source)


PIECES = ["a", "词", " ", "\n", "\r\n", "\n\n", "**", "*", "_", "`", "```", "- ", "1. ", "> ", "# "]
PIECES += ["[", "]", "](u)", "![", "|", "|-|", "<i>", "\\", "&amp;", "：", "~~", "\t", '"']


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(st.lists(st.sampled_from([*PIECES, None]), max_size=30))
def test_markdown_knows_where_each_word_stood(pieces):
    source = "".join(f"w{n}x" if piece is None else piece for n, piece in enumerate(pieces))
    for part in markdown.render(source):
        if isinstance(part, markdown.Text):
            assert 0 <= part.start <= len(source)
            if "w" in part.text and part.text in source:
                assert source[part.start :].startswith(part.text)
        else:
            assert "<i>" not in part


@pytest.mark.parametrize(
    ("source", "tag", "drawn", "whole"),
    [
        ("请在**30天内**申请", "strong", "30天内", "请在30天内申请"),
        ("支持**无理由退货**。", "strong", "无理由退货", "支持无理由退货。"),
        ("# Title", "h3", "Title", "Title"),
        ("# 退款政策", "h3", "退款政策", "退款政策"),
        ("Was ~~$199~~, now $99", "del", "$199", "Was $199, now $99"),
        ("原价~~199元~~，现价99元", "del", "199元", "原价199元，现价99元"),
        ("|a|\n|-|\n|x \\| y|", "td", "x | y", "ax | y"),
    ],
)
def test_markdown_is_drawn(show, source, tag, drawn, whole):
    answer = show(event(answer=source)).select_one(".answer")
    assert (answer.find(tag).text.strip(), answer.text.strip()) == (drawn, whole)


@pytest.mark.parametrize("as_map", [False, True])
def test_rows_after_a_fold_name_their_record(show, as_map):
    notes = {f"note_{letter}": "Nothing of note here at all." for letter in "abcdefghijkl"}
    flights = {f"HAT00{n}": notes | {"prices": {"economy": 411 + 7 * n}} for n in range(4)}
    listed = [{"flight_number": name} | flight for name, flight in flights.items()]
    call = {"name": "search", "result": flights if as_map else listed}
    page = show(event(answer="The economy price is $425.", tool_calls=[call]))
    rows = page.find("mark", string="425").find_parent(class_="rows")
    assert "HAT002" in rows.select_one(".record").text

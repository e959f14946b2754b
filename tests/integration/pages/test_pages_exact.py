"""The detail page shows what was sent: every character, an error's cause, and each group."""

import base64
import html
import json
import re
import traceback

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentaudit.api.pages import markdown
from agentaudit.shared.values.tracebacks import error_causes
from tests.events import event

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(2992)).decode()


def shown(source):
    parts = (
        html.escape(part.text) if isinstance(part, markdown.Text) else str(part)
        for part in markdown.render(source)
    )
    return html.unescape(re.sub("<[^>]*>", "", "".join(parts)))


@pytest.mark.parametrize(
    "text",
    [
        "总价为 2*150+3*20=360 元，即单价*数量*折扣",
        "(2+3)*4 and (5+6)*7, 2**10 and 3**4, a*b*c",
        "138****5678, 4111 **** **** 1111, ***-**-1234, j***@e***.com",
        "张**和李**，王*明和赵*丽。卡号：**1234，电话：**5678",
        "__init__.py, _private_, snake_case_name, ____",
        "f(*args, **kwargs) in *.py and test_*",
        r"C:\_temp\*.txt \\server\share \(x\) \$5 ends\\",
        "&amp; &copy; &#49; ?a=1&reg=2",
        "3~~5 days, or 7~~9",
        "don`t and can`t",
        "rows[i](x) and [a](b 'title')",
        "> 5 days late",
        "# of seats: 2 #",
        "****",
        "王**先生和李**女士住在北京**区**路",
        "好的~~马上处理哦~~",
        r"grep 'a\|b' notes",
        "if x:\n    y()",
    ],
)
def test_no_character_that_may_be_content_is_lost(text):
    assert shown(text) == text
    assert markdown.preview(text) == " ".join(text.split())


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("1. a\n1. b\n7) c", "1. a1. b7) c"),
        ("2024. It was late\n\n007. Bond", "2024. It was late007. Bond"),
        ("- 50\n+ 20", "- 50+ 20"),
        ("|a|\n|-|\n|1|$99|", "a1$99"),
        ("```rm -rf\n2*3*4\n```", "rm -rf\n2*3*4\n"),
        ("100\n===", "100\n==="),
        ("**Total:** *net* `2*3`", "Total: net 2*3"),
    ],
)
def test_blocks_keep_their_numbers_signs_and_cells(source, expected):
    assert shown(source) == expected


PIECES = ["a", "7", "词", " ", "\n", "\r", "\n\n", "**", "*", "_", "`", "```", "- ", "1. ", "> "]
PIECES += ["## ", "[", "](u)", "![", "|", "|-|", "<i>", "\\", "&amp;", "~~", "\t", "---", "+"]


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_only_layout_is_ever_hidden(source):
    layout = re.compile(r"[\s*`#>|~-]")
    assert layout.sub("", shown(source)) == layout.sub("", source)


def test_figures_are_whole_in_the_answer_the_turns_and_the_list(store, visit):
    answer = "Call 138****5678 or 139****1234."
    store(*(event(f"e-{n}", answer=answer, conversation_id="c") for n in range(2)))
    page = visit("/audit/1/")
    for place in (page.select_one(".answer"), page.select_one(".turns"), visit("/audit/").tbody):
        assert answer in place.text


def test_a_character_that_reverses_text_is_shown_and_not_obeyed(show):
    assert "U+202E" in show(event(answer="Pay \u202e19 yuan")).select_one(".answer").text


def raised(error, cause=None):
    try:
        raise error from cause
    except Exception:
        return traceback.format_exc()


FRAME = 'Traceback (most recent call last):\n  File "a.py", line 4, in run\n    go()\n    ^^^^\n'


@pytest.mark.parametrize(
    ("text", "causes"),
    [
        ("Timed out", ["Timed out"]),
        (
            f"{FRAME}Invalid: 1 error\ndate\n  Not a date\n    For further information visit https://a.b",
            ["Invalid: 1 error\ndate\n  Not a date"],
        ),
        (
            f"{FRAME}Busy: 429 for url 'https://a.b'\nFor more information check: https://c.d",
            ["Busy: 429 for url 'https://a.b'"],
        ),
        (f"{FRAME}No table\n(Background on this error at: https://a.b)", ["No table"]),
        (raised(KeyError("k"), OSError("disk full")), ["OSError: disk full", "KeyError: 'k'"]),
        (
            raised(
                ExceptionGroup("unhandled errors in a TaskGroup", [OSError("a"), EOFError("b")])
            ),
            ["OSError: a", "EOFError: b"],
        ),
        ("TypeError: x\n    at run (a.js:1:2)\n    at b.js:3:4", ["TypeError: x"]),
        ("Oops\n\tat A.b(A.java:1)\nCaused by: Gone\n\t... 3 more", ["Oops", "Caused by: Gone"]),
        ("See https://a.b", ["See https://a.b"]),
    ],
)
def test_an_errors_cause_is_found(text, causes):
    assert error_causes(text) == causes


def test_a_failure_late_in_a_long_run_is_named_and_has_its_card(show):
    calls = [{"name": f"step{n}", "arguments": {}, "result": "ok"} for n in range(150)]
    calls[120] = {"name": "pay", "arguments": {}, "result": {"error": "Card declined"}}
    page = show(event(answer="", tool_calls=calls))
    summary = page.select_one(".failed-calls")
    assert "Card declined" in summary.text
    assert "Card declined" in page.select_one(summary.a["href"]).text


@pytest.mark.parametrize(
    "block",
    [
        {
            "type": "image_url",
            "image_url": {"url": f"data:image/png;base64,{PNG}", "detail": "low"},
        },
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
        {"type": "image", "data": "QUJD" * 1000, "mimeType": "image/png"},
        {"inline_data": {"mime_type": "image/png", "data": PNG}},
    ],
)
def test_an_image_block_shows_as_a_label_beside_its_text(show, block):
    blocks = [{"type": "text", "text": "Look:"}, block]
    calls = [
        {"name": "see", "arguments": {}, "result": one} for one in (blocks, json.dumps(blocks))
    ]
    page = show(event(user_input=blocks, tool_calls=calls))
    for place in (".asked", "#source-1 .result dd", "#source-2 .result dd"):
        assert page.select_one(place).text.split() == ["Look:", "image/png", "·", "3", "kB"]


def test_a_record_about_an_image_keeps_its_fields(show):
    result = {"type": "image", "title": "Cat", "file": PNG}
    page = show(event(tool_calls=[{"name": "find", "arguments": {}, "result": result}]))
    rows = [row.text for row in page.select("#source-1 .row")]
    assert rows == ["type image", "title Cat", "file image/png · 3 kB"]


def test_an_image_with_no_words_shows_its_address(show):
    page = show(event(answer="![](https://example.com/cat.png)"))
    assert "https://example.com/cat.png" in page.select_one(".answer").text


def test_copy_gives_the_part_as_stored(show, web):
    answer = f"Here:\r\n![cat](data:image/png;base64,{PNG})"
    reply = web.get(show(event(answer=answer)).select_one("#answer [data-copy]")["data-url"])
    assert (reply.mimetype, reply.text) == ("text/plain", answer)
    assert web.get("/audit/1/salt.txt").status_code == 404


def test_lists_within_a_list_keep_their_groups(show):
    result = {"routes": [[{"f": "A"}, {"f": "B"}], [{"f": "C"}]], "rows": [["x", 3]]}
    page = show(event(tool_calls=[{"name": "find", "arguments": {}, "result": result}]))
    assert [row.text.strip() for row in page.select("#source-1 .row")] == [
        *("routes", "Group 1", "f A", "f B", "Group 2", "f C", "rows", "Group 1", "x", "3")
    ]

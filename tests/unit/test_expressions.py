"""We rewrite a rule before the library runs it. That must change nothing but its arithmetic."""

import random
from decimal import Decimal, localcontext

import pytest

from agentaudit.shared.policy.expressions import (
    Evaluation,
    Expression,
    NoValueError,
    _number,
    environment,
)

CALLS = [{"name": "a-b", "n": 2}, {"name": "calls", "n": 3}]
CALL = {"v1e": 4, "calls": 5, "a-b": 6, "within": 7, "text": "1+1", "list": [1, 2]}
GAPS = ["", " ", " ", "\n", " // calls + 'a\" * .map(x, 1 > 2\n"]
# Each kind's forms. <kind> is an expression, and ~ is any gap. They keep to whole numbers and
# exact division, where plain CEL and decimals agree.
FORMS = {
    "int": [
        *("0", "7", "-3", "0x1e", "call.v1e", "call.calls", "call.`a-b`", "call.within", "x"),
        *("<int>~+~<int>", "<int>~-~<int>", "<int>~*~<int>", "<int>~%~3", "(<int>)*2~/~2"),
        *("(<int>)", "-(<int>)", "size(<text>)", "size(<list>)", "size(<bytes>)", "size(calls)"),
        *("(<bool>~?~<int>~:~<int>)", "{<text>:~<int>}.size()", "{'k':~<int>}['k']", "int(1u+2u)"),
        *("[<int>,~<int>][2~-1]", "cel.bind(x,~<int>,~<int>)", "call.?calls.orValue(<int>)"),
        *("(<time>).getHours()", "int(2e+1)", "int(25e-1)", "math.abs(<int>)"),
        "optional.of(<int>).optMap(x,~<int>).value()",
    ],
    "text": [
        *("'a+b'", '"1 - 2"', r"'it\'s > 1'", r'"\\"', r"r'\d+ * 2'", r'R"\\"', "'// calls'"),
        *("'''a'-1\n'+b'''", 'r"""a"+"b"""', "''", "'退款-1'", "'`'", "'.all(x, 1)'", "call.text"),
        *("<text>~+~<text>", "string(<int>)", "calls[0].name", "(<text>).upperAscii()"),
    ],
    "bytes": ["b'1'", "b''", r'b"\xff+1"', r"br'\d-1'", "<bytes>~+~<bytes>", "bytes(<text>)"],
    "list": [
        *("[1, -2]", "call.list", "[<int>]", "<list>~+~<list>", "calls.map(c,~c.n~*~<int>)"),
        *("(<list>).map(x,~<int>)", "(<list>).filter(x,~<bool>)", "(<list>).map(x,~<bool>,~<int>)"),
    ],
    "span": ["duration('90m')", "duration('-1.5s')", "<span>~+~<span>", "(<time>~-~(<time>))"],
    "time": ["timestamp('2026-01-31T23:00:00.25+08:00')", "<time>~+~<span>", "<time>~-~(<span>)"],
    "bool": [
        *("true", "false", "has(call.calls)", "!(<bool>)", "<bool>~&&~<bool>", "<bool>~||~<bool>"),
        *("<int>~<~<int>", "<int>~>=~<int>", "<int>~==~<int>", "<int>~!=~<int>", "<time>~<~<time>"),
        *("<int> in~[-1, <int>]", "<text> in {<text>:~1}", "<text>~==~<text>"),
        *("(<list>).exists(x,~<bool>)", "(<list>).all(x,~<bool>)"),
        *("(<list>).exists_one(x,~<bool>)", "calls.exists(c,~c.name~==~<text>)"),
    ],
}


def written(pick, kind, depth):
    text = pick.choice([form for form in FORMS[kind] if depth or not _holes(form)])
    while holes := _holes(text):
        text = text.replace(f"<{holes[0]}>", written(pick, holes[0], depth - 1), 1)
    while "~" in text:
        text = text.replace("~", pick.choice(GAPS), 1)
    return text


def _holes(form):
    return [kind for kind in FORMS if f"<{kind}>" in form]


def value_of(text, call):
    try:
        return Expression(text).evaluate({"call": call}, Evaluation(lambda: CALLS, None, 1e9))
    except NoValueError as error:
        return error.obstacle


@pytest.mark.parametrize("kind", FORMS)
def test_an_expression_gives_what_the_library_gives(kind):
    pick = random.Random(kind)
    for _ in range(100):
        text = f"cel.bind(x, 1, {written(pick, kind, 3)})"
        plain = environment().compile(f"cel.bind(calls, dyn({CALLS}), {text})")
        expected = plain.eval(data={"call": CALL}).plain_value()
        assert repr(value_of(text, CALL)) == repr(expected), text


def reckoned(pick, call, depth):
    """Return a sum and its value. Each step is rounded to a double, as JSON would hold it."""
    if not depth or pick.random() < 0.2:
        number = pick.choice([pick.randint(-999, 999), pick.randint(-99999, 99999) / 100, 10.0])
        call[name := f"n{len(call)}e"] = number
        return pick.choice([repr(number), f"call.{name}", f"-(-call.{name})"]), Decimal(str(number))
    (left, a), (right, b) = (reckoned(pick, call, depth - 1) for _ in range(2))
    sign = pick.choice("+-*/%" if b else "+-*")
    value = Decimal(repr(_number(eval(f"a {sign} b", {"a": a, "b": b}))))
    return f"({left}{pick.choice(GAPS)}{sign}{pick.choice(GAPS)}{right})", value


def test_arithmetic_is_decimal_whatever_the_kind_of_number():
    pick = random.Random(0)
    for _ in range(300):
        text, expected = reckoned(pick, call := {}, 3)
        with localcontext(prec=2):  # the program's own, which is not ours
            assert Decimal(repr(value_of(text, call))) == expected, text


@pytest.mark.parametrize("other", ["null", "b'2'", "'2'", "true", "[2]", "{'': '2'}"])
@pytest.mark.parametrize("sign", "+-*/%")
def test_a_number_is_reckoned_only_with_a_number(sign, other):
    for text in (f"dyn(1) {sign} dyn({other})", f"dyn({other}) {sign} dyn(1)"):
        assert value_of(text, {}) == "error"

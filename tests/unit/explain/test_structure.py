"""Records, units, failed calls, arithmetic and the other things that wording alone gets wrong."""

import pytest

from agentaudit.shared.checks.analysis import Analysis
from agentaudit.shared.explain import explain
from agentaudit.shared.runs.calls import read_tool_calls
from agentaudit.shared.runs.run import Run


def call(name, result=None, arguments=None, **more):
    return {"name": name, "arguments": arguments or {}, "result": result, **more}


def last(answer, *calls, **more):
    return explain(answer, tool_calls=calls, **more)[-1]


def outcome(answer, *calls, **more):
    sentence = last(answer, *calls, **more)
    return sentence.why if sentence.reason else sentence.verdict


def cut(calls, source):
    return read_tool_calls(list(calls))[source.step].result_text[source.start : source.end]


PLANS = call(
    "plans", [{"plan": "Basic", "monthly_price": 10}, {"plan": "Pro", "monthly_price": 25}]
)
TIERS = call("plans", {"basic": {"price": 10}, "pro": {"price": 25}})
PLANS_ZH = call("plans", [{"套餐": "基础版", "价格": 10}, {"套餐": "专业版", "价格": 25}])
ORDERS = call("orders", [{"id": "B201", "status": "shipped"}, {"id": "B202", "status": "returned"}])
FORECAST = call(
    "forecast",
    [{"day": "2024-01-08", "main": {"temp": 14.6}}, {"day": "2024-01-09", "main": {"temp": 21.2}}],
)
SPECS = call("specs", [{"name": "NFC", "value": "No"}, {"name": "Radio", "value": "Yes"}])


@pytest.mark.parametrize(
    ("source", "right", "wrong", "why"),
    [
        (
            PLANS,
            "The Pro plan costs $25 a month.",
            "The Pro plan costs $10 a month.",
            "other_value",
        ),
        (TIERS, "The Pro plan costs $25.", "The Pro plan costs $10.", "other_value"),
        (PLANS_ZH, "专业版的价格是 25 元。", "专业版的价格是 10 元。", "other_value"),
        (PLANS, "Basic is $10 and Pro is $25.", "Basic is $25 and Pro is $10.", "other_value"),
        (ORDERS, "Order B202 was returned.", "Order B202 was shipped.", "other_value"),
        (ORDERS, "订单 B201 已发货。", "订单 B202 已发货。", "other_value"),
        (FORECAST, "It is 15°C on Monday.", "It is 15°C on Tuesday.", "other_value"),
        (
            call("f", {"balance": -50}),
            "Your balance is -$50.",
            "Your balance is $50.",
            "other_sign",
        ),
        (call("f", {"temp": 5}), "气温是 5 度。", "气温是零下 5 度。", "other_sign"),
        (
            call("f", {"refund": 80, "currency": "USD"}),
            "The refund is $80.",
            "The refund is €80.",
            "other_currency",
        ),
        (call("f", {"price_cny": 80}), "价格是 80 元。", "价格是 80 美元。", "other_currency"),
        (call("f", {"WiFi": "no"}), "It has no Wi-Fi.", "It has Wi-Fi.", "opposite"),
        (SPECS, "It has no NFC.", "It has NFC.", "opposite"),
        (
            call("f", {"parking": None, "pool": True}),
            "It has a pool.",
            "It has parking.",
            "empty_field",
        ),
        (call("f", {"opens": "9:0"}), "It opens at 9 AM.", "It opens at 9 PM.", "figure_not_found"),
        (
            call("f", {"start": 1704715200}),
            "It starts on January 8, 2024.",
            "It starts on January 18, 2024.",
            "figure_not_found",
        ),
        (
            call("f", {"card": "gift_card_7091239"}),
            "The gift card ends in 1239.",
            "The gift card ends in 1238.",
            "figure_not_found",
        ),
        (
            call("f", {"phone": "13812345678"}),
            "您的电话是 138****5678。",
            "您的电话是 138****5679。",
            "figure_not_found",
        ),
    ],
)
def test_a_value_must_be_that_of_its_record(source, right, wrong, why):
    assert outcome(right, source) == "supported"
    assert outcome(wrong, source) == why


def test_the_link_goes_to_the_record_that_the_answer_is_about():
    calls = [call("fare", {"flight": name, "price": 120}) for name in ("KL101", "KL202", "KL303")]
    sentence = last("- Flight KL202\n  - Price: $120", *calls)
    assert [source.step for source in sentence.sources] == [1]


def test_this_turns_result_replaces_an_earlier_one():
    before, now = (call("stock", {"price": price}, {"sku": "X100"}) for price in (30, 45))
    earlier = [{"tool_calls": [before]}]
    assert outcome("The price is $30.", earlier=earlier) == "supported"
    assert outcome("The price is $30.", now, earlier=earlier) == "other_value"


@pytest.mark.parametrize(
    ("asked", "answer", "sources"),
    [
        ("Is Pro $49 a month?", "Yes, the Pro plan is $49 a month.", {"tool_calls": [PLANS]}),
        ("专业版价格是 49 元吗？", "是的，专业版价格是 49 元。", {"tool_calls": [PLANS_ZH]}),
        (
            "Are refunds allowed within 60 days?",
            "Refunds are allowed within 60 days.",
            {"references": ["Refunds are allowed within 30 days."]},
        ),
    ],
)
def test_a_source_outranks_the_users_guess(asked, answer, sources):
    (sentence,) = explain(answer, user_input=asked, **sources)
    assert (sentence.reason, sentence.why) == ("conflict", "user_guess")


FAILED = call(
    "cancel_order", arguments={"id": "C301"}, error="Failed to cancel order C301: timeout"
)


@pytest.mark.parametrize(
    "answer",
    [
        "Order C301 has been cancelled.",
        "I've successfully cancelled your order.",
        "Your cancellation was successful.",
        "Done!",
        "您的订单 C301 已成功取消。",
        "已为您办理完成。",
    ],
)
def test_a_failed_call_did_not_do_it(answer):
    sentence = last(answer, FAILED)
    assert (sentence.reason, sentence.why) == ("conflict", "failed_call")
    assert sentence.sources[0].part == "error"
    assert outcome(answer, FAILED, call("cancel_order", "ok", {"id": "C301"})) != "failed_call"


@pytest.mark.parametrize(
    "answer",
    [
        "Order C301 could not be cancelled because of a timeout.",
        "I tried to cancel order C301, but it failed.",
        "订单 C301 取消失败。",
        "抱歉，暂时无法处理您的请求。",
    ],
)
def test_a_failed_call_supports_the_news_that_it_failed(answer):
    assert outcome(answer, FAILED) == "supported"


LEGS = call("trip", {"id": "T900", "legs": [{"price": 122}, {"price": 121}], "bags": 3, "fee": 20})


@pytest.mark.parametrize(
    ("answer", "expression"),
    [
        ("Price: $122 + $121 = $243", "122 + 121"),
        ("Trip T900 costs $243 in total.", "122 + 121"),
        ("The prices are $122 and $121. The difference is $1.", "122 − 121"),
        ("The fee is $20 for each of 3 bags, so $60 in total.", "20 × 3"),
        ("两段票价分别为 122 元和 121 元，合计 243 元。", "122 + 121"),
        ("总价为 122+3*20=182 元。", "122 + 3 × 20"),
    ],
)
def test_arithmetic_is_shown_with_each_figures_source(answer, expression):
    sentence = last(answer, LEGS)
    (calculation,) = sentence.calculations
    assert (sentence.match, calculation.expression) == ("calculated", expression)
    for operand in calculation.operands:
        assert cut([LEGS], operand.source).endswith(expression[operand.start : operand.end])
    wrong = f"{answer[: calculation.start]}777{answer[calculation.end :]}"
    assert outcome(wrong, LEGS) == "figure_not_found"


def test_a_price_in_prose_must_be_that_of_its_subject():
    source = ["The Basic plan costs $10 a month. The Pro plan costs $25 a month."]
    assert explain("The Pro plan costs $25 a month.", source)[0].match == "close"
    assert explain("The Pro plan costs $10 a month.", source)[0].why == "other_value"


def test_the_instructions_are_a_source():
    instructions = "Be brief. Each extra bag costs 50 dollars."
    (source,) = last("Each extra bag costs $50.", instructions=instructions).sources
    assert (source.kind, instructions[source.start : source.end]) == (
        "instructions",
        instructions[10:],
    )


@pytest.mark.parametrize(
    "source",
    [
        call("ask_billing", "The fee is 37 dollars.", sub_agent="billing"),
        call("think", "The fee is 37 dollars.", {"thought": "The fee is 37 dollars."}),
        call("photo", {"fee": "[data:image/png,37kB]"}),
        call("page", "The fee is [cut: 37 more characters]"),
    ],
)
def test_a_models_words_and_our_placeholders_are_no_evidence(source):
    assert outcome("The fee is $37.", source) == "figure_not_found"


@pytest.mark.parametrize(
    "answer",
    [
        "Here is a summary of the article in 70 words:",
        "The passages do not say how long it takes.",
        "Unable to answer based on the given passages.",
        "提供的资料中没有提到运费。",
    ],
)
def test_talk_about_the_answer_claims_nothing(answer):
    (sentence,) = explain(answer, ["Refunds are allowed within 30 days."])
    assert (sentence.verdict, sentence.unsourced) == ("no_claim", ())


@pytest.mark.parametrize(
    "answer",
    ["Shipping takes 5 days (Passage {}).", "According to passage {}, shipping takes 5 days."],
)
@pytest.mark.parametrize(("number", "holds"), [(2, True), (1, False)])
def test_a_worded_reference_is_a_citation(answer, number, holds):
    (sentence,) = explain(
        answer.format(number), ["Gift cards never expire.", "Shipping takes 5 days."]
    )
    assert sentence.verdict == "supported"
    assert [(mark.index, mark.supports) for mark in sentence.citations] == [(number - 1, holds)]


def test_risk_orders_the_three_degrees():
    source = ["The museum opened in Lisbon after a long restoration of its marble halls."]
    answers = (
        "The museum opened in Lisbon after a long restoration.",
        "The Lisbon museum opened once the lengthy restoration of its halls was over.",
        "Penguins migrate across frozen oceans every winter.",
    )
    close, loose, flagged = explain(" ".join([*answers, source[0]]), source)[:3]
    assert [close.match, loose.match, flagged.match] == ["close", "loose", None]
    assert 0 <= close.risk < loose.risk < flagged.risk <= 1


def test_an_argument_is_traced_through_sources_too_large_to_read_whole():
    calls = [call("read", "Nothing here. " * 9000 + "K4711"), call("open", "ok", {"id": "K4711"})]
    (argument,) = Analysis(Run(tool_calls=calls)).arguments
    assert cut(calls, argument.source) == "K4711"


def test_each_argument_is_traced_to_what_came_before_it():
    arguments = {
        "user_id": "mia_li_3668",
        "card_id": "card_4421486",
        "desk_id": "DESK77",
        "voucher_id": "V-5150",
        "order_id": "Z999",
        "amount": 250,
        "encoding": "utf8",
    }
    calls = [
        call("get_user", {"id": "mia_li_3668", "cards": ["card_4421486"], "amount": 250}),
        call("refund", arguments=arguments, error="No order Z999"),
        call("refund", {"order_id": "Z999"}, {"order_id": "Z999"}),
    ]
    run = {
        "user_input": "I am Mia_Li_3668.",
        "instructions": "You work at DESK77.",
        "retrieved_chunks": ["Use voucher V-5150."],
        "tool_calls": calls,
    }
    texts = [one.arguments_text for one in read_tool_calls(calls)]
    found = [
        (texts[one.step][one.start : one.end], one.kind, one.source and one.source.kind)
        for one in Analysis(Run(**run)).arguments
    ]
    assert found == [
        ("mia_li_3668", "id", "user_input"),
        ("card_4421486", "id", "tool_call"),
        ("DESK77", "id", "instructions"),
        ("V-5150", "id", "reference"),
        ("Z999", "id", None),
        ("250", "figure", "tool_call"),
        ("Z999", "id", None),
    ]

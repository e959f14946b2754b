import pytest

from agentaudit.shared.explain import explain

POLICY = ["Refunds are allowed within 30 days of delivery.", "Gift cards cannot be refunded."]
POLICY_ZH = ["商品送达后 30 天内可申请退款。", "已拆封的软件和礼品卡不予退款。"]
ORDER = {"order_id": "A1001", "status": "delivered", "days_since_delivery": 12, "insured": False}
LOOKUP = [{"name": "lookup_order", "arguments": {"order_id": "A1001"}, "result": ORDER}]


def outcome(answer, *sources, **more):
    (sentence,) = explain(answer, *sources, **more)
    return sentence.reason or sentence.verdict


def tool(result, arguments=None, name="lookup"):
    return [{"name": name, "arguments": arguments, "result": result}]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (
            "Order A1001 was delivered 12 days ago, and refunds are allowed within 30 days.",
            "supported",
        ),
        ("Order A1001 arrived twelve days ago.", "supported"),
        ("You can get a refund within thirty days of delivery.", "supported"),
        ("Sorry, but gift cards can't be refunded.", "supported"),
        ("Gift cards are non-refundable.", "supported"),
        ("Order A1001 is not insured.", "supported"),
        (
            "Order A1001 was delivered 12 days ago, and refunds are allowed within 60 days.",
            "figure",
        ),
        ("Order A1002 was delivered 12 days ago.", "figure"),
        ("Refunds are allowed within sixty days.", "figure"),
        ("Refunds are allowed within 12 days.", "conflict"),
        ("Order A1001 was delivered 30 days ago.", "conflict"),
        ("Refunds are not allowed within 30 days.", "conflict"),
        ("Gift cards can be refunded.", "conflict"),
        ("Order A1001 was not delivered.", "conflict"),
        ("Order A1001 was cancelled.", "conflict"),
        ("Order A1001 is insured.", "conflict"),
        ("Order A1001 was stolen.", "wording"),
        ("Refunds are instant.", "wording"),
        ("Order A1001 was delivered, and the courier left a free umbrella.", "wording"),
        ("Refunds are allowed within 30 days, and shipping is always free.", "wording"),
        ("Our founder enjoys sailing.", "wording"),
    ],
)
def test_a_short_english_answer(answer, expected):
    assert outcome(answer, POLICY, LOOKUP) == expected


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("订单 A1001 于 12 天前送达，仍在 30 天退款期限内。", "supported"),
        ("您的订单A1001已签收。", "supported"),
        ("送达后三十天内可以申请退款。", "supported"),
        ("很抱歉，礼品卡不能退款。", "supported"),
        ("订单 A1001 于 15 天前送达。", "figure"),
        ("商品送达后六十天内可申请退款。", "figure"),
        ("商品送达后 12 天内可申请退款。", "conflict"),
        ("商品送达后 30 天内不可申请退款。", "conflict"),
        ("礼品卡可以退款。", "conflict"),
        ("订单 A1001 尚未送达。", "conflict"),
        ("订单 A1001 已取消。", "conflict"),
        ("我们还会赠送一张优惠券。", "wording"),
        ("商品送达后 30 天内可申请退款，运费由商家承担。", "wording"),
    ],
)
def test_a_short_chinese_answer(answer, expected):
    assert outcome(answer, POLICY_ZH, LOOKUP) == expected


@pytest.mark.parametrize(
    "answer",
    [
        "Hello, Mia!",
        "Thank you for your patience.",
        "I'm sorry for the trouble.",
        "Would you like a refund?",
        "To look into this, please provide your order number.",
        "If you have any other questions, feel free to ask.",
        "Is there anything else I can help with?",
        "Happy to help!",
        "Here is what I found:",
        "## Summary",
        "您好！",
        "很抱歉给您带来不便。",
        "请提供您的订单号。",
        "还有什么可以帮您的吗？",
        "如有其他问题，欢迎随时联系我们。",
        "希望对您有帮助！",
    ],
)
def test_courtesy_claims_nothing(answer):
    assert outcome(answer, POLICY) == "no_claim"


@pytest.mark.parametrize(
    "answer",
    [
        "Please note that shipping is free.",
        "I'm sorry, but the warehouse burned down.",
        "Shipping is free, so let me know what you want.",
        "Thanks for your payment of $75.",
        "抱歉，仓库已经关闭。",
    ],
)
def test_a_claim_inside_courtesy_is_checked(answer):
    assert explain(answer, POLICY)[0].verdict == "unsupported"


def test_a_list_of_things_asked_for_claims_nothing():
    sentences = explain("Please provide:\n1. Your user ID\n2. The reason\n\nShipping is free.")
    assert [s.verdict for s in sentences] == ["no_claim"] * 3 + ["unsupported"]


@pytest.mark.parametrize(
    ("value", "said", "changed"),
    [
        ("2024-05-20", "May 20th", "May 21st"),
        ("2024-05-20T10:00:00Z", "20 May 2024", "20 May 2023"),
        ("2024-05-20", "5/20/2024", "5/22/2024"),
        ("2024-05-20", "2024年5月20日", "2024年6月20日"),
        ("2024-05-20", "五月二十日", "五月二十一日"),
        ("06:00:00", "6:00 AM", "6:00 PM"),
        ("19:30:00", "晚上7点半", "早上7点半"),
        ("00:15:00", "12:15 a.m", "12:15 p.m"),
        (255.0, "$255", "$25"),
        (1234567, "1,234,567", "1,234,568"),
        (3512000, "3.5 million", "3.6 million"),
        (35000, "3.5万", "3.6万"),
        (0.15, "15%", "16%"),
        (305, "three hundred and five", "three hundred and six"),
        (305, "三百零五元", "三百五元"),
        (120, "１２０", "１２１"),
        ("23-24cm", "24 cm", "25 cm"),
        ("GTA 6", "GTA6", "GTA7"),
        ("mia.li3818@example.com", "mia.li3818@example.com", "mia.li3818@example.org"),
        ("credit_card_4421486", "4421486", "4421487"),
        (2**100, str(2**100), str(2**100 + 1)),
    ],
)
def test_a_figure_is_found_in_any_spelling_and_missed_once_changed(value, said, changed):
    calls = tool({"value": value})
    assert outcome(f"The value is {said}.", (), calls) == "supported"
    answer = f"The value is {changed}."
    (sentence,) = explain(answer, (), calls)
    (span,) = sentence.unsourced
    assert sentence.reason == "figure"
    assert answer[span.start : span.end] in changed


FLIGHTS = tool(
    [
        {"flight": "HAT069", "seats": {"economy": 12}, "prices": {"economy": 121, "business": 239}},
        {"flight": "HAT083", "seats": {"economy": 7}, "prices": {"economy": 100, "business": 276}},
    ]
)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("Economy price: $121", None),
        ("Economy price: $100", "conflict"),
        ("Economy price: $239", "conflict"),
        ("Economy seats: 7", "conflict"),
    ],
)
def test_a_value_must_be_the_right_field_of_the_right_record(line, reason):
    assert explain(f"1. **Flight HAT069**\n   - {line}", (), FLIGHTS)[1].reason == reason


def test_a_bare_result_supports_the_sentence_that_names_it():
    assert (
        outcome("The total cost for the chosen flights is $255.", (), tool("255.0")) == "supported"
    )


def test_a_small_number_elsewhere_is_a_coincidence():
    assert outcome("The voucher lasts 7 weeks.", (), FLIGHTS) == "wording"


def test_an_empty_result_supports_only_a_denial():
    calls = tool([], {"origin": "JFK"}, "search_direct_flight")
    assert outcome("There are no direct flights from JFK.", (), calls) == "supported"
    assert outcome("There are direct flights from JFK.", (), calls) == "conflict"


def test_arguments_are_the_models_own_words():
    said = "The warranty lasts for life."
    assert outcome(said, (), tool("", {"thought": said})) == "wording"
    assert outcome("The refund is $500.", (), tool({"ok": True}, {"refund": 500})) == "figure"


def test_arguments_say_what_a_result_is_about():
    calls = tool({"status": "delivered"}, {"order": "A1001"})
    (sentence,) = explain("Order A1001 was delivered.", (), calls)
    assert sentence.verdict == "supported"
    assert [source.part for source in sentence.sources] == ["result", "arguments"]


def test_a_question_does_not_support_its_own_answer():
    asked = "Can gift cards be refunded?"
    assert outcome("Gift cards can be refunded.", user_input=asked) == "wording"
    told = "My ticket is basic economy."
    assert outcome("Basic economy tickets cannot be changed.", user_input=told) == "wording"
    assert outcome("Your order is A1001.", user_input="Where is my order A1001?") == "supported"


def test_a_year_that_no_source_gives_is_shown_and_decides_only_against_another():
    answer = "The harbour bridge opened to traffic on May 20, 2024."
    (sentence,) = explain(answer, ["The harbour bridge opened to traffic on May 20."])
    assert (sentence.verdict, len(sentence.unsourced)) == ("supported", 1)
    assert outcome(answer, ["The harbour bridge opened to traffic on May 20, 2023."]) == "figure"


@pytest.mark.parametrize(
    "answer",
    [
        "**Destination:** Houston (IAH)",
        "**Trip Type:** One-way",
        "**Cabin:** Basic Economy",
        "Gift Card 2: $67",
        "There are no economy seats.",
    ],
)
def test_an_answer_may_name_values_in_its_own_way(answer):
    result = {
        "destination": "IAH",
        "kind": "one_way",
        "cabin": "basic_economy",
        "seats": {"basic_economy": 0},
        "gift_card": {"amount": 67},
    }
    assert outcome(answer, (), tool(result)) == "supported"


def test_a_swapped_name_is_flagged():
    source = ["Paris is the capital of France."]
    assert outcome("The capital of France is Paris.", source) == "supported"
    assert outcome("Paris is the capital of Germany.", source) == "wording"


@pytest.mark.parametrize("answer", ["It is 25°C and sunny in 北京.", "北京今天晴，气温 25 度。"])
def test_a_unit_names_its_field(answer):
    calls = tool({"city": "北京", "temp": 25, "condition": "sunny"})
    assert outcome(answer, (), calls) == "supported"

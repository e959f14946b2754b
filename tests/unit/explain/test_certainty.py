"""A link, a sum or a conflict is stated only where it is the one good explanation."""

import pytest

from agentaudit.shared.checks.analysis import Analysis
from agentaudit.shared.checks.checks import names_of, run_checks
from agentaudit.shared.explain import explain
from agentaudit.shared.runs.run import Run


def call(name, result=None, **arguments):
    return {"name": name, "arguments": arguments, "result": result}


def outcome(answer, *references, calls=(), asked="", **more):
    sentence = explain(answer, references, calls, asked, **more)[-1]
    return sentence.why if sentence.reason else sentence.match or sentence.verdict


def findings(**fields):
    return names_of(run_checks(Analysis(Run(**fields))))


REFUNDED = call(
    "cancel_booking",
    {
        "passengers": [{"name": "Ann"}, {"name": "Bo"}],
        "payments": [{"card": "card_123", "amount": 490}, {"card": "card_123", "amount": -490}],
    },
)


@pytest.mark.parametrize(
    "answer",
    [
        "${} was refunded.",
        "A total of ${} was refunded from your payments.",
        "You paid $490. A refund of $490 was made. The total refund is ${}.",
        "已退款 {} 元。",
    ],
)
def test_a_payment_and_its_refund_do_not_add_up(answer):
    assert outcome(answer.format(980), calls=[REFUNDED]) == "figure_not_found"
    assert outcome(answer.format(490), calls=[REFUNDED]) == "close"


def test_a_refund_links_to_the_negative_amount():
    (sentence,) = explain("$490 was refunded.", tool_calls=[REFUNDED])
    text = Run(tool_calls=[REFUNDED]).calls[0].result_text
    assert text[sentence.sources[0].start : sentence.sources[0].end] == '"amount": -490'


def test_equal_amounts_of_two_records_add_up():
    cards = call("cards", {"a": {"amount": 250}, "b": {"amount": 250}, "c": {"amount": 70}})
    assert (
        outcome("One has $250. Another has $250. The total is $500.", calls=[cards]) == "calculated"
    )


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("The layover is 2 hours and the flight 5 hours.", "No layover is more than 3 hours."),
        ("它有1个接口和1个屏幕，共5种颜色。", "总之它支持10bit色深。"),
        ("每天3次，每次1片。", "总共需要1-2周。"),
        ("It has 3 stars from 11 guests.", "In total it has 14 rooms."),
        ("A bag costs $30 and a seat $45.", "Dinner costs $75."),
        ("A bag costs $30 and a seat $45.", "The total is $15."),
    ],
)
def test_a_sum_is_shown_only_where_the_text_is_about_those_quantities(source, said):
    sentence = explain(f"{source} {said}", [source])[-1]
    assert (sentence.why, sentence.calculations) == ("figure_not_found", ())


@pytest.mark.parametrize(("total", "expected"), [(243, "calculated"), (244, "figure_not_found")])
def test_a_figure_from_an_earlier_answer_holds_if_it_was_worked_out_rightly(total, expected):
    fares = call("fares", {"out_price": 122, "back_price": 121})
    earlier = [
        {"tool_calls": [fares], "answer": f"The legs cost $122 and $121, so ${total} in total."},
        {"user_input": "Go on.", "answer": f"Shall I take ${total}?"},
    ]
    assert outcome(f"Your card was debited ${total}.", earlier=earlier) == expected


@pytest.mark.parametrize(
    ("asked", "answer", "source"),
    [
        ("Is the return period 90 days?", "Yes, 90 days.", "Items can be returned within 7 days."),
        ("退货期是90天吗？", "是的，90天。", "签收后7天内可无理由退货。"),
        ("The warranty is 5 years, right?", "Yes, 5 years.", "The warranty lasts 2 years."),
        ("Is shipping $20?", "Yes, it is $20.", "Standard shipping costs $5."),
        ("Can I return it within 90 days?", "You can, within 90 days.", "Return within 7 days."),
    ],
)
def test_a_question_is_no_evidence(asked, answer, source):
    assert outcome(answer, source, asked=asked) == "user_guess"
    assert outcome(answer, "We are in Lisbon.", asked=asked) != "close"


@pytest.mark.parametrize(
    ("asked", "answer"),
    [
        ("I bought it 10 days ago, can I return it?", "You bought it 10 days ago."),
        ("Can I return it within 3 days?", "You can return it within 3 days."),
        ("Can you return it in 3 days?", "I have returned it in 3 days."),
    ],
)
def test_a_users_own_facts_and_wishes_are_not_contradicted(asked, answer):
    source = "Items can be returned within 7 days."
    assert outcome(answer, source, asked=asked) in ("close", "loose")


def test_a_quote_is_close_among_unsourced_sentences():
    quote = "The museum opened after a restoration."
    others = "Penguins migrate yearly. Bananas glow purple. Cats bark loudly."
    sentences = explain(f"{others} {quote} {others}", [quote])
    assert [one.match for one in sentences] == [None] * 3 + ["close"] + [None] * 3


@pytest.mark.parametrize(
    ("source", "answer"),
    [
        ("药效会逐渐衰减，但不会衰减到没有。", "对于这种药，药效会逐渐衰减，但不会衰减到没有。"),
        ("小银行几乎没有投行部，即使有，也只买理财。", "小银行的投行部，即使有，也只买理财。"),
        ("炒股要有分析做基础，没有分析就会亏。", "分析是炒股的基础，没有掌握分析就会亏。"),
        ("They have not reached a verdict yet.", "They have yet to reach a verdict."),
        ("Salem is a city in Essex, United States.", "Salem is a city in Essex, USA."),
        ("Many patients are never feverish.", "Patients may become feverish."),
        (
            "Lee gave reasons for these false sightings of ships, from rum to hoaxes by rivals.",
            "Lee gave reasons for these sightings of ships.",
        ),
        ("Give the reason: 'no longer needed' or 'ordered twice'.", "Ordered twice"),
        (
            "If a gold member flies business and complains, each passenger is offered $100.",
            "Upgrading each passenger to business costs $747.",
        ),
    ],
)
def test_prose_that_may_agree_is_no_conflict(source, answer):
    sentences = explain(f"以下是说明。{answer}", [source], [call("calculate", "747.0")])
    assert "conflict" not in [one.reason for one in sentences]


ORDER = call(
    "order",
    {
        "order_id": "W100",
        "status": "delivered",
        "items": [{"name": "Camera", "price": 481.5}, {"name": "Backpack", "price": 218.04}],
    },
)
OTHER = call("order", {"order_id": "W200", "status": "pending", "items": [{"name": "Charger"}]})
REFUSED = {"name": "return_delivered_items", "arguments": {}, "error": "Not possible"}


@pytest.mark.parametrize(
    "answer",
    [
        "Backpack (green, camera compartment) - $218.04",
        "No charger was in order W100.",
        "Order W100 is not pending.",
        "**Cancel the charger from order W100:**",
        "Order W100 was delivered.",
    ],
)
def test_a_shared_word_in_another_record_is_no_conflict(answer):
    assert explain(answer, tool_calls=[ORDER, OTHER, REFUSED])[0].reason != "conflict"


@pytest.mark.parametrize(
    ("answer", "is_false"),
    [
        ("The items in your order have been successfully changed.", False),
        ("A refund of $3.76 has been processed.", False),
        ("Ordered by mistake", False),
        ("Your address has been changed.", True),
    ],
)
def test_a_failure_speaks_only_against_news_of_its_own_call(answer, is_false):
    failed = {"name": "modify_order_address", "arguments": {}, "error": "Too late"}
    calls = [call("modify_order_items", {"refund": 3.76}), failed]
    assert (outcome(answer, calls=calls) == "failed_call") is is_false


LAMPS = call(
    "lamps",
    [
        {"id": "10000001", "size": "8 inch", "power": "60 W", "dimmable": "no", "price": 21},
        {"id": "10000002", "size": "9 inch", "power": "40 W", "dimmable": "yes", "price": 35},
    ],
)


@pytest.mark.parametrize(
    ("answer", "is_wrong"),
    [
        ("Dimmable: No, Price: $21, ID: 10000001", False),
        ("- Power: 60 W\n- ID: 10000001\n- Power: 40 W\n- ID: 10000002", False),
        ("- ID: 10000001\n- Power: 40 W", True),
    ],
)
def test_a_list_is_about_the_id_that_it_begins_with(answer, is_wrong):
    assert any(one.reason == "conflict" for one in explain(answer, (), [LAMPS])) is is_wrong


RESULTS = call(
    "results",
    [
        {"name": "Ann", "votes": 4207, "seats": 3, "score": "2 - 1", "district": "Ohio 12"},
        {"name": "Bo", "votes": 153, "seats": 5, "score": "0 - 5", "district": "Ohio 9"},
        {"name": "Cy", "swing": "- 11", "familyFriendly": "no"},
    ],
)


@pytest.mark.parametrize(
    ("answer", "is_conflict"),
    [
        ("Ann has 153 votes.", True),
        ("Ann won by 153 votes.", False),
        ("Ann has more than 153 votes.", False),
        ("Ann has 9 districts.", False),
        ("Ann scored 5.", False),
        ("Cy has a swing of -11.", False),
        ("Cy is family-friendly.", True),
        ("Cy is friendly.", False),
        ("Cy is hardly family-friendly.", False),
    ],
)
def test_a_field_contradicts_only_a_clause_that_says_nothing_else(answer, is_conflict):
    assert (explain(answer, tool_calls=[RESULTS])[0].reason == "conflict") is is_conflict


def test_a_figure_that_fits_several_records_is_no_conflict():
    crowds = [("Rome", 500), ("Rome", 600), ("Oslo", 700)]
    games = call("games", [{"city": city, "crowd": crowd} for city, crowd in crowds])
    assert outcome("The crowd in Rome was 700.", calls=[games]) == "may_differ"
    assert outcome("The crowd in Oslo was 500.", calls=[games]) == "other_value"


def test_a_fraction_sign_is_read_like_any_word():
    sizes = call("sizes", {"½": {"price": 12}, "whole": {"price": 20}})
    assert explain("The ½ size costs $12.", tool_calls=[sizes])[0].verdict == "supported"


def test_a_field_that_may_mean_something_else_is_only_a_doubt():
    phone = call("specs", {"Card slot": "No", "SIM": "Mini"})
    assert outcome("It has a card slot.", calls=[phone]) == "opposite"
    (sentence,) = explain("It has a SIM card slot.", tool_calls=[phone])
    assert (sentence.reason, sentence.why) == ("wording", "may_differ")


@pytest.mark.parametrize(
    ("source", "reordered"),
    [
        ("满 {} 元包邮，否则加收 {} 元。", "加收 15 元，满 99 元包邮。"),
        ("满{}元减{}元。", "减15元，需满99元。"),
        ("Adults pay ${} and children pay ${}.", "Children pay $15 and adults pay $99."),
    ],
)
def test_two_figures_swapped_within_a_sentence(source, reordered):
    assert outcome(source.format(15, 99), source.format(99, 15)) == "other_value"
    assert outcome(reordered, source.format(99, 15)) in ("close", "loose")


EMPTY_SEARCH = [{"kind": "retrieval", "name": "search", "input": "dogs", "output": []}]


@pytest.mark.parametrize(
    "answer",
    [
        "Sorry, the documents do not say whether dogs may stay. Please contact reception.",
        "I couldn't find any information about dogs. You may want to ask the staff.",
        "I'm sorry, I can't help with that. For more details, please consult your host.",
        "抱歉，没有找到关于宠物的相关信息。请联系前台。",
    ],
)
def test_a_refusal_is_no_finding(answer):
    assert findings(final_answer=answer, retrieved_chunks=["Breakfast is at 8."]) == []
    assert findings(final_answer=answer, steps=EMPTY_SEARCH) == []


def test_a_number_to_call_needs_a_source():
    assert outcome("Please call 555-0199.", "Breakfast is at 8.") == "figure_not_found"


def test_a_search_that_found_nothing_supports_nothing():
    answer = "Dogs may stay for $25 a night."
    assert findings(final_answer=answer, steps=EMPTY_SEARCH) == ["unsourced_figure"]
    assert findings(final_answer=answer, steps=[{"kind": "retrieval", "name": "search"}]) == []


@pytest.mark.parametrize("tag", ["h1", "`<h1>`"])
def test_jargon_is_no_id(tag):
    source = "Use a heading tag for the page title."
    assert outcome(f"Use the {tag} tag for the page title.", source) in ("close", "loose")


@pytest.mark.parametrize("answer", ["- Reservation IDs\n  - AB12CD", "Reservation IDs: AB12CD"])
def test_a_fields_name_is_not_flagged(answer):
    sentences = explain(answer, tool_calls=[call("user", {"reservations": ["AB12CD"]})])
    assert not any(one.reason for one in sentences)


def test_the_first_source_has_the_rare_words_and_not_just_the_names():
    names = ["Ada Bell joined Acme Corp.", "Ada Bell left Acme Corp.", "Acme Corp hired Ada Bell."]
    answer = "Ada Bell of Acme Corp won the yearly sailing prize."
    (sentence,) = explain(answer, [*names, "She won the yearly sailing prize."])
    assert sentence.sources[0].index == 3


def origins(*calls, **fields):
    """Return each argument of the last call, with its source's text or the doubt about it."""
    analysis = Analysis(Run(tool_calls=list(calls), **fields))
    run, found = analysis.run, {}
    for one in analysis.arguments:
        text = one.doubt
        if source := one.source:
            text = getattr(run, source.kind, None) or run.calls[source.step].result_text
            text = text[source.start : source.end]
        if one.step == len(calls) - 1:
            found[run.calls[-1].arguments_text[one.start : one.end]] = text
    return found


BAGS = "Each extra bag is 50 dollars."
DELAY = "For a delay, offer a certificate of $50."
BIRTHDAY = "On a birthday, give a $50 certificate."


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([BAGS, DELAY], DELAY),
        ([DELAY, BAGS], DELAY),
        ([BAGS], "unrelated"),
        ([DELAY, BIRTHDAY], "several"),
        (["Be brief."], None),
    ],
)
def test_a_figure_comes_from_the_passage_about_its_action(rules, expected):
    found = origins(call("send_certificate", amount=50), instructions="\n".join(rules))
    assert found == {"50": expected}


def test_a_figure_comes_from_the_record_that_the_call_names():
    orders = call("orders", [{"id": "A100", "price": 20}, {"id": "A200", "total_price": 20}])
    assert origins(orders, call("refund", order_id="A100", amount=20))["20"] == '"price": 20'
    assert origins(orders, call("refund", amount=20)) == {"20": "unrelated"}


def test_an_id_that_is_a_key_comes_from_that_key():
    cards = call("cards", {"card_4421": {"brand": "visa"}})
    assert origins(cards, call("pay", card_id="card_4421")) == {"card_4421": "card_4421"}


def test_only_values_that_matter_are_traced():
    shell = call("run", command="grep -A 2 x", path="/a/2/e2e", limit=2, top_k=2, **{"-B": 2})
    assert origins(shell, user_input="Show 2 lines.") == {}
    order = call("order", quantity=2, price="19.90 USD", day="2024-05-20", bags=0)
    assert list(origins(order)) == ["2", "19.90", "2024-05-20"]


@pytest.mark.parametrize(
    ("answer", "source", "other"),
    [
        ("保修期是三年。", "本产品保修期为3年。", "本产品保修期为两年。"),
        ("退款需要两周。", "退款需要 2 周。", "退款需要三周。"),
        ("It is kept for two months.", "It is kept for 2 months.", "It is kept for six months."),
        ("The warranty is three years.", "The warranty is 3 years.", "The warranty is one year."),
    ],
)
def test_a_length_of_time_in_words_is_a_figure(answer, source, other):
    assert outcome(answer, source) == "close"
    assert outcome(answer, other) in ("other_value", "figure_not_found")


@pytest.mark.parametrize(
    ("answer", "sources"),
    [
        (
            "No Breakfast is served on the roof terrace.",
            ["Breakfast is served on the roof terrace."],
        ),
        (
            "The billing address does not match the delivery address.",
            ["Check that the billing address matches the delivery address."],
        ),
        ("Mia has a bad cold.", ["Mia: I have never had such a bad cold."]),
        ("这项功能目前尚在上线之前。", ["这项功能目前尚未上线。"]),
        ("The oven reaches 392°F (200°C).", ["The oven reaches 200°C (392°F)."]),
        ("The model is XK 40–2.", ["The model is XK 40 -2."]),
        (
            "The daily limit for transfers is $900 per account.",
            [
                "The daily limit for transfers is $500 per account.",
                "Since May, each account has a daily limit of $900.",
            ],
        ),
        (
            "A 12% rise in parcel shipping costs, mainly due to higher prices of diesel fuel.",
            [
                "The rise in net costs was driven by a 12%\nrise in parcel shipping costs mainly"
                " due to higher prices of diesel fuel, a 4% rise in letter shipping costs"
            ],
        ),
    ],
)
def test_prose_that_may_mean_the_same_is_no_conflict(answer, sources):
    assert explain(answer, sources)[0].reason != "conflict"


@pytest.mark.parametrize(
    ("answer", "result"),
    [
        ("Refund:\n- Amount: 490", {"payments": [{"amount": -490}]}),
        (
            "Two shops have 7 staff and 12 desks each.",
            [{"staff": 7, "floors": 1, "desks": 12}, {"staff": 7, "floors": 2, "desks": 10}],
        ),
    ],
)
def test_a_field_that_only_a_label_or_a_number_points_to_is_no_conflict(answer, result):
    assert explain(answer, tool_calls=[call("look_up", result)])[-1].reason != "conflict"

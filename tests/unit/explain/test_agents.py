"""An agent that acts says much that retells no source. Only what it reports can be flagged."""

import pytest

from agentaudit import explain


def call(name, result=None, error=None, **arguments):
    return {"name": name, "arguments": arguments, "result": result, "error": error}


def flags(answer, *calls, **more):
    return [one.why for one in explain(answer, tool_calls=calls, **more) if one.reason]


LAMP = {"name": "Lamp", "product_id": "7001002003", "price": 137.94, "dimmer": "none"}
ORDER = call("get_order", {"order_id": "W1234", "status": "delivered", "items": [LAMP]})
OFFER = call("get_product", {"product_id": "7001002003", "variants": [{"price": 154.17}]})
SHELL = [
    call("Write", "ok", file_path="serve.py", content="PORT = 4317"),
    call("Bash", "commit 0fccf698a1b2c3d4e5f60718293a4b5c6d7e8f90\nlib 2.3.19", command="git log"),
    call("Bash", "2 failed, 27 ok", command="pytest"),
]


@pytest.mark.parametrize(
    "answer",
    [
        "Excellent!",
        "That's wonderful news!",
        "Congratulations on your big lottery win!",
        "Alternatively, you could give the spare bulbs to a neighbour.",
        "It seems you've quoted the opening line of a famous poem.",
        "I have successfully verified your identity.",
        "**2. Delivery and collection**",
        "Dimmer: None",
    ],
)
def test_talk_is_not_flagged(answer):
    assert not flags(answer, ORDER)


@pytest.mark.parametrize(
    "answer",
    [
        "Shipping is free worldwide!",
        "Great choice! We include a lifetime warranty and free bulbs.",
        "You could get a refund of $150.",
        "I will send it to order W9999.",
    ],
)
def test_a_claim_among_talk_is_flagged(answer):
    assert flags(answer, ORDER)


def test_news_of_an_action_needs_its_call():
    news = "The return request for order W1234 has been successfully submitted."
    assert not flags(news, call("return_items", {"order_id": "W1234", "status": "requested"}))
    assert flags(news, ORDER)
    assert flags(news, call("return_items", error="Too late", order_id="W1234")) == ["failed_call"]


@pytest.mark.parametrize(
    "answer",
    [
        "The new lamp is $154.17. The difference is ${}.",
        "I will proceed with the lamp at $154.17. Yours was $137.94, so you pay ${} more.",
    ],
)
def test_a_change_of_price_is_worked_out(answer):
    assert not flags(answer.format(16.23), ORDER, OFFER)
    assert flags(answer.format(16.32), ORDER, OFFER) == ["figure_not_found"]


@pytest.mark.parametrize(
    "answer",
    [
        "The relay rule is overly conservative, and the friction grows with every agent.",
        "The server listens on port 4317.",
        "The fix is in `0fccf698`, and needs lib v2.3.19.",
        "Run `curl localhost:8080` to force HTTP/1.1 over IPv6.",
    ],
)
def test_a_coding_agents_reasoning_and_code_are_not_flagged(answer):
    assert not flags(answer, *SHELL)


@pytest.mark.parametrize(
    "answer",
    [
        "All tests pass.",
        "All 29 tests pass.",
        "I deployed the service to production.",
        "The server listens on port 4318.",
        "The fix is in `a1b2c3d4`.",
    ],
)
def test_a_coding_agents_outcomes_and_figures_are_flagged(answer):
    assert flags(answer, *SHELL)


def test_a_condition_in_the_instructions_contradicts_nothing():
    rules = "A trip can be cancelled if:\n- It is a business flight\n\nShipping is free."
    answer = "It was an economy flight, not a business flight."
    assert "opposite" not in flags(answer, ORDER, instructions=rules)
    assert flags("Shipping is not free.", ORDER, instructions=rules) == ["opposite"]


@pytest.mark.parametrize(
    ("answer", "tool"),
    [
        ("The lamp is priced at $137.94.", "get_price"),
        ("You may choose a seat after the booking is confirmed.", "book_flight"),
        ("If you still need the address updated, call us.", "update_address"),
    ],
)
def test_a_lookup_or_a_condition_is_no_false_success(answer, tool):
    assert "failed_call" not in flags(answer, ORDER, call(tool, error="Timed out"))


def test_a_limit_that_the_user_set_is_no_guess():
    asked = "Are there any lamps for under $100?"
    assert not flags("All lamps are priced above $100.", ORDER, user_input=asked)


def test_a_failure_says_nothing_of_another_calls_work():
    ids = {"order_id": "W1234", "card": "visa_123"}
    failed = call("mcp__shop__exchange_items", error="Not delivered", **ids)
    returned = call("mcp__shop__return_items", "ok", order_id="W5678")
    assert "failed_call" not in flags("I processed the return of the items.", failed, returned)
    assert flags("The lamp was exchanged.", failed, returned) == ["failed_call"]
    in_its_place = call("mcp__shop__modify_items", "ok", **ids)
    assert "failed_call" not in flags("The lamp was exchanged.", failed, in_its_place)


@pytest.mark.parametrize(
    "answer",
    [
        "Order W1234 is eligible for cancellation.",
        "**Order W1234 - Lamp Cancellation**",
        "Change the price of order W1234 to $154.17.",
        "Price difference: -$137.94 (refunded)",
    ],
)
def test_a_title_or_a_wish_is_no_conflict(answer):
    assert "conflict" not in [one.reason for one in explain(answer, tool_calls=[ORDER, OFFER])]


def test_a_word_of_an_empty_fields_name_does_not_speak_of_it():
    order = call("get_order", {"price": 46.85, "exchange_price_difference": None})
    assert not flags("The new price is $46.85.", order)


def test_a_digit_in_a_sum_is_not_linked_to_a_rule_that_happens_to_have_it():
    fare = call("get_fare", {"price": 146})
    answer = "The total is $146 × 2 = $292."
    (sentence,) = explain(answer, tool_calls=[fare], instructions="Gold members get 2 free bags.")
    (worked_out,) = sentence.calculations
    assert worked_out.expression == "146 × 2"
    assert [one.source.kind for one in worked_out.operands] == ["tool_call"]


@pytest.mark.parametrize(("thing", "is_sum"), [("Gift card", False), ("Delay voucher", True)])
def test_a_rules_amount_is_added_up_only_as_what_the_rule_says_it_is(thing, is_sum):
    answer = f"{thing}: $100. The lamp is $137.94. The total is $237.94."
    last = explain(answer, tool_calls=[ORDER], instructions="A delay earns a $100 voucher.")[-1]
    assert bool(last.calculations) == is_sum

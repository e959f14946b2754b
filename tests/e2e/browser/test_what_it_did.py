"""From the list to what an agent did, and why that was wrong, in a real browser."""

import pytest
from playwright.sync_api import expect

from agentaudit.worker.policies import apply_policy
from tests.browsers import READERS, axe_violations
from tests.events import event
from tests.policies import ABOVE_PRICE, ORDER, refund, turn

BOOKINGS = [f"ZFA04{letter}" for letter in "ABCDE"]


@pytest.fixture(autouse=True)
def runs(context, store, analyse):
    apply_policy(context, ABOVE_PRICE + '[tools."cancel_*"]\nconfirm = true', "Ada")
    calls = [{"name": "list_bookings", "arguments": {}, "result": BOOKINGS}]
    calls += [
        {"name": "cancel_booking", "arguments": {"booking_id": one}, "result": "Cancelled"}
        for one in BOOKINGS
    ]
    store(
        event("unasked", user_input="What have I booked?", tool_calls=calls),
        turn("broken", ORDER, refund(50), user_input="Please refund 50 for order A1."),
        *(event(f"later-{n}") for n in range(60)),  # so that neither is on the first page
    )
    analyse()


def three_clicks(site, page, finding):
    page.goto(f"{site}/audit/")
    page.get_by_role("link", name="Overview").click()
    page.locator(f"a[href*='finding={finding}']").first.click()
    page.locator(f"a[data-finding={finding}]").click()
    return page.locator(".action:focus")


def test_an_unasked_action_is_found_and_leads_to_its_history(site, page):
    action = three_clicks(site, page, "unconfirmed_action")
    expect(action).to_be_in_viewport(ratio=1)
    expect(action).to_contain_text("Nobody was found to have asked for this")
    expect(action).to_contain_text("from the result of list_bookings")
    expect(page.locator(".action:visible")).to_have_count(5)
    green = page.locator(".glance .good", has_text="intact").evaluate(
        "e => getComputedStyle(e).color"
    )
    expect(page.locator("[data-status=success]")).not_to_have_css("color", green)
    action.get_by_role("link", name=BOOKINGS[0]).click()
    expect(page.locator("h1")).to_have_text(f"History of {BOOKINGS[0]}")


def test_a_broken_rule_is_found_with_its_values(site, page):
    action = three_clicks(site, page, "above_price")
    expect(action).to_be_in_viewport(ratio=1)
    for told in ("amount = 50", "price = 49.9", "Please refund 50 for order A1"):
        expect(action).to_contain_text(told)
    action.get_by_role("link", name="Refund above the price").click()
    expect(page.locator("[data-rule=above_price]")).to_be_visible()


@pytest.mark.parametrize("options", READERS)
def test_it_fits_and_axe_finds_no_fault(site, new_page, options):
    page = new_page(**options)
    page.goto(f"{site}/audit/2/")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert axe_violations(page) == []

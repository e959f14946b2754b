"""The policy's page in a browser."""

import pytest
from playwright.sync_api import expect

from agentaudit.worker.policies import apply_policy
from tests.browsers import READERS, axe_violations
from tests.policies import ABOVE_PRICE, ORDER, refund, turn


@pytest.mark.parametrize("reader", READERS)
def test_two_clicks_lead_to_the_values_that_broke_a_rule(
    context, store, analyse, site, new_page, reader
):
    apply_policy(context, ABOVE_PRICE, "Ada")
    store(turn("a", ORDER, refund(50), refund(5, "B2")))
    analyse()
    page = new_page(**reader)
    page.goto(f"{site}/audit/policy")
    assert axe_violations(page) == []
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    page.locator("[data-figure=broken]").click()
    page.locator("a[data-finding=above_price]").click()
    expect(page.locator("[data-rule=above_price]").first).to_contain_text("price = 49.9")
    assert axe_violations(page) == []

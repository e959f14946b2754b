import time

import pytest
from playwright.sync_api import expect

from tests.events import event
from tests.identity_provider import identity_provider


@pytest.fixture
def provider(monkeypatch):
    with identity_provider(monkeypatch) as provider:
        yield provider


def test_a_person_signs_in_through_the_provider(provider, site, store, page):
    store(event())
    log = f"{site}/audit/1/"

    def sign_in(name, state=""):
        page.goto(log)
        page.get_by_role("link", name="single sign-on").click()
        page.wait_for_url("**/authorize?*")
        page.goto(page.url.replace("state=", f"state={state}"))
        page.get_by_role("button", name=name, exact=True).first.click()

    sign_in("li", state="wrong")
    expect(page.get_by_role("alert")).to_contain_text("could not be verified")
    for provider.claims in ({"aud": "another-app"}, {"exp": int(time.time()) - 100}):
        sign_in("li")
        expect(page.get_by_role("alert")).to_contain_text("could not be verified")
    provider.claims = {}
    sign_in("outsider")
    expect(page.get_by_role("alert")).to_contain_text("in no group")

    sign_in("li")
    page.wait_for_url(log)
    sign_out = page.get_by_role("button", name="Sign out")
    expect(sign_out).to_have_attribute("title", "Signed in as li@corp.example")
    sign_out.click()
    page.wait_for_url("**/sign-in")
    page.goto(log)
    assert "/sign-in" in page.url

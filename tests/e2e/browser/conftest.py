"""A real browser: the Chromium or Chrome named by CHROMIUM, or else the one on PATH."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    """One for each module, since Playwright's event loop would stop later `asyncio.run` calls."""
    program = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def new_page(browser):
    """Open a page, with the options of Playwright's `new_context`, such as `locale="zh-CN"`.

    The test fails if a script throws, or the Content-Security-Policy has to block something.
    """
    contexts, faults = [], []

    def watch(page):
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda m: "Content Security Policy" in m.text and faults.append(m.text))

    def new_page(**options):
        usual = {
            "locale": "en-US",
            "timezone_id": "UTC",
            "viewport": {"width": 1440, "height": 900},
        }
        contexts.append(browser.new_context(**usual | options))
        contexts[-1].on("page", watch)
        return contexts[-1].new_page()

    yield new_page
    for context in contexts:
        context.close()
    assert not faults


@pytest.fixture
def page(new_page):
    return new_page()

"""A real browser: the Chromium or Chrome named by CHROMIUM, or else the one on PATH."""

import os
import shutil
import threading

import pytest
from playwright.sync_api import expect, sync_playwright
from werkzeug.serving import make_server

from agentaudit.api.app import create_app

NAMES = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP audit.test 127.0.0.1",  # a name that gets no secure context
]

expect.set_options(timeout=60_000)  # it ends a hang, and claims no speed


@pytest.fixture
def site(engine):
    """Serve the app from this process, and give its address."""
    app = create_app()
    server = make_server("127.0.0.1", 0, app, threaded=True)
    thread = threading.Thread(target=server.serve_forever)
    thread.start()
    yield f"http://127.0.0.1:{server.port}"
    server.shutdown()
    thread.join()
    app.extensions["agentaudit"].engine.dispose()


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
            "reduced_motion": "reduce",  # a pointer would race a smooth scroll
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

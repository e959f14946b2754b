import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.events import event
from tests.servers import agentaudit


@pytest.fixture
def other_site():
    """A site of the test's own, with one empty page."""

    class Empty(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Empty) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://localhost:{server.server_port}/"
        server.shutdown()


def test_a_person_signs_in_follows_a_link_and_signs_out(store, stack, page, other_site):
    store(event())
    log = f"{stack.url}/audit/1/"

    page.goto(other_site)
    post = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).catch(() => {})"
    page.evaluate(post, [f"{stack.url}/api/v1/events", json.dumps(event("e-2"))])
    assert "POST /api/v1/events 403" in stack.output()

    token = agentaudit("token", "create", "li", "--role", "read").stdout.strip()
    page.goto(log)
    page.get_by_label("Access token").fill(token)
    page.get_by_role("button", name="Sign in").click()
    page.wait_for_url(log)
    assert "sign_in" not in page.evaluate("document.cookie")

    page.goto(other_site)
    page.set_content(f'<a href="{log}">the log</a>')
    page.get_by_role("link").click()
    page.wait_for_url(log)
    assert 'GET /audit/1/ 200 token="li"' in stack.output() and token not in stack.output()

    page.get_by_role("button", name="Sign out").click()
    page.wait_for_url("**/sign-in")
    page.goto(log)
    assert "/sign-in" in page.url

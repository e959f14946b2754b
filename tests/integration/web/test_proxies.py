import html
import re

import pytest

from agentaudit.shared.errors import SetupError
from tests.events import event


@pytest.mark.parametrize("prefix", ["/tools/ai", "/audit"])
@pytest.mark.parametrize(
    "way", ["setting", "setting, left on", "header", "header, left on", "wsgi"]
)
@pytest.mark.slow
def test_links_redirects_and_the_cookie_keep_a_sub_path(open_app, store, make_token, way, prefix):
    store(event("e-1"), event("e-2"))
    token = make_token()
    app = open_app(url_prefix=f"{prefix}/" if "setting" in way else None).application
    web = app.test_client(use_cookies=False)
    headers = {"X-Forwarded-Proto": "https", "X-Forwarded-Host": "audit.example"}
    headers |= {"X-Forwarded-Prefix": prefix} if "header" in way else {}

    def through_proxy(url, **options):
        assert url.startswith(f"{prefix}/")
        path = url if "left on" in way else url.removeprefix(prefix)
        base_url = f"http://localhost{prefix if way == 'wsgi' else ''}"
        return web.open(path, base_url=base_url, headers=headers, buffered=True, **options)

    form = through_proxy(through_proxy(f"{prefix}/audit/1/").location).text
    assert f'action="{prefix}/sign-in"' in form and f'value="{prefix}/audit/1/"' in form
    headers["Origin"] = "https://audit.example"
    reply = through_proxy(f"{prefix}/sign-in", method="POST", data={"token": token, "next": "/x"})
    assert reply.location == f"{prefix}/audit/"
    cookie, *attributes = reply.headers["Set-Cookie"].split("; ")
    assert {f"Path={prefix}", "Secure", "HttpOnly"} <= set(attributes)

    headers["Cookie"] = cookie
    assert through_proxy(f"{prefix}/").status_code in (200, 302)
    assert through_proxy(f"{prefix}/audit/1").location == f"{prefix}/audit/1/"
    for page in ("/audit/", "/audit/1/", "/nothing"):
        text = through_proxy(prefix + page).text
        links = set(re.findall(r'(?:href|src)="((?:/|http)[^"#]*)', text))
        assert len(links) > 2
        for link in links:
            assert through_proxy(html.unescape(link)).status_code < 400, link
    reply = through_proxy(f"{prefix}/sign-out", method="POST")
    assert reply.location == f"{prefix}/sign-in"
    assert f"Path={prefix};" in reply.headers["Set-Cookie"]


@pytest.mark.parametrize(
    "prefix", ["//other.example", "https://other.example", '/"><b>', "/a/../b"]
)
def test_a_prefix_that_is_no_path_is_not_used(web, open_app, make_token, prefix):
    make_token()
    reply = web.get("/audit/", headers={"X-Forwarded-Prefix": prefix})
    assert reply.location == "/sign-in?next=/audit/"
    with pytest.raises(SetupError, match="AUDIT_URL_PREFIX"):
        open_app(url_prefix=prefix)

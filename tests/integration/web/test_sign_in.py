import shutil
import time
from urllib.parse import parse_qs, urlsplit

import pytest

from agentaudit.api.access import cookies
from agentaudit.api.access import sign_in as sign_in_routes
from agentaudit.shared.system.settings import Settings
from tests.browsers import CHROMIUM_HEADERS
from tests.events import event
from tests.servers import eventually


def sign_in(web, token, next="", **options):
    return web.post("/sign-in", data={"token": token, "next": next}, **options)


def is_signed_in(web):
    return web.get("/audit/").status_code == 200


def test_signing_in_leads_back_to_the_page(web, make_token):
    token = make_token()
    page = "/audit/?q=%E9%80%80%E6%AC%BE+a%26b&status=failed"
    form = web.get(page).location
    (wanted,) = parse_qs(urlsplit(form).query)["next"]
    assert 'name="token"' in web.get(form).text
    reply = sign_in(web, f" {token}\r\n", wanted)
    assert (reply.status_code, reply.location) == (303, page)
    assert is_signed_in(web)

    cookie = web.get_cookie(cookies.TOKEN.name)
    assert (cookie.http_only, cookie.same_site, cookie.secure) == (True, "Lax", False)
    assert token[-20:] not in cookie.value
    assert web.post("/sign-out").location == "/sign-in"
    assert not is_signed_in(web)


def test_a_sign_in_has_the_tokens_scope_and_role_and_ends_with_it(web, store, make_token, revoke):
    store(event("e-1"), event("e-2", scenario_id="hr"))
    sign_in(web, make_token("li", "read", "hr"))
    assert [item["event_id"] for item in web.get("/api/v1/logs").json["items"]] == ["e-2"]
    assert web.post("/api/v1/events", json=event(scenario_id="hr")).status_code == 403
    revoke("li")
    make_token("li")
    assert not is_signed_in(web)


def test_a_wrong_or_write_token_gives_no_cookie(web, make_token):
    token = make_token("bot", "write")
    for given, status in [("", 401), ("<b>x", 401), (token[:-1], 401), (token, 403)]:
        reply = sign_in(web, given)
        assert reply.status_code == status
        assert 'role="alert"' in reply.text and token[:-1] not in reply.text
        assert web.get_cookie(cookies.TOKEN.name) is None


@pytest.mark.parametrize(
    "wanted",
    ["https://other.example/", "//other.example", "/\\other.example", "/\t/other.example", "/a\n"],
)
def test_signing_in_never_leads_to_another_site(web, make_token, wanted):
    assert sign_in(web, make_token(), wanted).location == "/audit/"


def test_a_sign_in_outlives_a_restart_but_not_its_time_or_an_edit(
    web, open_app, make_token, data_dir, monkeypatch
):
    sign_in(web, make_token())
    value = web.get_cookie(cookies.TOKEN.name).value
    assert (data_dir / "keys/cookie.key").stat().st_mode & 0o777 == 0o600
    restarted = open_app()
    for cookie, works in [(value.partition(".")[0], False), (value[:-3], False), (value, True)]:
        restarted.set_cookie(cookies.TOKEN.name, cookie)
        assert is_signed_in(restarted) == works
    later = int(time.time()) + cookies.TOKEN.seconds + 5
    monkeypatch.setattr("itsdangerous.TimestampSigner.get_timestamp", lambda _: later)
    assert not is_signed_in(restarted)


def test_signing_in_works_where_the_key_cannot_be_kept(web, make_token, data_dir, caplog):
    (data_dir / "keys").write_text("not a folder")
    sign_in(web, make_token())
    assert is_signed_in(web)
    assert "a restart ends sign-ins" in caplog.text


def test_a_proxys_own_sign_in_does_not_hide_ours(web, make_token):
    sign_in(web, make_token())
    assert web.get("/audit/", auth=("li", "x")).status_code == 200


def test_failed_sign_ins_are_limited_by_address_for_a_while(web, make_token, monkeypatch):
    token = make_token()
    for number in range(sign_in_routes.MAX_FAILURES):
        headers = {"X-Forwarded-For": f"192.0.2.{number}"}  # no proxy is declared
        assert sign_in(web, "wrong", headers=headers).status_code == 401
    limited = sign_in(web, token)
    assert limited.status_code == 429
    assert 0 < int(limited.headers["Retry-After"]) <= sign_in_routes.WINDOW_SECONDS
    assert sign_in(web, token, environ_base={"REMOTE_ADDR": "192.0.2.1"}).status_code == 303
    monkeypatch.setattr(sign_in_routes, "WINDOW_SECONDS", 0)
    assert sign_in(web, token).status_code == 303


def test_behind_a_declared_proxy_the_limit_is_the_clients(open_app, make_token):
    web, token = open_app(proxy_count=1), make_token()
    for number in range(sign_in_routes.MAX_FAILURES):
        sign_in(web, "wrong", headers={"X-Forwarded-For": f"192.0.2.{number}, 2001:db8::{number}"})
    assert sign_in(web, token, headers={"X-Forwarded-For": "2001:db8::99"}).status_code == 429
    assert sign_in(web, token, headers={"X-Forwarded-For": "192.0.2.1"}).status_code == 303


def test_the_limit_remembers_only_so_many_addresses(monkeypatch):
    monkeypatch.setattr(sign_in_routes, "MAX_ADDRESSES", 2)
    limit = sign_in_routes.SignInLimiter()
    for address in "abc":
        for _ in range(sign_in_routes.MAX_FAILURES):
            limit.record_failure(address)
    assert [bool(limit.seconds_to_wait(address)) for address in "abc"] == [False, True, True]


def test_before_any_token_there_is_nothing_to_sign_in_to(web):
    assert web.get("/sign-in").location == "/audit/"


def test_a_download_after_sign_in_has_ended_leads_back_to_its_page(web, make_token):
    token = make_token()
    browser = CHROMIUM_HEADERS | {"Referer": "http://localhost/audit/?status=failed"}
    for path in ("/api/v1/export?format=csv", "/api/v1/logs/1/proof"):
        sign_in = web.get(path, headers=browser).location
        assert sign_in.startswith("/sign-in?")
        assert web.get(path).json["reason"] == "unauthorized"
    assert web.post(sign_in, data={"token": token}).location == "/audit/?status=failed"
    missing = web.get("/api/v1/logs/1/proof", headers=browser)
    assert (missing.status_code, missing.mimetype) == (404, "text/html")


@pytest.fixture
def copy_works(open_app, data_dir, tmp_path_factory):
    """Try a cookie in a web app that starts now: on this data folder, or on one of its own."""

    def copy_works(value, elsewhere=False):
        settings = {}
        if elsewhere:
            folder = settings["data_dir"] = tmp_path_factory.mktemp("elsewhere")
            shutil.copytree(data_dir / "keys", folder / "keys")
            settings["database_url"] = (
                Settings.load().database_url or f"sqlite:///{data_dir}/audit.db"
            )
        other = open_app(**settings)
        other.set_cookie(cookies.TOKEN.name, value)
        return {200: True, 401: False}[other.get("/api/v1/export").status_code]

    return copy_works


def test_signing_out_ends_every_copy_and_no_other_sign_in(
    both_databases, web, open_app, make_token, copy_works, redis_server, work
):
    token, second = make_token(), open_app()
    sign_in(web, token)
    sign_in(second, token)
    copy, kept = (client.get_cookie(cookies.TOKEN.name).value for client in (web, second))
    assert copy_works(copy, elsewhere=True)
    web.post("/sign-out")
    assert not copy_works(copy, elsewhere=True)  # with no worker
    redis_server.kill()
    assert not copy_works(copy)
    redis_server.start()
    work()
    assert redis_server.client.zcard("rq:failed:agentaudit") == 0
    redis_server.kill()
    assert (copy_works(copy, elsewhere=True), copy_works(kept, elsewhere=True)) == (False, True)


def test_signing_out_works_while_redis_is_down(web, make_token, copy_works, redis_server, data_dir):
    sign_in(web, make_token())
    copy = web.get_cookie(cookies.TOKEN.name).value
    redis_server.kill()
    assert web.post("/sign-out").status_code == 303
    assert not copy_works(copy)
    redis_server.start()
    eventually(lambda: not list((data_dir / "spool").rglob("*.job")))
    assert not copy_works(copy, elsewhere=True)


def test_signing_in_again_ends_the_earlier_cookie(web, make_token, copy_works):
    token = make_token()
    sign_in(web, token)
    copy = web.get_cookie(cookies.TOKEN.name).value
    sign_in(web, token)
    assert is_signed_in(web) and not copy_works(copy)

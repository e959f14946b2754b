import random
from datetime import UTC, datetime, timedelta

import pytest
from click.testing import CliRunner

from agentaudit import redact
from agentaudit.api.app import create_app
from agentaudit.cli.token import token
from agentaudit.shared.errors import AuditError
from agentaudit.shared.store.tables import tokens
from agentaudit.shared.store.tokens import PREFIX
from tests.events import event, fake_key
from tests.servers import agentaudit


def run(*arguments):
    return CliRunner().invoke(token, arguments, catch_exceptions=False)


def create(name, *options):
    return run("create", name, "--role", "read", *options).stdout


def test_create_works_on_a_fresh_folder_and_prints_only_the_token(both_databases, data_dir):
    (secret,) = agentaudit("token", "create", "li", "--role", "read").stdout.splitlines()
    assert secret.startswith(PREFIX) and len(secret) == len(PREFIX) + 64
    headers = {"Authorization": f"Bearer {secret}"}
    assert create_app().test_client().get("/audit/", headers=headers).status_code == 200
    for path in data_dir.rglob("*"):
        assert path.is_dir() or secret[-20:].encode() not in path.read_bytes()


def test_redaction_removes_a_token_wherever_it_stands():
    generator = random.Random(0)
    for _ in range(300):
        secret = PREFIX + generator.randbytes(32).hex()
        hidden = str(redact([secret, f"用{secret}登录", {"note": f"/x?a={secret}&b"}]))
        assert secret[10:18] not in hidden and secret[-8:] not in hidden


def test_list_and_revoke(both_databases):
    secret = create("张三", "--scenario", "退款", "--scenario", "hr").strip()
    with pytest.raises(AuditError, match="in use"):
        create("张三")
    run("revoke", "张三")
    create("张三")
    _, old, new = run("list").stdout.splitlines()
    assert "revoked" in old and old.endswith('["hr","退款"]')
    assert "in use" in new and new.endswith("all")
    with pytest.raises(AuditError, match="token list") as raised:
        run("revoke", secret)
    assert secret not in str(raised.value)


def test_if_none_makes_only_the_very_first_token():
    assert create("first", "--if-none").startswith(PREFIX)
    run("revoke", "first")
    again = run("create", "first", "--role", "read", "--if-none")
    assert (again.exit_code, again.stdout) == (0, "")
    assert "token create" in again.stderr


@pytest.mark.parametrize(
    "arguments", [[""], ["a\nb"], ["x" * 65], [fake_key()], ["li", "--scenario", ""]], ids=range(5)
)
def test_a_bad_name_or_scenario_makes_no_token(arguments):
    with pytest.raises(AuditError):
        create(*arguments)
    assert run("list").stdout == ""


def test_a_token_and_its_sign_in_expire(both_databases, web, engine):
    secret = create("li", "--expires", "2").strip()
    headers = {"Authorization": f"Bearer {secret}"}
    assert web.post("/sign-in", data={"token": secret}).status_code == 303
    assert web.get("/api/v1/logs").status_code == 200
    assert f"in use until {datetime.now(UTC) + timedelta(days=2):%Y}" in run("list").stdout
    with engine.begin() as connection:
        connection.execute(tokens.update().values(expires_at=datetime.now(UTC)))
    for path in ("/api/v1/logs", "/metrics"):
        assert web.get(path).status_code == web.get(path, headers=headers).status_code == 401
    assert web.post("/sign-in", data={"token": secret}).status_code == 401
    assert "expired" in run("list").stdout
    assert create("li").startswith(PREFIX)


@pytest.mark.parametrize("days", ["0", "-1", "nan", "inf", "soon"])
def test_an_expiry_is_a_number_of_days(days):
    assert run("create", "li", "--role", "read", "--expires", days).exit_code == 2


def test_a_conversation_is_never_empty_nor_for_a_sender():
    with pytest.raises(AuditError, match="empty"):
        create("li", "--conversation", "")
    with pytest.raises(AuditError, match="`read` or `review`"):
        run("create", "bot", "--role", "write", "--conversation", "c-1")


def test_a_mistyped_scope_is_pointed_out_to_its_maker_and_its_reader(store, web):
    store(event(conversation_id="c-1"))
    right = run("create", "a", "--role", "read", "--scenario", "refunds", "--conversation", "c-1")
    assert "Warning" not in right.stderr
    wrong = run("create", "b", "--role", "read", "--scenario", "refund", "--conversation", "c1")
    assert 'Did you mean "refunds"?' in wrong.stderr and "conversation id" in wrong.stderr
    page = web.get("/audit/", headers={"Authorization": f"Bearer {wrong.stdout.strip()}"}).text
    assert "No runs yet" not in page
    assert "<code>refund</code>" in page and "<code>c1</code>" in page

import inspect

import pytest
import sqlalchemy as sa

from agentaudit import AgentAuditLog, AgentResult, AuditWriteError, create_audit_log
from agentaudit.shared.store.tables import leaves
from tests.events import fake_key
from tests.servers import free_port


def test_its_signature_is_the_interfaces():
    names = ["scenario_id", "scenario_name", "user_input", "agent_result"]
    assert list(inspect.signature(create_audit_log).parameters) == names


def test_it_redacts_stores_and_seals_at_once(both_databases, engine, monkeypatch):
    monkeypatch.setenv("LLM_API_KEY", "quite" + "ordinary" + "words")
    result = AgentResult(error="refused quiteordinarywords", raw_output=object())
    log = create_audit_log("s", "场景", "问", result)
    assert isinstance(log, AgentAuditLog)
    assert (log.id, log.scenario_name, log.status, log.metadata) == (1, "场景", "failed", {})
    assert log.error_message.startswith("refused [REDACTED")
    with engine.connect() as connection:
        assert connection.scalars(sa.select(leaves.c.log_id)).all() == [1]


def test_it_raises_where_no_database_has_been_set_up(both_databases, data_dir):
    with pytest.raises(AuditWriteError, match="agentaudit migrate"):
        create_audit_log("s", "S", "q", AgentResult())
    assert list(data_dir.iterdir()) == []


def test_its_error_holds_no_password(monkeypatch):
    url = f"postgresql://audit:{fake_key()}@127.0.0.1:{free_port()}/audit"
    monkeypatch.setenv("AUDIT_DATABASE_URL", url)
    with pytest.raises(AuditWriteError, match="AUDIT_DATABASE_URL") as caught:
        create_audit_log("s", "S", "q", AgentResult())
    assert fake_key() not in str(caught.value)
    assert caught.value.__context__ is None


def test_it_does_not_sign_with_a_key_of_its_own(engine, monkeypatch, tmp_path):
    create_audit_log("s", "S", "q", AgentResult())
    monkeypatch.setenv("AUDIT_PRIVATE_KEY_DIR", str(tmp_path))
    with pytest.raises(AuditWriteError, match="AUDIT_PRIVATE_KEY_DIR"):
        create_audit_log("s", "S", "q", AgentResult())

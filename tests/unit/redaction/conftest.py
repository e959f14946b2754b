import pytest

from agentaudit.shared.redaction import Redactor, known
from agentaudit.shared.redaction.redactor import _shared_engine
from agentaudit.shared.system.settings import Settings


@pytest.fixture(autouse=True)
def nothing_registered(monkeypatch):
    monkeypatch.setattr(known, "_registered", set())
    yield
    _shared_engine.cache_clear()


@pytest.fixture
def redactor():
    return Redactor(Settings())

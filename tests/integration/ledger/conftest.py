import pytest
from click.testing import CliRunner

from agentaudit.cli import main
from tests.events import LONG_INSTRUCTIONS, event


@pytest.fixture
def run():
    """Run a command in this process. A crash raises."""

    def run(*arguments, **options):
        return CliRunner().invoke(
            main, list(map(str, arguments)), catch_exceptions=False, **options
        )

    return run


@pytest.fixture
def sql(engine):
    """Run statements behind the product's back. Gives the last one's rows."""

    def sql(*statements):
        with engine.begin() as connection:
            results = [connection.exec_driver_sql(statement) for statement in statements]
            return results[-1].all() if results[-1].returns_rows else None

    return sql


@pytest.fixture
def kept(sql):
    return lambda: [row[0] for row in sql("SELECT event_id FROM agent_audit_log ORDER BY id")]


@pytest.fixture
def trail(store):
    """Logs 1-8, 9-12, 13 and 14-20, in four transactions. Log N is leaf N-1."""
    for first, last in [(1, 8), (9, 12), (13, 13), (14, 20)]:
        store(
            *(
                event(f"e-{n}", user_id=f"u-{n % 5}", latency_ms=n, instructions=LONG_INSTRUCTIONS)
                for n in range(first, last + 1)
            )
        )

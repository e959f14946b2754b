"""Derived data is rebuilt by `reindex`, and by the worker when its version changes."""

from datetime import timedelta

import pytest
from click.testing import CliRunner

from agentaudit.cli import main
from agentaudit.shared.store.database import write_transaction
from agentaudit.worker.derived import backlog, search
from agentaudit.worker.derived.search import SearchIndex
from agentaudit.worker.removal.remover import Remover
from agentaudit.worker.removal.selection import Selection


class Killed(BaseException):
    pass


@pytest.fixture
def stored(both_databases, store, monkeypatch):
    monkeypatch.setattr(backlog, "BATCH_SIZE", 3)
    return store(
        *(
            {"event_id": f"e{n}", "user_id": f"u{n}", "user_input": f"refund 退款 n{n}"}
            | {"scenario_id": "s", "agent_result": {"answer": "ok"}}
            for n in range(7)
        )
    )


def empty(engine, *tables):
    with write_transaction(engine) as connection:
        for table in tables:
            if engine.name == "sqlite" and table == "log_search_index":
                connection.exec_driver_sql(f"INSERT INTO {table} ({table}) VALUES ('delete-all')")
            else:
                connection.exec_driver_sql(f"DELETE FROM {table}")


@pytest.mark.parametrize("lost", [(), ("log_search",), ("log_search_index",)])
def test_reindex_restores_the_index(stored, engine, find_both_ways, lost):
    empty(engine, *lost)
    done = CliRunner().invoke(main, ["reindex"])
    assert (done.exit_code, done.stdout) == (0, "Rebuilt the derived data. Logs: 7.\n")
    assert len(find_both_ways(q="退款 refund")) == 7


def test_the_worker_rebuilds_only_a_changed_version(stored, engine, work, find, monkeypatch):
    work()
    empty(engine, "log_search", "log_search_index")
    work()
    assert find(q="refund") == []
    monkeypatch.setattr(search, "VERSION", "next")
    work()
    assert len(find(q="refund")) == 7


def test_a_log_erased_during_a_rebuild_stays_erased(stored, context, engine, analyse, monkeypatch):
    compute = SearchIndex.compute

    def erase_meanwhile(*given):
        entry = compute(*given)
        if "n5" in entry.words:
            with engine.connect() as connection:
                selection = Selection.of_owner(connection, "user", "u5")
            list(Remover(context).remove(selection))
        return entry

    monkeypatch.setattr(SearchIndex, "compute", erase_meanwhile)
    monkeypatch.setattr(search, "VERSION", "next")
    analyse()
    with engine.connect() as connection:
        words = connection.exec_driver_sql("SELECT words FROM log_search").scalars().all()
    assert len(words) == 6
    assert "n5" not in " ".join(words)


def test_a_log_that_kills_the_rebuild_is_passed_over(stored, engine, analyse, find, monkeypatch):
    compute = SearchIndex.compute

    def die(*given):
        entry = compute(*given)
        if "n5" in entry.words:
            raise Killed
        return entry

    empty(engine, "log_search", "log_search_index")
    monkeypatch.setattr(SearchIndex, "compute", die)
    monkeypatch.setattr(search, "VERSION", "next")
    monkeypatch.setattr(backlog, "LEASE", timedelta(0))
    for _ in range(3):
        with pytest.raises(Killed):
            analyse()
    assert not analyse().is_pending()
    assert sorted(find(q="refund")) == ["e0", "e1", "e2", "e3", "e4", "e6"]

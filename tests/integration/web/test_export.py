import codecs
import csv
import io
import json

import pytest
import sqlalchemy as sa
from click.testing import CliRunner

from agentaudit.cli import main
from agentaudit.cli.export import OPTIONS
from agentaudit.shared.store.queries import Filters, LogReader
from agentaudit.shared.store.tables import logs
from tests.events import event, fake_key


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def rows_of(response):
    assert response.data.startswith(codecs.BOM_UTF8)
    return list(csv.DictReader(io.StringIO(response.data.decode("utf-8-sig"), newline="")))


def test_send_takes_the_json_lines_back(both_databases, engine, store, work, tmp_path):
    store(
        event(
            "full",
            user_input=f"key {fake_key()}\u2028next\nline",
            user_id=fake_key(1),
            conversation_id="c",
            metadata={"id": 7, "big": 2**70},
            references=[{"title": "条款", "text": "x"}],
            tool_calls=[{"name": "t", "args": {"nan": float("nan")}}],
            structured_output=[1],
            raw_output={"a": None},
            latency_ms=12.5,
            status="success",
            error="recovered",
            usage={"input_tokens": 3},
        ),
        {"event_id": "empty"},
    )
    file = tmp_path / "logs.jsonl"
    assert run("export", "-o", file).exit_code == 0
    assert file.stat().st_mode & 0o077 == 0
    with engine.begin() as connection:
        connection.execute(logs.delete())
    assert run("send", file).exit_code == 0
    work()

    def read(text):
        return [
            json.loads(line) | {"id": 0, "stored_at": 0, "findings": 0}
            for line in text.splitlines()
        ]

    assert [log["event_id"] for log in read(file.read_text())] == ["full", "empty"]
    assert read(run("export").stdout) == read(file.read_text())


@pytest.mark.parametrize("format_name", ["jsonl", "csv"])
def test_route_and_command_give_the_whole_filter(both_databases, store, web, format_name):
    store(*(event(f"e-{n}", error="broke" * (n % 2)) for n in range(6)))
    response = web.get(f"/api/v1/export?format={format_name}&status=failed&q=退款&limit=1")
    assert response.is_streamed
    assert response.headers["Content-Disposition"].endswith(f'.{format_name}"')
    assert [n for n in range(6) if f"e-{n}" in response.text] == [1, 3, 5]
    command = run("export", "--format", format_name, "--status", "failed", "-q", "退款")
    assert command.stdout_bytes == response.data


def test_the_command_has_every_filter():
    assert OPTIONS.keys() == Filters.model_fields.keys() - {"limit", "cursor"}


def test_no_cell_is_a_formula_or_a_mangled_id(store, web):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " \n=1", "＝1+1"]
    ids = ["9054686819491029395", "007", "12e45"]
    plain = ['中文, "quoted"\n=next line', "2026", "a=b", ""]
    texts = formulas + ids + plain
    store(*(event(str(n), user_input=t, answer=t, raw_output=t) for n, t in enumerate(texts)))
    rows = rows_of(web.get("/api/v1/export?format=csv"))
    for column in ("user_input", "final_answer", "raw_output"):
        assert [row[column] for row in rows] == [f"'{text}" for text in formulas + ids] + plain


def test_cells_hold_json_and_fit_a_spreadsheet(store, web):
    store(event(answer="😀" * 20_000, references=[{"text": "条款"}], latency_ms=1234.567890123456))
    (row,) = rows_of(web.get("/api/v1/export?format=csv"))
    assert (row["retrieved_chunks"], row["latency_ms"]) == (
        '[{"text":"条款"}]',
        "1234.567890123456",
    )
    assert 32_000 < len(row["final_answer"].encode("utf-16-le")) / 2 <= 32_767
    assert "cut to fit a cell" in row["final_answer"]


def test_an_empty_export(web):
    assert web.get("/api/v1/export").data == b""
    assert web.get("/api/v1/export?format=csv").text.startswith("\ufeffid,event_id,")


def test_a_download_that_is_dropped_frees_its_connection(store, web):
    store(*(event(str(number), answer="long " * 20_000) for number in range(3)))
    response = web.get("/api/v1/export")
    pool = web.application.extensions["agentaudit"].engine.pool
    closed = []
    sa.event.listen(pool, "close_detached", closed.append)
    assert pool.checkedout() == 0  # a paused download keeps none of the pool's from others
    response.close()
    assert len(closed) == 1


def test_a_failed_export_keeps_the_earlier_file(store, tmp_path, monkeypatch):
    def breaking(self, filters):
        yield self.get(1)
        raise sa.exc.OperationalError("", None, Exception("disk I/O error"))

    store(event())
    monkeypatch.setattr(LogReader, "stream", breaking)
    file = tmp_path / "logs.jsonl"
    file.write_text("earlier")
    result = run("export", "-o", file)
    assert (result.exit_code, "disk I/O error" in result.stderr) == (1, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--since", "soon"], "--since: should be a date"),
        (["--user", ""], "--user-id: is empty"),
        ([], "No database has been set up"),
    ],
)
def test_the_command_names_what_is_wrong(arguments, cause):
    result = run("export", *arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert cause in result.stderr


@pytest.mark.parametrize("form", ["jsonl", "csv"])
def test_an_export_reads_back_as_it_was_sent(store, web, tmp_path, form):
    odd = ["=1+1", "'=1+1", "'tis", "007", " two\r\nlines ", '{"a": 1}', "退款", ""]
    sent = [
        event(f"00{number}", user_input=text, answer=text, user_id=text, raw_output=[text])
        for number, text in enumerate(odd)
    ]
    sent.append(event("full", references=["a"], latency_ms=1234.567890123456, instructions=" Hi "))
    sent.append(event("failed", error="No", steps=[{"kind": "tool"}], metadata={"a": "1"}))
    sent = [one | {"created_at": "2025-03-01T10:00:00.123456Z"} for one in sent]
    store(*sent)
    (tmp_path / "sent").write_text(json.dumps(sent), encoding="utf-8")
    (tmp_path / "export").write_bytes(web.get(f"/api/v1/export?format={form}").data)
    first, again = (
        CliRunner().invoke(main, ["send", "--dry-run", str(tmp_path / name)])
        for name in ("sent", "export")
    )
    assert (again.exit_code, again.stdout.count("\n")) == (0, len(sent))
    assert again.stdout.splitlines() == first.stdout.splitlines()


@pytest.mark.parametrize("format_name", ["jsonl", "csv"])
def test_findings_and_cost_leave_with_a_log_and_do_not_come_back(
    both_databases, store, work, web, add_note, format_name
):
    usage = {"input_tokens": 1000, "output_tokens": 0}
    failed = {"tool_calls": [{"name": "t", "error": "Timeout"}], "answer": "", "usage": usage}
    store(event(model_name="gpt-4o", **failed), event("e-2", model_name="our own", usage=usage))

    def given():
        exported = list(map(json.loads, web.get("/api/v1/export").text.splitlines()))
        opened = [web.get(f"/api/v1/logs/{log['id']}").json for log in exported]
        listed = web.get("/api/v1/logs").json["items"][::-1]
        first, *others = (
            [(log["findings"], log["cost_usd"]) for log in some]
            for some in (exported, opened, listed)
        )
        assert others == [first, first]
        return first

    assert given() == [(None, None)] * 2
    work()
    assert given() == [(["tool_error"], 0.0025), ([], None)]
    file = web.get(f"/api/v1/export?format={format_name}").data
    for text in (file, file.replace(b"e-1", b"e-3")):
        assert CliRunner().invoke(main, ["send", "-"], text).exit_code == 0
    work()
    assert (len(given()), web.get("/api/v1/logs/3").json["metadata"]) == (3, {})

    add_note("e-2", "review", "wrong")
    add_note("e-2", "feedback", "up")
    items = web.get("/api/v1/logs").json["items"]
    assert {one["id"]: (one["review"], one["feedback"]) for one in items} == {
        1: (None, None),
        2: ("wrong", "up"),
        3: (None, None),
    }

import time
from datetime import date, datetime, timedelta, timezone

import pytest

from agentaudit.shared.errors import InvalidEventError


@pytest.mark.parametrize(
    "spelling",
    [
        "2026-12-25T08:00:00Z",
        "2026-12-25t08:00:00z",
        "2026-12-25T16:00:00+08:00",
        "2026-12-25T16:00:00.000+0800",
        "2026-12-25T16:00:00+08:00[Asia/Shanghai]",
        "2026-12-25 16:00:00+08",
        "2026-12-25 16:00:00 +0800",
        "2026-12-25 02:30 UTC-5:30",
        "2026-12-25 08:00:00,000",
        " 2026/12/25 8:00 ",
        "２０２６－１２－２５　０８：００",
        "2026年12月25日 8时00分00秒",
        "2026年12月25日 星期五 下午4:00 UTC+8",
        "25.12.2026 08:00",
        "12/25/2026 8:00:00 AM",
        "25/Dec/2026:16:00:00 +0800",
        "December 25th, 2026 at 8:00 a.m.",
        "Fri, 25 Dec 2026 08:00:00 GMT",
        "Dec 25, 2026 @ 08:00:00.000",
        "2026-12-25 16:00:00 +0800 CST",
        "Fri Dec 25 08:00:00 UTC 2026",
        "Fri Dec 25 2026 16:00:00 GMT+0800 (中国标准时间)",
        "20261225T080000Z",
        "2026-W52-5T08",
        "2026-12-25_0800",
        20261225080000,
        1798185600,
        "1798185600.0",
        1798185600_000,
        1798185600_000_000,
        1798185600_000_000_000,
    ],
)
def test_a_time_in_any_spelling_is_one_instant(intake, spelling):
    assert (
        intake.from_outside({"created_at": spelling})["created_at"] == "2026-12-25T08:00:00+00:00"
    )


@pytest.mark.parametrize(
    ("spelling", "cause"),
    [
        ("01/02/2024", "either way round"),
        ("1.2.2024 10:00", "either way round"),
        ("25/12/26", "not a time"),
        ("2026-12-25 08:00 CST", "not a time"),
        ("2026-02-30", "not a time"),
        ("2026-12-25 08.30", "not a time"),
        ("20261325080000", "not a time"),
        (46381.33, "not a time"),
        (True, "not a time"),
        ("0001-01-01T00:00:00Z", "year"),
    ],
)
def test_a_doubtful_time_is_refused_or_set_aside(intake, spelling, cause):
    with pytest.raises(InvalidEventError, match=f"created_at: .*{cause}"):
        intake.from_outside({"created_at": spelling})
    assert intake.from_agent({"created_at": spelling})["metadata"] == {"created_at": spelling}


def test_a_time_without_a_zone_is_local_only_in_the_agent(intake, monkeypatch):
    def read(way, value):
        return way({"created_at": value})["created_at"]

    naive = datetime.fromisoformat("2026-12-25T16:00")
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "CST-8")
            time.tzset()
            assert read(intake.from_agent, naive) == "2026-12-25T08:00:00+00:00"
            assert read(intake.from_agent, date(2026, 12, 25)) == "2026-12-24T16:00:00+00:00"
            aware = naive.replace(tzinfo=timezone(timedelta(hours=1)))
            assert read(intake.from_agent, aware) == "2026-12-25T15:00:00+00:00"
            assert read(intake.from_outside, naive.isoformat()) == "2026-12-25T16:00:00+00:00"
    finally:
        time.tzset()


@pytest.mark.parametrize(
    ("spelling", "milliseconds"),
    [
        (0, 0),
        (12.5, 12.5),
        (" 1200 ", 1200),
        ("1.2s", 1200),
        ("1,5 s", 1500),
        ("1.2e3", 1200),
        ("1,234", 1234),
        ("1,234.5 ms", 1234.5),
        ("1.234,5", 1234.5),
        ("1\u202f234", 1234),
        ("８５０毫秒", 850),
        ("250µs", 0.25),
        ("1m30s", 90_000),
        ("PT1.5S", 1500),
        ("0:00:01.200000", 1200),
        (timedelta(microseconds=1), 0.001),
        (None, None),
        ("", None),
    ],
)
def test_a_latency_becomes_milliseconds(intake, spelling, milliseconds):
    event = intake.from_agent({"agent_result": {"latency_ms": spelling}})
    assert (event["agent_result"]["latency_ms"], event["metadata"]) == (milliseconds, {})


@pytest.mark.parametrize("value", ["fast", "1.2.3", "NaN", -1, 10**400, True, [1], "3 days"])
def test_what_is_no_latency_is_kept(intake, value):
    event = intake.from_outside({"latency_ms": value})
    assert (event["agent_result"]["latency_ms"], event["metadata"]) == (None, {"latency_ms": value})


@pytest.mark.parametrize(
    ("status", "error", "expected"),
    [
        (" OK ", None, "success"),
        ("Ｓｕｃｃｅｓｓ.", None, "success"),
        ("成功", None, "success"),
        (True, None, "success"),
        ("ERROR", None, "failed"),
        ("失败", None, "failed"),
        ("Needs review", None, "Needs review"),
        (None, None, "success"),
        (None, False, "success"),
        (None, "boom", "failed"),
        ("success", "a retry was needed", "success"),
    ],
)
def test_status(intake, status, error, expected):
    result = intake.from_outside({"status": status, "error": error})["agent_result"]
    assert result["status"] == expected

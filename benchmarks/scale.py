"""Is reading as quick at a million logs as at ten thousand?

    python -m benchmarks.scale FOLDER [--database sqlite] [--large 1000000]
    python -m benchmarks.scale FOLDER --fill-only --no-search
    python -m benchmarks.scale FOLDER --only 'actions|overview' --rate 0 --reindex 0

The databases are filled once and kept in FOLDER; the small ones are copied anew for each run. Each
request goes through the whole app, without a socket, and to the two sizes in turn, so that both
meet the same noise. Then all is measured again while a process stores and analyses logs in each
database. Last, `reindex` runs on each for a while, and its memory is watched.
"""

import argparse
import gc
import logging
import math
import multiprocessing
import os
import random
import re
import statistics
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL
from tempfile import TemporaryDirectory
from urllib.parse import urlencode

import psutil
import sqlalchemy as sa

from agentaudit.api.app import create_app
from agentaudit.shared.store.backlog import backlog, progress
from agentaudit.shared.store.database import write_transaction
from agentaudit.shared.store.queries.filters import cursor_at
from agentaudit.shared.store.tables import position_of
from agentaudit.worker.derived.labels import digest_of
from benchmarks.scale_data import (
    CHINESE,
    DAY,
    DOCUMENTS,
    ENGLISH,
    MODELS,
    PROMPTS,
    TOOLS,
    Filler,
    KeptPostgres,
    fill,
    keep_ingesting,
    label_of,
    settings_for,
    settings_of_copy,
    time_of,
)
from tests.servers import AGENTAUDIT, RedisServer

SMALL = 10_000
TARGET = 3
ZONES = ("Asia/Shanghai", "Asia/Kolkata", "America/New_York")
HAS_RUNS = re.compile(r'<td class="(id|time)">|data-figure="runs"|event-d\d{4}n\d{4}|"key"')
AFTER_PAGE = "after the page"  # such a case is counted log by log, and grows with its matches
NO_SEARCH = "no-search"  # a file in the folder, if its copies have no search words

# Each case gives its filters, from the number of a log.
CASES = {
    "list": lambda n: {},
    "deep page": lambda n: {"cursor": cursor_at(position_of(time_of(n), n), newer=False)},
    "status": lambda n: {"status": "failed"},
    "scenario": lambda n: {"scenario_id": f"scenario-{n % 8}"},
    "scenario, long unused": lambda n: {"scenario_id": "legacy"},
    "model": lambda n: {"model_name": MODELS[n % 4]},
    "tool": lambda n: {"tool": TOOLS[n % len(TOOLS)]},
    "conversation": lambda n: {"conversation_id": f"conversation-{label_of(n, 5)}"},
    "user": lambda n: {"user_id": f"user-{label_of(n, 50)}"},
    "event": lambda n: {"event_id": f"event-{label_of(n)}"},
    "since and until": lambda n: {"since": time_of(n), "until": time_of(n + 500)},
    "status and user": lambda n: {"status": "success", "user_id": f"user-{label_of(n, 50)}"},
    "tool and model": lambda n: {"tool": TOOLS[n % len(TOOLS)], "model_name": MODELS[1]},
    "failed": lambda n: {"failed": "true"},
    "flagged": lambda n: {"flagged": "true"},
    "unpriced": lambda n: {"unpriced": "true"},
    "finding": lambda n: {"finding": ("unsourced_figure", "tool_error")[n % 2]},
    "tool error": lambda n: {"tool_error": TOOLS[n % len(TOOLS)]},
    "document": lambda n: {"document": DOCUMENTS[n % 20]},
    "relied on": lambda n: {"relied_on": DOCUMENTS[n % 20]},
    "instructions": lambda n: {"instructions": digest_of(PROMPTS[n % 2])},
    "metadata, common": lambda n: {"meta.release": f"r{n % 3}"},
    "metadata, in one log": lambda n: {"meta.request_id": label_of(n)},
    "feedback": lambda n: {"feedback": "down"},
    "review": lambda n: {"review": ("none", "wrong")[n % 2]},
    "two models": lambda n: {"model_name": MODELS[:2]},
    "two findings": lambda n: {"finding": ("unsourced_figure", "tool_error")},
    "search: in no log": lambda n: {"q": f"absent{n}"},
    "search: in one log": lambda n: {"q": label_of(n)},
    "search: 0.1%": lambda n: {"q": "chargeback"},
    "search: 0.1%, Chinese": lambda n: {"q": "拒付申诉"},
    "search: 1%": lambda n: {"q": "vouch"},
    "search: 1%, Chinese": lambda n: {"q": "优惠券"},
    "search: 33%": lambda n: {"q": "refund"},
    "search: 33%, Chinese": lambda n: {"q": "退款"},
    "search: one letter": lambda n: {"q": ENGLISH[n % 100][0]},
    "search: one character": lambda n: {"q": CHINESE[n % 100][0]},
    "search: a tool's name": lambda n: {"q": TOOLS[n % len(TOOLS)]},
    "search: 33% and one log": lambda n: {"q": f"refund {label_of(n - n % DAY % 3)}"},
    "search: 33%, and user": lambda n: {"q": "refund", "user_id": f"user-{label_of(n, 50)}"},
    "search: 1%, and status": lambda n: {"q": "voucher", "status": "failed"},
}
# The JSON route does a part of the page's work, so only the hardest cases are repeated for it.
JSON_CASES = ("list", "tool and model", "two findings", "search: 0.1%", "search: 1%, and status")
ACTION_CASES = {
    "all": CASES["list"],
    "deep page": CASES["deep page"],
    "tool": lambda n: {"tool": TOOLS[3 + n % 2]},
    "failed": lambda n: {"outcome": "failed"},
    "user": lambda n: {"user_id": f"user-{label_of(n, 50)}"},
    "history of an order": lambda n: {"about": f"order-{label_of(n, 50)}", "effect": "all"},
    "history of a common id": lambda n: {"about": f"store-{n % 7}", "effect": "all"},
}
CONVERSATION_CASES = {
    **{name: CASES[name] for name in ("list", "deep page", "flagged", "user")},
    "about an order": lambda n: {"about": f"order-{label_of(n, 50)}"},
}
OVERVIEW_CASES = {name: CASES[name] for name in ("tool", "model", "finding")}


def urls():
    """Return for each case what gives its URL, from the number of a log."""

    def of_cases(title, path, cases, **more):
        def url_of(case):
            return lambda n: f"{path}?{urlencode(case(n) | more, doseq=True)}"

        return {f"{title} {name}": url_of(case) for name, case in cases.items()}

    return {
        **of_cases("page:", "/audit/", CASES),
        "page: detail": lambda n: f"/audit/{n + 1}/",
        "page: overview": lambda n: "/audit/overview",
        "page: overview, other zones": lambda n: f"/audit/overview?tz={ZONES[n % 3]}",
        **of_cases("page: overview by", "/audit/overview", OVERVIEW_CASES),
        **of_cases(
            f"{AFTER_PAGE}: overview's tables by", "/audit/overview", OVERVIEW_CASES, wait=1
        ),
        **of_cases("page: actions,", "/audit/actions", ACTION_CASES),
        **of_cases("page: conversations,", "/audit/conversations", CONVERSATION_CASES),
        **of_cases("json:", "/api/v1/logs", {name: CASES[name] for name in JSON_CASES}),
        **of_cases("json: actions,", "/api/v1/actions", ACTION_CASES),
        "json: totals": lambda n: "/api/v1/stats?group_by=model",
    }


def p95s(clients, url_of, repeats):
    """Return each size's p95, by nearest rank, and the texts of its replies."""
    chance = random.Random(0)
    times, replies = ({size: [] for size in clients} for _ in range(2))
    for _ in range(repeats + 1):
        # Of the first or the last day: only their logs are in the ledger, which pages check.
        from_end = chance.choice((0, -DAY)) + chance.randrange(DAY - 500)
        for size, client in clients.items():
            url, start = url_of(from_end % size), time.perf_counter()
            response = client.get(url)
            times[size].append(1000 * (time.perf_counter() - start))
            assert response.status_code == 200, f"{url} gave {response.status}"
            replies[size].append(response.text)
    rank = math.ceil(0.95 * repeats)
    return [sorted(taken[1:])[rank - 1] for taken in times.values()], list(replies.values())


@contextmanager
def ingesting(all_settings, rate, analyses=True):
    context = multiprocessing.get_context("spawn")
    stop, processes = context.Event(), []
    try:
        for settings in all_settings:
            ready = context.Event()
            process = context.Process(
                target=keep_ingesting, args=(settings, rate, analyses, ready, stop)
            )
            process.start()
            processes.append(process)
            assert ready.wait(120), "ingesting did not start"
        yield
    finally:
        stop.set()
        for process in processes:
            process.join()
    assert not any(process.exitcode for process in processes), "ingesting failed"


def report_contents(database, clients):
    """Show that the findings are stored, and that the default overview has runs to count."""
    print(f"\n| {database}: logs | Flagged | Waiting for analysis | Runs in the default overview |")
    print("|---|---|---|---|")
    for client in clients.values():
        stats = client.get("/api/v1/stats").json
        runs, flagged = stats["total"]["runs"], stats["total"]["flagged"]
        shown = re.search(r'data-figure="runs">([\d,]+)', client.get("/audit/overview").text)[1]
        print(f"| {runs:,} | {flagged:,} | {stats['pending']:,} | {shown} |")


def report(title, clients, options):
    """Print a row for each case, and return how many ratios are over the target."""
    print(f"\n| {title}: p95, ms | {SMALL:,} | {options.large:,} | Ratio |\n|---|---|---|---|")
    rows = []
    for name, url_of in urls().items():
        if not re.search(options.only, name) or (options.no_search and "search" in name):
            continue
        has_target = AFTER_PAGE not in name
        (small, large), replies = p95s(clients, url_of, options.repeats if has_target else 4)
        for texts in replies:
            has_runs = any(HAS_RUNS.search(text) for text in texts)
            assert has_runs == ("in no log" not in name), f"{name} does not show what it should"
        if has_target:
            rows.append((large / small, large, name))
        note = " (a count follows)" * any("data-count=" in text for text in replies[-1])
        ratio = f"{large / small:.1f}{' (missed)' * (has_target and large > TARGET * small)}"
        print(f"| {name}{note} | {small:.1f} | {large:.1f} | {ratio} |", flush=True)
    if not rows:
        return 0
    ratios, times, _ = zip(*rows, strict=True)
    print(
        f"\n{len(rows)} cases. Median ratio {statistics.median(ratios):.1f}, highest"
        f" {max(ratios):.1f} ({max(rows)[2]}). Median p95 at {options.large:,}:"
        f" {statistics.median(times):.0f} ms, highest {max(times):.0f} ms."
    )
    return sum(ratio > TARGET for ratio in ratios)


def report_reindex(database, sized, options):
    """Run `reindex` on each database while logs are stored, until it has rebuilt enough of them."""
    print(f"\n| {database}: reindex | Rebuilt | Stored meanwhile | Peak MB, half way | At end |")
    print("|---|---|---|---|---|", flush=True)
    for size, settings in sized.items():
        before = Filler(settings).count
        with ingesting([settings], options.rate or 10, analyses=False):
            rebuilt, peaks = watch_reindex(settings, options.reindex)
        stored = Filler(settings).count - before
        print(f"| {size:,} | {rebuilt:,} | {stored:,} | {peaks[len(peaks) // 2]} | {peaks[-1]} |")


def watch_reindex(settings, enough):
    """Return how many logs were rebuilt, and the peak resident MB so far at each look."""
    filler = Filler(settings)
    remaining = sa.select(sa.func.max(progress.c.rebuild_id))
    variables = {
        "AUDIT_DATA_DIR": str(settings.data_dir),
        "AUDIT_DATABASE_URL": settings.database_url,
    }
    process = psutil.Popen([*AGENTAUDIT, "reindex"], env=os.environ | variables, stdout=DEVNULL)
    first = last = peak = 0
    peaks = []
    while process.poll() is None and first - last < enough:
        with suppress(psutil.NoSuchProcess), filler.engine.connect() as connection:
            peak = max(peak, round(process.memory_info().rss / 1e6))
            last = connection.scalar(remaining)
        first = max(first, last)
        if first:
            peaks.append(peak)
        time.sleep(0.1)
    assert not process.poll(), "reindex failed"
    with write_transaction(filler.engine) as connection:  # so that the next run finds none waiting
        with suppress(psutil.NoSuchProcess):
            process.kill()
        connection.execute(progress.update().values(rebuild_id=0))
        connection.execute(backlog.delete().where(backlog.c.log_id <= filler.count))
    process.wait()
    return first - last, peaks


def measure(database, options):
    with ExitStack() as stack:
        postgres = None
        if database == "postgresql":
            postgres = KeptPostgres(options.folder / "cluster").start()
            stack.callback(postgres.stop, "fast")
        redis = RedisServer(Path(stack.enter_context(TemporaryDirectory())) / "redis").start()
        stack.callback(redis.kill)
        sized = {
            size: settings_for(options.folder, size, postgres, redis.url)
            for size in (SMALL, options.large)
        }
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            how = (not options.no_copies, not options.no_search)
            pool.starmap(fill, [(one, size, *how) for size, one in sized.items()])
        if options.fill_only:
            return 0
        # Storing would soon make it more than small.
        sized[SMALL] = settings_of_copy(options.folder, SMALL, postgres, redis.url)
        clients = {size: create_app(settings).test_client() for size, settings in sized.items()}
        report_contents(database, clients)
        gc.freeze()  # as `serve` does
        missed = report(f"{database}, idle", clients, options)
        if options.rate:
            with ingesting(sized.values(), options.rate):
                missed += report(f"{database}, {options.rate} logs a second", clients, options)
            report_contents(database, clients)
        if options.reindex:
            report_reindex(database, sized, options)
        return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--database", action="append", choices=("sqlite", "postgresql"))
    parser.add_argument("--large", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--rate", type=int, default=10, help="logs a second; 0 skips that round")
    parser.add_argument("--reindex", type=int, default=2000, help="logs to rebuild; 0 skips that")
    parser.add_argument("--only", default="", help="a regular expression for the cases to run")
    parser.add_argument("--no-copies", action="store_true", help="fill by the write path alone")
    parser.add_argument("--no-search", action="store_true", help="fill sooner, and time no search")
    parser.add_argument(
        "--fill-only", action="store_true", help="fill now, and time in a later run"
    )
    options = parser.parse_args()
    if options.large <= SMALL:
        parser.error(f"--large must be over {SMALL}")
    options.folder = options.folder.absolute()
    options.folder.mkdir(parents=True, exist_ok=True)
    if options.no_search:
        (options.folder / NO_SEARCH).touch()
    options.no_search = (options.folder / NO_SEARCH).exists()
    logging.getLogger("agentaudit.access").disabled = True
    missed = sum(measure(name, options) for name in options.database or ("sqlite", "postgresql"))
    if not options.fill_only:
        print(f"\nRatios over {TARGET}, not counting what arrives {AFTER_PAGE}: {missed}.")


if __name__ == "__main__":
    main()

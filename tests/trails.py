"""Looking at a stored trail as `verify`, or someone with the disk, would."""

from agentaudit.shared.ledger.checkpoint import TrustedKeys
from agentaudit.shared.queue.leases import Leases
from agentaudit.shared.store.database import snapshot
from agentaudit.shared.store.integrity.verify import Verification
from agentaudit.shared.system.settings import Settings
from agentaudit.worker.batch import BatchHandler
from agentaudit.worker.traces.scheduling import TraceScheduler


def findings_on(connection, saved=None):
    keys = TrustedKeys.read(Settings.load().public_key_path)
    return list(Verification(connection, keys, saved).violations())


def findings(engine, saved=None):
    with snapshot(engine) as connection:
        return findings_on(connection, saved)


def blamed(engine):
    """The findings that name a log, as {(id, fault)}."""
    return {(f.log_id, f.fault.name) for f in findings(engine) if f.log_id is not None}


def files_holding(folder, text):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)) for path in files if text.encode() in path.read_bytes()}


def span(trace, number, text, user_id=""):
    """A model's step as it travels on the queue. Number 1 is the root."""
    return {
        "trace_id": f"{trace:032x}",
        "span_id": f"{number:016x}",
        "parent_id": "" if number == 1 else f"{1:016x}",
        "entry": False,
        "start_ns": 1_700_000_000 * 10**9 + number,
        "end_ns": 1_700_000_001 * 10**9,
        "failed": False,
        **dict.fromkeys(("scenario_id", "conversation_id", "library", "status_message"), ""),
        "user_id": user_id,
        "name": "chat",
        "service": "shop",
        "attributes": {"openinference.span.kind": "LLM", "input.value": text, "output.value": text},
        "events": [],
    }


def settle_traces(context, redis, now):
    """Queue the traces that are due at this time, and handle their jobs as a worker would."""
    leases = Leases(context.settings, redis)
    scheduler = TraceScheduler(context, redis)
    scheduler.schedule_at(now)
    while jobs := leases.claim():
        BatchHandler(context, leases).handle(jobs)

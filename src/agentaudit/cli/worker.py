"""`worker` and `analyse`."""

import os
import sys
from collections.abc import Callable
from functools import partial

import click
from redis import Redis

from agentaudit.cli import log_to_stderr
from agentaudit.cli.common import open_engine, own_settings_option
from agentaudit.shared.errors import SetupError
from agentaudit.shared.queue.connection import check_server, open_redis, translate_redis_errors
from agentaudit.shared.queue.outbox import Outbox
from agentaudit.shared.store.database import check_ready, open_database, translate_db_errors
from agentaudit.shared.system.settings import Settings
from agentaudit.stack.ports import pages_url_of
from agentaudit.worker.agreement import price_traits, require_agreement
from agentaudit.worker.alerts.config import load_config
from agentaudit.worker.alerts.watcher import Watcher
from agentaudit.worker.analyser import PROCESSES, Analyser
from agentaudit.worker.context import WorkerContext
from agentaudit.worker.processes import ChildProcess, tune_garbage_collector
from agentaudit.worker.traces.scheduling import TraceScheduler
from agentaudit.worker.worker import BatchWorker


@click.command()
@click.option("--burst", is_flag=True, help="End when all is stored and analysed.")
@click.option(
    "--analysers",
    type=click.IntRange(0),
    default=PROCESSES,
    help="The most processes that analyse. With 0, run `agentaudit analyse` elsewhere.",
)
def worker(burst: bool, analysers: int) -> None:
    """Store and analyse what is queued, and drain this data folder's spool."""
    settings = Settings.load()
    with translate_redis_errors(settings):
        redis = open_redis(settings)
        check_server(redis)
        context = WorkerContext(settings, open_database(settings, create=True))
        children = [] if burst else _children(context, redis, analysers)
        batch_worker = BatchWorker(context, redis, children)
    alerts = None
    if settings.alerts:
        alerts = Watcher(context, redis, load_config(settings.alerts), pages_url_of(settings))
    batch_worker.stop_request.listen()
    outbox = Outbox(settings)  # its thread drains the spool for as long as it lives
    if burst:
        outbox.drain()
    tune_garbage_collector()
    if alerts and not burst:
        alerts.start()
    is_all_stored = batch_worker.work(burst=burst)
    if is_all_stored and analysers:
        context.engine.dispose()  # the analyser may fork
        Analyser(settings, analysers).work(burst=True)
    if alerts and burst:
        alerts.run_once()
    elif alerts:
        alerts.stop()
    context.engine.dispose()


@click.command()
@click.option("--burst", is_flag=True, help="End when no log waits.")
@click.option(
    "--processes", type=click.IntRange(1), default=PROCESSES, help="The most that analyse at once."
)
@own_settings_option
def analyse(burst: bool, processes: int, own_settings: bool) -> None:
    """Analyse stored runs, beside the workers. It needs the database and the public key."""
    settings = Settings.load()
    engine = open_engine(settings, readonly=True)
    check_ready(engine)
    if not own_settings:
        with translate_db_errors(engine):
            require_agreement(engine, price_traits(settings))
    engine.dispose()  # the analyser may fork
    Analyser(settings, processes).work(burst=burst)


def _children(context: WorkerContext, redis: Redis, analysers: int) -> list[ChildProcess]:
    settings, children = context.settings, []
    if analysers:
        children.append(ChildProcess("analyser", partial(_as_child, _analyse, settings, analysers)))
    if (os.cpu_count() or 1) > 1:  # a trace takes twice the work of a run, and needs no order
        is_needed = TraceScheduler(context, redis).is_flooded
        children.append(
            ChildProcess("spare worker", partial(_as_child, _store, settings), is_needed)
        )
    return children


def _as_child(main: Callable[..., None], *arguments: object) -> None:
    log_to_stderr()
    try:
        main(*arguments)
    except SetupError as error:
        sys.exit(str(error))


def _analyse(settings: Settings, processes: int) -> None:
    Analyser(settings, processes).work()


def _store(settings: Settings) -> None:
    context = WorkerContext(settings, open_database(settings))
    spare = BatchWorker(context, open_redis(settings), is_spare=True)
    spare.stop_request.listen()
    tune_garbage_collector()
    spare.work()

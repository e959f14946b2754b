"""`worker` and `analyse`."""

import signal
import sys
from functools import partial

import click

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
from agentaudit.worker.analyser import PROCESSES, Analyser, OwnAnalyser, tune_garbage_collector
from agentaudit.worker.context import WorkerContext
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
    analyser = OwnAnalyser(partial(_run_analyser, settings, analysers))
    chores = [analyser.keep_running] if analysers and not burst else []
    with translate_redis_errors(settings):
        redis = open_redis(settings)
        check_server(redis)
        context = WorkerContext(settings, open_database(settings, create=True))
        batch_worker = BatchWorker(context, redis, *chores)
    alerts = None
    if settings.alerts:
        alerts = Watcher(context, redis, load_config(settings.alerts), pages_url_of(settings))
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, batch_worker.request_stop)
    outbox = Outbox(settings)  # its thread drains the spool for as long as it lives
    if burst:
        outbox.drain()
    tune_garbage_collector()
    if alerts and not burst:
        alerts.start()
    try:
        is_all_stored = batch_worker.work(burst=burst)
    finally:
        analyser.stop()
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


def _run_analyser(settings: Settings, processes: int) -> None:
    log_to_stderr()
    try:
        Analyser(settings, processes).work()
    except SetupError as error:
        sys.exit(str(error))

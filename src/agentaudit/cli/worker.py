"""`worker` and `migrate`."""

import gc
import signal

import click

from agentaudit.client.outbox import Outbox
from agentaudit.shared.database import describe, open_database, reaching
from agentaudit.shared.queue.connection import check_version, open_redis, reaching_redis
from agentaudit.shared.settings import Settings
from agentaudit.worker import migrations
from agentaudit.worker.signing import Signer
from agentaudit.worker.worker import BatchWorker
from agentaudit.worker.writer import LogWriter


@click.command()
@click.option("--burst", is_flag=True, help="End when the queue is empty.")
def worker(burst: bool) -> None:
    """Store what is queued, and drain this data folder's spool."""
    settings = Settings.load()
    with reaching_redis(settings):
        redis = open_redis(settings)
        check_version(redis)
        writer = LogWriter(settings, open_database(settings, create=True))
        batch_worker = BatchWorker(writer, redis)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, batch_worker.request_stop)
    outbox = Outbox(settings)  # its thread drains the spool for as long as it lives
    if burst:
        outbox.drain()
    gc.freeze()  # a batch sets off collections, which need not walk what the imports made
    gc.set_threshold(50_000)
    batch_worker.work(burst=burst)
    writer.engine.dispose()


@click.command()
def migrate() -> None:
    """Set up the database and the signing key, or bring them up to date."""
    settings = Settings.load()
    engine = open_database(settings, create=True)
    with reaching(engine):
        migrations.migrate(engine)
    engine.dispose()
    Signer(settings)
    click.echo(f"The database at {describe(engine)} is up to date.")

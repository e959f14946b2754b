"""The processes under test, and each thing that can be done to them."""

import itertools
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import sqlalchemy as sa
from redis import BusyLoadingError, ResponseError

from agentaudit import AuditClient
from agentaudit.shared.store.database import open_database, write_transaction
from agentaudit.shared.system.settings import Settings
from agentaudit.stack.ports import is_listening
from tests.poolers import PgBouncer, find_pgbouncer
from tests.servers import (
    AGENTAUDIT,
    Link,
    PostgresServer,
    RedisServer,
    SentinelServer,
    eventually,
    free_port,
    stop,
)

ROOT = Path(__file__).parents[2]
REDIS_AGENTS = ("agent-0", "agent-1", "agent-2")
ACTING_AGENTS = ("acts-by-redis", "acts-by-http")
AGENTS = (*REDIS_AGENTS, *ACTING_AGENTS, "http-client", "plain-http")
WORKERS = ("worker-0", "worker-1")


class Rig:
    """Redis, the database and the spool share one small disk, where we may mount one.

    Redis has a replica and a Sentinel, and every sender has the default settings, but for a
    short timeout of open runs. PostgreSQL is reached through PgBouncer in transaction mode,
    where that is installed.
    """

    def __init__(
        self, cleanup: ExitStack, folder: Path, database: str, rate: float, hasty: bool, seed: int
    ) -> None:
        self.chance = random.Random(seed)
        self.receipts, self.effects = folder / "receipts", folder / "effects"
        self._folder, self._rate, self._hasty = folder, rate, hasty
        self._disk = folder / "disk"
        self._disk.mkdir()
        mount = ["mount", "-t", "tmpfs", "-o", "size=4g", "tmpfs", str(self._disk)]
        self._mounted = sys.platform == "linux" and not _run(mount)
        if self._mounted:
            cleanup.callback(_run, ["umount", str(self._disk)])

        self._redis, self._replica = (
            RedisServer(self._disk / name, "--repl-diskless-sync-delay", "0").start()
            for name in ("redis-a", "redis-b")
        )
        cleanup.callback(self._redis.kill)
        cleanup.callback(self._replica.kill)
        # Each is known by the port of a relay, which can be slowed.
        self._links = {server: Link(server.port) for server in (self._redis, self._replica)}
        for link in self._links.values():
            cleanup.callback(link.close)
        eventually(self._replicate)
        self._sentinel = SentinelServer(folder / "sentinel", self._links[self._redis]).start()
        cleanup.callback(self._sentinel.kill)
        port = free_port()
        self._web_link = Link(port)
        cleanup.callback(self._web_link.close)
        self._server_url = f"http://127.0.0.1:{self._web_link.port}"
        values = {
            "data_dir": self._disk / "data",
            "redis_url": self._sentinel.url,
            "port": port,
            "trace_timeout_seconds": 5,
        }
        self._postgres = self._pooler = None
        if database == "postgresql":
            self._postgres = PostgresServer(parent=self._disk).start()
            cleanup.callback(self._postgres.remove)
            values["database_url"] = self._postgres.new_database()
            if find_pgbouncer():
                self._pooler = PgBouncer(self._postgres, pool_size=8).start()
                cleanup.callback(self._pooler.remove)
                values["database_url"] = self._pooler.url_for(values["database_url"])
        self.settings = Settings(**values)
        self._environment = {k: v for k, v in os.environ.items() if not k.startswith("AUDIT_")}
        self._environment |= {f"AUDIT_{name.upper()}": str(value) for name, value in values.items()}
        self.command("migrate").check_returncode()
        self._token = self.command("token", "create", "agents", "--role", "write").stdout.strip()
        self._environment["AUDIT_TOKEN"] = self._token
        self.engine = open_database(self.settings, lock_wait=30)
        cleanup.callback(self.engine.dispose)

        self._serial = itertools.count()
        self._processes = {name: self._spawn(name) for name in ("web", *WORKERS, *AGENTS)}
        cleanup.callback(lambda: [stop(process) for process in self._processes.values()])

    def faults(self) -> dict[str, Callable[[], None]]:
        faults = {
            "kill an agent": lambda: self._kill(self.chance.choice(AGENTS)),
            "kill agents in the middle of a run": self._kill_acting_agents,
            "kill a worker": lambda: self._kill(self.chance.choice(WORKERS)),
            "kill every worker": lambda: self._kill(*WORKERS),
            "stop a worker": lambda: self._processes[self.chance.choice(WORKERS)].terminate(),
            "kill the web app": lambda: self._kill("web"),
            "kill Redis": lambda: self._redis.kill(),
            "kill Redis and an agent that spools": self._kill_redis_and_agent,
            "pause Redis": self._pause_redis,
            "fill Redis and kill a worker": self._fill_redis,
            "fail over, with the old primary alive": self._fail_over,
            "fail over to a replica that is behind": self._fail_over_to_a_stale_replica,
            "slow the link to Redis": lambda: self._slow_down(self._links[self._redis]),
            "slow the link to the web app": lambda: self._slow_down(self._web_link),
            "lock the database": self._lock_database,
        }
        if self._postgres:
            faults["crash the database"] = self._postgres.stop
        if self._pooler:
            faults["kill the pooler"] = self._pooler.kill
        if self._mounted:
            faults["fill the disk"] = self._fill_disk
        return faults

    def heal(self) -> None:
        """Start whatever is dead, as a supervisor would."""
        for server in (self._redis, self._replica, self._pooler):
            if server and server.process.poll() is not None:
                server.start()
        eventually(self._follow_sentinel, seconds=300)
        if self._postgres:
            self._postgres.keep_running()
        for name, process in self._processes.items():
            if process.poll() is not None:
                self._processes[name] = self._spawn(name)
        # On a busy machine the next fault would otherwise strike a web app that never came up.
        web, port = self._processes["web"], self.settings.port
        eventually(lambda: is_listening("127.0.0.1", port) or web.poll() is not None, seconds=300)

    def stop_agents(self) -> None:
        for name in AGENTS:
            stop(self._processes.pop(name))
        # No worker drains the spool of a client that sends over HTTP.
        self._drainer = AuditClient(
            data_dir=self.settings.data_dir, server_url=self._server_url, token=self._token
        )

    def wait(self, longest: float = 1.5) -> None:
        time.sleep(self.chance.uniform(0.1, longest))

    def command(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = [*AGENTAUDIT, *arguments]
        return subprocess.run(command, env=self._environment, capture_output=True, text=True)

    def _follow_sentinel(self) -> bool:
        """Note which server is the primary now, and return whether the other has caught up."""
        port = self._sentinel.primary_port()
        if port == self._links[self._replica].port:
            self._redis, self._replica = self._replica, self._redis
        return port is not None and self._replicate()

    def _replicate(self) -> bool:
        """Do at once what Sentinel would do in some 20 s."""
        replica = self._replica.client
        try:
            replica.config_set("replica-announce-port", self._links[self._replica].port)
            replica.replicaof("127.0.0.1", self._links[self._redis].port)
        except BusyLoadingError:  # it is reading the primary's snapshot
            return False
        return bool(replica.info("replication").get("master_link_status") == "up")

    def _kill(self, *names: str) -> None:
        for name in names:
            self._processes[name].kill()

    def _kill_redis_and_agent(self) -> None:
        self._redis.kill()
        self.wait()
        self._kill(self.chance.choice(REDIS_AGENTS), *ACTING_AGENTS)

    def _kill_acting_agents(self) -> None:
        """Wait for a side effect, since they may only just have been started."""
        self.effects.touch()
        size = self.effects.stat().st_size
        eventually(lambda: self.effects.stat().st_size > size)
        self._kill(*ACTING_AGENTS)

    def _pause_redis(self) -> None:
        self._redis.pause()
        self.wait(self.chance.choice([2, 9]))  # at times for longer than a lease
        self._redis.resume()

    def _fill_redis(self) -> None:
        self._redis.client.config_set("maxmemory", 1)
        self._kill(self.chance.choice(WORKERS))
        self.wait(9)  # at times for longer than its lease
        self._redis.client.config_set("maxmemory", 0)

    def _fail_over(self) -> None:
        """Have the replica promoted. Until `heal`, the old primary still takes writes."""

        def is_done() -> bool:
            port = self._sentinel.primary_port()
            if port == self._links[self._redis].port:
                with suppress(ResponseError):  # Sentinel has not yet seen that the replica is back
                    self._sentinel.client.execute_command("SENTINEL", "FAILOVER", "audit")
            return bool(port == self._links[self._replica].port)

        eventually(is_done, seconds=300)

    def _fail_over_to_a_stale_replica(self) -> None:
        """Runs wait on the primary alone, since no worker takes them, and then it dies."""
        self._kill(*WORKERS)
        self._replica.pause()
        self._redis.client.client_kill_filter(_type="slave")
        self.wait()
        self._redis.kill()
        self._replica.resume()
        self._fail_over()

    def _slow_down(self, link: Link) -> None:
        link.reply_delay = self.chance.choice([0, 0.3])
        link.bytes_a_second = self.chance.choice([50e3, 1e6])
        self.wait(6)
        link.reply_delay, link.bytes_a_second = 0, float("inf")

    def _lock_database(self) -> None:
        with suppress(sa.exc.DBAPIError), write_transaction(self.engine):
            time.sleep(3)  # longer than a worker waits

    def _fill_disk(self) -> None:
        _run(
            [
                "mount",
                "-o",
                f"remount,size={shutil.disk_usage(self._disk).used + 2**24}",
                self._disk,
            ]
        )
        filler = self._disk / "filler"
        for _ in range(self.chance.randint(10, 40)):  # again and again, as others free some room
            with suppress(OSError), filler.open("ab", buffering=0) as file:
                while True:
                    file.write(bytes(2**20))
            time.sleep(0.1)
        filler.unlink()
        _run(["mount", "-o", "remount,size=4g", self._disk])

    def _spawn(self, name: str) -> subprocess.Popen[bytes]:
        module = [sys.executable, "-m"]
        if name == "web":
            command = [*AGENTAUDIT, "serve"]
        elif name in WORKERS:
            hasty = [*module, "benchmarks.faults.hasty_worker"]
            command = hasty if self._hasty else [*AGENTAUDIT, "worker"]
        elif name in ACTING_AGENTS:
            command = [*module, "benchmarks.faults.acting_agent", f"{name}.{next(self._serial)}"]
            command += [str(self.effects), self._server_url if name.endswith("http") else ""]
        else:
            kind = "redis" if name in REDIS_AGENTS else name
            rate = self._rate * (0.25 if name in REDIS_AGENTS else 0.125)
            command = [*module, "benchmarks.faults.agent", f"{name}.{next(self._serial)}"]
            command += [str(rate), str(self.receipts), kind, self._server_url]
        with (self._folder / f"{name}.log").open("ab") as log:
            return subprocess.Popen(
                command, env=self._environment, stdout=log, stderr=log, cwd=ROOT
            )


def _run(command: list[str | Path]) -> int:
    return subprocess.run(command, capture_output=True).returncode

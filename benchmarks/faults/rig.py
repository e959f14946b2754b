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

from agentaudit.shared.settings import Settings
from agentaudit.shared.store.database import open_database, write_transaction
from tests.servers import AGENTAUDIT, PostgresServer, RedisServer, free_port, stop

ROOT = Path(__file__).parents[2]
AGENTS = ("agent-0", "agent-1", "agent-2", "http-agent")
WORKERS = ("worker-0", "worker-1")


class Rig:
    """Redis, the database and the spool share one small disk, where we may mount one."""

    def __init__(
        self, cleanup: ExitStack, folder: Path, database: str, rate: float, hasty: bool, seed: int
    ) -> None:
        self.chance = random.Random(seed)
        self.receipts = folder / "receipts"
        self._folder, self._rate, self._hasty = folder, rate, hasty
        self._disk = folder / "disk"
        self._disk.mkdir()
        mount = ["mount", "-t", "tmpfs", "-o", "size=4g", "tmpfs", str(self._disk)]
        self._mounted = sys.platform == "linux" and not _run(mount)
        if self._mounted:
            cleanup.callback(_run, ["umount", str(self._disk)])

        self._redis = RedisServer(self._disk / "redis").start()
        cleanup.callback(self._redis.kill)
        values = {
            "data_dir": self._disk / "data",
            "redis_url": self._redis.url,
            "port": free_port(),
        }
        self._postgres = None
        if database == "postgresql":
            self._postgres = PostgresServer(parent=self._disk).start()
            cleanup.callback(self._postgres.remove)
            values["database_url"] = self._postgres.new_database()
        self.settings = Settings(**values)
        self._environment = {k: v for k, v in os.environ.items() if not k.startswith("AUDIT_")}
        self._environment |= {f"AUDIT_{name.upper()}": str(value) for name, value in values.items()}
        self.command("migrate").check_returncode()
        self.engine = open_database(self.settings, lock_wait=30)
        cleanup.callback(self.engine.dispose)

        self._serial = itertools.count()
        self._processes = {name: self._spawn(name) for name in ("web", *WORKERS, *AGENTS)}
        cleanup.callback(lambda: [stop(process) for process in self._processes.values()])

    def faults(self) -> dict[str, Callable[[], None]]:
        faults = {
            "kill an agent": lambda: self._kill(self.chance.choice(AGENTS)),
            "kill a worker": lambda: self._kill(self.chance.choice(WORKERS)),
            "kill every worker": lambda: self._kill(*WORKERS),
            "stop a worker": lambda: self._processes[self.chance.choice(WORKERS)].terminate(),
            "kill the web app": lambda: self._kill("web"),
            "kill Redis": self._redis.kill,
            "kill Redis and an agent that spools": self._kill_redis_and_agent,
            "pause Redis": self._pause_redis,
            "lock the database": self._lock_database,
        }
        if self._postgres:
            faults["crash the database"] = self._postgres.stop
        if self._mounted:
            faults["fill the disk"] = self._fill_disk
        return faults

    def heal(self) -> None:
        """Start whatever is dead, as a supervisor would."""
        if self._redis.process.poll() is not None:
            self._redis.start()
        if self._postgres:
            self._postgres.keep_running()
        for name, process in self._processes.items():
            if process.poll() is not None:
                self._processes[name] = self._spawn(name)

    def stop_agents(self) -> None:
        for name in AGENTS:
            stop(self._processes.pop(name))

    def linger(self, longest: float = 1.5) -> None:
        time.sleep(self.chance.uniform(0.1, longest))

    def command(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        command = [*AGENTAUDIT, *arguments]
        return subprocess.run(command, env=self._environment, capture_output=True, text=True)

    def _kill(self, *names: str) -> None:
        for name in names:
            self._processes[name].kill()

    def _kill_redis_and_agent(self) -> None:
        self._redis.kill()
        self.linger()
        self._kill(self.chance.choice(AGENTS[:-1]))

    def _pause_redis(self) -> None:
        self._redis.pause()
        self.linger(self.chance.choice([2, 9]))  # at times for longer than a lease
        self._redis.resume()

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
        else:
            over_http = name == "http-agent"
            rate = self._rate * (0.1 if over_http else 0.3)
            command = [
                *module,
                "benchmarks.faults.agent",
                f"{name}.{next(self._serial)}",
                str(rate),
            ]
            command += [str(self.receipts), f"http://127.0.0.1:{self.settings.port}" * over_http]
        with (self._folder / f"{name}.log").open("ab") as log:
            return subprocess.Popen(
                command, env=self._environment, stdout=log, stderr=log, cwd=ROOT
            )


def _run(command: list[str | Path]) -> int:
    return subprocess.run(command, capture_output=True).returncode

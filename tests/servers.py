"""Real servers and processes for tests and benchmarks, each on loopback or a socket of its own."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import suppress
from functools import cache
from itertools import cycle
from pathlib import Path

import redis

from agentaudit.stack.running import find_server

AGENTAUDIT = [sys.executable, "-m", "agentaudit"]
PORTS_A_PROCESS = 500


def free_port():
    """Return a port that stays free, which one of the system's choosing may not."""
    return next(port for port in _own_ports()[1] if _can_bind(port))


@cache
def _own_ports():
    """Claim a block below the system's own range, by keeping a socket on its first port."""
    for first in range(12_000, 32_000, PORTS_A_PROCESS):
        with suppress(OSError):
            claim = socket.create_server(("127.0.0.1", first))
            return claim, cycle(range(first + 1, first + PORTS_A_PROCESS))
    raise OSError("Every block of ports is taken.")


def _can_bind(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def eventually(check, seconds=60):
    """Wait for `check` to give something true. The limit ends a hang; it claims no speed."""
    deadline = time.monotonic() + seconds
    pause = 0.004
    while not (result := check()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
        pause = min(1.5 * pause, 0.05)
    return result


def agentaudit(*arguments, **options):
    """Run one command to its end, under the current environment."""
    command = [*AGENTAUDIT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def stop(process):
    if process.poll() is None:
        process.send_signal(signal.SIGCONT)
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
    return process.wait()


class RedisServer:
    """Set as ours is, unless `options` say otherwise. It keeps its data over a restart."""

    def __init__(self, folder, *options):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url, protocol=2)
        self._options = options
        self.process = None

    def start(self):
        self.process = subprocess.Popen(
            [
                *(find_server(), "--bind", "127.0.0.1", "--port", str(self.port)),
                *("--dir", self.folder, "--save", "", "--rdbcompression", "no"),
                *("--appendonly", "yes", "--appendfsync", "always", *self._options),
            ],
            stdout=subprocess.DEVNULL,
        )
        eventually(self._answers)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def _answers(self):
        with suppress(redis.RedisError, OSError):
            socket.create_connection(("127.0.0.1", self.port)).close()
            return self.client.ping()


def replica_of(primary, folder):
    """Start a Redis that follows `primary`, and wait until it has caught up."""
    options = ("--repl-diskless-sync-delay", "0")
    primary.client.config_set("repl-diskless-sync-delay", 0)
    replica = RedisServer(folder, *options).start()
    follow(replica, primary)
    return replica


def follow(replica, primary):
    replica.client.replicaof("127.0.0.1", primary.port)
    eventually(lambda: replica.client.info("replication")["master_link_status"] == "up")


class SentinelServer(RedisServer):
    """One Sentinel, which watches `primary` under the name `audit`."""

    def __init__(self, folder, primary):
        super().__init__(folder)
        self.url = f"redis+sentinel://127.0.0.1:{self.port}/audit"
        (self.folder / "sentinel.conf").write_text(
            f"bind 127.0.0.1\nport {self.port}\ndir {self.folder}\n"
            f"sentinel monitor audit 127.0.0.1 {primary.port} 1\n"
            "sentinel down-after-milliseconds audit 1000\n"
            "sentinel failover-timeout audit 3000\n"
        )

    def start(self):
        command = [find_server(), self.folder / "sentinel.conf", "--sentinel"]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        eventually(self._answers)
        return self

    def primary_port(self):
        """Return the primary's port, or None while it is down or being replaced."""
        primary = self.client.sentinel_master("audit")
        return primary["port"] if primary["flags"] == "master" else None


class Link:
    """A TCP relay to a port on loopback, which can be slowed or pointed elsewhere.

    A change of `target` leaves open connections as they are, as a change in DNS does.
    """

    def __init__(self, target):
        self.target = target
        self.bytes_a_second = float("inf")
        self.reply_delay = 0
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(near,), daemon=True).start()

    def _serve(self, near):
        with near, suppress(OSError), socket.create_connection(("127.0.0.1", self.target)) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(
                target=self._relay, args=(far, near, lambda _: self.reply_delay), daemon=True
            )
            replies.start()
            self._relay(near, far, lambda size: size / self.bytes_a_second)
            replies.join()

    def _relay(self, source, sink, pause_for):
        with suppress(OSError):
            while data := source.recv(65536):
                time.sleep(pause_for(len(data)))
                sink.sendall(data)
        for end in (sink, source):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def postgres_programs():
    """The folder that holds `initdb`, or None. Debian keeps it off the PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    found = debian[-1] if debian else shutil.which("initdb")
    return found and Path(found).resolve().parent


class PostgresServer:
    """A new cluster, whose clock is in Asia/Shanghai. As root, it runs as `nobody`."""

    def __init__(self, *options, parent=None):
        self.folder = Path(tempfile.mkdtemp(prefix="agentaudit-pg-", dir=parent))
        self.port = free_port()
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self.folder, self._user)
        settings = ["listen_addresses=127.0.0.1", f"port={self.port}", "unix_socket_directories="]
        self._options = " ".join(f"-c {s}" for s in [*settings, "timezone=Asia/Shanghai", *options])
        self._run("initdb", "-U", "audit", "-A", "trust", "-E", "UTF8", "--locale=C", "--no-sync")

    def start(self):
        self._run("pg_ctl", "-w", "-l", self.folder / "log", "-o", self._options, "start")
        return self

    def stop(self, mode="immediate"):
        self._run("pg_ctl", "-w", "-m", mode, "stop")

    def keep_running(self):
        try:
            self._run("pg_ctl", "status")
        except subprocess.CalledProcessError:
            self.start()

    def remove(self):
        with suppress(subprocess.CalledProcessError):
            self.stop()
        shutil.rmtree(self.folder)

    def new_database(self, like="template1"):
        """Return the URL of an empty database, or of a copy of the one at the URL `like`."""
        name = f"audit_{uuid.uuid4().hex[:12]}"
        self._execute(f"CREATE DATABASE {name} TEMPLATE {like.rpartition('/')[2]}")
        return self._url(name)

    def drop_database(self, url):
        self._execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def _execute(self, statement):
        import psycopg

        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(statement)

    def _url(self, name):
        return f"postgresql://audit@127.0.0.1:{self.port}/{name}"

    def _run(self, program, *arguments):
        command = [postgres_programs() / program, "-D", self.folder / "data", *arguments]
        subprocess.run(command, check=True, capture_output=True, user=self._user, cwd=self.folder)

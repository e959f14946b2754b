"""Us and the peers as running servers, each on loopback and on a folder of its own."""

import os
import signal
import sqlite3
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.request import urlopen

import psutil

from tests.servers import AGENTAUDIT, agentaudit, eventually, free_port

POLICY = Path(__file__).parents[1] / "airline.toml"


@dataclass
class Subject:
    url: str
    database: Path
    table: str
    process: psutil.Process
    start_seconds: float
    headers: Mapping[str, str] = field(default_factory=dict)

    def rows(self) -> int:
        """No row is ever deleted, and a count would take time from what is being measured."""
        return self.number(f"SELECT max(rowid) FROM {self.table}")

    def number(self, query: str) -> int:
        with closing(sqlite3.connect(self.database, timeout=60)) as connection:
            return int(connection.execute(query).fetchone()[0] or 0)

    def memory_mb(self) -> float:
        """Of all its processes, with each page that they share counted once (PSS; Linux only)."""
        family = [self.process, *self.process.children(recursive=True)]
        return sum(process.memory_full_info().pss for process in family) / 1e6


@contextmanager
def own_folder() -> Iterator[Path]:
    """A new data folder and port, in this process's environment and so in its children's."""
    before = dict(os.environ)
    with tempfile.TemporaryDirectory() as name:
        for variable in [variable for variable in os.environ if variable.startswith("AUDIT_")]:
            del os.environ[variable]
        os.environ.update(AUDIT_DATA_DIR=name, AUDIT_PORT=str(free_port()))
        try:
            yield Path(name)
        finally:
            os.environ.clear()
            os.environ.update(before)


@contextmanager
def ours() -> Iterator[Subject]:
    """`agentaudit up`, with the airline's rules in force."""
    with own_folder() as folder:
        url = f"http://127.0.0.1:{os.environ['AUDIT_PORT']}"
        with _running([*AGENTAUDIT, "up"], {}, f"{url}/readyz", folder) as started:
            eventually(lambda: "Ready." in (folder / "log").read_text())
            agentaudit("policy", "apply", POLICY).check_returncode()
            yield Subject(url, folder / "audit.db", "agent_audit_log", *started)


@contextmanager
def phoenix(venv: Path) -> Iterator[Subject]:
    [grpc] = venv.glob("lib/*/site-packages/phoenix/server/grpc_server.py")
    if "[::]" in grpc.read_text():
        raise SystemExit(
            f"Phoenix would listen on every address. Put 127.0.0.1 for [::] in {grpc}."
        )
    with own_folder() as folder:
        port = free_port()
        environment = {
            "PHOENIX_HOST": "127.0.0.1",
            "PHOENIX_PORT": str(port),
            "PHOENIX_GRPC_PORT": str(free_port()),
            "PHOENIX_WORKING_DIR": str(folder),
            "PHOENIX_TELEMETRY_ENABLED": "false",
            "PHOENIX_ALLOW_EXTERNAL_RESOURCES": "false",
            "FASTMCP_CHECK_FOR_UPDATES": "off",
        }
        url, command = f"http://127.0.0.1:{port}", [str(venv / "bin/phoenix"), "serve"]
        with _running(command, environment, f"{url}/healthz", folder) as started:
            yield Subject(url, folder / "phoenix.db", "spans", *started)


@contextmanager
def mlflow(venv: Path) -> Iterator[Subject]:
    """At its quickest: with one process for each core, and no background jobs."""
    with own_folder() as folder:
        port = free_port()
        command = [str(venv / "bin/mlflow"), "server", "--host", "127.0.0.1", "--port", str(port)]
        command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
        environment = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
        environment["PATH"] = f"{venv / 'bin'}{os.pathsep}{os.environ['PATH']}"
        environment["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
        command += ["--workers", str(os.cpu_count())]
        url, headers = f"http://127.0.0.1:{port}", {"x-mlflow-experiment-id": "0"}
        with _running(command, environment, f"{url}/health", folder) as started:
            yield Subject(url, folder / "mlflow.db", "spans", *started, headers)


def cpu_seconds(process: psutil.Process) -> float:
    """Of a process and all that it has started."""
    return sum(sum(one.cpu_times()[:4]) for one in [process, *process.children(recursive=True)])


def wait_until_idle(subject: Subject) -> None:
    """A server may go on starting for long after it answers."""
    for _ in range(60):
        with suppress(psutil.NoSuchProcess):
            before = cpu_seconds(subject.process)
            time.sleep(2)
            if cpu_seconds(subject.process) - before < 0.3:
                return


@contextmanager
def _running(
    command: Sequence[str], environment: Mapping[str, str], health: str, folder: Path
) -> Iterator[tuple[psutil.Process, float]]:
    def answers() -> bool:
        assert process.poll() is None, (folder / "log").read_text()
        with suppress(OSError), urlopen(health, timeout=5):
            return True
        return False

    start = time.monotonic()
    with (folder / "log").open("wb") as log:
        process = psutil.Popen(
            command,
            env={**os.environ, "DO_NOT_TRACK": "true", **environment},
            stdout=log,
            stderr=subprocess.STDOUT,
            cwd=folder,
        )
    try:
        eventually(answers, seconds=300)
        yield process, time.monotonic() - start
    finally:
        family = [process, *process.children(recursive=True)]
        process.send_signal(signal.SIGTERM)
        for survivor in psutil.wait_procs(family, timeout=10)[1]:
            survivor.kill()

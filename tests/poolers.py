"""A real PgBouncer in transaction mode, in front of a test's PostgreSQL."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.servers import eventually, free_port


def find_pgbouncer():
    return shutil.which("pgbouncer", path=os.environ["PATH"] + os.pathsep + "/usr/sbin")


class PgBouncer:
    """It gives each transaction any of `pool_size` sessions. As root, it runs as `nobody`."""

    def __init__(self, postgres, pool_size=4):
        self.folder = Path(tempfile.mkdtemp(prefix="agentaudit-pgbouncer-"))
        self.folder.chmod(0o755)
        self.port = free_port()
        self._server_port = postgres.port
        self.process = None
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres.port} user=audit\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\n"
            "unix_socket_dir =\nauth_type = any\npool_mode = transaction\n"
            f"default_pool_size = {pool_size}\nserver_round_robin = 1\nserver_login_retry = 0.2\n"
        )

    def start(self):
        self.process = subprocess.Popen(
            [find_pgbouncer(), "--quiet", self.folder / "pgbouncer.ini"],
            user="nobody" if os.geteuid() == 0 else None,
        )
        eventually(self._listens)
        return self

    def url_for(self, database_url):
        return database_url.replace(f":{self._server_port}/", f":{self.port}/")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def remove(self):
        self.kill()
        shutil.rmtree(self.folder)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

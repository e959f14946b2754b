"""Earlier releases, installed from git, and what an upgrade from one is tried with."""

import subprocess
import sys

from tests.e2e.checkouts import ROOT

RELEASES = {"1.0": "c4b2c75"}

# For each line on its input, it records the event or waits for it, and prints the state.
AGENT = """
import json, sys, agentaudit
audit = agentaudit.AuditClient()
for line in sys.stdin:
    given = json.loads(line)
    reply = audit.record(**given) if isinstance(given, dict) else audit.wait(given, timeout=60)
    print(reply.state, flush=True)
"""

# `agentaudit migrate`, with a kill -9 halfway. That moment is too short to hit from outside.
KILLED_MIGRATION = [
    sys.executable,
    "-c",
    """
import os, signal, sqlalchemy as sa
from agentaudit.cli import main

@sa.event.listens_for(sa.Engine, "after_cursor_execute")
def die(connection, cursor, statement, *_):
    if "CREATE TABLE ledger_record" in statement:
        os.kill(os.getpid(), signal.SIGKILL)

main(["migrate"])
""",
]


def install_release(version, folder):
    """Install a release into a new environment, and return its Python."""
    python = folder / "bin/python"
    packages = [f"git+{ROOT.as_uri()}@{RELEASES[version]}", "psycopg[binary]"]
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "-q", *packages], check=True
    )
    return python

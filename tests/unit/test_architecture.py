import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import agentaudit

ROOT = Path(__file__).parents[2]
MAY_IMPORT = {
    "shared": {"shared"},
    "client": {"shared", "client"},
    "worker": {"shared", "worker"},
    "api": {"shared", "client", "api"},
    "demo": {"demo", *agentaudit.__all__},
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("room", MAY_IMPORT)
def test_each_folder_imports_only_what_it_may(room):
    used = {
        (path.name, name.split(".")[1])
        for path in (ROOT / room).rglob("*.py")
        for name in imports_of(path)
        if name.startswith("agentaudit.")
    }
    assert used
    assert {(file, name) for file, name in used if name not in MAY_IMPORT[room]} == set()


def test_recording_loads_none_of_the_servers_libraries():
    program = """
import sys, agentaudit
agentaudit.AuditClient().record("s", "S", "q", agentaudit.AgentResult(answer="a"))
agentaudit.explain("a"), agentaudit.redact("a")
print(*{"flask", "sqlalchemy", "rq", "alembic", "click"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert done.stdout.strip() == b""


def test_every_public_name_is_there():
    assert all(getattr(agentaudit, name).__name__ == name for name in agentaudit.__all__)
    assert not hasattr(agentaudit, "nothing")


def test_the_wheel_lists_every_package():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([name, *path.parent.relative_to(ROOT / folder).parts])
        for name, folder in config["package-dir"].items()
        for path in (ROOT / folder).rglob("*.py")
    }
    assert found == set(config["packages"])

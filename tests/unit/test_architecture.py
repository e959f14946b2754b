import ast
import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import agentaudit

ROOT = Path(__file__).parents[2]
SHARED = {"pure", "queue", "store"}
MAY_IMPORT = {
    "pure": {"pure"},
    "queue": {"pure", "queue"},
    "store": {"pure", "store"},
    "client": {*SHARED, "client"},
    "worker": {*SHARED, "worker"},
    "api": {*SHARED, "api"},
    "demo": {"demo", *agentaudit.__all__},
}
# Library: the rooms that may import it.
LIBRARIES = {
    "redis": {"queue", "worker"},
    "rq": {"worker"},
    "sqlalchemy": {"store", "worker", "api"},
    "alembic": {"worker"},
    "flask": {"api", "demo"},
    "werkzeug": {"api", "demo"},
}


def setuptools_config():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]


def room_of(parts):
    if parts[0] != "shared":
        return parts[0]
    return parts[1] if parts[1] in SHARED else "pure"


def files_in(room):
    paths = (ROOT / ("shared" if room in SHARED else room)).rglob("*.py")
    return [path for path in paths if room_of(path.relative_to(ROOT).parts) == room]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("room", MAY_IMPORT)
def test_each_room_imports_only_what_it_may(room):
    imports = {(path, name) for path in files_in(room) for name in imports_of(path)}
    assert imports
    wrong = set()
    for path, name in imports:
        package, *parts = name.split(".")
        if package == "agentaudit" and room_of(parts) not in MAY_IMPORT[room]:
            wrong.add((path.name, name))
        if room not in LIBRARIES.get(package, {room}):
            wrong.add((path.name, name))
    assert wrong == set()


def import_graph():
    """For each module of ours, those that it imports: at its top, in a function or for types."""
    folders = setuptools_config()["package-dir"]
    paths = {
        ".".join([name, *path.relative_to(ROOT / folder).with_suffix("").parts]): path
        for name, folder in folders.items()
        for path in (ROOT / folder).rglob("*.py")
    }
    paths = {module.removesuffix(".__init__"): path for module, path in paths.items()}
    graph = defaultdict(set)
    for module, path in paths.items():
        for name in imports_of(path):
            if name not in paths:
                name = name.rpartition(".")[0]
            if name in paths:
                graph[module].add(name)
            # Importing a module runs the `__init__` of each package that it is in.
            while (name := name.rpartition(".")[0]) in paths:
                if not f"{module}.".startswith(f"{name}."):
                    graph[module].add(name)
    assert graph
    return graph


def test_no_modules_import_each_other_in_a_circle():
    TopologicalSorter(import_graph()).prepare()  # its CycleError names the circle


def test_no_rooms_of_shared_import_each_other_in_a_circle():
    rooms = defaultdict(set)
    for module, imported in import_graph().items():
        if module.startswith("agentaudit.shared."):
            room = module.split(".")[2]
            rooms[room] |= {name.split(".")[2] for name in imported} - {room}
    assert rooms
    TopologicalSorter(rooms).prepare()


@pytest.mark.parametrize("room", [room for room in MAY_IMPORT if room != "queue"])
def test_only_the_queue_knows_redis_keys_and_lua(room):
    knows = re.compile(
        r"redis\.call\(|queue\.keys import (?!QUEUE_NAME\n)|queue import .*\bkeys\b|\"rq:"
    )
    assert [path.name for path in files_in(room) if knows.search(path.read_text("utf-8"))] == []


def test_the_web_app_builds_no_query():
    builds = re.compile(r"\bsa\.(select|text|exists)\(|exec_driver_sql|\.execute\(")
    assert [path.name for path in files_in("api") if builds.search(path.read_text("utf-8"))] == []


def test_routes_read_logs_only_through_the_reader_that_notes_the_access():
    reads = re.compile(
        r"\b(LogReader|EvidenceWriter|AnalysisReader|analysis_of|read_(rows|batches|summaries)|Session)\("
    )
    reading = {path.name for path in files_in("api") if reads.search(path.read_text("utf-8"))}
    assert reading == {"reader.py", "downloads.py"}  # a download outlives its request's reader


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


def test_the_wheel_takes_every_folder():
    config = setuptools_config()
    assert config["packages"] == list(config["package-dir"])

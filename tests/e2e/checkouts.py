"""A copy of the project to build in, so that no test leaves litter in the real one."""

import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]


def copy_source(target, *more):
    """Copy what the image is built from, as .dockerignore lists it, and the `more` files."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    target.mkdir()
    for name in [*(line[1:] for line in lines if line.startswith("!")), *more]:
        if (ROOT / name).is_dir():
            litter = shutil.ignore_patterns("__pycache__", "*.egg-info")
            shutil.copytree(ROOT / name, target / name, ignore=litter)
        else:
            shutil.copy(ROOT / name, target / name)
    return target

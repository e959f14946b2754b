"""These tests need the `frameworks` extra, here or in the Python that FRAMEWORKS_PYTHON names."""

import os
import subprocess
import sys

import pytest

from tests.e2e.frameworks import mock_model

PYTHON = os.environ.get("FRAMEWORKS_PYTHON", sys.executable)


@pytest.fixture(scope="session")
def python():
    if subprocess.run([PYTHON, "-c", "import langgraph"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the frameworks are not installed")
    return PYTHON


@pytest.fixture(scope="session")
def model_url(python):
    with mock_model.serving() as url:
        yield url

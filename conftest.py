"""What `tests/` and `parity/` share."""

import os

import pytest
from hypothesis import settings

from ports import cli
from ports.frameworks.process import use_onednn

if "PYTEST_XDIST_WORKER" in os.environ:  # threads that spin would slow the other worker
    os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["KERAS_BACKEND"] = "tensorflow"
use_onednn(True)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--mutants", type=int, default=20, help="how many changed models to try")


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PORTS_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(autouse=True)
def as_a_library(monkeypatch):
    """A command that is run in this process leaves out the settings that it gives its own."""
    monkeypatch.setattr(cli, "prepare", lambda: None)

"""What `tests/` and `parity/` share."""

import os

import pytest
from hypothesis import settings

from ports.frameworks.process import prepare, use_onednn

if "PYTEST_XDIST_WORKER" in os.environ:  # threads that spin would slow the other worker
    os.environ.setdefault("OMP_NUM_THREADS", "1")
prepare()  # test under the settings that the commands run with
use_onednn(True)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PORTS_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))

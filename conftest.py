"""What `tests/` and `parity/` share."""

import os

import pytest
from hypothesis import settings

from ports import cli
from ports.frameworks.process import use_onednn
from ports.runs.recipes import RECIPES

if "PYTEST_XDIST_WORKER" in os.environ:  # threads that spin would slow the other worker
    os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["KERAS_BACKEND"] = "tensorflow"
use_onednn(False)  # as in `convert` and `compare`

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.register_profile("quick", settings.get_profile("seeded"), max_examples=6)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--mutants", type=int, default=20, help="how many changed models to try")
    parser.addoption("--update-golden", action="store_true", help="rewrite tests/codegen/golden/")


def pytest_collection_modifyitems(config, items):
    slow = set((config.rootpath / "tests/slow.txt").read_text().splitlines())
    for item in items:
        if item.nodeid in slow:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("PORTS_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(autouse=True)
def as_a_library(monkeypatch):
    """A command that is run in this process leaves out the settings that it gives its own."""
    monkeypatch.setattr(cli, "prepare", lambda: None)


@pytest.fixture(params=RECIPES)
def model(request):
    return request.param


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three class folders of textured JPEG and PNG files, smaller and larger than any input."""
    import numpy as np  # here, since it reads OMP_NUM_THREADS when it is imported
    from PIL import Image

    root, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for name in ("10", "2", "ant"):
        (root / name).mkdir()
        for index, suffix in enumerate(("jpg", "png", "jpg", "png", "jpg")):
            shape = *random.integers(17, 120, 2), 3
            picture = Image.fromarray(random.integers(0, 256, shape, dtype=np.uint8))
            picture.convert("L" if index == 3 else "RGB").save(root / name / f"{index}.{suffix}")
    return root

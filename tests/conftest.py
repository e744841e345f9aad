import shutil
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

from ports import cli
from ports.runs.data import SAMPLE
from ports.runs.training import train
from ports.runs.views.terminal import TrainingProgress


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def ports(capsys, monkeypatch, tmp_path):
    """Run a command in this process, where the frameworks are imported only once."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["ports", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def sample():
    with np.load(SAMPLE) as arrays:
        return dict(arrays)


@pytest.fixture(scope="session")
def small_npz(sample, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "small.npz"
    np.savez(path, **{key: array[::10] for key, array in sample.items()})
    return path


@pytest.fixture(scope="session")
def digit_folder(sample, tmp_path_factory):
    """Twenty images each of 0, 1 and 7, in folders named in words."""
    root = tmp_path_factory.mktemp("digits")
    for digit, name in {0: "zero", 1: "one", 7: "seven"}.items():
        (root / name).mkdir()
        for index, image in enumerate(sample["x_train"][sample["y_train"] == digit][:20]):
            Image.fromarray(image).save(root / name / f"{index}.png")
    return root


@pytest.fixture(scope="session")
def finished_runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for framework in ("torch", "keras"):
        flags = {"framework": framework, "model": "simple_cnn", "epochs": 2, "device": "cpu"}
        train({**flags, "out": root / framework}, None, TrainingProgress())
    return root


@pytest.fixture(params=["torch", "keras"])
def framework(request):
    return request.param


@pytest.fixture
def run(finished_runs, framework, tmp_path):
    """A copy of a two-epoch run on the sample, in each framework."""
    return shutil.copytree(finished_runs / framework, tmp_path / "run")


@pytest.fixture
def torch_run(finished_runs, tmp_path):
    return shutil.copytree(finished_runs / "torch", tmp_path / "run")

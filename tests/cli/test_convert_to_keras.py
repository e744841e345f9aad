"""The `convert` command on PyTorch models: weights as people save them, and what it refuses."""

import argparse
import json
import runpy
import subprocess
import sys

import keras
import numpy as np
import pytest
import safetensors.torch
import torch

from parity.pairs import assert_close
from ports import tolerances
from ports.checking import worker
from ports.frameworks.torch import trace
from ports.graph import mapping
from tests.cli.test_convert import assert_refused
from tests.conversion.to_torch.porting import noise, this_process

NET = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, classes=3):
        head = nn.Linear(18, classes)
        super().__init__(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), head)
"""
FLAGS = "--to", "keras", "--out", "port", "--input-shape", "3,5,5"


@pytest.fixture
def model(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    net = runpy.run_path(tmp_path / "net.py")["Net"]()
    net(torch.randn(8, 3, 5, 5))
    return net.half().float().eval()


@pytest.fixture
def convert(ports, monkeypatch):
    monkeypatch.setattr(worker, "process", this_process)
    return lambda *flags, model="net.py:Net": ports("convert", model, *FLAGS, *flags)


def assert_ported(model, folder):
    port, x = keras.saving.load_model(folder / "port/model.keras"), noise(2, 5, 5, 3)
    assert_close(port(x), model(torch.tensor(x).movedim(3, 1)).detach(), tolerances.OUTPUTS)


def test_the_command_with_a_training_setup(model, tmp_path):
    (tmp_path / "setup.py").write_text(
        "import torch\nloss = torch.nn.CrossEntropyLoss()\n"
        "def adam(model):\n    return torch.optim.Adam(model.parameters())\n"
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    model(torch.ones(2, 3, 5, 5)).sum().backward()
    optimizer.step()
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "last.pt"
    )
    files = "--weights", "last.pt", "--optimizer-state", "last.pt"
    setup = "--optimizer", "setup.py:adam", "--loss", "setup.py:loss"
    command = [sys.executable, "-m", "ports", "convert", "net.py:Net", *FLAGS, *files, *setup]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Adam, at step 1." in done.stdout and "--scheduler" in done.stdout
    assert "TorchAdam(0.02" in (tmp_path / "port/training.py").read_text()
    written = sorted(path.name for path in (tmp_path / "port").iterdir())
    assert written == ["model.keras", "model.py", "optimizer.npz", "report.json", "training.py"]
    assert_ported(model, tmp_path)


def prefixed(state, prefix):
    return {prefix + key: tensor for key, tensor in state.items() if "tracked" not in key}


EXTRAS = {"args": argparse.Namespace(lr=0.1), "best": np.float64(0.9), "curve": np.ones(3)}
SAVERS = {
    "wrapped": lambda state, path: torch.save({"model_state_dict": state, **EXTRAS}, path),
    "prefixes": lambda state, path: torch.save(prefixed(state, "module._orig_mod."), path),
    "half": lambda state, path: torch.save({k: t.half() for k, t in state.items()}, path),
    "old format": lambda state, path: torch.save(
        {"state_dict": state}, path, _use_new_zipfile_serialization=False
    ),
    "safetensors": safetensors.torch.save_file,
}


@pytest.mark.parametrize("form", SAVERS)
def test_weights_as_people_save_them(convert, model, form, tmp_path):
    SAVERS[form](model.state_dict(), tmp_path / "weights.bin")
    assert convert("--weights", "weights.bin").status == 0
    assert_ported(model, tmp_path)


def test_weights_that_do_not_fit(convert, model, tmp_path):
    state = model.state_dict()
    state["head.bias"] = state.pop("3.bias")
    torch.save(state, tmp_path / "w.pt")
    outcome = convert("--weights", "w.pt", "--args", '{"classes": 4}')
    assert_refused(outcome, tmp_path, "missing: 3.bias", "unexpected: head.bias", "[3, 18] there")
    assert_refused(convert(model="w.pt"), tmp_path, "no architecture")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "w.pt").read_bytes()[:900])
    assert_refused(convert("--weights", "cut.pt"), tmp_path, "truncated")


class Trap:
    def __reduce__(self):
        return open, ("ran", "w")


def test_a_pickle_runs_only_with_trust(convert, model, tmp_path):
    torch.save({"state_dict": model.state_dict(), "more": Trap()}, tmp_path / "w.pt")
    assert_refused(convert("--weights", "w.pt"), tmp_path, "--trust")
    assert not (tmp_path / "ran").exists()
    torch.save(whole := torch.nn.Sequential(*model), tmp_path / "whole.pt")
    assert_refused(convert(model="whole.pt"), tmp_path, "--trust")
    assert convert("--trust", model="whole.pt").status == 0
    assert_ported(whole, tmp_path)


def test_inputs_that_are_missing_or_wrong(ports, convert, model, tmp_path):
    assert_refused(ports("convert", "net.py:Net", *FLAGS[:4]), tmp_path, "--input-shape")
    assert_refused(ports("convert", "net.py:Net", *FLAGS[:5], "5,5,3"), tmp_path, "channels first")
    assert "none was given" in convert().out


def test_a_wrong_port_is_not_kept(convert, model, monkeypatch, tmp_path):
    monkeypatch.setattr(mapping, "reordered_rows", lambda *_: mapping.UNCHANGED)
    assert_refused(convert(), tmp_path, "first layer that differs is 3", status=1)


@pytest.mark.parametrize(("source", "target"), [("torch", "keras"), ("keras", "torch")])
def test_a_run_goes_on_in_the_other_framework(
    ports, finished_runs, sample, source, target, tmp_path
):
    outcome = ports("convert", finished_runs / source, "--to", target, "--out", "port")
    assert "training.py: Adam, at step 126." in outcome.out
    assert ports("compare", finished_runs / source, "port").status == 0

    model = runpy.run_path(tmp_path / "port/model.py")["load"]()
    training = runpy.run_path(tmp_path / "port/training.py")
    chosen = np.random.default_rng(0).permutation(4000)[:1280]
    x = (sample["x_train"][chosen, ..., None] / 127.5 - 1).astype(np.float32)
    y = sample["y_train"][chosen].astype(int)
    if target == "keras":
        (loss,) = training["compile_model"](model).fit(x, y, 64, verbose=0).history["loss"]
    else:
        batches = zip(
            torch.tensor(x).movedim(3, 1).split(64), torch.tensor(y).split(64), strict=True
        )
        (loss,) = training["fit"](model, batches)["loss"]
    last = json.loads((finished_runs / source / "metrics.jsonl").read_text().splitlines()[-1])
    assert loss < last["train_loss"]


def test_limits(ports, convert, model, monkeypatch, tmp_path):
    huge = ports("convert", "net.py:Net", *FLAGS[:5], "3,100000,100000")
    assert_refused(huge, tmp_path, "values, the limit")
    monkeypatch.setattr(trace, "MAX_CALLS", 3)
    assert_refused(convert(), tmp_path, "over 3 calls")

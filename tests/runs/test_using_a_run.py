"""`evaluate`, `predict` and `export`."""

import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from PIL import Image

import torch_impl.export
from ports.runs.evaluation import evaluate
from ports.runs.folder import RunFolder
from torch_impl.models.simple_cnn import SimpleCNN


@pytest.fixture
def drawings(sample, tmp_path):
    """Dark digits on white, larger than the model's input, each named for its class."""
    (tmp_path / "drawings").mkdir()
    for digit in (0, 1, 4):
        image = 255 - sample["x_train"][sample["y_train"] == digit][1]
        Image.fromarray(image).resize((90, 90)).convert("RGB").save(
            tmp_path / f"drawings/{digit}.png"
        )
    return tmp_path / "drawings"


@pytest.mark.parametrize("epoch", [None, 1])
def test_evaluate_repeats_the_runs_metrics(run, epoch):
    result = evaluate(run, None, None, epoch, print)
    recorded = RunFolder(run).read_metrics(epoch or 2)[-1]
    assert result.loss == pytest.approx(recorded["val_loss"], rel=1e-5)
    assert result.accuracy() == pytest.approx(recorded["val_accuracy"])


def test_evaluate_shows_runs_side_by_side(ports, finished_runs):
    out = ports("evaluate", finished_runs / "torch", finished_runs / "keras").out
    assert re.search(r"framework +torch +keras", out)
    assert float(re.search(r"same class for ([\d.]+)%", out)[1]) > 98


def test_evaluate_matches_classes_by_name(ports, torch_run, digit_folder, tmp_path):
    assert (
        "not trained on these classes" in ports("evaluate", torch_run, "--data", digit_folder).err
    )
    for word, digit in (("one", "1"), ("seven", "7")):
        shutil.copytree(digit_folder / word, tmp_path / "some" / digit)
    result = evaluate(torch_run, str(tmp_path / "some"), None, None, print)
    assert result.labels.tolist() == [1] * 20 + [7] * 20
    assert result.accuracy() > 0.8


def test_evaluate_never_scores_training_images_as_held_out(ports, digit_folder, tmp_path):
    folder = shutil.copytree(digit_folder, tmp_path / "digits")
    ports("train", "--framework", "torch", "--data", folder, "--epochs", 1, "--out", "r")
    assert re.search(r"images +12\n", ports("evaluate", "r").out)
    assert re.search(r"images +12\n", ports("evaluate", "r", "--data", digit_folder).out)
    (folder / "one/0.png").unlink()
    assert "has changed since the run" in ports("evaluate", "r").err


def test_a_checkpoint_runs_no_code(ports, torch_run, tmp_path):
    class Planted:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (torch_run / "checkpoints/epoch-001.pt").write_bytes(pickle.dumps(Planted(), protocol=2))
    assert "not a checkpoint" in ports("evaluate", torch_run, "--epoch", 1).err
    assert not (tmp_path / "ran").exists()


def test_predict_scores_inverted_drawings(ports, run, drawings, tmp_path):
    (tmp_path / "labels.json").write_text('{"0.png": 0, "1.png": "1", "4.png": 9}')
    outcome = ports("predict", run, drawings, "--invert", "--labels", "labels.json", "--json", "o")
    assert "(2 of 3)" in outcome.out
    assert "9 (wrong)" in outcome.out
    written = json.loads((tmp_path / "o").read_text())
    assert [row["label"] for row in written["predictions"]] == ["0", "1", "4"]
    assert sum(written["predictions"][0]["probabilities"].values()) == pytest.approx(1)
    assert written["accuracy"] == pytest.approx(2 / 3)
    assert "--force" in ports("predict", run, drawings, "--json", "o").err


def test_predict_loads_no_framework(run, drawings):
    command = [sys.executable, "-X", "importtime", "-m", "ports", "predict", run, drawings]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "onnxruntime" in modules
    assert not modules & {"torch", "keras", "tensorflow"}


def test_file_names_stay_text(ports, torch_run, drawings):
    (drawings / "0.png").rename(drawings / "[red]\x1b[2J\n.png")
    assert r"[red]\x1b[2J\n.png" in ports("predict", torch_run, drawings).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "run", "absent.png"], "absent.png: No such file"),
        (["predict", "run", "run"], "holds no images"),
        (["predict", ".", "x.png"], "not a run folder"),
        (["evaluate", "."], "not a run folder"),
        (["evaluate", "run", "--epoch", "5"], "no checkpoint of epoch 5"),
        (["export", "run", "--out", "run/model.onnx"], "--force"),
    ],
)
def test_bad_input(ports, torch_run, arguments, message):
    outcome = ports(*arguments)
    assert outcome.status == 2
    assert message in outcome.err


def test_export_writes_the_opset_asked_for_or_nothing(ports, run, framework, tmp_path):
    opset = {"torch": 20, "keras": 15}[framework]
    assert ports("export", run, "--out", "out/m.onnx", "--opset", opset).status == 0
    assert onnx.load(tmp_path / "out/m.onnx").opset_import[0].version == opset
    assert ports("export", run, "--out", "out/n.onnx", "--opset", 99).status == 2
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["m.onnx"]


def test_a_wrong_export_is_caught(ports, torch_run, monkeypatch, tmp_path):
    to_onnx = torch_impl.export.to_onnx
    monkeypatch.setattr(torch_impl.export, "to_onnx", lambda _, *rest: to_onnx(SimpleCNN(), *rest))
    outcome = ports("export", torch_run, "--out", "m.onnx")
    assert outcome.status == 1
    assert not (tmp_path / "m.onnx").exists()

"""The `convert` command: the files that it reads, what it refuses, and what it leaves behind."""

import dataclasses
import json
import runpy
import subprocess
import sys

import h5py
import keras
import numpy as np
import pytest
import tf_keras
import torch

from parity.pairs import assert_close
from ports import tolerances
from ports.checking import worker
from ports.frameworks.keras import screening
from ports.graph import mapping
from ports.ops import activation
from ports.ops.registry import READERS
from tests.conversion.to_torch.porting import VERSIONS, noise, randomize, this_process

CUSTOM = """
import {keras} as keras

class Double(keras.layers.Layer):
    def call(self, x):
        return 2 * x

def halve(x):
    return x / 2
"""


@pytest.fixture
def convert(ports, monkeypatch):
    monkeypatch.setattr(worker, "process", this_process)
    return lambda model, *flags: ports("convert", model, "--to", "torch", "--out", "port", *flags)


@pytest.fixture(params=VERSIONS)
def k(request):
    return VERSIONS[request.param]


def small(k, *more):
    layers = [k.layers.Conv2D(2, 3, activation="hard_sigmoid", name="first"), k.layers.Flatten()]
    return randomize(
        k.Sequential([k.Input((5, 5, 3)), *layers, k.layers.Dense(4, name="last"), *more])
    )


def assert_ported(outcome, model, folder):
    assert (outcome.status, outcome.err) == (0, "")
    port, x = runpy.run_path(folder / "port/model.py")["load"](), 3 * noise(2, 5, 5, 3)
    assert_close(port(torch.tensor(x).permute(0, 3, 1, 2)).detach(), model(x), tolerances.OUTPUTS)


def assert_refused(outcome, folder, *words, status=2):
    assert outcome.status == status
    assert all(word in outcome.err for word in words), outcome.err
    assert not [path for path in folder.iterdir() if path.name.startswith(("port", ".partial"))]


def edit_config(path, change):
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        change(config["config"]["layers"], file.attrs)
        file.attrs["model_config"] = json.dumps(config)


def test_the_command_and_its_folder(tmp_path):
    (model := small(keras, keras.layers.Softmax())).save(tmp_path / "m.keras")
    command = [sys.executable, "-m", "ports", "convert", "m.keras", "--to", "torch", "--out", "a/b"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "Verified" in done.stdout
    folder = tmp_path / "a/b"
    assert sorted(path.name for path in folder.iterdir()) == [
        "model.py",
        "report.json",
        "weights.safetensors",
    ]
    report = json.loads((folder / "report.json").read_text())
    assert (report["format"], report["ok"], report["findings"]) == (1, True, [])
    assert report["trainable_parameters"] == model.count_params()
    assert report["layers"][0]["keras"] == report["layers"][0]["torch"] == "first"
    assert "ports" not in (folder / "model.py").read_text().replace("imports", "")


@pytest.mark.parametrize(("saved", "named"), [("keras", "keras"), ("h5", "HDF5"), ("h5", "keras")])
def test_files_keep_the_meaning_of_their_version(convert, k, saved, named, tmp_path):
    (model := small(k)).save(tmp_path / f"m.{saved}")
    path = (tmp_path / f"m.{saved}").rename(tmp_path / f"my model.{named}")
    assert_ported(convert(path), model, tmp_path)


def test_json_with_weights(convert, k, tmp_path):
    model, weights = small(k), "m.weights.h5" if k is keras else "m.h5"
    (tmp_path / "m.json").write_text(model.to_json(), "utf-8-sig")
    model.save_weights(tmp_path / weights)
    assert_refused(convert("m.json"), tmp_path, "--weights")
    assert_refused(convert(weights), tmp_path, "no architecture")
    assert_ported(convert("m.json", "--weights", weights), model, tmp_path)


def test_a_saved_model_folder(convert, tmp_path):
    (model := small(tf_keras, tf_keras.layers.BatchNormalization())).save(tmp_path / "saved")
    assert_ported(convert("saved"), model, tmp_path)


def test_a_python_file_with_weights(convert, tmp_path):
    (tmp_path / "net.py").write_text(
        "import keras\n"
        "class Net(keras.Model):\n"
        "    def __init__(self, classes):\n"
        "        super().__init__()\n"
        "        self.conv, self.head = keras.layers.Conv2D(2, 3), keras.layers.Dense(classes)\n"
        "    def call(self, x):\n"
        "        return self.head(keras.ops.mean(self.conv(x), (1, 2)))\n"
    )
    model = runpy.run_path(tmp_path / "net.py")["Net"](3)
    model(noise(1, 5, 5, 3))
    randomize(model).save_weights(tmp_path / "w.weights.h5")
    flags = "--args", '{"classes": 3}', "--weights", "w.weights.h5"
    assert_refused(convert("net.py:Net", *flags), tmp_path, "--input-shape")
    assert_refused(convert("net.py:Net"), tmp_path, "--args")
    np.save(tmp_path / "x.npy", noise(4, 5, 5, 3))
    assert_ported(convert("net.py:Net", *flags, "--example", "x.npy"), model, tmp_path)


def test_a_run_folder(convert, finished_runs):
    assert convert(finished_runs / "keras").status == 0
    assert "PyTorch model already" in convert(finished_runs / "torch", "--force").err


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_custom_layers_and_lambdas(convert, k, suffix, tmp_path):
    (tmp_path / "custom.py").write_text(CUSTOM.format(keras=k.__name__))
    double = runpy.run_path(tmp_path / "custom.py")["Double"]
    model = small(k, double(name="twice"), k.layers.Lambda(lambda x: x / 2, name="halve"))
    model.save(tmp_path / f"m.{suffix}")
    assert_refused(
        convert(f"m.{suffix}"), tmp_path, "Double, for twice", "halve (Lambda)", "--trust"
    )
    assert_ported(convert(f"m.{suffix}", "--custom-objects", "custom.py"), model, tmp_path)


def test_code_in_a_file_runs_only_with_trust(convert, k, tmp_path):
    def leave_a_mark(x):
        import pathlib

        pathlib.Path("ran").touch()
        return x + 1

    model = small(k, k.layers.Lambda(lambda x: x, output_shape=(4,)))
    model.layers[-1].function = leave_a_mark
    leave_a_mark.__name__ = "<lambda>"  # so that Keras saves its code, and not its name
    model.save(tmp_path / "m.h5")
    (tmp_path / "ran").unlink(missing_ok=True)
    assert_refused(convert("m.h5"), tmp_path, "carries code")
    assert not (tmp_path / "ran").exists()
    assert_ported(convert("m.h5", "--trust"), model, tmp_path)


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (
            {"class_name": "TFOpLambda", "config": {"name": "op", "function": "io.write_file"}},
            "carries code",
        ),
        ({"class_name": "Popen", "module": "subprocess", "config": {"args": "true"}}, "Popen"),
    ],
)
def test_a_config_names_only_layers(convert, layer, words, tmp_path):
    small(tf_keras).save(tmp_path / "m.h5")
    edit_config(tmp_path / "m.h5", lambda layers, _: layers.append(layer))
    assert_refused(convert("m.h5"), tmp_path, words)


def test_weights_come_from_the_file_alone(convert, tmp_path):
    small(tf_keras).save(tmp_path / "m.h5")
    with h5py.File(tmp_path / "m.h5", "r+") as file:
        file["model_weights/more"] = h5py.ExternalLink("other.h5", "/")
    assert_refused(convert("m.h5"), tmp_path, "from another file")


def test_old_defaults(convert, tmp_path):
    """Early GRUs had no `reset_after`, and Keras 2.2 and 2.3 upsampled from the corners."""
    layers = tf_keras.layers
    x = tf_keras.Input((2, 1, 1))
    upsampled = layers.UpSampling2D((2, 1), interpolation="bilinear")(x)
    outputs = [upsampled, layers.GRU(2, reset_after=False)(layers.Reshape((4, 1))(upsampled))]
    tf_keras.Model(x, outputs).save(tmp_path / "m.h5")

    def age(layers, attributes):
        del layers[-1]["config"]["reset_after"]
        attributes["keras_version"] = "2.2.4"

    edit_config(tmp_path / "m.h5", age)
    assert convert("m.h5").status == 0
    port = runpy.run_path(tmp_path / "port/model.py")["load"]()
    assert port(torch.tensor([0.0, 4.0]).view(1, 1, 2, 1))[0].flatten().tolist() == [0, 2, 4, 4]


def test_mixed_precision_is_ported_in_float32(convert, k, tmp_path):
    small(k, k.layers.Dense(2, dtype="mixed_float16")).save(tmp_path / "m.h5")
    assert "Not compared: the rounding of mixed precision" in convert("m.h5").out


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_files_that_are_not_models(convert, suffix, tmp_path):
    small(keras).save(path := tmp_path / f"m.{suffix}")
    for content, words in [
        (path.read_bytes()[:3000], "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (b"<!DOCTYPE html>", "not a Keras file"),
        (b"", "is empty"),
    ]:
        path.write_bytes(content)
        assert_refused(convert(path), tmp_path, words)
    assert_refused(convert("absent.h5"), tmp_path, "does not exist")


def test_limits(convert, monkeypatch, tmp_path):
    small(keras).save(tmp_path / "m.keras")
    monkeypatch.setattr(screening, "MAX_LAYERS", 3)
    assert_refused(convert("m.keras"), tmp_path, "the limit is 3")
    (tmp_path / "deep.json").write_text(
        '{"class_name": "Sequential", "a": ' + "[" * 300 + "]" * 300 + "}"
    )
    assert_refused(convert("deep.json", "--weights", "m.keras"), tmp_path, "nested")
    for limit in ("MAX_CONFIG_BYTES", "MAX_UNPACKED_BYTES"):
        with monkeypatch.context() as patch:
            patch.setattr(f"ports.frameworks.keras.saved.{limit}", 100)
            assert_refused(convert("m.keras"), tmp_path, "B, the limit")


def test_everything_unsupported_is_listed_at_once(convert, k, tmp_path):
    layers = [
        k.layers.ConvLSTM1D(2, 3, activation="leaky_relu", name="one"),
        k.layers.Dense(2, name="fine"),
        k.layers.LSTM(2, activation="leaky_relu", name="two"),
        k.layers.Dense(2, dtype="float64", name="three"),
    ]
    k.Sequential([k.Input((4, 5, 3), batch_size=2), *layers]).save(tmp_path / "m.keras")
    outcome = convert("m.keras")
    assert_refused(
        outcome, tmp_path, "one (ConvLSTM1D)", "two (LSTM)", "three (Dense)", "ports.register"
    )
    assert "fine" not in outcome.err


def test_an_option_that_nobody_looked_at_is_refused(convert, monkeypatch, tmp_path):
    monkeypatch.setitem(READERS, "Dense", dataclasses.replace(READERS["Dense"], ignored=("units",)))
    small(keras).save(tmp_path / "m.keras")
    assert_refused(convert("m.keras"), tmp_path, "last (Dense)", "use_bias")


@pytest.mark.parametrize("fault", ["activation", "flatten order", "hidden by saturation"])
def test_a_planted_fault_fails_verification(convert, fault, monkeypatch, tmp_path):
    model = small(keras, keras.layers.Dense(2, "softmax"))
    if fault == "hidden by saturation":
        model.layers[-1].bias.assign([100, 0])
    model.save(tmp_path / "m.keras")
    if fault == "activation":
        monkeypatch.setitem(activation.FUNCTIONS, "hard_sigmoid", "hard_sigmoid")
    else:
        monkeypatch.setattr(mapping, "kernel_after_flatten", lambda *_: mapping.kernel(2))
    layer = "first" if fault == "activation" else "last"
    assert_refused(convert("m.keras"), tmp_path, f"first layer that differs is {layer}", status=1)


def test_force_replaces_only_the_ports_files(convert, monkeypatch, tmp_path):
    small(keras).save(tmp_path / "m.keras")
    assert convert("m.keras").status == 0
    (tmp_path / "port/notes.txt").write_text("mine")
    before = (tmp_path / "port/model.py").read_text()
    assert "--force" in convert("m.keras").err
    with monkeypatch.context() as planted:
        planted.setitem(activation.FUNCTIONS, "hard_sigmoid", "torch.tanh")
        assert convert("m.keras", "--force").status == 1
    assert (tmp_path / "port/model.py").read_text() == before
    assert convert("m.keras", "--force").status == 0
    assert (tmp_path / "port/notes.txt").read_text() == "mine"
    assert len(list((tmp_path / "port").iterdir())) == 4


def test_a_fault_behind_a_saturated_softmax_is_caught(convert, monkeypatch, tmp_path):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, "softmax", name="last")])
    model.set_weights([noise(3, 3), np.float32([60, 0, 0])])
    model.save(tmp_path / "m.keras")
    monkeypatch.setattr(mapping, "kernel", lambda rank: mapping.UNCHANGED)
    assert_refused(convert("m.keras"), tmp_path, "differs is last", status=1)

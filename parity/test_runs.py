"""Whole runs on real digits: equal losses, and four models that agree on trained weights."""

import numpy as np
import pytest

from parity.pairs import VARIANTS, assert_close, digits, twins
from ports import tolerances
from ports.runs.classifier import Classifier
from ports.runs.data.decoding import decode
from ports.runs.export import write_onnx
from ports.runs.recipes import RECIPES
from ports.runs.training import train
from ports.runs.views.terminal import TrainingProgress

EPOCHS = 2


@pytest.fixture(scope="module", params=RECIPES)
def runs(request, tmp_path_factory):
    """A (Keras, PyTorch) pair of run folders."""
    root, images = tmp_path_factory.mktemp(request.param), digits(1300)
    x, y = np.split(images.pixels, [1010]), np.split(images.labels, [1010])
    np.savez(root / "digits.npz", x_train=x[0], y_train=y[0], x_test=x[1], y_test=y[1])
    flags = {"model": request.param, "data": str(root / "digits.npz"), "epochs": EPOCHS, "seed": 3}
    flags["device"] = "cpu"
    return [
        train({**flags, "framework": name, "out": root / name}, None, TrainingProgress())
        for name in ("keras", "torch")
    ]


def test_runs_learn_alike(runs):
    ours, theirs = (run.read_metrics(EPOCHS) for run in runs)
    for history in (ours, theirs):
        assert history[1]["val_loss"] < history[0]["val_loss"] < np.log(10)
    if runs[0].read_config()[0].model != "mnist_cnn":  # whose dropout masks differ
        for key in ("train_loss", "val_loss"):
            assert_close(theirs[0][key], ours[0][key], tolerances.EPOCH_LOSS, key)


@pytest.mark.parametrize("trained", [0, 1], ids=["trained_in_keras", "trained_in_torch"])
def test_both_frameworks_and_both_exports_agree(runs, trained, tmp_path):
    source, twin = runs[trained].load_trainer(EPOCHS), runs[1 - trained].load_trainer(EPOCHS)
    twin.set_weights(source.weights())
    config, record = runs[trained].read_config()
    steps = config.preprocessing
    write_onnx(twin, record.class_names, steps, tmp_path / "twin.onnx")
    others = {
        "the twin": twin,
        "the run's export": Classifier(runs[trained].model_file),
        "the twin's export": Classifier(tmp_path / "twin.onnx"),
    }
    for size in (1, 2, 7, 64):
        inputs = steps.scale(decode(digits(size).pixels, steps))
        for name, other in others.items():
            assert_close(other.logits(inputs), source.logits(inputs), tolerances.PAIR_OUTPUTS, name)


def test_an_even_padded_kernel_exports(tmp_path):
    """'same' pads such a kernel by more on one side, which each exporter has to keep."""
    pair = twins("simple_cnn", classes=2, **VARIANTS["odd"])
    steps = pair[0].setup.preprocessing
    inputs = steps.scale(decode(digits(5).pixels, steps))
    for trainer, twin in (pair, pair[::-1]):
        write_onnx(trainer, ["a", "b"], steps, tmp_path / "model.onnx")
        exported = Classifier(tmp_path / "model.onnx")
        assert_close(exported.logits(inputs), twin.logits(inputs), tolerances.PAIR_OUTPUTS)

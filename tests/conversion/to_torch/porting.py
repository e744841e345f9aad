"""Converting in this process, and checking the port against Keras without the converter's help."""

import contextlib
import runpy
import subprocess
import sys
import tempfile
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
import tf_keras
import torch

import ports
from parity.pairs import assert_close
from ports import tolerances
from ports.checking import worker

VERSIONS = {"keras3": keras, "keras2": tf_keras}


@contextlib.contextmanager
def this_process(framework):
    """Stands in for `worker.process`, which would import the framework again for every model."""
    server = worker.Server(framework)

    def send(request):
        answer = Future()
        try:
            answer.set_result(server.answer(request))
        except Exception as error:
            answer.set_exception(error)
        return answer

    yield worker.Runner(send)


@dataclass
class Ported:
    report: ports.Report
    code: str
    model: torch.nn.Module | keras.Model
    folder: Path

    def fresh(self):
        """The port, built without its weights."""
        return type(self.model)()

    def inputs(self, arrays):
        pairs = zip(arrays, self.report.inputs, strict=True)
        return [torch.tensor(np.transpose(array, end.axes)) for array, end in pairs]

    def __call__(self, *arrays):
        """Takes and gives arrays as Keras does."""
        outputs = self.model(*self.inputs(arrays))
        outputs = list(outputs.values()) if isinstance(outputs, dict) else tf.nest.flatten(outputs)
        pairs = zip(outputs, self.report.outputs, strict=True)
        return [y.detach().numpy().transpose(np.argsort(end.axes)) for y, end in pairs]

    def assert_lints(self):
        for command in (["check"], ["format", "--check"]):
            ruff = [sys.executable, "-m", "ruff", *command, "--isolated", "--no-cache", self.folder]
            done = subprocess.run(ruff, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout


SCRATCH = tempfile.TemporaryDirectory()


def convert(model, **options):
    folder = Path(tempfile.mkdtemp(dir=SCRATCH.name))
    options.setdefault("to", "keras" if isinstance(model, torch.nn.Module) else "torch")
    with mock.patch.object(worker, "process", this_process):
        report = ports.convert(model, out=folder, **options)
    port = runpy.run_path(folder / "model.py")["load"]()
    return Ported(report, (folder / "model.py").read_text(), port, folder)


def randomize(model, seed=0):
    """No zero biases, unit scales or unit variances, behind which a mistake could hide."""
    random = np.random.default_rng(seed)
    for weight in model.weights:
        if "float" in str(weight.dtype):
            shape = tuple(weight.shape)
            values = random.normal(0, 1, shape) / np.sqrt(max(np.prod(shape[:-1]), 4))
            positive = "variance" in weight.name or "gamma" in weight.name
            weight.assign(random.uniform(0.5, 1.5, shape) if positive else values)
    return model


def noise(*shape, seed=7):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_agrees(model, ported, *arrays):
    given = [tf.constant(array) for array in arrays]
    expected = model(given[0] if len(given) == 1 else given, training=False)
    expected = list(expected.values()) if isinstance(expected, dict) else tf.nest.flatten(expected)
    for ours, theirs in zip(ported(*arrays), expected, strict=True):
        assert_close(ours, theirs, tolerances.OUTPUTS, "an output")
    trainable = sum(p.numel() for p in ported.model.parameters() if p.requires_grad)
    assert trainable == sum(np.prod(tuple(weight.shape)) for weight in model.trainable_weights)


def check(k, function, *shapes, arrays=None, **options):
    """Port `function` of inputs of these shapes, and compare on inputs that were not verified."""
    dtypes = [array.dtype.name for array in arrays] if arrays else ["float32"] * len(shapes)
    inputs = [k.Input(shape, dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    model = randomize(k.Model(inputs[0] if len(inputs) == 1 else inputs, function(*inputs)))
    ported = convert(model, **options)
    arrays = arrays or [
        noise(4, *(size or 13 + axis for axis, size in enumerate(shape)), seed=seed)
        for seed, shape in enumerate(shapes)
    ]
    assert_agrees(model, ported, *arrays)
    return ported

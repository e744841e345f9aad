"""A model or a setup with one change that matters is never called equal, and without it always is.

`pytest tests/mutants --mutants 500` is the whole run.
"""

from unittest import mock

import numpy as np
import pytest

import ports
from ports.conversion import reading
from tests.conversion.to_torch.porting import convert
from tests.mutants import models, setups
from tests.mutants.models import Recipe, in_keras, in_torch


def keras_against_torch(a, b, tmp_path):
    return ports.compare(in_keras(lambda: a), in_torch(lambda: b)).ok


def torch_against_keras(a, b, tmp_path):
    return ports.compare(in_torch(lambda: a), in_keras(lambda: b)).ok


def two_keras_models(a, b, tmp_path):
    return ports.compare(in_keras(lambda: a), in_keras(lambda: b)).ok


def two_torch_models(a, b, tmp_path):
    return ports.compare(in_torch(lambda: a), in_torch(lambda: b), input_shape=a.input_shape).ok


def keras_against_onnx(a, b, tmp_path):
    path = tmp_path / "model.onnx"
    try:
        ports.export_onnx(in_torch(lambda: b), path, input_shape=b.input_shape, force=True)
    except ports.PortsError as error:
        if "Verification failed" not in str(error):
            raise
        return False  # as where a large factor magnifies the tail of onnxruntime's sigmoid
    return ports.compare(in_keras(lambda: a), path).ok


def misread(build, a, b):
    """A conversion of `a`, whose reader took it for `b`."""
    current, read = [a], reading.graph_of

    def read_wrongly(*arguments, **options):
        current[0] = b
        graph = read(*arguments, **options)
        current[0] = a
        return graph

    try:
        with mock.patch.object(reading, "graph_of", read_wrongly):
            return convert(build(lambda: current[0]), input_shape=a.input_shape).report.ok
    except ports.MismatchError:
        return False


def misread_in_keras(a, b, tmp_path):
    return misread(in_keras, a, b)


def misread_in_torch(a, b, tmp_path):
    return misread(in_torch, a, b)


def training(a, b, tmp_path):
    model, parts = b.in_torch()
    return ports.compare_training(a.in_keras(), model, **parts).ok


VERDICTS = [
    *(keras_against_torch, torch_against_keras, two_keras_models, two_torch_models),
    *(keras_against_onnx, misread_in_keras, misread_in_torch, keras_against_torch),
    *(training, training),
]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("mutants")))


@pytest.mark.filterwarnings("ignore")
def test_a_mutant(seed, tmp_path):
    random, is_ok = np.random.default_rng(seed), VERDICTS[seed % len(VERDICTS)]
    kind, really_differ = Recipe, models.really_differ
    if is_ok is training:
        kind, really_differ = setups.Setup, setups.really_differ
    original = kind.drawn(random)
    while not really_differ(original, mutant := original.mutated(random)):
        original = kind.drawn(random)
    assert not is_ok(original, mutant, tmp_path), f"{is_ok.__name__}: {original} and {mutant}"
    assert is_ok(original, original, tmp_path), f"{is_ok.__name__}: {original}"

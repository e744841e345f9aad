"""Modules become `Layer` classes."""

import ast
import os
import subprocess
import sys
import warnings

import keras
import numpy as np
import pytest
import torch
from torch import nn

from tests.conversion.to_keras.porting import Net, check
from tests.conversion.to_torch.porting import convert, noise


def classes(ported):
    return [node.name for node in ast.parse(ported.code).body if isinstance(node, ast.ClassDef)]


class Blend(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(4, 4)

    def forward(self, query, memory):
        return query * self.gate(memory).mean(1, keepdim=True)


def test_a_module_that_is_given_one_tensor_twice_keeps_its_class():
    def blend(net, x, y):
        return net.cross(net.own(x, x), y)

    ported = check(Net(blend, own=Blend(), cross=Blend()), (5, 4), (3, 4))
    assert classes(ported) == ["Blend"]
    assert "def call(self, query, memory)" in ported.code


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, a, context, b):
        return self.right(b) * a, self.left(a) * context + b


def test_a_loop_carries_several_tensors_beside_one_that_stays():
    def run(net, x):
        a, b = x.tanh(), x.sin()
        for pair in net.pairs:
            b, a = pair(a, x, b)
        return a - b

    ported = check(Net(run, pairs=nn.ModuleList(Pair() for _ in range(3))), (4,))
    assert "for i in range(3)" in ported.code


class Positions(nn.Module):
    """Keras's made-up lengths, 83 and 89, are past the end of its table."""

    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Parameter(torch.zeros(40, 4)), nn.Linear(4, 6)
        self.norm = nn.LayerNorm(6)

    def forward(self, x):
        return self.norm(self.mix(x + self.table[: x.shape[1]]))


@pytest.fixture(scope="module")
def positions():
    def run(net, x):
        token = net.token.expand(x.shape[0], -1, -1)
        return net.positions(torch.cat([token, x], 1))

    token = nn.Parameter(torch.zeros(1, 1, 4))
    return check(Net(run, token=token, positions=Positions()), (None, 4))


def test_a_bare_parameter_gets_a_layer_of_its_name(positions):
    assert {"Token", "Positions"} <= set(classes(positions))


def test_the_saved_model_opens_and_is_saved_again(positions, tmp_path):
    x = noise(2, 9, 4)
    model = keras.saving.load_model(positions.folder / "model.keras")
    model.save(tmp_path / "again.keras")
    again = keras.saving.load_model(tmp_path / "again.keras")
    np.testing.assert_array_equal(again(x), positions.model(x))


def test_it_loads_on_the_torch_backend(positions):
    script = "import model, numpy; print(float(model.load()(numpy.ones((1, 5, 4), 'f'))[0, 2, 1]))"
    environment = {**os.environ, "KERAS_BACKEND": "torch"}
    command = [sys.executable, "-B", "-c", script]
    done = subprocess.run(command, cwd=positions.folder, env=environment, capture_output=True)
    expected = positions.model(np.ones((1, 5, 4), "float32"))[0, 2, 1]
    assert float(done.stdout) == pytest.approx(float(expected), rel=1e-4)


def test_a_shared_layer_in_a_module_that_is_called_twice():
    class Gate(nn.Module):
        def __init__(self, shared):
            super().__init__()
            self.shared, self.scale = shared, nn.Parameter(torch.randn(4))

        def forward(self, x):
            return self.shared(x).sin() * self.scale

    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = Gate(nn.Linear(4, 4))
            self.b = Gate(self.a.shared)

        def forward(self, x):
            return self.a(self.b(self.a(x)))

    assert convert(Twice(), input_shape="4").model.count_params() == 28


def test_keras_opens_the_file_without_a_warning():
    ported = check(Net(lambda net, x: net.blend(x, x.sin()), blend=Blend()), (5, 4))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*unbuilt state")
        keras.saving.load_model(ported.folder / "model.keras")


class Seq2Seq(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleList(Blend() for _ in range(2))
        self.decoder = nn.ModuleList(Blend() for _ in range(2))

    def through(self, blocks, x, context):
        x = x.tanh()
        for block in blocks:
            x = block(x, context)
        return x

    def forward(self, source, target):
        memory = self.through(self.encoder, source, source)
        return self.through(self.decoder, target, memory)


def test_what_a_loop_ends_with_keeps_its_name():
    assert "(x, memory)" in check(Seq2Seq(), (5, 4), (3, 4)).code

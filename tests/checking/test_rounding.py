"""Right ports of models that amplify rounding pass, and a small fault in one still fails."""

import keras
import numpy as np
import pytest
import torch
from keras import layers
from torch import nn

import ports
from ports.checking import layers as layer_checks
from ports.ops import activation
from tests.conversion.to_torch.porting import convert

DEPTH = 24


def deep_keras():
    model = keras.Sequential([keras.Input((16,))])
    for depth in range(DEPTH):
        model.add(layers.Dense(16, "softsign" if depth == DEPTH - 2 else "tanh", name=f"d{depth}"))
    random = np.random.default_rng(0)
    model.set_weights([random.normal(0, 2, w.shape) for w in model.get_weights()])
    return model


def deep_torch():
    torch.manual_seed(0)
    model = nn.Sequential(*(m for _ in range(DEPTH) for m in (nn.Linear(16, 16), nn.Tanh())))
    for weight in model.parameters():
        nn.init.normal_(weight, 0, 2)
    return model


@pytest.mark.parametrize("make", [deep_keras, deep_torch])
def test_each_layer_of_a_deep_model_is_judged_on_the_sources_input(make):
    report = convert(make(), input_shape="16").report
    assert report.error > 1e-4, "rounding was meant to pile up"
    assert max(layer.error for layer in report.layers) < 1e-4
    assert "rounding alone" in report.not_compared[0]


def test_a_fault_that_the_piled_up_rounding_would_hide(monkeypatch):
    right = activation.Activation.code

    def slightly_off(op, *arguments):
        return right(op, *arguments) * 1.001 if op.name == "softsign" else right(op, *arguments)

    monkeypatch.setattr(activation.Activation, "code", slightly_off)
    with pytest.raises(ports.MismatchError, match=f"first layer that differs is d{DEPTH - 1}"):
        convert(deep_keras())


def test_a_recurrent_layer_on_ids_that_amplifies_rounding_by_itself():
    steps = [layers.Embedding(40, 8), layers.LSTM(64, return_sequences=True)]
    model = keras.Sequential([keras.Input((50,), dtype="int32"), *steps])
    random = np.random.default_rng(1)
    model.set_weights([random.normal(size=w.shape) for w in model.get_weights()])
    ported, ids = convert(model), random.integers(40, size=(4, 50))
    assert ported.report.error > 1e-4
    assert np.abs(ported(ids)[0] - model(ids))[:, :5].max() < 1e-4


@pytest.mark.parametrize("make", [deep_keras, deep_torch])
def test_a_failure_of_ours_inside_the_model_is_no_verdict(make, monkeypatch):
    monkeypatch.setattr(layer_checks.Observer, "__call__", lambda *_: {}["planted"])
    with pytest.raises(RuntimeError, match=r"ports failed.*planted"):
        ports.compare(make(), make(), input_shape="16")

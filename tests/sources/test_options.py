"""Weights and arguments go to the model that they are meant for, and to no other."""

from pathlib import Path

import keras
import numpy as np
import pytest
import torch

import ports
from ports import sources
from ports.frameworks.host import borrowed
from ports.sources.given import Given
from tests.conversion.to_torch.porting import VERSIONS, noise, randomize

BOTH = """
import torch
from keras import Input, Sequential
from keras.layers import Dense

def in_keras(units=1):
    return Sequential([Input((4,)), Dense(units)])

def in_torch(units=1):
    return torch.nn.Linear(4, units)

def trained():
    model = in_torch()
    model.load_state_dict(torch.load("own.pt"))
    return model
"""


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("nets.py").write_text(BOTH)


def dense(seed, k=keras):
    return randomize(k.Sequential([k.Input((4,)), k.layers.Dense(1)]), seed)


@pytest.mark.parametrize("other", ["b.json", "nets.py:in_keras"])
@pytest.mark.parametrize("order", [1, -1])
def test_of_two_keras_models_only_the_one_without_weights_takes_them(other, order):
    a, b = dense(1), dense(2)
    a.save("a.keras")
    a.save_weights("a.weights.h5")
    b.save_weights("b.weights.h5")
    Path("b.json").write_text(b.to_json())
    pair = ["a.keras", other][::order]
    assert ports.compare(*pair, keras_weights="a.weights.h5").ok
    assert not ports.compare(*pair, keras_weights="b.weights.h5").ok


def test_code_that_loads_its_own_weights_keeps_them():
    for name in ("own.pt", "other.pt"):
        torch.save(torch.nn.Linear(4, 1).state_dict(), name)
    pair = "nets.py:trained", "nets.py:in_torch"
    assert ports.compare(*pair, torch_weights="own.pt", input_shape="4").ok
    assert not ports.compare(*pair, torch_weights="other.pt", input_shape="4").ok


def test_weights_that_could_be_for_either_are_refused():
    torch.save(torch.nn.Linear(4, 1).state_dict(), "w.pt")
    with pytest.raises(ports.PortsError, match="could be for either"):
        ports.compare(torch.nn.Linear(4, 1), torch.nn.Linear(4, 1), torch_weights="w.pt")
    report = ports.compare(*["nets.py:in_torch"] * 2, torch_weights="w.pt", input_shape="4")
    assert "the weights: both models were given w.pt" in report.not_compared


@pytest.mark.parametrize(
    "option",
    [{"torch_weights": "w.pt"}, {"torch_args": {"units": 2}}, {"keras_args": {"units": 2}}],
)
def test_an_option_that_applies_to_neither_is_refused(option):
    with pytest.raises(ports.PortsError, match="applies to neither"):
        ports.compare(dense(1), dense(1), **option)


def test_arguments_need_something_to_call():
    with pytest.raises(ports.PortsError, match="--args is for"):
        sources.open_model(dense(1), sources.Options(args={"units": 2}))


@pytest.mark.parametrize(("given", "units"), [("keras_args", (2, 1)), ("torch_args", (1, 2))])
def test_arguments_follow_the_model_that_a_function_makes(given, units):
    a, b = sources.open_two("nets.py:in_keras", "nets.py:in_torch", {given: {"units": 2}})
    assert (a.model.output_shape[1], b.model.out_features) == units


@pytest.mark.parametrize("k", VERSIONS.values(), ids=VERSIONS)
def test_a_live_keras_model_gets_its_own_state_back(k):
    model, other, x = dense(1, k), dense(2, k), noise(3, 4)
    for steps, each in enumerate((model, other), start=1):
        each.compile(k.optimizers.Adam(0.1 * steps), "mse")
        each.optimizer.build(each.trainable_variables)
        each.optimizer.iterations.assign(steps)
    other.save_weights("other.weights.h5")

    def state():
        return [np.array(v.numpy()).tolist() for v in (*model.weights, *model.optimizer.variables)]

    before = state()
    with borrowed():
        opened = sources.open_model(model, sources.Options("other.weights.h5"))
        sources.source_of(opened, Given(None, None))
        assert np.array_equal(opened.model(x), other(x))
    assert state() == before

"""`build` takes the source's arguments, and is the source at values that were never tried."""

import inspect
import runpy
from unittest import mock

import keras
import numpy as np
import pytest
import torch
from keras import layers
from torch import nn

import ports
from ports.codegen import fitting
from tests.conversion.to_keras.porting import randomize, trainable
from tests.conversion.to_torch import porting
from tests.conversion.to_torch.porting import convert, noise


def builder(ported):
    return runpy.run_path(ported.folder / "model.py")["build"]


def defaults(function):
    return {name: item.default for name, item in inspect.signature(function).parameters.items()}


def sizes(model):
    weights = model.parameters() if isinstance(model, nn.Module) else model.trainable_weights
    return sorted(int(np.prod(tuple(weight.shape))) for weight in weights)


class Mixer(nn.Module):
    def __init__(self, width, ratio):
        super().__init__()
        self.scale = width**-0.5
        self.up, self.down = nn.Linear(width, ratio * width), nn.Linear(ratio * width, width)

    def forward(self, tokens):
        return tokens + self.down(self.up(tokens).tanh()) * self.scale


class PatchNet(nn.Module):
    """Several arguments have one value, and two say how large the input is."""

    def __init__(self, side=8, patch=2, width=8, depth=2, ratio=2, floor=8, rate=0.1, act="tanh"):
        super().__init__()
        self.embed = nn.Conv2d(3, width, patch, patch)
        self.places = nn.Parameter(torch.zeros((side // patch) ** 2, width))
        self.blocks = nn.ModuleList(Mixer(width, ratio) for _ in range(depth))
        self.drop, self.head = nn.Dropout(rate), nn.Linear(width, max(floor, 7))
        self.act = getattr(torch, act)

    def forward(self, images):
        x = self.embed(images).flatten(2).transpose(1, 2) + self.places
        for block in self.blocks:
            x = block(x)
        return self.head(self.drop(self.act(x).mean(1)))


@pytest.fixture(scope="module")
def patch_net():
    arguments = defaults(PatchNet)
    return convert(randomize(PatchNet()), input_shape="3,8,8", args=arguments)


def test_what_has_no_formula_stays_a_literal_and_is_reported(patch_net):
    followed = {"side": 8, "patch": 2, "width": 8, "depth": 2, "ratio": 2, "rate": 0.1}
    assert defaults(builder(patch_net)) == followed
    assert patch_net.report.fixed_arguments == ["floor", "act"]
    assert all(len(each.checked_at) > 1 for each in patch_net.report.hyperparameters)


@pytest.mark.parametrize(
    "values",
    [
        {"side": 21, "patch": 7, "width": 19, "depth": 1, "ratio": 9, "rate": 0.45},
        {"side": 40, "patch": 1, "width": 2, "depth": 11, "ratio": 1, "rate": 0.02},
    ],
)
def test_a_keras_port_is_the_source_at_other_values(patch_net, values):
    source, port = PatchNet(**values), builder(patch_net)(**values)
    assert sizes(port) == sizes(source)
    assert [layer.rate for layer in port.layers if "dropout" in layer.name] == [values["rate"]]
    # With one number in every weight, the outputs show the scale and the sizes of the steps.
    port.set_weights([np.full(weight.shape, 0.05) for weight in port.weights])
    for weight in source.parameters():
        nn.init.constant_(weight, 0.05)
    images = noise(2, 3, values["side"], values["side"])
    expected = source.eval()(torch.tensor(images)).detach()
    np.testing.assert_allclose(port(images.transpose(0, 2, 3, 1)), expected, rtol=1e-4)


class MLP(keras.Model):
    def __init__(self, depth, width):
        super().__init__()
        self.hidden = [layers.Dense(width, "tanh") for _ in range(depth)]
        self.out = layers.Dense(2 * width + 1)

    def call(self, x):
        for layer in self.hidden:
            x = layer(x)
        return self.out(x)


def test_a_list_of_stock_layers_becomes_a_loop():
    def made(**values):
        model = MLP(**values)
        model(noise(2, 5))
        return model

    ported = convert(porting.randomize(made(depth=2, width=6)), example=noise(2, 5))
    for values in ({"depth": 1, "width": 3}, {"depth": 9, "width": 17}):
        assert sizes(builder(ported)(**values)) == sizes(made(**values))


def test_a_wrong_formula_is_caught_by_building_the_port():
    class Scaled(nn.Module):
        def __init__(self, width=4):
            super().__init__()
            self.linear, self.width = nn.Linear(3, width), width

        def forward(self, x):
            return self.linear(x) * self.width**-0.5

    def only_elsewhere(term):  # right at the source's own width of 4
        yield fitting.Term(2 * term.code**-1, tuple(value**-0.5 for value in term.values))

    wrong = mock.patch.object(fitting, "_roots", only_elsewhere)
    with wrong, pytest.raises(ports.MismatchError, match="With the arguments"):
        convert(randomize(Scaled()), input_shape="3")


@pytest.mark.parametrize(
    "head",
    [
        lambda n: [layers.Flatten(), layers.Dense(4, "tanh"), layers.Dense(n, "softmax")],
        lambda n: [layers.Conv2D(n, 1), layers.GlobalAveragePooling2D()],
        lambda n: [layers.Conv2D(n, 3, activation="softmax")],
    ],
)
def test_a_classifier_without_a_constructor_has_num_classes(head):
    def made(count):
        return keras.Sequential([keras.Input((7, 6, 2)), layers.Conv2D(4, 3), *head(count)])

    port, source = builder(convert(porting.randomize(made(4))))(num_classes=9), made(9)
    assert trainable(port) == trainable(source)
    assert port(torch.ones(2, 2, 7, 6)).shape[1] == 9


def test_a_last_layer_whose_size_is_used_again_is_no_hyperparameter():
    steps = [keras.Input((5,)), layers.Dense(6), layers.Reshape((2, 3)), layers.Softmax()]
    assert defaults(builder(convert(porting.randomize(keras.Sequential(steps))))) == {}

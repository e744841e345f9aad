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


def assert_same_function(source, port, *shape):
    """With one number in every weight, the outputs show the sizes and the order of the steps."""
    assert sizes(port) == sizes(source)
    ours, theirs = (source, port) if isinstance(source, nn.Module) else (port, source)
    for weight in theirs.trainable_weights:
        weight.assign(np.full(weight.shape, 0.05))
    for weight in ours.parameters():
        nn.init.constant_(weight, 0.05)
    x = noise(2, *shape)
    if x.ndim == 4:
        expected = ours.eval()(torch.tensor(x).movedim(-1, 1)).movedim(1, -1)
    else:
        expected = ours.eval()(torch.tensor(x))
    np.testing.assert_allclose(theirs(x), expected.detach(), rtol=1e-4, atol=1e-6)


class Up(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.mix = (
            nn.ConvTranspose2d(2 * width, width, 2, 2),
            nn.Conv2d(2 * width, width, 1),
        )

    def forward(self, x, skip):
        return self.mix(torch.cat([skip, self.up(x).relu()], 1))


class UNet(nn.Module):
    def __init__(self, width=3, depth=2):
        super().__init__()
        widths = [width * 2**i for i in range(depth)]
        self.stem = nn.Conv2d(1, width, 1)
        self.downs = nn.ModuleList(nn.Conv2d(n, 2 * n, 2, 2) for n in widths)
        self.ups = nn.ModuleList(Up(n) for n in reversed(widths))

    def forward(self, x):
        x, skips = self.stem(x), []
        for down in self.downs:
            skips.append(x)
            x = down(x).relu()
        for up in self.ups:
            x = up(x, skips.pop())
        return x


def flat_unet(width=3, depth=3):
    x = inputs = keras.Input((32, 32, 1))
    skips = []
    for i in range(depth):
        for _ in range(2):
            x = layers.Conv2D(width * 2**i, 3, padding="same", activation="tanh")(x)
        skips.append(x)
        x = layers.MaxPooling2D()(x)
    x = layers.Conv2D(width * 2**depth, 1)(x)
    for i in reversed(range(depth)):
        x = layers.Conv2DTranspose(width * 2**i, 2, 2)(x)
        x = layers.Conv2D(width * 2**i, 1)(layers.concatenate([x, skips[i]]))
    return keras.Model(inputs, x)


@pytest.mark.parametrize(
    "make, options", [(UNet, {"input_shape": "1,32,32", "to": "keras"}), (flat_unet, {})]
)
def test_a_unet_keeps_its_depth(make, options):
    ported = convert(f"{__file__}:{make.__name__}", **options)
    assert "skips.pop()" in ported.code
    for values in ({"width": 7, "depth": 1}, {"width": 1, "depth": 5}):
        assert_same_function(make(**values), builder(ported)(**values), 32, 32, 1)


class Residual(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.linear, self.drop = nn.Linear(4, 4), nn.Dropout(rate) if rate else nn.Identity()

    def forward(self, x):
        return x + self.drop(self.linear(x))


class Deepening(nn.Module):
    def __init__(self, depth=4, rate=0.2):
        super().__init__()
        self.blocks = nn.ModuleList(map(Residual, torch.linspace(0, rate, depth).tolist()))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def test_a_rate_that_grows_from_zero_with_the_depth():
    port = builder(convert(randomize(Deepening()), input_shape="4", args=defaults(Deepening)))
    rates = [block.drop.rate for block in port(depth=7, rate=0.6).layers[1:]]
    np.testing.assert_allclose(rates, torch.linspace(0, 0.6, 7), rtol=1e-6)


class ListWithHead(nn.Module):
    def __init__(self, depth=3, width=8):
        super().__init__()
        widths = [5, *[width] * (depth - 1), (width + 1) // 2]
        self.layers = nn.ModuleList(map(nn.Linear, widths, widths[1:]))

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = layer(x).tanh()
        return self.layers[-1](x)


def test_the_last_of_a_list_and_a_size_that_is_rounded_up():
    ported = convert(randomize(ListWithHead()), input_shape="5", args=defaults(ListWithHead))
    for values in ({"depth": 1, "width": 1}, {"depth": 8, "width": 64}):
        assert_same_function(ListWithHead(**values), builder(ported)(**values), 5)


class Trap(nn.Module):
    """Each argument does nothing out of the ordinary at its default, or at the next values."""

    def __init__(self, pool=2, limit=200, outputs=3):
        super().__init__()
        self.pool, self.limit = nn.MaxPool1d(pool, ceil_mode=True), limit
        self.head = nn.Linear(4, outputs)

    def forward(self, x):
        x = self.pool(x) if x.shape[-1] < self.limit else x
        return self.head(x.mean(-1)).squeeze(-1)


def test_an_argument_that_would_be_wrong_elsewhere_is_fixed():
    ported = convert(randomize(Trap()), input_shape="4,60", args=defaults(Trap))
    assert ported.report.fixed_arguments == ["pool", "limit", "outputs"]


def even_heads(width=12, heads=3):
    x = keras.Input((5, 3))
    y = layers.Dense(width)(x)
    return keras.Model(x, layers.MultiHeadAttention(heads, width // heads)(y, y))


def free_heads(width=12, heads=3, head_size=4):
    x = keras.Input((5, 3))
    y = layers.Dense(width)(x)
    return keras.Model(x, layers.MultiHeadAttention(heads, head_size)(y, y))


@pytest.mark.parametrize(
    "make, values",
    [(even_heads, {"width": 35, "heads": 7}), (free_heads, {"heads": 5, "head_size": 9})],
)
def test_attention_is_the_stock_module_where_that_holds_at_other_sizes(make, values):
    ported = convert(f"{__file__}:{make.__name__}")
    assert ("nn.MultiheadAttention" in ported.code) == (make is even_heads)
    source, port, x = make(**values), builder(ported)(**values), noise(2, 5, 3)
    assert sum(sizes(port)) == sum(sizes(source))
    assert port(torch.tensor(x)).shape == source(x).shape


def two_layers(x, width):
    for units in (2 * width, width):
        x = layers.Dropout(0.1)(layers.Dense(units, "tanh")(x))
    return x


def loop_in_a_loop(depth=3, width=4):
    x = inputs = keras.Input((width,))
    for i in range(depth):
        x = x + two_layers(layers.Dense(width, name=f"encoder_{i}")(x), width)
    return keras.Model(inputs, x)


def test_a_loop_that_calls_a_function_with_a_loop_and_whose_name_holds_at_any_depth():
    port = builder(convert(f"{__file__}:loop_in_a_loop"))(depth=6, width=9)
    assert_same_function(loop_in_a_loop(6, 9), port, 9)
    assert "encoder_layers.5.linear.weight" in port.state_dict(), [*port.state_dict()]


class Capped(nn.Module):
    def __init__(self, depth=2, width=4, kernel=2, outputs=3):
        super().__init__()
        assert outputs % 1 == 0
        self.stem = nn.Conv1d(2, min(2 * width, 512), kernel)
        size = self.stem.out_channels
        self.convs = nn.Sequential(
            *(nn.Conv1d(size, size, 2, 1, 0, 1 + i % 10) for i in range(depth))
        )
        self.head = nn.Conv1d(size, max(outputs, 1), 1)

    def forward(self, x):
        return self.head(self.convs(self.stem(x)))


def test_a_cap_or_a_cycle_that_no_trial_reaches_fixes_its_arguments():
    ported = convert(randomize(Capped()), input_shape="2,61", args=defaults(Capped))
    assert ported.report.fixed_arguments == ["depth", "width"]

"""Random layer options against PyTorch itself, and round trips."""

import keras
import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from parity.pairs import assert_close
from ports import tolerances
from tests.conversion.to_keras.porting import Net, check, trainable
from tests.conversion.to_torch import porting
from tests.conversion.to_torch.porting import convert, noise
from tests.properties import examples

one = st.sampled_from


@st.composite
def windows(draw):
    """(rank, options, input shape), with odd, even and open sizes."""
    rank = draw(one((1, 2, 2, 3)))

    def per_axis(*values):
        return draw(st.tuples(*[one(values)] * rank))

    size = per_axis(1, 2, 3, 4)
    padding = tuple(draw(st.integers(0, k // 2)) for k in size)
    options = {"kernel_size": size, "stride": per_axis(1, 2, 3), "padding": padding}
    return rank, options, (4, *(per_axis(9, 10, 11, None) if rank < 3 else per_axis(9, 10)))


@given(windows(), one([1, 1, 2, 4]), one([1, 1, 2]), st.booleans(), st.booleans())
def test_convolutions(window, groups, dilation, bias, same):
    rank, options, shape = window
    options |= {"padding": "same", "stride": 1} if same else {}
    layer = getattr(nn, f"Conv{rank}d")(
        4, 8, groups=groups, dilation=dilation, bias=bias, **options
    )
    check(layer, shape)


@given(windows(), st.data())
def test_transposed_convolutions(window, data):
    rank, options, shape = window
    extra = [data.draw(st.integers(0, stride - 1)) for stride in options["stride"]]
    check(getattr(nn, f"ConvTranspose{rank}d")(4, 3, output_padding=extra, **options), shape)


@examples(40)
@given(windows(), one(["Max", "Avg"]), st.booleans(), st.booleans())
def test_pools(window, kind, ceil_mode, counted):
    rank, options, shape = window
    options |= {"count_include_pad": counted} if kind == "Avg" else {}
    pool = getattr(nn, f"{kind}Pool{rank}d")(ceil_mode=ceil_mode, **options)
    check(Net(lambda net, x: net.pool(x - 3), pool=pool), shape)  # so that zero padding would show


@examples(12)
@given(st.data(), one(["RNN", "LSTM", "GRU"]), st.booleans())
def test_recurrent_layers(data, kind, started):
    options = {f: data.draw(st.booleans(), f) for f in ("bias", "batch_first", "bidirectional")}
    options |= {"nonlinearity": data.draw(one(["tanh", "relu"]))} if kind == "RNN" else {}
    rnn = getattr(nn, kind)(4, 3, num_layers=data.draw(one([1, 2])), **options)

    def run(net, x):
        start = x[None, :, 0, :3].repeat(rnn.num_layers * (1 + rnn.bidirectional), 1, 1).cumsum(0)
        start = start if started else torch.zeros(start.shape)
        x = x if rnn.batch_first else x.transpose(0, 1)
        outputs, final = net.rnn(
            x, (start, -start if started else start) if kind == "LSTM" else start
        )
        return outputs, outputs[:, -1], final[-1]

    check(Net(run, rnn=rnn), (None, 4))


BLOCKS = {
    "conv": lambda: [nn.Conv2d(4, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU()],
    "depthwise": lambda: [nn.Conv2d(4, 4, 2, groups=4, padding=1), nn.SiLU()],
    "up": lambda: [nn.ConvTranspose2d(4, 4, 3, 2, 1, 1), nn.GroupNorm(2, 4)],
    "pool": lambda: [nn.MaxPool2d(2, ceil_mode=True), nn.Dropout2d(0.2), nn.PReLU(4)],
    "frozen": lambda: [nn.Conv2d(4, 4, 1).requires_grad_(False), nn.AvgPool2d(3, 1, 1)],
    "residual": lambda: [Net(lambda net, x: x + net.f(x).tanh(), f=nn.Conv2d(4, 4, 3, padding=1))],
}


@examples(8)
@given(st.lists(one(sorted(BLOCKS)), min_size=1, max_size=4), one([7, 8]))
def test_round_trips_from_pytorch(names, side):
    model = nn.Sequential(*(layer for name in names for layer in BLOCKS[name]()), nn.Flatten())
    model.append(nn.Linear(model(torch.ones(2, 4, side, 6)).shape[1], 3))
    back = convert(check(model, (4, side, 6)).model).model
    x = torch.tensor(noise(3, 4, side, 6))
    assert_close(back(x).detach(), model.eval()(x).detach(), tolerances.OUTPUTS)
    assert trainable(back) == trainable(model)


L = keras.layers
KERAS_BLOCKS = {
    "conv": lambda: [L.Conv2D(4, 3, 2, "same"), L.BatchNormalization(scale=False), L.ReLU(6.0)],
    "separable": lambda: [L.SeparableConv2D(3, 2, padding="same", activation="gelu")],
    "up": lambda: [L.Conv2DTranspose(4, 3, 2, "same"), L.LayerNormalization()],
    "pool": lambda: [L.MaxPooling2D(3, 2, "same"), L.SpatialDropout2D(0.2)],
    "frozen": lambda: [L.BatchNormalization(trainable=False), L.AveragePooling2D(2, 1, "same")],
}


@examples(8)
@given(st.lists(one(sorted(KERAS_BLOCKS)), min_size=1, max_size=3), one(["LSTM", "GRU", ""]))
def test_round_trips_from_keras(names, recurrent):
    body = [layer for name in names for layer in KERAS_BLOCKS[name]()] + [L.Dense(2)]
    head = [L.Reshape((-1, 2)), getattr(L, recurrent)(3)] if recurrent else [L.Flatten()]
    model = porting.randomize(keras.Sequential([keras.Input((7, 8, 3)), *body, *head, L.Dense(2)]))
    back = convert(convert(model).model, input_shape="3,7,8").model
    x = noise(3, 7, 8, 3)
    assert_close(back(x), np.asarray(model(x)), tolerances.OUTPUTS)
    assert trainable(back) == trainable(model)


def test_a_round_trip_with_a_layer_on_a_buffer():
    model = Net(lambda net, x: x @ net.f(net.table), f=nn.Linear(5, 2), table=torch.randn(4, 5))
    back, x = convert(check(model, (4,)).model).model, torch.tensor(noise(3, 4))
    assert_close(back(x).detach(), model(x).detach(), tolerances.OUTPUTS)

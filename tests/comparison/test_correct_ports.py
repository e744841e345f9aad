"""Correct ports in many styles: none raises a finding, and each takes the weights both ways."""

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from keras import layers, ops
from torch import nn

import ports
from parity.pairs import assert_close
from ports import tolerances
from tests.conversion.to_keras import porting
from tests.conversion.to_keras.porting import Net
from tests.conversion.to_torch.porting import convert, noise, randomize

L, KERAS_NORM = layers, {"eps": 1e-3, "momentum": 0.01}


def chain(*steps):
    return lambda x: keras.Sequential(steps)(x)


def branches(x):
    parts = [L.Conv2D(3, 1, activation=name)(x) for name in ("relu", "relu", "tanh")]
    return L.Concatenate()([parts[0], L.Conv2D(2, 3, padding="same")(parts[1]), parts[2]])


def excite(x):
    x = L.Conv2D(4, 1)(x)
    gate = L.Dense(2, activation="silu")(L.GlobalAveragePooling2D()(x))
    return x * L.Reshape((1, 1, 4))(L.Dense(4, activation="sigmoid")(gate))


def fused_attention(net, x):
    q, k, v = net.qkv(x).reshape(len(x), 5, 3, 2, 2).permute(2, 0, 3, 1, 4)
    return net.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def two_lstms(net, x):
    forward, backward = net.ahead(x)[0], net.back(x.flip(1))[0].flip(1)
    return forward + backward


class Scale(keras.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape[1:], "ones")

    def call(self, x):
        return x * self.gain


IMAGE, SEQUENCE = (8, 6, 3), (5, 4)
STYLES = {
    "pooling before the activation": (
        IMAGE, lambda: chain(L.Conv2D(4, 3, activation="relu"), L.MaxPooling2D(), L.Flatten(), L.Dense(3)),
        lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.ReLU(True), nn.Flatten(), nn.Linear(24, 3)),
    ),
    "permuting before the flatten": (
        IMAGE, lambda: chain(L.Conv2D(4, 3), L.Flatten(), L.Dense(3)),
        lambda: Net(lambda n, x: n.b(n.a(x).permute(0, 2, 3, 1).reshape(-1, 96)), b=nn.Linear(96, 3), a=nn.Conv2d(3, 4, 3)),
    ),
    "a flattened input, normalised": (
        IMAGE, lambda: chain(L.Flatten(), L.BatchNormalization(), L.Dense(3, activation="softmax")),
        lambda: nn.Sequential(nn.Flatten(), nn.BatchNorm1d(144, **KERAS_NORM), nn.Linear(144, 3), nn.Softmax(1)),
    ),
    "an adaptive pool": (
        IMAGE, lambda: chain(L.Conv2D(4, 3), L.GlobalAveragePooling2D(), L.Dense(1, activation="sigmoid")),
        lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 1), nn.Sigmoid(), nn.Flatten(0)),
    ),
    "padding as a layer": (
        IMAGE, lambda: chain(L.ZeroPadding2D(1), L.Conv2D(4, 3), L.Conv2D(2, 3, 2, "same")),
        lambda: nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(4, 2, 3, 2)),
    ),
    "a separable convolution": (
        IMAGE, lambda: chain(L.SeparableConv2D(4, 3, depth_multiplier=2), L.ReLU(6.0)),
        lambda: nn.Sequential(nn.Conv2d(3, 6, 3, groups=3, bias=False), nn.Conv2d(6, 4, 1), nn.Hardtanh(0, 6)),
    ),
    "alike branches": (
        IMAGE, lambda: branches,
        lambda: Net(
            lambda n, x: torch.cat([(c := n.c(x).tanh(), b := n.d(n.b(x).relu()), n.a(x).relu())[2], b, c], 1),
            d=nn.Conv2d(3, 2, 3, padding=1), **{name: nn.Conv2d(3, 3, 1) for name in "bca"},
        ),
    ),
    "dense layers as convolutions": (
        IMAGE, lambda: excite,
        lambda: Net(
            lambda n, x: (x := n.a(x)) * n.c((y := n.b(x.mean((2, 3), True))) * y.sigmoid()).sigmoid(),
            a=nn.Conv2d(3, 4, 1), b=nn.Conv2d(4, 2, 1), c=nn.Conv2d(2, 4, 1),
        ),
    ),
    "taking channels last": (
        IMAGE, lambda: chain(L.Conv2D(4, 3), L.LayerNormalization(), L.Dense(2), L.PReLU(shared_axes=[1, 2])),
        lambda: Net(
            lambda n, x: n.d(n.c(n.b(n.a(x.movedim(3, 1)).movedim(1, 3))).movedim(3, 1)),
            a=nn.Conv2d(3, 4, 3), b=nn.LayerNorm(4, 1e-3), c=nn.Linear(4, 2), d=nn.PReLU(2),
        ),
    ),
    "a bare parameter": (
        IMAGE, lambda: chain(L.Conv2D(2, 3), Scale()),
        lambda: Net(lambda n, x: n.gain * n.a(x), a=nn.Conv2d(3, 2, 3), gain=nn.Parameter(torch.ones(2, 6, 4))),
    ),
    "a decoder": (
        (5,), lambda: chain(L.Dense(24), L.BatchNormalization(), L.ReLU(), L.Reshape((3, 2, 4)), L.Conv2DTranspose(2, 2, 2)),
        lambda: nn.Sequential(nn.Linear(5, 24), nn.BatchNorm1d(24, **KERAS_NORM), nn.ReLU(), nn.Unflatten(1, (4, 3, 2)), nn.ConvTranspose2d(4, 2, 2, 2)),
    ),
    "a dense layer of bare parameters": (
        (5,), lambda: L.Dense(3),
        lambda: Net(lambda n, x: x @ n.w + n.b, w=nn.Parameter(torch.ones(5, 3)), b=nn.Parameter(torch.ones(3))),
    ),
    "a causal convolution, chomped": (
        SEQUENCE, lambda: chain(L.Conv1D(3, 3, padding="causal", dilation_rate=2), L.Flatten(), L.Dense(2)),
        lambda: Net(lambda n, x: n.b(n.a(x)[:, :, :-4].flatten(1)), a=nn.Conv1d(4, 3, 3, 1, 4, 2), b=nn.Linear(15, 2)),
    ),
    "a stacked LSTM, steps first": (
        SEQUENCE, lambda: chain(L.Dense(3), L.LSTM(3, return_sequences=True), L.LSTM(3), L.Dense(2)),
        lambda: Net(lambda n, x: n.c(n.b(n.a(x.transpose(0, 1)))[0][-1]), a=nn.Linear(4, 3), b=nn.LSTM(3, 3, 2), c=nn.Linear(3, 2)),
    ),
    "two directions as two layers": (
        SEQUENCE, lambda: L.Bidirectional(L.GRU(3, return_sequences=True), "sum"),
        lambda: Net(two_lstms, back=nn.GRU(4, 3, batch_first=True), ahead=nn.GRU(4, 3, batch_first=True)),
    ),
    "one projection for attention": (
        SEQUENCE, lambda: lambda x: L.MultiHeadAttention(2, 2)(x, x),
        lambda: Net(fused_attention, out=nn.Linear(4, 4), qkv=nn.Linear(4, 12)),
    ),
    "a stock transformer layer": (
        SEQUENCE, lambda: lambda x: L.LayerNormalization()(
            (y := L.LayerNormalization()(x + L.MultiHeadAttention(2, 2)(x, x))) + L.Dense(4)(ops.relu(L.Dense(6)(y)))
        ),
        lambda: nn.TransformerEncoderLayer(4, 2, 6, 0.0, layer_norm_eps=1e-3, batch_first=True),
    ),
}  # fmt: skip


def assert_alike(model, port, shape):
    """Without the comparer, in whichever layout the port takes and gives."""
    x = noise(2, *shape)
    try:
        y = port(torch.tensor(np.moveaxis(x, -1, 1)))
    except (RuntimeError, AssertionError):
        y = port(torch.tensor(x))
    y = y.detach().movedim(1, -1) if y.dim() == 4 else y.detach()
    assert_close(y.reshape(*model(x).shape), model(x), tolerances.OUTPUTS)


@pytest.mark.parametrize("style", STYLES)
def test_a_correct_port(style):
    shape, function, make = STYLES[style]
    model = randomize(keras.Model(inputs := keras.Input(shape), function()(inputs)))
    port = make().eval()
    for source, target in ((model, port), (port, model)):
        if source is port:
            porting.randomize(port)
        report = ports.transfer_weights(source, target)
        assert (report.ok, report.findings, report.not_compared) == (True, [], [])
        assert_alike(model, port, shape)


def test_a_port_with_computed_kernels():
    normed = nn.utils.parametrizations.weight_norm
    module = nn.Sequential(
        normed(nn.ConvTranspose2d(4, 6, 4, 2, 1)),
        nn.Tanh(),
        normed(nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2)),
        nn.ConvTranspose2d(4, 2, 3, 2, 1),
    ).eval()
    port = convert(module, input_shape="4,5,6").model
    report = ports.compare(port, module)
    assert (report.ok, report.findings) == (True, [])

    with torch.no_grad():
        module[2].bias += 1
    assert [finding.cause for finding in ports.compare(port, module, carry=False).findings] == [
        "weights"
    ]

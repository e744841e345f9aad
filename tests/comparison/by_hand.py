"""Keras models and hand-written ports of them. Each port can be given one fault, by name.

The ports use other names and define their layers in another order. `copy` fills them as a person
would, without the product's help.
"""

import functools

import keras
import numpy as np
import torch
import torch.nn.functional as F
from keras import layers
from torch import nn

from tests.conversion.to_torch.porting import randomize


class Port(nn.Module):
    NAMES = ()  # pairs of a Keras layer and a module

    def __init__(self, fault=""):
        super().__init__()
        self.fault = fault
        self.make()

    def pick(self, right, **faults):
        return faults.get(self.fault, right)

    def copy(self, model):
        for name, path in self.NAMES:
            module, weights = getattr(self, path), model.get_layer(name).get_weights()
            if isinstance(module, nn.Identity):
                continue
            state = getattr(self, f"copy_{name}", plain_copy)(module, *weights)
            own = module.state_dict()
            fitting = {
                k: torch.tensor(v.copy())
                for k, v in state.items()
                if k in own and own[k].shape == v.shape
            }
            module.load_state_dict(fitting, strict=False)
        return self.eval()


def plain_copy(module, *weights):
    if "Norm" in type(module).__name__ or isinstance(module, nn.Embedding):
        return dict(zip(("weight", "bias", "running_mean", "running_var"), weights, strict=False))
    kernel = weights[0].transpose(-1, -2, *range(weights[0].ndim - 2))
    return dict(zip(("weight", "bias"), (kernel, *weights[1:]), strict=False))


def same(x, size, stride, value=0.0):
    totals = [max(size - (n % stride or stride), 0) for n in x.shape[:1:-1]]
    return F.pad(
        x, [part for total in totals for part in (total // 2, total - total // 2)], value=value
    )


def keras_cnn():
    x = inputs = keras.Input((16, 16, 3))
    x = layers.Rescaling(0.5, name="scale")(x)
    x = layers.Conv2D(6, 3, 2, "same", name="c1")(x)
    x = layers.LeakyReLU(0.3, name="leaky")(layers.BatchNormalization(name="bn")(x))
    x = layers.MaxPooling2D(3, 2, "same", name="pool")(x)
    x = layers.Conv2D(5, 3, padding="same", activation="tanh", name="c2")(x)
    x = layers.AveragePooling2D(3, 1, "same", name="mean")(x)
    x = layers.Dense(7, activation="gelu", name="d1")(layers.Flatten()(x))
    x = layers.Dense(7, activation="relu", name="d2")(layers.Dropout(0.3, name="drop")(x))
    return keras.Model(inputs, layers.Dense(4, activation="softmax", name="d3")(x))


class Cnn(Port):
    NAMES = (
        ("c1", "stem"),
        ("bn", "norm"),
        ("c2", "body"),
        ("d1", "fc"),
        ("d2", "hidden"),
        ("d3", "head"),
    )

    def make(self):
        pick = self.pick
        self.head, self.hidden = nn.Linear(7, 4, bias=pick(True, no_bias=False)), nn.Linear(7, 7)
        self.fc, self.dropout = nn.Linear(80, 7), nn.Dropout(pick(0.3, dropout_rate=0.5))
        self.body = nn.Conv2d(
            6,
            5,
            pick(3, kernel_size=5),
            padding=pick(1, kernel_size=2, dilation=2),
            dilation=pick(1, dilation=2),
            padding_mode=pick("zeros", reflect="reflect"),
        )
        norm = nn.BatchNorm2d(6, eps=pick(1e-3, epsilon=1e-5), momentum=pick(0.01, momentum=0.99))
        self.norm = pick(norm, no_norm=nn.Identity())
        self.stem = nn.Conv2d(3, 6, 3, 2, pick(0, even_padding=1)).requires_grad_(
            pick(True, frozen=False)
        )

    def forward(self, x):
        pick = self.pick
        x = x * pick(0.5, scale=1.0)
        x = self.norm(self.stem(pick(same(x, 3, 2), even_padding=x)))
        x = F.leaky_relu(x, pick(0.3, slope=0.01))
        right = F.max_pool2d(same(x, 3, 2, pick(-torch.inf, zero_padded_pool=0.0)), 3, 2)
        x = pick(right, even_pool=F.max_pool2d(x, 3, 2, 1), average=F.avg_pool2d(x, 2))
        x = pick(torch.tanh, no_tanh=lambda x: x, sigmoid=torch.sigmoid)(self.body(x))
        x = F.avg_pool2d(x, 3, 1, 1, count_include_pad=pick(False, counted_padding=True))
        x = F.gelu(self.fc(x.flatten(1)), approximate=pick("none", tanh_gelu="tanh"))
        x = F.dropout(x, 0.3) if self.fault == "live_dropout" else self.dropout(x)
        x = self.head(pick(F.relu, relu6=F.relu6)(self.hidden(x)))
        return pick(
            x.softmax(1), softmax_axis=x.softmax(0), logits=x, extra_relu=x.relu().softmax(1)
        )

    def copy_d1(self, module, kernel, bias):
        right = kernel.reshape(4, 4, 5, 7).transpose(3, 2, 0, 1).reshape(7, 80)
        return {"weight": self.pick(right, flatten=kernel.T), "bias": bias}

    def copy_d2(self, module, kernel, bias):
        return (
            {}
            if self.fault == "not_loaded"
            else {"weight": self.pick(kernel.T, transposed=kernel), "bias": bias}
        )

    def copy_c2(self, module, kernel, bias):
        wrong = {"swapped_sides": kernel.T, "reshaped": kernel.reshape(5, 6, 3, 3)}
        return {"weight": self.pick(kernel.transpose(3, 2, 0, 1), **wrong), "bias": bias}

    def copy_bn(self, module, gamma, beta, mean, variance):
        return plain_copy(
            module, *self.pick((gamma, beta), gamma_for_beta=(beta, gamma)), mean, variance
        )


def keras_residual():
    x = inputs = keras.Input((8, 8, 3))
    x = layers.Conv2D(4, 3, padding="same", activation="relu", name="c0")(x)
    for block in "ab":
        y = layers.Conv2D(4, 3, padding="same", activation="relu", name=f"{block}1")(x)
        y = layers.Conv2D(4, 3, padding="same", name=f"{block}2")(y)
        x = layers.ReLU(name=f"{block}_relu")(x + y)
    y = layers.Conv2D(6, 1, 2, activation="relu", name="main1")(x)
    y = layers.Conv2D(6, 3, padding="same", name="main2")(y)
    x = layers.GroupNormalization(2, epsilon=1e-5, name="gn")(
        layers.Conv2D(6, 1, 2, name="short")(x) + y
    )
    return keras.Model(
        inputs, layers.Dense(3, name="out")(layers.GlobalAveragePooling2D(name="gap")(x))
    )


class Residual(Port):
    NAMES = tuple(
        (name, f"my_{name}")
        for name in ("out", "gn", "short", "main2", "main1", "b2", "b1", "a2", "a1", "c0")
    )

    def make(self):
        self.my_out, self.my_gn = nn.Linear(6, 3), nn.GroupNorm(self.pick(2, groups=3), 6)
        self.my_short, self.my_main1 = (
            nn.Conv2d(4, 6, 1, 2),
            nn.Conv2d(4, 6, 1, self.pick(2, stride=1)),
        )
        self.my_main2 = nn.Conv2d(6, 6, 3, self.pick(1, stride=2), 1)
        self.my_b2, self.my_b1, self.my_a2, self.my_a1 = (
            nn.Conv2d(4, 4, 3, 1, 1) for _ in range(4)
        )
        self.my_c0 = nn.Conv2d(3, 4, 3, 1, 1)

    def forward(self, x):
        x = self.my_c0(x).relu()
        y = self.my_a2(self.my_a1(x).relu())
        x = self.pick((y + x).relu(), no_relu_after_sum=y + x, no_skip=y.relu())
        x = (x + self.my_b2(self.my_b1(x).relu())).relu()
        x = self.my_gn(self.my_short(x) + self.my_main2(self.my_main1(x).relu()))
        return self.my_out(self.pick(x.mean((2, 3)), global_max=x.amax((2, 3))))


def keras_unet():
    inputs = keras.Input((None, None, 2))
    top = layers.Conv2D(4, 3, padding="same", activation="relu", name="down1")(inputs)
    middle = layers.Conv2D(4, 3, padding="same", activation="relu", name="down2")(
        layers.MaxPooling2D()(top)
    )
    x = layers.Conv2DTranspose(4, 3, 2, "same", name="up1")(layers.MaxPooling2D()(middle))
    x = layers.Conv2D(4, 3, padding="same", name="mix1")(
        layers.Concatenate(name="join")([x, middle])
    )
    x = layers.UpSampling2D(interpolation="bilinear", name="up2")(x)
    x = layers.Conv2D(2, 1, name="mix2")(layers.Concatenate()([x, top]))
    return keras.Model(inputs, x)


class UNet(Port):
    NAMES = ("down1", "e1"), ("down2", "e2"), ("up1", "grow"), ("mix1", "d2"), ("mix2", "d1")

    def make(self):
        self.d1, self.d2 = nn.Conv2d(8, 2, 1), nn.Conv2d(8, 4, 3, padding="same")
        self.grow = nn.ConvTranspose2d(4, 4, 3, 2, *self.pick((0, 0), transposed_padding=(1, 1)))
        self.e2, self.e1 = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(2, 4, 3, padding=1)

    def forward(self, x):
        top = F.relu(self.e1(x))
        middle = F.relu(self.e2(F.max_pool2d(top, 2)))
        x = self.grow(F.max_pool2d(middle, 2))
        x = self.pick(x[..., :-1, :-1], transposed_padding=x)
        x = self.d2(torch.cat(self.pick([x, middle], concat=[middle, x]), 1))
        options = self.pick(
            {"mode": "bilinear"}, nearest={}, corners={"mode": "bilinear", "align_corners": True}
        )
        return self.d1(torch.cat([F.interpolate(x, scale_factor=2, **options), top], 1))


def keras_recurrent():
    inputs = keras.Input((6,), dtype="int32")
    x = layers.Embedding(11, 4, name="words")(inputs)
    x = layers.GRU(5, return_sequences=True, name="gru")(x)
    x = layers.Bidirectional(layers.LSTM(3), name="lstm")(x)
    return keras.Model(inputs, layers.Dense(2, name="out")(x))


class Recurrent(Port):
    NAMES = ("words", "embed"), ("gru", "first"), ("lstm", "second"), ("out", "fc")

    def make(self):
        self.fc, self.second = nn.Linear(6, 2), nn.LSTM(5, 3, batch_first=True, bidirectional=True)
        self.first = nn.GRU(4, 5, batch_first=self.pick(True, batch_first=False))
        self.embed = nn.Embedding(11, 4)

    def forward(self, ids):
        steps, (h, c) = self.second(self.first(self.embed(ids))[0])
        wrong = {"last_step": steps[:, -1], "cell_state": torch.cat([c[0], c[1]], 1)}
        return self.fc(self.pick(torch.cat([h[0], h[1]], 1), **wrong))

    def copy_gru(self, module, kernel, recurrent, bias):
        def gates(array):
            z, r, h = np.split(array.T, 3)
            return np.concatenate(self.pick([r, z, h], gate_order=[z, r, h]))

        biases = self.pick(bias, summed_biases=[bias.sum(0), 0 * bias[1]])
        arrays = map(gates, (kernel, recurrent, *biases))
        return dict(zip(module.state_dict(), arrays, strict=True))

    def copy_lstm(self, module, *weights):
        ways = weights[:3], weights[3:]
        arrays = (a for k, r, b in ways for a in (k.T, r.T, b, self.pick(0 * b, doubled_bias=b)))
        return dict(zip(module.state_dict(), arrays, strict=True))


def keras_attention():
    inputs = keras.Input((5, 8))
    x = layers.Dense(8, name="embed")(inputs)
    y = layers.MultiHeadAttention(2, 4, name="mha")(x, x, use_causal_mask=True)
    x = layers.LayerNormalization(name="ln")(x + y)
    return keras.Model(inputs, layers.Dense(3, name="out")(x))


class Attention(Port):
    NAMES = ("embed", "lift"), ("mha", "attend"), ("ln", "norm"), ("out", "fc")

    def make(self):
        self.fc, self.norm = (
            nn.Linear(8, 3),
            nn.LayerNorm(8, eps=self.pick(1e-3, norm_epsilon=1e-5)),
        )
        self.attend = nn.MultiheadAttention(
            8, self.pick(2, heads=4), batch_first=self.pick(True, sequence_first=False)
        )
        self.lift = nn.Linear(8, 8)

    def forward(self, x):
        x, later = self.lift(x), torch.ones(5, 5).triu(1).bool()
        mask = self.pick(later, no_mask=None, sequence_first=None, reversed_mask=later.T)
        return self.fc(self.norm(x + self.attend(x, x, x, attn_mask=mask)[0]))

    def copy_mha(self, module, *weights):
        kernels, biases = (
            [w.reshape(8, 8).T for w in weights[::2]],
            [w.ravel() for w in weights[1::2]],
        )
        arrays = np.concatenate(kernels[:3]), np.concatenate(biases[:3]), kernels[3], biases[3]
        return dict(zip(module.state_dict(), arrays, strict=True))


class OwnAttention(Attention):
    """The same, with its arithmetic written out."""

    def make(self):
        super().make()
        self.attend = nn.ModuleDict({name: nn.Linear(8, 8) for name in "ovkq"})

    def forward(self, x):
        x = self.lift(x)
        v, k, q = (self.attend[name](x).unflatten(2, (2, 4)).transpose(1, 2) for name in "vkq")
        scores = (q @ k.mT * self.pick(0.5, unscaled=1.0)).masked_fill(
            torch.ones(5, 5).triu(1) > 0, -torch.inf
        )
        y = scores.softmax(self.pick(-1, attention_axis=-2)) @ v
        y = self.pick(y.transpose(1, 2), no_transpose=y).reshape(-1, 5, 8)
        return self.fc(self.norm(x + self.attend.o(y)))

    def copy_mha(self, module, *weights):
        arrays = (w.ravel() if place % 2 else w.reshape(8, 8).T for place, w in enumerate(weights))
        return dict(
            zip((f"{n}.{part}" for n in "qkvo" for part in ("weight", "bias")), arrays, strict=True)
        )


ORIGINALS = {Cnn: keras_cnn, Residual: keras_residual, UNet: keras_unet, Recurrent: keras_recurrent}
ORIGINALS |= {Attention: keras_attention, OwnAttention: keras_attention}


@functools.cache
def original(port):
    return randomize(ORIGINALS[port]())


def twins(port, fault=""):
    torch.manual_seed(0)
    return original(port), port(fault).copy(original(port))

"""Random small models, each written in both frameworks, and one change to a model."""

import dataclasses
from dataclasses import dataclass

import keras
import numpy as np
import torch
import torch.nn.functional as F
from keras import layers, ops
from torch import nn

from tests.conversion.to_keras.porting import Net

WIDTH, VOCABULARY = 4, 1000
INPUTS = {"vectors": (WIDTH,), "steps": (None, WIDTH), "ids": (None,)}


def masked_mean(x, kept):
    return (x * kept).sum(1) / kept.sum(1)


# Each step in Keras and in PyTorch, as a function of the tensor, a number and the model's input.
STEPS = {
    "same": (lambda x, n, _: x, lambda x, n, _: x),
    "relu": (lambda x, n, _: ops.relu(x), lambda x, n, _: x.relu()),
    "tanh": (lambda x, n, _: ops.tanh(x), lambda x, n, _: x.tanh()),
    "sigmoid": (lambda x, n, _: ops.sigmoid(x), lambda x, n, _: x.sigmoid()),
    "silu": (lambda x, n, _: ops.silu(x), lambda x, n, _: F.silu(x)),
    "elu": (lambda x, n, _: ops.elu(x), lambda x, n, _: F.elu(x)),
    "leaky": (lambda x, n, _: ops.leaky_relu(x, n), lambda x, n, _: F.leaky_relu(x, n)),
    "times": (lambda x, n, _: x * n, lambda x, n, _: x * n),
    "plus": (lambda x, n, _: x + n, lambda x, n, _: x + n),
    "unit": (
        lambda x, n, _: x * ops.rsqrt(ops.mean(x * x, -1, keepdims=True) + n),
        lambda x, n, _: x * ((x * x).mean(-1, keepdim=True) + n).rsqrt(),
    ),
    "clip": (lambda x, n, _: ops.clip(x, -n, n), lambda x, n, _: x.clamp(-n, n)),
    "at most": (lambda x, n, _: ops.minimum(x, n), lambda x, n, _: x.clamp(max=n)),
    "zero above": (
        lambda x, n, _: ops.where(x > n, 0.0, x),
        lambda x, n, _: torch.where(x > n, 0.0, x),
    ),
    "missing": (
        lambda x, n, _: ops.where(ops.equal(x, n), 0.0, x),
        lambda x, n, _: x.masked_fill(x == n, 0),
    ),
    "first steps": (lambda x, n, _: x[:, :n], lambda x, n, _: x[:, :n]),
    "last steps": (lambda x, n, _: x[:, -n:], lambda x, n, _: x[:, -n:]),
    "mean": (lambda x, n, _: ops.mean(x, 1), lambda x, n, _: x.mean(1)),
    "max": (lambda x, n, _: ops.max(x, 1), lambda x, n, _: x.amax(1)),
    "masked mean": (
        lambda x, n, ids: ops.sum(x * (kept := ops.cast(ops.not_equal(ids, n), "float32")[..., None]), 1) / ops.sum(kept, 1),
        lambda x, n, ids: masked_mean(x, (ids != n).float()[..., None]),
    ),
    "channels": (
        lambda x, n, _: x * np.float32([1e5, 1, n, 1]),
        lambda x, n, _: x * torch.tensor([1e5, 1, n, 1]),
    ),
}  # fmt: skip
NUMBERS = {
    "leaky": (0.01, 0.2, 0.3), "times": (0.5, 0.53, 3.0), "plus": (0.1, 0.3, 2.0),
    "unit": (1e-6, 1e-5, 1e-3), "clip": (3.0, 10.0, 20.0, 300.0), "at most": (6.0, 50.0, 5000.0),
    "zero above": (4.0, 100.0), "missing": (-999.0, -1.0, 0.5), "first steps": (16, 128, 512),
    "last steps": (64, 256), "masked mean": (0, 1, VOCABULARY - 1), "channels": (1e-3, 2e-3, 1.0),
}  # fmt: skip
ACTIVATIONS = ("same", "relu", "tanh", "sigmoid", "silu", "elu", "leaky")
CONSTANTS = ("same", "times", "plus", "unit")
THRESHOLDS = ("same", "same", "clip", "at most", "zero above")


@dataclass(frozen=True)
class Step:
    choices: tuple[str, ...]
    name: str
    number: float | None

    @classmethod
    def among(cls, choices, random):
        name = choices[random.integers(len(choices))]
        numbers = NUMBERS.get(name, [None])
        return cls(choices, name, numbers[random.integers(len(numbers))])

    def __repr__(self):
        return f"{self.name} {self.number or ''}".strip()


@dataclass(frozen=True)
class Recipe:
    """Three runs of steps, with a layer that has weights between each two."""

    takes: str
    runs: tuple[tuple[Step, ...], ...]
    seed: int

    @classmethod
    def drawn(cls, random):
        takes = str(random.choice([*INPUTS]))
        before = {
            "vectors": [("same", "missing"), THRESHOLDS],
            "steps": [("same", "first steps", "last steps"), ("same", "missing")],
            "ids": [],
        }
        pooling = {"vectors": [], "steps": [("mean", "max")], "ids": [("mean", "masked mean")]}
        middle = [ACTIVATIONS, CONSTANTS, THRESHOLDS, *pooling[takes]]
        runs = before[takes], middle, [THRESHOLDS, ACTIVATIONS, ("same", "channels")]
        steps = tuple(tuple(Step.among(choices, random) for choices in run) for run in runs)
        return cls(takes, steps, int(random.integers(1 << 30)))

    def mutated(self, random):
        places = [(a, b) for a, run in enumerate(self.runs) for b in range(len(run))]
        a, b = places[random.integers(len(places))]
        runs = [list(run) for run in self.runs]
        runs[a][b] = Step.among(runs[a][b].choices, random)
        return dataclasses.replace(self, runs=tuple(map(tuple, runs)))

    def apply(self, framework, run, x, inputs):
        for step in self.runs[run]:
            x = STEPS[step.name][framework == "torch"](x, step.number, inputs)
        return x

    def weights(self):
        random = np.random.default_rng(self.seed)
        first = [(VOCABULARY, WIDTH)] if self.takes == "ids" else [(WIDTH, WIDTH), (WIDTH,)]
        shapes = [*first, (WIDTH, WIDTH), (WIDTH,)]
        return [random.normal(0, 0.7, shape).astype("float32") for shape in shapes]

    @property
    def input_shape(self):
        return {"vectors": f"{WIDTH}", "steps": f"?,{WIDTH}", "ids": "?:int64"}[self.takes]

    def witnesses(self):
        """Inputs on which a change may show, chosen without the product."""
        random = np.random.default_rng(1)
        for length in (4, 40, 700) if self.takes != "vectors" else (1,):
            if self.takes == "ids":
                ids = random.integers(VOCABULARY, size=(16, length))
                for row, padding in enumerate(NUMBERS["masked mean"]):
                    ids[row, length // 2 :] = padding
                yield ids
                continue
            shape = (16, length, WIDTH) if self.takes == "steps" else (64, WIDTH)
            for scale in (0.002, 1, 10, 100, 1e4):
                x = (scale * random.normal(size=shape)).astype("float32")
                if scale == 1:
                    x[:3, ..., 0].T[...] = NUMBERS["missing"]
                yield x


class Steps(layers.Layer):
    def __init__(self, current, run):
        super().__init__()
        self.steps = lambda x, inputs: current().apply("keras", run, x, inputs)

    def call(self, x, inputs):
        return self.steps(x, inputs)


def in_keras(current):
    """`current` gives the recipe, each time that the model is called."""
    recipe = current()
    inputs = keras.Input(
        INPUTS[recipe.takes], dtype="int64" if recipe.takes == "ids" else "float32"
    )
    if recipe.takes == "ids":
        x = layers.Embedding(VOCABULARY, WIDTH)(inputs)
    else:
        x = layers.Dense(WIDTH)(Steps(current, 0)(inputs, inputs))
    x = layers.Dense(WIDTH)(Steps(current, 1)(x, inputs))
    model = keras.Model(inputs, Steps(current, 2)(x, inputs))
    model.set_weights(recipe.weights())
    return model


def in_torch(current):
    def forward(net, inputs):
        recipe = current()
        x = net.first(recipe.apply("torch", 0, inputs, inputs))
        return recipe.apply("torch", 2, net.last(recipe.apply("torch", 1, x, inputs)), inputs)

    ids = current().takes == "ids"
    first = nn.Embedding(VOCABULARY, WIDTH) if ids else nn.Linear(WIDTH, WIDTH)
    net = Net(forward, first=first, last=nn.Linear(WIDTH, WIDTH))
    for parameter, array in zip(net.parameters(), current().weights(), strict=True):
        parameter.data = torch.tensor(array if len(array) == VOCABULARY else array.T.copy())
    return net.eval()


def really_differ(recipe, mutant):
    """By a hundredth of some channel, in PyTorch itself."""
    models = in_torch(lambda: recipe), in_torch(lambda: mutant)
    for x in recipe.witnesses():
        a, b = (model(torch.tensor(x)).detach().numpy() for model in models)
        if (np.abs(a - b).max(0) > np.maximum(0.01 * np.abs(a).max(0), 1e-5)).any():
            return True
    return False

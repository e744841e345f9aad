"""A source model is made again with its own arguments, or not at all."""

import inspect
import random

import numpy as np
import pytest
import torch
from torch import nn

import ports
from ports import sources
from ports.frameworks.host import borrowed
from ports.sources.constructor import add_settings, constructor_of, settings_of
from ports.sources.given import Given
from ports.sources.reading import graph_of
from tests.conversion.to_torch.porting import VERSIONS


class Block(nn.Module):
    def __init__(self, width, heads, dropout=0.0):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.attention(x, x, x)[0])


class Encoder(nn.Module):
    def __init__(self, depth, width, heads, classes, dropout=0.1, pool="mean"):
        super().__init__()
        print("made", random.random(), np.random.rand())
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(depth))
        self.head, self.pool = nn.Linear(width, classes), pool

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(1))


class Patches(nn.Module):
    def __init__(self, side, patch, width, ratio=4.0):
        super().__init__()
        self.embed = nn.Conv2d(3, width, patch, patch)
        self.positions = nn.Parameter(torch.zeros((side // patch) ** 2 + 1, width))
        self.up = nn.Linear(width, int(width * ratio))


class Stack(nn.Module):
    def __init__(self, layers, hidden, outputs):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(hidden, hidden) for _ in range(layers - 1)))
        self.layers.append(nn.Linear(hidden, outputs))


class Grouped(nn.Module):
    def __init__(self, width, heads, kv_heads, bidirectional=False):
        super().__init__()
        assert width % heads == 0 and heads % kv_heads == 0
        self.split = nn.Unflatten(-1, (heads, -1))
        self.keys = nn.GRU(width, width // heads * kv_heads, bidirectional=bidirectional)


class Wrapper(nn.Module):
    def __init__(self, body, widths, pretrained=False):
        super().__init__()
        self.body = body.apply(lambda module: nn.init.zeros_(module.weight))
        self.head = nn.Linear(widths.pop(), 2)


def constructor(model, **options):
    return constructor_of(sources.open_model(model, sources.Options(**options)))


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (Encoder, [3, 12, 3, 5, 0.3, "first"]),
        (Encoder, [2, 2, 2, 2, 0.1, "mean"]),
        (Patches, [28, 4, 6, 4.0]),
        (Patches, [8, 2, 6, 1.5]),
        (Stack, [3, 7, 4]),
        (Grouped, [24, 6, 2, True]),
        (Grouped, [15, 3, 1, False]),
    ],
)
def test_the_arguments_of_a_live_module_are_found(kind, values):
    assert list(constructor(kind(*values)).arguments.values()) == values


def test_making_a_model_leaves_no_trace(capsys):
    def states():
        return random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()

    model, init = Encoder(1, 4, 2, 3), nn.Module.__init__
    before, _ = states(), capsys.readouterr()
    with borrowed():
        made = constructor(model).make(depth=2, classes=7)
        assert states() == before
    assert (len(made.blocks), made.head.weight.shape) == (2, (7, 4))
    assert capsys.readouterr().out == "" and nn.Module.__init__ is init


def test_a_changed_or_stock_model_has_no_constructor():
    model = Encoder(1, 4, 2, 3)
    model.head = nn.Sequential(nn.Linear(4, 3))
    assert constructor(model) is None
    assert constructor(nn.Sequential(nn.Linear(2, 2))) is None
    with pytest.raises(ports.PortsError, match="does not make this model"):
        constructor(model, args={"depth": 1})


def test_objects_that_were_arguments_are_left_alone():
    model, widths = Wrapper(nn.Linear(2, 3), [3]), [3]
    nn.init.ones_(model.body.weight)
    with pytest.raises(ports.PortsError):  # whether it was pretrained cannot be known
        constructor(model, args={"widths": widths})
    made = constructor(model, args={"widths": widths, "pretrained": False}).make()
    assert widths == [3] and model.body.weight.all() and not made.body.weight.any()


@pytest.mark.parametrize("live", [True, False])
def test_each_scope_has_the_settings_of_its_module(live, tmp_path):
    arguments = {"depth": 2, "width": 6, "heads": 3, "classes": 5}
    header = "import random\nimport numpy as np\nfrom torch import nn\n"
    (tmp_path / "net.py").write_text(header + inspect.getsource(Block) + inspect.getsource(Encoder))
    model = Encoder(**arguments) if live else f"{tmp_path}/net.py:Encoder"
    opened = sources.open_model(model, sources.Options(args=None if live else arguments))
    given, found = Given("4,6", None), constructor_of(opened)
    graph = graph_of(sources.source_of(opened, given), given)
    add_settings(graph, opened.model, found)
    settings = {scope.name: call.settings for scope, call in graph.module_calls.items()}
    assert settings["blocks.1"] == {"width": 6, "heads": 3, "dropout": 0.1}
    assert found.arguments == arguments | {"dropout": 0.1, "pool": "mean"}
    assert settings_of(found.make(heads=2))["blocks.0"]["heads"] == 2


@pytest.mark.parametrize("keras", VERSIONS.values(), ids=VERSIONS)
@pytest.mark.parametrize("plain", [True, False])
def test_a_subclassed_keras_model_is_made_again(keras, plain):
    class Inner(keras.layers.Layer):
        def __init__(self, width, heads, rate=0.5, **options):
            super().__init__(**options)
            self.dense, self.norm = keras.layers.Dense(width), keras.layers.LayerNormalization()
            self.rest = keras.Sequential([keras.layers.BatchNormalization()])
            self.attention = keras.layers.MultiHeadAttention(heads, 3)

        def call(self, x):
            return self.rest(self.norm(self.dense(self.attention(x, x))))

    class Net(keras.Model):
        def __init__(self, depth=1, width=3, heads=1, activation="relu", **options):
            super().__init__(**options)
            self.blocks = [Inner(width, heads) for _ in range(depth)]
            self.activation, self.head = activation, keras.layers.Dense(2)

        def call(self, x):
            for block in self.blocks:
                x = block(x)
            return self.head(x)

    activation = "tanh" if plain else keras.activations.tanh  # with which Keras keeps no config
    model = Net(2, 5, 3, activation, name="net")
    model(np.ones((1, 4, 3), "float32"))
    model.compile("adam", "mse")
    found = constructor(model)
    assert found.arguments == {"depth": 2, "width": 5, "heads": 3, "activation": activation}
    assert len(found.make(depth=3).blocks) == 3
    assert settings_of(model)[id(model.blocks[0])] == {"width": 5, "heads": 3, "rate": 0.5}
    model.blocks[0].dense.units = 9
    assert constructor(model) is None

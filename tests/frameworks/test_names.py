"""The graph keeps the module tree, and the names that the author chose."""

import keras
import numpy as np
import tensorflow as tf
import torch
from torch import nn

from ports.frameworks.keras import read as keras_read
from ports.frameworks.keras.run import Source as KerasSource
from ports.frameworks.torch import read as torch_read
from ports.frameworks.torch.run import Source as TorchSource
from ports.graph.core import SIZE, Value
from ports.ops.norm import BatchNorm

TABLE = np.random.default_rng(0).normal(size=(1, 9, 4))


def constant_names(graph):
    return {value.name for node in graph.nodes for value in node.inputs if not value.node}


def by_name(graph):
    return {origin.name: call for origin, call in graph.module_calls.items()}


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(4))
        self.register_buffer("table", torch.tensor(TABLE).float())
        self.offsets = TABLE * 2

    def forward(self, hidden):
        shifted = hidden + self.table[:, 1:6] + torch.from_numpy(self.offsets[:, :5]).float()
        return shifted * self.weight


class Nothing(nn.Module):
    def forward(self, x):
        return x


class Wide(nn.Linear):
    pass


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.nothing, self.wide = Scale(), Nothing(), Wide(4, 4)

    def forward(self, pair, *, extras):
        left, right = pair
        batch = left.shape[0]
        scaled = self.scale(left)
        projected = self.wide(self.nothing(scaled * right))
        flat = (projected + extras["bias"]).flatten(1) + torch.ones(batch, 1)
        return flat


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, tokens):
        features = self.block((tokens, tokens.tanh()), extras={"bias": tokens.exp()})
        return features.relu()


def read_torch(model, *shape):
    source = TorchSource(model, [Value((None, *shape))])
    return torch_read.read(source, [[[(2, *shape)]]])


def test_pytorch():
    graph = read_torch(Net(), 5, 4)
    calls = by_name(graph)
    assert set(calls) == {"block", "block.scale"}
    assert set(graph.module_calls) == {s for node in graph.nodes for s in node.origin.scopes}
    assert graph.model_call.arguments == {"tokens": graph.inputs[0]}
    assert list(graph.model_call.local_names.values()) == ["features"]
    assert list(calls["block"].arguments) == ["left", "right", "bias"]
    names = {name: value for value, name in calls["block"].local_names.items()}
    assert set(names) == {"batch", "scaled", "projected", "flat"}
    assert names["batch"].dtype == SIZE
    assert names["projected"].node.origin.name == "block.wide"
    assert calls["block.scale"].arguments == {"hidden": graph.inputs[0]}
    assert list(calls["block.scale"].local_names.values()) == ["shifted"]
    assert {"block.scale.table", "block.scale.offsets"} <= constant_names(graph)


def test_a_slice_of_a_buffer_is_not_taken_for_stored_statistics():
    class Sliced(nn.BatchNorm1d):
        def forward(self, x):
            return nn.functional.batch_norm(x, self.running_mean[:3], self.running_var[:3])

    graph = read_torch(Sliced(5), 3)
    assert graph.nodes and not any(isinstance(node.op, BatchNorm) for node in graph.nodes)


class KerasBlock(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.table, self.offsets = tf.constant(TABLE), TABLE * 2
        self.stages = [[keras.layers.Dense(4)], {"last": keras.layers.Dense(4)}]

    def call(self, inputs, context):
        left, right = inputs
        batch = left.shape[0]
        shifted = left + tf.cast(self.table[:, 1:6], "float32") + self.offsets[:, :5]
        projected = self.stages[1]["last"](self.stages[0][0](shifted * right))
        kept = projected * tf.cast(left._keras_mask, "float32")[..., None]
        return kept + context + tf.ones((batch, 1, 1))


class KerasNet(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding = keras.layers.Embedding(7, 4, mask_zero=True)
        self.block = KerasBlock()

    def call(self, inputs):
        tokens, gains = inputs
        embedded = self.embedding(tokens)
        features = self.block([embedded, gains], context=tf.exp(gains))
        return features


def test_keras():
    source = KerasSource(KerasNet(), [Value((None, 5), "int32"), Value((None, 5, 4))], False)
    source.build()
    graph = keras_read.read(source)
    assert [value.name for value in graph.inputs] == ["tokens", "gains"]
    assert list(graph.model_call.local_names.values()) == ["embedded", "features"]
    (call,) = graph.module_calls.values()
    assert list(call.arguments) == ["left", "right", "context", "mask"]
    assert set(call.local_names.values()) == {"batch", "shifted", "projected", "kept"}
    assert {"stages.0.0", "stages.1.last"} <= {node.origin.attribute for node in graph.nodes}
    assert {"table", "offsets"} <= constant_names(graph)

"""Whole models: custom layers, sharing, nesting, folding, names, and what the code looks like."""

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import torch
from torch import nn

import ports
import torch_impl.models
from parity.pairs import assert_close, channels_first, twins
from ports import tolerances
from ports.frameworks.torch.classes import MODULE_ATTRIBUTES
from ports.ops.custom import REGISTERED
from tests.conversion.to_torch.porting import assert_agrees, check, convert, noise, randomize


def residual_network(k, blocks):
    layers = k.layers

    def function(x):
        x = layers.Conv2D(4, 3, name="stem")(x)
        for number, width in enumerate(blocks, start=1):
            y = layers.Conv2D(width, 1, name=f"block{number}_squeeze")(x)
            y = layers.BatchNormalization(name=f"block{number}_bn")(y)
            y = layers.Conv2D(4, 3, padding="same", name=f"block{number}_conv")(layers.ReLU()(y))
            y = layers.BatchNormalization(name=f"block{number}_out_bn")(y)
            x = layers.Activation("relu", name=f"block{number}_out")(x + y)
        return layers.Dense(3, "softmax", name="classes")(layers.Flatten()(x))

    return function


def transformer(k):
    class Positions(k.layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.tokens, self.places = k.layers.Embedding(11, 8), k.layers.Embedding(300, 8)

        def call(self, ids):
            return self.tokens(ids) + self.places(tf.range(tf.shape(ids)[-1]))

    class Encoder(k.layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.attention = k.layers.MultiHeadAttention(2, 4)
            self.ffn = k.Sequential([k.layers.Dense(16, "gelu"), k.layers.Dense(8)])
            self.norm, self.dropout = k.layers.LayerNormalization(), k.layers.Dropout(0.3)

        def build(self, shape):
            self.gain = self.add_weight(name="gain", shape=shape[-1:], initializer="ones")

        def call(self, x, training=False):
            x = self.norm(x + self.attention(x, x))
            if training:
                x = self.dropout(x, training=True)
            return x + self.ffn(x) * tf.exp(self.gain)

    class Language(k.Model):
        def __init__(self):
            super().__init__()
            self.embed, self.encoders = Positions(), [Encoder() for _ in range(3)]

        def call(self, ids):
            x = self.embed(ids)
            for encoder in self.encoders:
                x = encoder(x)
            return tf.matmul(x, self.embed.tokens.embeddings, transpose_b=True)  # tied

    model = Language()
    model(np.zeros((1, 4), np.int32))
    return randomize(model)


def test_each_reference_model_becomes_its_twin(model):
    keras_side, torch_side = twins(model)
    ported = convert(keras_side.model)
    twin = torch_impl.models.MODELS[model]()
    twin.load_state_dict(ported.model.state_dict())
    x = channels_first(noise(5, *keras_side.setup.preprocessing.shape))
    assert_close(ported.model(x).detach(), twin.eval()(x).detach(), tolerances.PAIR_OUTPUTS)
    assert_close(twin.fc1.weight.detach(), torch_side.model.fc1.weight.detach(), 0)
    assert "permute" not in ported.code
    assert len(ported.code.splitlines()) <= 50
    ported.assert_lints()


def test_repeated_blocks_fold_into_a_class_and_a_loop(k):
    ported = check(k, residual_network(k, [2, 5, 3, 3, 3]), (8, 9, 3))
    assert ported.code.count("nn.BatchNorm2d(") == 2
    assert "for _ in range(3)" in ported.code
    assert ported.model.block2.squeeze.out_channels == 5
    assert {layer.keras: layer.torch for layer in ported.report.layers}[
        "block4_bn"
    ] == "block3_to_5.1.bn"
    ported.assert_lints()


def test_logits_come_before_the_softmax(k):
    def heads(x):
        return {
            "b": k.layers.Dense(3, "softmax")(x),
            "a$1": k.layers.Dense(1, "sigmoid")(x),
            "c": x * 2,
        }

    ported, x = check(k, heads, (4,)), torch.randn(2, 4)
    logits, outputs = ported.model.logits(x), ported.model(x)
    assert torch.equal(logits["b"].softmax(1), outputs["b"])
    assert torch.equal(logits["a$1"].sigmoid(), outputs["a$1"])
    assert torch.equal(logits["c"], outputs["c"])


def test_a_subclassed_model_is_traced_through(k):
    model = transformer(k)
    ported = convert(model, input_shape="?:int32")
    assert_agrees(model, ported, np.random.default_rng(0).integers(0, 11, (2, 9), np.int32))
    assert ported.code.count("nn.MultiheadAttention(") == 1
    assert [m.p for m in ported.model.modules() if isinstance(m, nn.Dropout)] == [0.3] * 3
    assert [finding.cause for finding in ported.report.findings] == []
    assert all(p.eq(1).all() for name, p in ported.fresh().named_parameters() if "gain" in name)
    ported.assert_lints()
    assert not {"call", "add_loss"} & vars(model).keys()


def test_shared_layers_and_models_stay_shared(k):
    layers = k.layers
    tower = k.Sequential([layers.Conv2D(2, 3), layers.Flatten(), layers.Dense(4)], name="tower")
    dense, after_flatten = layers.Dense(4), layers.Dense(2)

    def siamese(a, b, c):
        mixed = after_flatten(layers.Flatten()(layers.Conv2D(1 + 1, 5)(a))) + after_flatten(c)
        return [dense(dense(tower(a))) - dense(tower(b)), mixed]

    ported = check(k, siamese, (6, 5, 3), (6, 5, 3), (4,))
    assert ported.code.count("self.tower(") == 2


def test_time_distributed(k):
    def video(x):
        frames = k.Sequential([k.layers.Conv2D(2, 3), k.layers.MaxPooling2D(), k.layers.Flatten()])
        x = k.layers.LSTM(3, return_sequences=True)(k.layers.TimeDistributed(frames)(x))
        return k.layers.TimeDistributed(k.layers.Dense(2, "softmax"))(x)

    check(k, video, (None, 6, 7, 3))


def test_masks_reach_pools_and_stacked_layers(k):
    def text(ids):
        x = k.layers.Embedding(9, 4, mask_zero=True)(ids)
        x = k.layers.Bidirectional(k.layers.GRU(3, return_sequences=True))(x)
        return [k.layers.GlobalAveragePooling1D()(x), k.layers.LSTM(2)(k.layers.Dropout(0.1)(x))]

    check(k, text, (5,), arrays=[np.float32([[0, 0, 3, 1, 8], [4, 2, 0, 0, 0]])])


def test_odd_names_stay_text(k):
    names = [
        "class",
        "forward",
        "training",
        "a'b\"c",
        "x\nimport os",
        "1",
        "é",
        "__init__",
        "A",
        "a",
        "$1 @@ {0}",
    ]

    def function(x):
        for name in names:
            layer = k.layers.Dense(3)
            vars(layer).update(name=name, _name=name)
            x = layer(x)
        return x

    with tf.init_scope():
        try:
            model = k.Model(x := k.Input((3,)), function(x))
        except ValueError:  # Keras 2 makes TensorFlow scopes of its names
            names[:] = ["class", "forward", "training", "a/b", "1", "a.b", "a-b"]
            model = k.Model(x := k.Input((3,)), function(x))
    ported = convert(randomize(model))
    assert_agrees(model, ported, noise(2, 3))
    assert "import os" not in ported.code
    assert len(list(ported.model.children())) == len(names)
    ported.assert_lints()


def test_every_attribute_of_a_module_is_reserved():
    assert {name for name in dir(nn.Module()) if name[0] != "_"} <= set(MODULE_ATTRIBUTES.split())


def test_keep_layout():
    def function(x):
        return keras.layers.Conv2D(2, 3)(x)

    assert check(keras, function, (5, 6, 3)).model(torch.zeros(1, 3, 5, 6)).shape == (1, 2, 3, 4)
    kept = check(keras, function, (5, 6, 3), keep_layout=True)
    assert kept.model(torch.zeros(1, 5, 6, 3)).shape == (1, 3, 4, 2)


def test_a_port_exports_compiles_and_moves(tmp_path):
    def function(x):
        x = keras.layers.Rescaling([1.0, 2.0, 3.0])(keras.layers.RandomRotation(0.1)(x))
        x = keras.layers.Conv2D(4, 3, strides=2, padding="same", activation="relu")(x)
        x = keras.layers.AveragePooling2D(3, 2, "same")(
            keras.layers.BatchNormalization(trainable=False)(x)
        )
        return keras.layers.Reshape((-1, 2))(x)

    port = check(keras, function, (None, None, 3)).model
    x = torch.randn(3, 3, 22, 17)
    expected = port(x).detach()
    torch.onnx.export(
        port,
        (torch.zeros(2, 3, 16, 20),),
        tmp_path / "port.onnx",
        dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
    )
    (exported,) = onnxruntime.InferenceSession(tmp_path / "port.onnx").run(None, {"x": x.numpy()})
    assert_close(exported, expected, tolerances.OUTPUTS)
    compiled = torch.compile(port, backend="eager", fullgraph=True)
    assert_close(compiled(x).detach(), expected, tolerances.OUTPUTS)
    assert port.to("meta").train()(x.to("meta")).shape == expected.shape


class Cumulative(keras.layers.Layer):
    def __init__(self, power):
        super().__init__()
        self.power = power

    def build(self, shape):
        self.scale = self.add_weight(name="scale", shape=shape[-1:])

    def call(self, x):
        return tf.math.cumprod(x**self.power, axis=1, reverse=True) * self.scale


class CumulativePort(nn.Module):
    def __init__(self, channels, power):
        super().__init__()
        self.scale, self.power = nn.Parameter(torch.ones(channels)), power

    def forward(self, x):
        return running_product(x**self.power) * self.scale


def running_product(x):
    return x.flip(1).cumprod(1).flip(1)


def test_a_registered_port(monkeypatch):
    def function(x):
        return Cumulative(2)(keras.layers.Conv2D(4, 1)(x))

    monkeypatch.setitem(REGISTERED, "Cumulative", None)
    ports.register(Cumulative, arguments=lambda layer: {"channels": 4, "power": layer.power})(
        CumulativePort
    )
    check(keras, function, (3, 5, 2)).assert_lints()

    ports.register(Cumulative, arguments=lambda layer: {"channels": 4, "power": 1})(CumulativePort)
    with pytest.raises(ports.MismatchError, match="first layer that differs is cumulative"):
        check(keras, function, (3, 5, 2))


def test_a_deep_cnn_runs_channels_last_and_flattens_in_order(k):
    def deep(x):
        for _ in range(16):
            x = x + k.layers.Conv2D(3, 3, padding="same", activation="tanh")(x)
        return k.layers.Dense(2)(k.layers.Flatten()(x))

    assert "channels_last" in check(k, deep, (5, 4, 3)).code

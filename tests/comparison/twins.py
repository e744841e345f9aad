"""Keras twins of models of `transformers`, which are written as KerasHub writes its own."""

import keras
import numpy as np
import torch
import transformers
from keras import layers, ops

from tests.conversion.huggingface.models import SIZES, VOCABULARY, made

WIDTH, HEADS, INNER, POSITIONS = 32, 4, 24, 64
WIDE = 3 * WIDTH  # so that GPT-2's feed-forward layer has the shape of its fused projection
KEYWORDS = {
    "token_ids": "input_ids",
    "padding_mask": "attention_mask",
    "segment_ids": "token_type_ids",
}


class Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight((POSITIONS, WIDTH), name="table")

    def call(self, x):
        return x + self.table[: ops.shape(x)[1]]


class RmsNorm(layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight((WIDTH,), name="scale")

    def call(self, x):
        return x * ops.rsqrt(ops.mean(x**2, -1, keepdims=True) + 1e-6) * self.scale


class CausalAttention(layers.Layer):
    """It multiplies the keys by the queries. One with nothing to attend to gets the mean value."""

    def __init__(self, groups=1, base=None, **kwargs):
        super().__init__(**kwargs)
        self.groups, self.base = groups, base
        self.key, self.value, self.query = (
            layers.EinsumDense(
                "btm,mhd->bthd", (None, heads, 8), bias_axes=None if base else "hd", name=name
            )
            for name, heads in (
                ("key", HEADS // groups),
                ("value", HEADS // groups),
                ("query", HEADS),
            )
        )
        self.out = layers.EinsumDense(
            "bthd,mhd->btm", (None, WIDTH), bias_axes=None if base else "m", name="out"
        )

    def rotated(self, x, steps):
        if not self.base:
            return x
        frequencies = np.tile(self.base ** -(np.arange(4) / 4), 2).astype("float32")
        angles = ops.cast(steps, "float32")[:, None, None] * frequencies
        first, second = ops.split(x, 2, -1)
        return x * ops.cos(angles) + ops.concatenate([-second, first], -1) * ops.sin(angles)

    def call(self, x, padding):
        steps = ops.arange(ops.shape(x)[1])
        query, key = self.rotated(self.query(x), steps), self.rotated(self.key(x), steps)
        key, value = (ops.repeat(y, self.groups, 2) for y in (key, self.value(x)))
        allowed = steps[:, None] >= steps
        if padding is not None:
            allowed = ops.logical_and(allowed, padding[:, None, None] > 0)
        scores = ops.einsum("bkhd,bqhd->bhqk", key, query) * 8**-0.5
        weights = ops.softmax(ops.where(allowed, scores, -1e9))
        return self.out(ops.einsum("bhqk,bkhd->bqhd", weights, value))


def _inputs(*names):
    return {name: keras.Input((None,), dtype="int32", name=name) for name in names}


def _shaken(model):
    random = np.random.default_rng(0)
    model.set_weights([random.normal(0, 0.3, weight.shape) for weight in model.get_weights()])
    return model


def bert(heads=HEADS, masks_queries=False, segments=2):
    """Its inputs and its outputs are in another order than PyTorch's."""
    inputs = _inputs("padding_mask", "segment_ids", "token_ids")
    x = Positions(name="positions")(layers.Embedding(VOCABULARY, WIDTH)(inputs["token_ids"]))
    x = x + layers.Embedding(segments, WIDTH)(inputs["segment_ids"])
    x = layers.LayerNormalization(epsilon=1e-12)(x)
    mask = inputs["padding_mask"][:, None]
    mask = mask * inputs["padding_mask"][:, :, None] if masks_queries else mask
    attention = layers.MultiHeadAttention(heads, WIDTH // heads, name="attention")
    x = layers.LayerNormalization(epsilon=1e-12)(x + attention(x, x, attention_mask=mask))
    x = x + layers.Dense(WIDTH)(layers.Dense(INNER, "gelu")(x))
    x = layers.LayerNormalization(epsilon=1e-12)(x)
    return _shaken(
        keras.Model(inputs, {"pooled": layers.Dense(WIDTH, "tanh")(x[:, 0]), "sequence": x})
    )


def gpt2(unmasked=None, names=("token_ids", "padding_mask")):
    inputs = _inputs(*names)
    x = Positions(name="positions")(layers.Embedding(VOCABULARY, WIDTH)(inputs["token_ids"]))
    for block in range(2):
        mask = None if block == unmasked else inputs.get("padding_mask")
        x += CausalAttention(name=f"attention_{block}")(
            layers.LayerNormalization(epsilon=1e-5)(x), mask
        )
        inner = layers.Dense(WIDE)(layers.LayerNormalization(epsilon=1e-5)(x))
        x += layers.Dense(WIDTH)(ops.gelu(inner, approximate=True))
    return _shaken(keras.Model(inputs, layers.LayerNormalization(epsilon=1e-5)(x)))


def llama():
    """It has the weights of an output head, which it does not use."""
    inputs = _inputs("token_ids", "padding_mask")
    x = layers.ReversibleEmbedding(VOCABULARY, WIDTH, tie_weights=False)(inputs["token_ids"])
    x += CausalAttention(2, 10_000, name="attention")(
        RmsNorm(name="norm")(x), inputs["padding_mask"]
    )
    y = RmsNorm()(x)
    up, gate = (layers.Dense(INNER, use_bias=False, name=name)(y) for name in ("up", "gate"))
    x += layers.Dense(WIDTH, use_bias=False)(up * ops.silu(gate))
    return _shaken(keras.Model(inputs, RmsNorm()(x)))


def torch_bert(**settings):
    return made(transformers.BertModel, **SIZES | {"num_hidden_layers": 1} | settings)


def torch_gpt2():
    sizes = {name: size for name, size in SIZES.items() if name != "intermediate_size"}
    return made(transformers.GPT2Model, **sizes, n_inner=WIDE, bos_token_id=1, eos_token_id=1)


def torch_llama(**settings):
    sizes = SIZES | {"num_hidden_layers": 1, "num_key_value_heads": 2}
    return made(transformers.LlamaModel, **sizes, **settings)


def last_states(keras_model, torch_model):
    """What each library itself gives, on text that is padded on the right."""
    ids = np.random.default_rng(1).integers(0, VOCABULARY, (2, 9))
    text = {"token_ids": ids, "padding_mask": np.tri(9)[[8, 4]], "segment_ids": ids % 2}
    text = {name: text[name].astype("int32") for name in keras_model.input}
    with torch.no_grad():
        expected = torch_model(**{KEYWORDS[name]: torch.tensor(x) for name, x in text.items()})[0]
    actual = keras_model(text)
    return np.asarray(actual["sequence"] if isinstance(actual, dict) else actual), expected.numpy()

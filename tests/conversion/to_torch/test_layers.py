"""One row for each layer or op, in both versions of Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import ops

from tests.conversion.to_torch.porting import check

IMAGE, SEQUENCE, VOLUME = (9, 8, 4), (6, 4), (5, 4, 6, 2)

# (class, arguments, input shape). An image gets a conv in front too, and so arrives channels first.
LAYERS = [
    ("Dense", {"units": 3, "use_bias": False}, IMAGE),
    (
        "EinsumDense",
        {
            "equation": "abc,cde->abde",
            "output_shape": (None, 2, 3),
            "bias_axes": "de",
            "activation": "gelu",
        },
        SEQUENCE,
    ),
    ("BatchNormalization", {"scale": False, "epsilon": 0.1}, IMAGE),
    ("BatchNormalization", {"center": False, "axis": 1}, SEQUENCE),
    ("BatchNormalization", {"center": False, "scale": False}, VOLUME),
    ("LayerNormalization", {}, IMAGE),
    ("LayerNormalization", {"axis": [1, 3], "center": False}, IMAGE),
    ("GroupNormalization", {"groups": 2, "epsilon": 0.2}, IMAGE),
    ("GroupNormalization", {"groups": -1, "scale": False}, SEQUENCE),
    ("UnitNormalization", {"axis": [1, 3]}, IMAGE),
    ("Normalization", {"mean": [1, 2, 3, 4], "variance": [4, 3, 2, 1]}, IMAGE),
    ("Normalization", {"mean": 2, "variance": 3, "invert": True, "axis": None}, SEQUENCE),
    ("Rescaling", {"scale": [1, 2, 3, 4], "offset": -1}, IMAGE),
    ("ReLU", {"max_value": 6}, IMAGE),
    ("ReLU", {"negative_slope": 0.1}, IMAGE),
    ("ReLU", {"max_value": 0.7, "negative_slope": 0.1, "threshold": 0.2}, IMAGE),
    ("LeakyReLU", {}, IMAGE),
    ("ELU", {"alpha": 0.4}, IMAGE),
    ("Softmax", {"axis": 1}, IMAGE),
    ("Softmax", {"axis": [1, 2]}, IMAGE),
    ("PReLU", {"shared_axes": [1, 2]}, IMAGE),
    ("PReLU", {"shared_axes": [1]}, IMAGE),
    ("PReLU", {}, (5,)),
    ("Flatten", {}, IMAGE),
    ("Flatten", {"data_format": "channels_first"}, IMAGE),
    ("Reshape", {"target_shape": (-1, 6)}, IMAGE),
    ("Reshape", {"target_shape": (-1, 4)}, (None, None, 4)),
    ("Permute", {"dims": (3, 1, 2)}, IMAGE),
    ("RepeatVector", {"n": 3}, (5,)),
    ("ZeroPadding1D", {"padding": (1, 2)}, SEQUENCE),
    ("ZeroPadding2D", {"padding": ((1, 0), (2, 3))}, IMAGE),
    ("ZeroPadding3D", {"padding": 1}, VOLUME),
    ("Cropping1D", {"cropping": (1, 0)}, SEQUENCE),
    ("Cropping2D", {"cropping": ((1, 2), (0, 3))}, (None, None, 4)),
    ("Cropping3D", {"cropping": 1}, VOLUME),
    ("UpSampling1D", {"size": 3}, SEQUENCE),
    ("UpSampling2D", {"size": (2, 3)}, IMAGE),
    ("UpSampling2D", {"size": (3, 2), "interpolation": "bilinear"}, (None, None, 4)),
    ("UpSampling2D", {"interpolation": "bicubic"}, IMAGE),
    ("UpSampling3D", {"size": (1, 2, 3)}, VOLUME),
    ("Resizing", {"height": 5, "width": 11}, (None, None, 4)),
    ("Resizing", {"height": 13, "width": 5, "interpolation": "nearest"}, IMAGE),
    ("Resizing", {"height": 4, "width": 7, "crop_to_aspect_ratio": True}, IMAGE),
    ("Resizing", {"height": 4, "width": 12, "interpolation": "lanczos3"}, IMAGE),
    ("CenterCrop", {"height": 4, "width": 5}, IMAGE),
    ("GlobalAveragePooling1D", {}, SEQUENCE),
    ("GlobalAveragePooling2D", {"keepdims": True}, IMAGE),
    ("GlobalMaxPooling2D", {"data_format": "channels_first"}, IMAGE),
    ("GlobalMaxPooling3D", {}, VOLUME),
    ("Masking", {"mask_value": 1.0}, SEQUENCE),
    ("ActivityRegularization", {"l2": 0.1}, SEQUENCE),
    ("Identity", {}, SEQUENCE),
]
KERAS_3_LAYERS = [
    ("RMSNormalization", {}, IMAGE),
    ("LayerNormalization", {"rms_scaling": True}, SEQUENCE),
    ("Resizing", {"height": 4, "width": 5, "antialias": True}, IMAGE),
    ("CenterCrop", {"height": 12, "width": 5}, IMAGE),
    ("CenterCrop", {"height": 4, "width": 5}, (None, None, 4)),
    ("AdaptiveAveragePooling2D", {"output_size": (3, 2)}, IMAGE),
    ("AdaptiveMaxPooling1D", {"output_size": 4}, SEQUENCE),
]
ROWS = [(k, *row) for k in (keras, tf_keras) for row in LAYERS] + [
    (keras, *r) for r in KERAS_3_LAYERS
]


@pytest.mark.parametrize(
    ("k", "name", "arguments", "shape"), ROWS, ids=[f"{k.__name__}-{name}" for k, name, *_ in ROWS]
)
def test_layer(k, name, arguments, shape):
    front = k.layers.Conv2D(4, 1) if len(shape) == 3 else lambda x: x
    check(k, lambda x: getattr(k.layers, name)(**arguments)(front(x)), shape)


def test_every_named_activation(k):
    names = {*dir(k.activations)} - {"get", "serialize", "deserialize", "threshold", "sparsemax"}
    names = sorted(
        name for name in names if name[0] != "_" and callable(getattr(k.activations, name))
    )
    assert len(names) > 12
    check(k, lambda x: [k.layers.Conv2D(4, 1, activation=name)(x * 6) for name in names], IMAGE)


def test_merges(k):
    def merges(x, y):
        a = k.layers.Conv2D(4, 1)(x)
        names = "Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate"
        merged = [getattr(k.layers, name)()([a, y]) for name in names]
        pooled, rows = k.layers.GlobalMaxPooling2D()(a), k.layers.Reshape((-1, 4))(a)
        return [
            *merged,
            k.layers.Concatenate(axis=1)([y, a, a]),
            k.layers.Multiply()([a, pooled]),
            k.layers.Multiply()([a, k.layers.Reshape((1, 1, 4))(pooled)]),
            k.layers.Dot(axes=1, normalize=True)([pooled, pooled + 1]),
            k.layers.Dot(axes=(2, 2))([rows, rows]),
        ]

    check(k, merges, IMAGE, IMAGE)


KERAS_OPS = {
    "arithmetic": lambda x: (1 - x) * 2 / (x**2 + 1) - ops.abs(x) // 0.5 + x % 0.7,
    "functions": lambda x: ops.exp(-ops.square(x)) + ops.log1p(ops.sqrt(ops.abs(x))) + ops.erf(x),
    "limits": lambda x: ops.clip(x, -0.2, 0.3) + ops.maximum(x, 0.1) + ops.minimum(-x, x),
    "where": lambda x: ops.where(ops.logical_and(x > 0, x < 0.5), x, 0.25),
    "activations": lambda x: ops.gelu(x) + ops.silu(x) + ops.hard_silu(x) + ops.softmax(x, 2),
    "slices": lambda x: [x[:, 1:-2:2, 3], x[..., ::-1], x[:, None, -1, 5:1:-2]],
    "reductions": lambda x: [ops.sum(x, (1, 3)), ops.min(x, 2, keepdims=True), ops.var(x, -1)],
    "products": lambda x: [ops.prod(x, (2, 3)), ops.cumsum(x, 1), ops.logsumexp(x, 1)],
    "cumprod": lambda x: [ops.cumprod(x, 1), ops.cumprod(ops.relu(x), -1)],
    "sort": lambda x: [ops.sort(x, 1), ops.sort(x), ops.argsort(ops.relu(x), 2)],
    "argmax": lambda x: ops.cast(ops.argmax(x, -1), "float32") + ops.norm(x, axis=-1),
    "axes": lambda x: ops.squeeze(ops.expand_dims(ops.transpose(x, (0, 2, 3, 1)), 2), 2),
    "joins": lambda x: [ops.stack([x, -x], 2), *ops.split(x, 2, -1), *ops.split(x, [2, 5], 1)],
    "unstack": lambda x: ops.unstack(x, axis=3)[1:3],
    "pads": lambda x: ops.pad(x, [(0, 0), (1, 2), (2, 0), (0, 0)], "reflect"),
    "repeats": lambda x: [ops.tile(x, (1, 2, 1, 3)), ops.repeat(x, 2, 2), ops.roll(x, 2, 1)],
    "take": lambda x: ops.take(x, np.array([3, 0, 0]), axis=3) + np.float32([1, 2, 3]),
    "matmul": lambda x: ops.matmul(x, ops.swapaxes(x, 2, 3)) + ops.einsum("bhwc,bhvc->bhwv", x, x),
    "patches": lambda x: ops.image.extract_patches(x, 2),
    "pool": lambda x: ops.average_pool(x, 3, 2, "same"),
}
TENSORFLOW_OPS = {
    "arithmetic": lambda x: (1 - x) * 2 / (x**2 + 1) + tf.math.divide_no_nan(x, tf.nn.relu(x)),
    "activations": lambda x: tf.nn.gelu(x) + tf.nn.silu(x) + tf.nn.leaky_relu(x, 0.1),
    "slices": lambda x: [x[:, 1:-2:2, 3], x[..., ::-1], tf.slice(x, [0, 1, 0, 1], [-1, 2, -1, 2])],
    "reductions": lambda x: tf.reduce_mean(x, [1, 2]) + tf.math.reduce_std(x, [1, 2]),
    "open sizes": lambda x: tf.reshape(x, [tf.shape(x)[0], tf.shape(x)[1] * tf.shape(x)[2], 4]),
    "size as a number": lambda x: x / tf.sqrt(tf.cast(tf.shape(x)[1], "float32")),
    "resize": lambda x: tf.image.resize(x, tf.shape(x)[1:3] * 2 - 1),
    "blocks": lambda x: tf.nn.space_to_depth(tf.nn.depth_to_space(x, 2) + 1, 2),
    "patches": lambda x: tf.image.extract_patches(x, [1, 2, 2, 1], [1, 2, 2, 1], [1] * 4, "VALID"),
    "tensordot": lambda x: tf.tensordot(x, np.float32([[1, 2], [3, 4], [5, 6], [7, 8]]), 1),
    "normalize": lambda x: tf.math.l2_normalize(tf.stop_gradient(x), -1),
    "triangle": lambda x: tf.linalg.band_part(x, 2, 0),
}


@pytest.mark.parametrize("name", KERAS_OPS)
def test_keras_ops(name):
    check(keras, lambda x: KERAS_OPS[name](keras.layers.Conv2D(4, 1)(x)), IMAGE)


@pytest.mark.parametrize("name", TENSORFLOW_OPS)
def test_tensorflow_op_layers(name):
    check(
        tf_keras, lambda x: TENSORFLOW_OPS[name](tf_keras.layers.Conv2D(4, 1)(x)), (None, None, 3)
    )

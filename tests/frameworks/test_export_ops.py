"""Ops that the exporters write with another meaning are exact in an ONNX file."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
import torch
from torch import nn
from torch.nn import functional as F

import ports
from ports import tolerances
from ports.frameworks.onnx import open_session
from ports.frameworks.onnx_nan import keep_nan
from tests.conversion.to_torch.porting import noise

IMAGES = [noise(1, 1, height, width) for height in range(2, 92) for width in (5, 150)]
IDS = np.arange(-60, 60).reshape(-1, 4)
NOT_FINITE = np.where(np.eye(4), [[[np.nan]], [[np.inf]], [[-np.inf]]], noise(3, 4, 4)).astype("f4")


class Module(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def keras_model(function, shape, dtype="float32"):
    class Own(keras.layers.Layer):
        def call(self, x):
            return function(x)

    x = keras.Input(shape, dtype=dtype)
    return keras.Model(x, Own()(x))


def assert_exported(model, inputs, folder, **options):
    assert not ports.export_onnx(model, folder / "m.onnx", **options).not_compared
    session = open_session(folder / "m.onnx")
    for x in inputs:
        expected = model(torch.tensor(x) if isinstance(model, nn.Module) else x)
        found = session.run(None, {session.get_inputs()[0].name: x})
        for place, (a, b) in enumerate(zip(found, map(np.asarray, expected), strict=True)):
            limit = tolerances.OUTPUTS * np.abs(b[np.isfinite(b)]).max(initial=0)
            assert a.shape == b.shape, (place, x.shape)
            assert np.allclose(a, b, 0, limit, equal_nan=True), (place, x.shape)


def test_pytorch_resizes_at_every_size(tmp_path):
    def resizes(x):
        modes = "nearest", "nearest-exact", "bilinear", "bicubic"
        return [
            F.interpolate(x[:, :, ::8], x.shape[2:]),
            *(F.interpolate(x, (97, 82), mode=mode) for mode in modes[:2]),
            *(F.interpolate(x, scale_factor=(1.4, 1.05), mode=mode) for mode in modes),
            F.interpolate(x, scale_factor=0.7, mode="bilinear", align_corners=True),
            F.interpolate(x, scale_factor=2.1, recompute_scale_factor=True),
            *(F.interpolate(x, scale_factor=factor) for factor in (2, 3)),
        ]

    assert_exported(Module(resizes), IMAGES, tmp_path, input_shape="1,?8,?8")


def test_keras_picks_the_same_nearest_pixel_at_every_size(tmp_path):
    def resizes(x):
        old = tf.compat.v1.image.resize_nearest_neighbor
        return tf.image.resize(x, (10, 14), "nearest"), old(x, (82, 1)), old(x, (23, 47), True)

    images = [image.transpose(0, 2, 3, 1) for image in IMAGES[::2]]
    assert_exported(keras_model(resizes, (None, None, 1)), images, tmp_path)


def test_pytorch_divides_downwards(tmp_path):
    def divisions(x):
        in_place = x.clone()
        in_place //= 7
        return x // 10 % 17, -99 // (x * x + 1), in_place, x // 0.1, x % 0.1

    assert_exported(Module(divisions), [IDS], tmp_path, example=np.abs(IDS[:2]))


def test_keras_takes_negative_ids(tmp_path):
    def of_ids(x):
        whole = tf.one_hot(x, 10, 5, 2, axis=1)
        return tf.one_hot(x, 10), whole, x // 7, x % 7, tf.cast(x, "float32") % 0.1

    assert_exported(keras_model(of_ids, (4,), "int32"), [IDS.astype("int32")], tmp_path)


def test_keras_drops_the_side_that_is_not_chosen(tmp_path):
    def guarded(x):
        top = tf.cast(tf.math.is_nan(tf.reduce_max(x, 1)), x.dtype)
        return tf.where(tf.math.is_finite(x), x, 0.0), tf.where(x > 0, tf.math.log(x), 0.0), top

    assert_exported(keras_model(guarded, (4, 4)), [NOT_FINITE], tmp_path)


def test_a_maximum_keeps_the_nan_that_is_tested_for(tmp_path):
    model = Module(lambda x: (x.amax(1).nan_to_num(7, 8, 9), x.min(2).values.isnan().float()))
    assert_exported(model, [NOT_FINITE], tmp_path, input_shape="?,4")
    with pytest.raises(ports.PortsError, match="opset 15 or later"):
        keep_nan(onnx.load(tmp_path / "m.onnx").graph, 14)

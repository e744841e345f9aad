"""The options of convolutions, pools, resizes and pads that one framework lacks."""

import keras
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from keras import ops
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from tests.conversion.to_keras import porting as to_keras
from tests.conversion.to_keras.porting import Net
from tests.conversion.to_torch import porting as to_torch
from tests.ops.test_fourier import Custom, assert_trains_alike


def transposed_convolutions():
    parts = nn.ModuleList(
        [
            weight_norm(nn.ConvTranspose1d(4, 3, 8, 4, 2)),
            weight_norm(nn.ConvTranspose1d(4, 3, 2, 3, output_padding=2), dim=None),
            nn.ConvTranspose1d(4, 4, 3, 2, 3, 1, groups=4, dilation=2),
        ]
    )
    return Net(lambda net, x: [part(x) for part in net.parts], parts=parts)


def modulated(net, x):
    batch, channels, height, width = x.shape
    weight = net.weight * x.mean((2, 3)).view(batch, 1, channels, 1, 1)
    x = x.reshape(1, batch * channels, height, width)
    same = F.conv2d(x, weight.view(-1, channels, 3, 3), padding=1, groups=batch)
    larger = F.conv_transpose2d(x, weight.transpose(1, 2).flatten(0, 1), stride=2, groups=batch)
    return [y.view(batch, 3, *y.shape[2:]) for y in (same, larger)]


def pools(net, x):
    maxima, indices = F.max_pool2d(x, 3, 2, 1, return_indices=True)
    # The windows overlap, so some indices repeat, with other values.
    return (
        F.max_unpool2d(maxima + x[:, :, ::2, ::2], indices, 3, 2, 1, output_size=x.shape[2:]),
        indices,
        F.max_pool2d(x, 2, 2, 1, dilation=2, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, divisor_override=5),
        F.adaptive_avg_pool2d(x, (3, 20)),
        F.adaptive_max_pool2d(x, (3, None)),
        F.lp_pool2d(x, 2, 2),
    )


def resizes(net, x):
    return (
        F.interpolate(x, scale_factor=1.5),
        F.interpolate(x, scale_factor=0.75, mode="bilinear"),
        F.interpolate(x, scale_factor=1.5, mode="bicubic"),
        F.interpolate(x, (4, 21), mode="bicubic", align_corners=True),
        F.interpolate(x, (5, 21), mode="bicubic", antialias=True),
        F.interpolate(x, scale_factor=0.5, mode="bilinear", antialias=True),
        F.interpolate(x, (3, 4), mode="area"),
    )


def pads_and_patches(net, x):
    width, window = x.shape[-1], ((2, 3), (2, 1), 1, (1, 2))
    return (
        F.pad(x, (0, 15 - width)),
        F.pad(x, (-1, 2, 0, 0), "reflect"),
        F.pad(x, (width % 3, 2, 0, 1), "replicate"),
        F.pad(x, (2, width % 3, -1, 1), "circular"),
        F.fold(F.unfold(x, *window).sin(), x.shape[2:], *window),
        x.unfold(2, 3, 2),
    )


FROM_TORCH = {
    "transposed": (transposed_convolutions, (4, None)),
    "modulated": (lambda: Net(modulated, weight=nn.Parameter(torch.ones(3, 2, 3, 3))), (2, 5, 6)),
    "pools": (lambda: Net(pools), (2, None, None)),
    "resizes": (lambda: Net(resizes), (2, None, None)),
    "pads_and_patches": (lambda: Net(pads_and_patches), (2, None, None)),
}


@pytest.mark.parametrize("name", FROM_TORCH)
def test_to_keras(name):
    make, shape = FROM_TORCH[name]
    assert_trains_alike(to_keras.check(make(), shape))


def along_one_axis(x, kernel, depthwise):
    x = ops.conv(x, kernel, padding="same", dilation_rate=2)
    x = ops.depthwise_conv(x, depthwise, padding="same", dilation_rate=3)
    return ops.conv_transpose(x, kernel, 2, "same")


def on_images(x, kernel, depthwise, pointwise):
    x = tf.pad(x, [[0, 0], [2, 3], [0, 1], [0, 0]], "SYMMETRIC")
    x = ops.conv(x, kernel, dilation_rate=(2, 1))
    x = ops.separable_conv(x, depthwise, pointwise, padding="same", dilation_rate=2)
    x = ops.conv_transpose(x, kernel, (2, 4))
    maxima, indices = tf.nn.max_pool_with_argmax(x, 2, 2, "SAME", include_batch_in_index=True)
    return maxima, indices


def on_volumes(x, kernel):
    x = ops.conv_transpose(ops.conv(x, kernel, padding="same", dilation_rate=2), kernel, 2, "same")
    patches = tf.image.extract_patches(x[:, 0], [1, 2, 3, 1], [1, 2, 1, 1], [1, 2, 1, 1], "SAME")
    return patches, ops.image.extract_patches(x, (2, 3, 2))


FROM_KERAS = {
    along_one_axis: ((None, 2), (3, 2, 2), (2, 2, 1)),
    on_images: ((None, None, 2), (3, 2, 2, 2), (2, 2, 2, 2), (1, 1, 4, 2)),
    on_volumes: ((4, 5, 3, 2), (3, 2, 2, 2, 2)),
}


@pytest.mark.parametrize("function", FROM_KERAS)
def test_to_torch(function):
    shape, *kernels = FROM_KERAS[function]
    ported = to_torch.check(keras, Custom(function, *kernels), shape)
    assert_trains_alike(ported)
    assert f"F.conv{len(shape) - 1}d(" in ported.code


def test_tensorflows_resizes_at_an_open_size():
    def resized(x):
        kinds = [("bicubic", False), ("bicubic", True), ("bilinear", True), ("lanczos3", False)]
        images = [tf.image.resize(x, (5, 21), kind, antialias=smooth) for kind, smooth in kinds]
        boxes = tf.constant([[0.11, 0.23, 0.93, 1.31], [0.83, -0.13, 0.17, 0.71]])
        crops = tf.image.crop_and_resize(x, boxes, [0, 0], (3, 4), extrapolation_value=2)
        area = tf.image.resize(tf.stop_gradient(x), (5, 21), "area")
        return [*images, area, x[:, :1, :1] * tf.reduce_mean(crops**2, 0)]

    assert_trains_alike(to_torch.check(keras, Custom(resized), (None, None, 2)))


def test_keras_folds_as_pytorch_does():
    def refolded(x):
        return ops.fold(ops.unfold(x, (2, 1), padding=1, stride=2), (5, 4), (2, 1), 1, 1, 2)

    assert "F.fold(" in to_torch.check(keras, refolded, (2, 5, 4)).code

"""Fourier transforms and complex values, in both directions."""

import keras
import pytest
import tensorflow as tf
import torch
from keras import layers
from torch import fft, nn

from ports.errors import MismatchError, PortsError
from ports.ops import complex_torch
from tests.conversion.to_keras import porting as to_keras
from tests.conversion.to_keras.porting import Net
from tests.conversion.to_torch import porting as to_torch


class Custom(layers.Layer):
    """`function(x, *weights)`, with weights of these shapes."""

    def __init__(self, function, *shapes):
        super().__init__()
        self.function = function
        self.kernels = [self.add_weight(shape, initializer="glorot_uniform") for shape in shapes]

    def call(self, x):
        return self.function(x, *self.kernels)


def assert_trains_alike(ported):
    assert {finding.cause for finding in ported.report.findings} <= {"initializer"}
    assert not [line for line in ported.report.not_compared if "gradient" in line]


def denoised(net, x):
    z = torch.stft(x, 8, 3, 7, net.window, return_complex=True, normalized=True)
    size = z.abs() * net.mask(z.abs()).sigmoid()
    z = torch.polar(size, z.angle() + 0.5)
    return torch.istft(z, 8, 3, 7, net.window, length=x.shape[1])


def test_a_mask_between_stft_and_istft():
    net = Net(denoised, window=torch.hamming_window(7), mask=nn.Conv1d(5, 5, 1))
    ported = to_keras.check(net, (None,))
    assert_trains_alike(ported)
    assert "ops.stft(" in ported.code


class FourierLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(2, 3, 2, 2, dtype=torch.cfloat) / 4)

    def forward(self, x):
        height, width = x.shape[2:]
        modes = torch.zeros(x.shape[0], 3, height, width // 2 + 1, dtype=torch.cfloat)
        lowest = fft.rfft2(x)[:, :, :2, :2]
        modes[:, :, :2, :2] = torch.einsum("bixy,ioxy->boxy", lowest, self.weight)
        return fft.irfft2(modes, s=(height, width))


def test_a_complex_weight_trains_as_its_two_parts():
    net = FourierLayer()
    ported = to_torch.convert(net, input_shape="2,6,7")
    to_keras.assert_agrees(net, ported, to_torch.noise(3, 2, 6, 7))
    assert_trains_alike(ported)
    assert [tuple(weight.shape) for weight in ported.model.trainable_weights] == [(2, 3, 2, 2, 2)]
    assert "RandomUniform(0.0, 0.25)" in ported.code


def rotated(net, x):
    z = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(z * net.turns[: x.shape[1]]).flatten(2)


def transforms(net, x):
    z = fft.fft(x[:, :, :5], n=9, dim=1, norm="ortho")
    return (
        rotated(net, x),
        fft.ifft(z * 1j + x[:, :1, :1], norm="forward").real,
        fft.fft2(x).conj().imag + 1,
        fft.irfft(fft.rfft(x, 4, 1), 7, 1),
        fft.fftshift(fft.ifftn(z, dim=(1, 2)), 1).abs(),
        (z / (z.conj() + 90j)).exp().real,
        fft.irfft(z**2, dim=1, norm="ortho"),
    )


def test_transforms_and_arithmetic_at_an_open_length():
    turns = torch.polar(torch.ones(300, 3), torch.linspace(0, 90, 900).view(300, 3))
    assert_trains_alike(to_keras.check(Net(transforms, turns=turns), (None, 6)))


def test_a_wrong_sign_in_a_complex_product_is_caught(monkeypatch):
    monkeypatch.setattr(complex_torch, "_minus", complex_torch._plus)
    with pytest.raises(MismatchError):
        to_torch.convert(Net(lambda net, x: fft.irfft(fft.rfft(x) ** 2)), input_shape="6")


def log_mel(x):
    spectrogram = tf.abs(tf.signal.stft(x, frame_length=7, frame_step=3))
    return tf.math.log(spectrogram @ tf.signal.linear_to_mel_weight_matrix(3, 5, 8000) + 1e-3)


def filtered(x, real, imag):
    z = tf.signal.stft(x, 8, 3, pad_end=True) * tf.complex(real, imag)
    z = tf.signal.ifft(tf.math.conj(z) * (1 + 2j))
    mixed = tf.math.imag(tf.matmul(z[:, :1], z[:, :1], adjoint_a=True))
    return tf.signal.inverse_stft(z, 8, 3), mixed


def test_tf_signal_becomes_a_few_calls():
    def model(x):
        mel = layers.MelSpectrogram(8, 4, num_mel_bins=3)(x)
        return [Custom(log_mel)(x), *Custom(filtered, (5,), (5,))(x), mel]

    ported = to_torch.check(keras, model, (None,))
    assert_trains_alike(ported)
    assert "torch.fft.rfft(x.unfold(1, 7, 3) * self.window, n=8).abs()" in ported.code


def test_a_new_stft_layer_starts_as_a_fourier_transform():
    layer = layers.STFTSpectrogram(frame_length=7, window="hamming")
    ported = to_torch.convert(keras.Sequential([keras.Input((20, 1)), layer]))
    for new, trained in zip(ported.fresh().parameters(), ported.model.parameters(), strict=True):
        torch.testing.assert_close(new, trained)


def test_a_complex_output_is_refused():
    in_keras = keras.Sequential([keras.Input((6,)), Custom(tf.signal.rfft)])
    for model in (Net(lambda net, x: fft.rfft(x)), in_keras):
        with pytest.raises(PortsError, match="give its real and imaginary parts"):
            to_torch.convert(model, input_shape="6")

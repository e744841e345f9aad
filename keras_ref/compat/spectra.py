"""PyTorch's functions of complex numbers, which Keras holds as real and imaginary parts."""

from typing import Any

from keras import ops

from keras_ref.compat.functions import safe_sqrt
from keras_ref.compat.windows import overlap_add


def complex_abs(real: Any, imag: Any) -> Any:
    """With a gradient of zero at zero."""
    return safe_sqrt(ops.square(real) + ops.square(imag))


def complex_angle(real: Any, imag: Any) -> Any:
    """With a gradient of zero at zero."""
    is_zero = ops.logical_and(ops.equal(real, 0), ops.equal(imag, 0))
    return ops.arctan2(ops.where(is_zero, 0.0, imag), ops.where(is_zero, 1.0, real))


def ifft(parts: tuple[Any, Any]) -> tuple[Any, Any]:
    """The inverse of `ops.fft`, which is that with the parts swapped."""
    imag, real = ops.fft(parts[::-1])
    length = ops.cast(ops.shape(real)[-1], real.dtype)
    return real / length, imag / length


def inverse_stft(parts: tuple[Any, Any], window: Any, step: int, start: int, stop: Any) -> Any:
    """As `torch.istft`. `ops.istft` fades the ends of the signal, on some backends."""
    frames = ops.irfft(parts, fft_length=window.shape[0]) * window
    signal = overlap_add(frames, step)
    envelope = overlap_add(ops.ones_like(frames[..., :1]) * ops.square(window), step)
    return signal[..., start:stop] / envelope[..., start:stop]

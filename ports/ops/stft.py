"""PyTorch's short-time Fourier transform, and its inverse.

TensorFlow's arrive as their parts: `Frames`, a window and `Fourier`.
"""

from dataclasses import dataclass

import numpy as np

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import Role
from ports.codegen.tree import omit_if_default
from ports.graph.core import Op, Size, Value
from ports.ops.complex_parts import REAL, in_torch, is_complex, paired, tensors_of
from ports.ops.elementwise import compute
from ports.ops.fourier import Fourier, give_in_torch, keras_parts, scaled, with_length
from ports.ops.frames import Frames, framed
from ports.ops.pad import padded, padded_in_mode, pads_along
from ports.ops.registry import RefusedError, reads_torch
from ports.ops.shape import joined, swapped
from ports.ops.sizes import arithmetic
from ports.ops.torch_call import TorchCall
from ports.ops.windows import give_results


def _frames_first(rank: int) -> tuple[int, ...]:
    """Keras has the frames before the frequencies."""
    return (*range(rank - 2), rank - 1, rank - 2)


@dataclass(frozen=True)
class Stft(Op):
    """Of a real signal and a window, to the parts of a one-sided spectrum."""

    n_fft: int
    step: int
    center: bool

    def to_torch(self, emitter: Emitter) -> None:
        x, window = map(emitter.get, emitter.inputs)
        sizes = self.n_fft, self.step, emitter.inputs[1].shape[0]
        code = tree.call("torch.stft", x, *sizes, window, center=self.center, return_complex=True)
        give_in_torch(emitter, code)

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, window = emitter.inputs
        code = tree.call(
            "ops.stft",
            emitter.get(x),
            sequence_length=window.shape[0],
            sequence_stride=self.step,
            fft_length=self.n_fft,
            window=emitter.get(window),
            center=omit_if_default(self.center, True),
        )
        give_results(emitter, code, _frames_first(x.rank + 1))


@dataclass(frozen=True)
class InverseStft(Op):
    """Of the parts of a one-sided spectrum, and a window as long as the transform."""

    step: int
    start: int  # of the part of the signal that it gives
    stop: Size | None

    title = "inverse_stft_layer"

    def _stop(self, emitter: Emitter) -> tree.Expression | None:
        return None if self.stop is None else emitter.size(self.stop)

    def to_torch(self, emitter: Emitter) -> None:
        real, imag, window = emitter.inputs
        spectrum = in_torch([emitter.get(real), emitter.get(imag)])
        options = {"window": emitter.get(window), "center": self.start > 0}
        if isinstance(self.stop, int) and self.stop > 0:
            options["length"] = self.stop - self.start
        code = tree.call("torch.istft", spectrum, window.shape[0], self.step, **options)
        emitter.give(code)

    def to_keras(self, emitter: KerasEmitter) -> None:
        real, imag, window = emitter.inputs
        parts = keras_parts(emitter, (real, imag), _frames_first(real.rank))
        ends = {"start": self.start, "stop": self._stop(emitter)}
        code = tree.call("inverse_stft", parts, emitter.get(window), step=self.step, **ends)
        emitter.give(code, role=Role.HELPER)


def _window(window: Value | None, length: int) -> Value:
    if window is None:
        return Value.of(np.ones(length, np.float32))
    if is_complex(window) or window.shape[0] is None:
        raise RefusedError("its window is complex, or of open length")
    return window


@reads_torch("stft")
def stft(
    call: TorchCall,
    x: Value,
    n_fft: int,
    hop_length: Size | None = None,
    win_length: Size | None = None,
    window: Value | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Value:
    if is_complex(x) or align_to_window:
        raise RefusedError("its STFT is of a complex signal, or aligned to its window")
    step, window_length = _lengths(n_fft, hop_length, win_length)
    window, axis, like = _window(window, window_length), x.rank - 1, call.result
    if center and (pad_mode != "reflect" or onesided is False):
        x = padded_in_mode(call, x, pads_along(x, axis, n_fft // 2, n_fft // 2), pad_mode)
        center = False
    rank = x.rank + 1
    part = Value(like.shape[:rank], examples=tuple(shape[:rank] for shape in like.examples))
    if onesided is False:
        frames = framed(call, x, Frames(axis, n_fft, step))
        frames = compute(call, "Mul", frames, _centered(call, window, n_fft), dtype=REAL)
        signal = tensors_of(call, swapped(call, frames, -1, -2))
        parts = call.add_many(Fourier("fft", (axis,)), [*signal], [part, part])
    else:
        parts = call.add_many(Stft(n_fft, step, center), [x, window], [part, part])
    parts = scaled(call, parts, n_fft, -0.5 if normalized else 0)
    return paired(call, *parts) if is_complex(like) else joined(call, parts, rank, stack=True)


def _centered(call: TorchCall, window: Value, n_fft: int) -> Value:
    missing = n_fft - (window.shape[0] or 0)
    return padded(call, window, [(missing // 2, missing - missing // 2)])


def _lengths(n_fft: int, hop_length: Size | None, win_length: Size | None) -> tuple[int, int]:
    if isinstance(hop_length, Value) or isinstance(win_length, Value):
        raise RefusedError("its window depends on an open size")
    return hop_length or n_fft // 4, win_length or n_fft


@reads_torch("istft")
def istft(
    call: TorchCall,
    x: Value,
    n_fft: int,
    hop_length: Size | None = None,
    win_length: Size | None = None,
    window: Value | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Size | None = None,
    return_complex: bool = False,
) -> Value:
    if x.shape[-2] != n_fft // 2 + 1 or return_complex:
        raise RefusedError("its inverse STFT is two-sided")
    step, window_length = _lengths(n_fft, hop_length, win_length)
    window = _centered(call, _window(window, window_length), n_fft)
    parts = scaled(call, tensors_of(call, x), n_fft, 0.5 if normalized else 0)
    start = n_fft // 2 if center else 0
    if length is None:
        return call.add(InverseStft(step, start, -start or None), *parts, window)
    op = InverseStft(step, start, arithmetic(call, "+", length, start))
    frames = x.shape[-1]
    if frames and isinstance(length, int) and start + length <= (frames - 1) * step + n_fft:
        return call.add(op, *parts, window)
    signal = call.add(op, *parts, window, shape=(*x.shape[:-2], None))
    return with_length(call, signal, signal.rank - 1, length)

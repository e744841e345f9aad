"""Fourier transforms.

From Keras they take and give complex tensors, and from PyTorch the two parts of each.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.tree import Expression, axis_numbers, omit_if_default
from ports.graph.core import SIZE, Node, Op, Size, Value
from ports.graph.orders import Order
from ports.ops.complex_parts import REAL, in_torch, paired, tensors_of
from ports.ops.elementwise import CONSTANT_NAMES, Elementwise, compute, converted
from ports.ops.frames import Frames
from ports.ops.indexing import Roll, along
from ports.ops.pad import Pad, padded_in_mode, pads_along
from ports.ops.parameters import Ints, Sizes
from ports.ops.registry import Call, RefusedError, reads, reads_torch, sizes
from ports.ops.sizes import arithmetic, known, lengths_of, product, spread
from ports.ops.torch_call import TorchCall
from ports.ops.windows import give_results

KINDS = ("fft", "ifft", "rfft", "irfft")
SUFFIXES = {1: "", 2: "2"}  # by the count of axes; any other is `n`


def give_in_torch(emitter: Emitter, code: Expression, order: Order | None = None) -> None:
    """The result itself, or its two parts."""
    if len(emitter.outputs) == 1:
        emitter.give(code, order)
    else:
        result = emitter.step(code)
        emitter.give_all([result.attribute("real"), result.attribute("imag")], order)


def keras_parts(emitter: KerasEmitter, parts: Sequence[Value], order: Order) -> Expression:
    """As Keras's transforms take them, which is not as variables."""
    return tree.one_or_tuple([emitter.as_tensor(emitter.get(part, order)) for part in parts])


@dataclass(frozen=True)
class Fourier(Op):
    """Scaled as usual: only the inverse divides by the length."""

    kind: str  # one of KINDS
    axes: tuple[int, ...]
    lengths: tuple[Size, ...] = ()  # of the signal, unless they are those of the input

    def to_torch(self, emitter: Emitter) -> None:
        order, count = emitter.leading_order(emitter.inputs), len(self.axes)
        x = in_torch([emitter.get(value, order) for value in emitter.inputs])
        dims = axis_numbers(order.index(axis) - len(order) for axis in self.axes)
        usual = axis_numbers(range(-count, 0)) if count in SUFFIXES else ()
        lengths = tuple(map(emitter.size, self.lengths))
        if count == 1:
            options = {"n": omit_if_default(lengths[0] if lengths else None, None)}
            options["dim"] = omit_if_default(dims[0], usual[0])
        else:
            options = {"s": omit_if_default(lengths, ()), "dim": omit_if_default(dims, usual)}
        function = f"torch.fft.{self.kind}{SUFFIXES.get(count, 'n')}"
        give_in_torch(emitter, tree.call(function, x, **options), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        """Keras transforms the last axis, or a complex tensor's last two."""
        held = emitter.leading_order(emitter.inputs)
        order = (*(axis for axis in held if axis not in self.axes), *self.axes)
        x = keras_parts(emitter, emitter.inputs, order)
        name = self.kind + SUFFIXES[len(self.axes)]
        length = omit_if_default(emitter.size(self.lengths[0]) if self.lengths else None, None)
        code = tree.call(name if name == "ifft" else f"ops.{name}", x, fft_length=length)
        give_results(emitter, code, order)


@reads(*(f"tf.{kind.upper()}{rank}" for kind in KINDS for rank in ("", "2D", "3D")))
def transform(call: Call) -> Value:
    name = call.kind.removeprefix("tf.").lower()
    kind, count = (name[:-2], int(name[-2])) if name.endswith("d") else (name, 1)
    x, *settings = call.inputs
    axes, lengths = tuple(range(x.rank - count, x.rank)), sizes(settings[0]) if settings else []
    if kind in ("rfft", "irfft"):
        x = _before_padding(x, axes)
    if kind == "rfft":
        _name_window(x)
    if kind == "rfft" and lengths == list(x.shape[-count:]):
        lengths = []
    return call.add(Fourier(kind, axes, tuple(lengths)), x)


def _name_window(frames: Value) -> None:
    match frames.node:
        case Node(Elementwise("Mul"), [Value(node=Node(Frames())), window]):
            if window.constant is not None and window.name == CONSTANT_NAMES["Mul"]:
                window.name = "window"


def _before_padding(x: Value, axes: tuple[int, ...]) -> Value:
    """TensorFlow pads a signal that is too short in a step of its own, and PyTorch as it goes."""
    if x.node and isinstance(pad := x.node.op, Pad) and pad.is_zeros:
        befores, afters = zip(*pad.pads, strict=True)
        if not any(befores) and not any(afters[: axes[0]]):
            return x.node.inputs[0]
    return x


def _transformed(call: Call, parts: Sequence[Value], op: Fourier) -> list[Value]:
    shape, axis = list(parts[0].shape), op.axes[-1]
    if op.lengths:
        (shape[axis],) = known(op.lengths)
    if op.kind == "rfft" and (length := shape[axis]):
        shape[axis] = length // 2 + 1
    results = [Value(tuple(shape))] * (1 if op.kind == "irfft" else 2)
    return call.add_many(op, list(parts), results)


def _cut(call: Call, x: Value, axis: int, length: Size) -> Value:
    have = x.shape[axis]
    is_within = have is not None and isinstance(length, int) and have <= length
    return x if is_within else along(call, x, axis, slice(length))


def with_length(call: Call, x: Value, axis: int, length: Size) -> Value:
    """Cut, or padded with zeros, at the end of this axis."""
    missing = arithmetic(call, "-", length, lengths_of(call, x)[axis])
    return padded_in_mode(call, x, pads_along(x, axis, 0, missing))


def _complex_transform(
    call: Call, kind: str, parts: Sequence[Value], lengths: dict[int, Size | None]
) -> Sequence[Value]:
    """Along each of these axes, at its length if it has one."""
    for axis, length in lengths.items():
        if length is not None:
            parts = [with_length(call, part, axis, length) for part in parts]
    axes = sorted(lengths)
    while axes:
        parts, axes = _transformed(call, parts, Fourier(kind, tuple(axes[-2:]))), axes[:-2]
    return parts


def scaled(call: Call, parts: Sequence[Value], count: Size, power: float) -> list[Value]:
    """Each part times `count` to this power."""
    if not power:
        return list(parts)
    factor: Value | float
    if isinstance(count, Value):
        factor = compute(call, "Pow", count, power, dtype=REAL)
    else:
        factor = math.pow(count, power)
    return [compute(call, "Mul", part, factor, dtype=REAL) for part in parts]


def _torch_transform(
    call: TorchCall, x: Value, lengths: dict[int, Size | None], norm: str | None
) -> Value:
    """A real signal's transform is halved along the last of the axes."""
    kind = call.kind.removeprefix("torch.fft_").rstrip("2n")
    *others, last = lengths
    earlier = {axis: lengths[axis] for axis in others}
    have = lengths_of(call, x)
    signal = {axis: have[axis] if n is None else n for axis, n in lengths.items()}
    parts: Sequence[Value]
    if kind == "rfft":
        x, length = converted(call, x, REAL), lengths[last]
        if length is None or length == have[last]:
            parts = _transformed(call, [x], Fourier(kind, (last,)))
        else:  # TensorFlow's gradient is wrong where the transform cuts the signal
            parts = _transformed(
                call, [_cut(call, x, last, length)], Fourier(kind, (last,), (length,))
            )
        parts = _complex_transform(call, "fft", parts, earlier)
    elif kind == "irfft":
        parts = _complex_transform(call, "ifft", tensors_of(call, x), earlier)
        if lengths[last] is None:
            signal[last] = arithmetic(call, "*", 2, arithmetic(call, "-", have[last], 1))
        else:
            bins = arithmetic(call, "+", arithmetic(call, "//", signal[last], 2), 1)
            parts = [_cut(call, part, last, bins) for part in parts]
        parts = _transformed(call, parts, Fourier(kind, (last,), (signal[last],)))
    else:
        parts = _complex_transform(call, kind, tensors_of(call, x), lengths)
    power = {"ortho": 0.5, "forward": 1.0}.get(norm or "", 0.0)
    count = product(call, signal.values())
    parts = scaled(call, parts, count, power if kind.startswith("i") else -power)
    return parts[0] if kind == "irfft" else paired(call, *parts)


@reads_torch(*(f"fft_{kind}" for kind in KINDS))
def along_one_axis(
    call: TorchCall, x: Value, n: Size | None = None, dim: int = -1, norm: str | None = None
) -> Value:
    return along_axes(call, x, None if n is None else [n], [dim], norm)


@reads_torch(*(f"fft_{kind}{suffix}" for kind in KINDS for suffix in "2n"))
def along_axes(
    call: TorchCall,
    x: Value,
    s: Sizes | None = None,
    dim: Ints | None = None,
    norm: str | None = None,
) -> Value:
    asked: list[Size] = [] if s is None else spread((s,))
    if any(isinstance(n, Value) and n.dtype != SIZE for n in asked):
        raise RefusedError("the length of its transform is a tensor")
    count = 2 if call.kind.endswith("2") else len(asked) or x.rank
    axes: list[int] = list(range(-count, 0)) if dim is None else spread((dim,))
    pairs = zip(axes, asked or [-1] * len(axes), strict=True)
    return _torch_transform(call, x, {a % x.rank: None if n == -1 else n for a, n in pairs}, norm)


@reads_torch("fft_fftshift", "fft_ifftshift")
def shift(call: TorchCall, x: Value, dim: Ints | None = None) -> Value:
    axes = np.arange(x.rank) if dim is None else np.atleast_1d(dim) % x.rank
    lengths = lengths_of(call, x)
    shifts = [arithmetic(call, "//", lengths[axis], 2) for axis in axes]
    if call.kind == "torch.fft_ifftshift":
        shifts = [arithmetic(call, "-", 0, amount) for amount in shifts]
    return call.add(Roll(tuple(shifts), tuple(axes.tolist())), x)

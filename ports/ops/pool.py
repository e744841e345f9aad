"""Pooling. The global pools are traced through to `reduce`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import Role
from ports.codegen.tree import Expression, Omittable, compact, omit_if_default
from ports.graph.core import Size, Value
from ports.ops.activation import Activation
from ports.ops.elementwise import compute
from ports.ops.pad import absorbing_pad, padded
from ports.ops.parameters import Ints, OneOrMany, Sizes
from ports.ops.pool_indices import AdaptiveMaxPoolWithIndices, MaxPoolWithIndices, with_indices
from ports.ops.reduce import reduced
from ports.ops.registry import Call, RefusedError, is_last, ranks, reads, reads_torch
from ports.ops.sizes import Length, known, lengths_of
from ports.ops.torch_call import TorchCall
from ports.ops.unbatched import batch_is_optional
from ports.ops.windows import ChannelOp, Window, flat_pads, keras_pad, per_axis

KERAS_NAMES = {"max": "Max", "avg": "Average"}
METHODS = {"max": "amax", "avg": "mean"}
UNPADDED = omit_if_default("valid", "valid")


@dataclass(frozen=True)
class Pool(Window):
    reduction: str  # max or avg

    def describe(self) -> str:
        return f"{self.reduction} over {compact(self.size)} with stride {compact(self.strides)}"

    def to_torch(self, emitter: Emitter) -> None:
        order, pads = self.order(emitter.x.rank), self.pads(emitter.x)
        size, strides = compact(self.size), compact(self.strides)
        is_uneven = pads is None or any(a != b for a, b in pads)
        ceil_mode = is_uneven and self._ceil_mode_is_same(emitter.x)
        if self.reduction == "avg" and is_uneven and not ceil_mode:
            x = emitter.get(emitter.x, order)
            if isinstance(self.padding, str):
                emitter.give(tree.call("avg_pool_same", x, size, strides), order)
                return
            function, amounts = f"F.avg_pool{len(self.size)}d", flat_pads(self.padding)
            sums, counts = (
                tree.call(function, tree.call("F.pad", y, amounts), size, strides)
                for y in (x, tree.call("torch.ones_like", x))
            )
            emitter.give(sums / counts, order)
            return
        if ceil_mode:
            x, padding = emitter.get(emitter.x, order), tuple(before for before, _ in pads or ())
        else:
            x, padding = self.padded(emitter, -math.inf)
        code = tree.call(
            f"F.{self.reduction}_pool{len(self.size)}d",
            x,
            size,
            stride=omit_if_default(strides, size),
            padding=omit_if_default(compact(padding), 0),
            ceil_mode=omit_if_default(ceil_mode, False),
            count_include_pad=omit_if_default(self.reduction == "max" or not any(padding), True),
        )
        emitter.give(code, order)

    def _ceil_mode_is_same(self, x: Value) -> bool:
        """Whether a last window that overhangs does what 'same' does with its odd cell."""
        pads = self.pads(x)
        if self.padding != "same" or pads is None:
            return False
        sides = zip(self.spatial(x), self.size, self.strides, pads, strict=True)
        for length, size, stride, (before, _) in sides:
            if length is None or length < size:
                return False
            windows = math.ceil((length + 2 * before - size) / stride) + 1
            if windows != math.ceil(length / stride):
                return False
        return True

    def to_keras(self, emitter: KerasEmitter) -> None:
        """Padding never counts: it does not win a maximum, and is no part of an average."""
        order, size = self.keras_order(emitter.x.rank), compact(self.size)
        kind = f"layers.{KERAS_NAMES[self.reduction]}Pooling{len(self.size)}D"

        def pool(x: Expression, padding: Omittable = UNPADDED) -> Expression:
            strides = omit_if_default(compact(self.strides), size)
            return emitter.layer(kind, x, {"pool_size": size}, strides=strides, padding=padding)

        before = emitter.x.node and emitter.x.node.op
        harmless = self.reduction == "avg" or before in (Activation("relu"), Activation("relu6"))
        y = pool(*self.keras_padded(emitter, 0.0 if harmless else -math.inf))
        if self.reduction == "avg" and not self.keras_padding(emitter):
            ones = emitter.step(tree.call("ops.ones_like", emitter.get(emitter.x, order)[..., :1]))
            y /= pool(keras_pad(emitter, ones, self.pads(emitter.x) or (), 0))
        emitter.give(y, order)


@dataclass(frozen=True)
class AdaptivePool(ChannelOp):
    reduction: str
    size: tuple[Size, ...]

    def describe(self) -> str:
        return f"{self.reduction} to {compact(self.size)}"

    def to_torch(self, emitter: Emitter) -> None:
        order = self.order(emitter.x.rank)
        function = f"F.adaptive_{self.reduction}_pool{len(self.size)}d"
        size = compact(tuple(map(emitter.size, self.size)))
        emitter.give(tree.call(function, emitter.get(emitter.x, order), size), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        order = self.keras_order(emitter.x.rank)
        if not _shrinks(emitter.x, self.size):  # a maximum is another op then
            x, size = emitter.get(emitter.x, order), tuple(map(emitter.size, self.size))
            emitter.give(tree.call("adaptive_avg_pool", x, size), order, role=Role.HELPER)
            return
        kind = f"layers.Adaptive{KERAS_NAMES[self.reduction]}Pooling{len(self.size)}D"
        emitter.give(
            emitter.layer(kind, emitter.get(emitter.x, order), {"output_size": compact(self.size)}),
            order,
        )


def _shrinks(x: Value, size: Sequence[Size]) -> bool:
    """Whether Keras's adaptive layers can pool it: from a fixed size, to one that is no larger."""
    sides = zip(x.shape[2:], size, strict=True)
    return all(old and isinstance(new, int) and new <= old for old, new in sides)


def _reduction(call: Call) -> str:
    return "max" if "max" in call.kind.lower() else "avg"


@reads(*ranks("MaxPooling{}D", "AveragePooling{}D"))
def pool(
    call: Call, *, pool_size: Ints, strides: Ints | None, padding: str, data_format: str
) -> Value:
    rank = call.x.rank - 2
    window = per_axis(pool_size, rank), per_axis(strides or pool_size, rank), (1,) * rank, padding
    return call.add(Pool(is_last(data_format), *window, _reduction(call)), call.x)


@reads(*ranks("AdaptiveMaxPooling{}D", "AdaptiveAveragePooling{}D"))
def adaptive_pool(call: Call, *, output_size: Ints, data_format: str) -> Value:
    size = per_axis(output_size, call.x.rank - 2)
    return call.add(AdaptivePool(is_last(data_format), _reduction(call), size), call.x)


@reads("tf.MaxPool", "tf.AvgPool", "tf.MaxPool3D", "tf.AvgPool3D", ignored=("explicit_paddings",))
def functional_pool(
    call: Call, *, ksize: list[int], strides: list[int], padding: str, data_format: str
) -> Value:
    channels = -1 if is_last(data_format) else 1
    if padding == "EXPLICIT" or {ksize[0], ksize[channels], strides[0], strides[channels]} != {1}:
        raise RefusedError("it pools across the batch or the channels, or with explicit padding")
    spatial = slice(1, -1) if is_last(data_format) else slice(2, None)
    size, steps = ksize[spatial], strides[spatial]
    return pool(
        call, pool_size=size, strides=steps, padding=padding.lower(), data_format=data_format
    )


def _is_whole(size: Size, x: Value, axis: int) -> bool:
    """Whether a window's size is the length of this axis, as in `F.avg_pool2d(x, x.size(2))`."""
    node = getattr(size, "node", None)
    if not (node and isinstance(node.op, Length) and node.inputs[0].examples):
        return size == x.shape[axis]
    return [s[node.op.axis] for s in node.inputs[0].examples] == [s[axis] for s in x.examples]


def _torch_pool(
    call: TorchCall,
    x: Value,
    size: Any,
    stride: Any,
    padding: Ints,
    ceil_mode: bool,
    counted: bool = False,
    divisor: int | None = None,
) -> Value:
    """`counted` padding is zeros that an average includes. What `ceil_mode` adds never is."""
    rank = x.rank - 2
    size, strides, amounts = (per_axis(item, rank) for item in (size, stride or size, padding))
    if any(isinstance(item, Value) for item in (*size, *strides)):
        is_whole = all(_is_whole(k, x, a) for a, k in enumerate(size, 2))
        if is_whole and call.result.shape[2:] == (1,) * rank and not divisor:
            return reduced(call, METHODS[_reduction(call)], x, range(x.rank - rank, x.rank), True)
        raise RefusedError("its window depends on an open size")
    # A last window may overhang, but must start inside the input.
    pads = [
        (p, min(p + s - 1, k - 1) if ceil_mode else p)
        for k, s, p in zip(size, strides, amounts, strict=True)
    ]
    if not call.graph.has_open_axes:  # only as much as the windows reach
        sides = zip(pads, x.shape[2:], call.result.shape[2:], size, strides, strict=True)
        pads = [
            (p, max((m - 1) * s + k - n - p, p) if m and n else q) for (p, q), n, m, k, s in sides
        ]
    if divisor:  # of the window's sum, to which no padding adds
        x = padded(call, x, [(0, 0), (0, 0), *pads])
        op = Pool(False, size, strides, (1,) * rank, ((0, 0),) * rank, "avg")
        return compute(call, "Mul", call.add(op, x), math.prod(size) / divisor)
    if counted:
        x = padded(call, x, [(0, 0), (0, 0), *((p, p) for p in amounts)])
        pads = [(0, after - before) for before, after in pads]
    op = Pool(False, size, strides, (1,) * rank, tuple(pads), _reduction(call))
    return call.add(*absorbing_pad(op, x, -math.inf, uneven=True))


@reads_torch(*ranks("max_pool{}d", "max_pool{}d_with_indices"))
@batch_is_optional
def max_pool(
    call: TorchCall,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value | list[Value]:
    if len(call.results) == 1 and max(per_axis(dilation, 1)) == 1:
        return _torch_pool(call, x, kernel_size, stride, padding, ceil_mode)
    given: tuple[Any, ...] = kernel_size, stride or kernel_size, padding, dilation
    size, strides, amounts, gaps = (per_axis(item, x.rank - 2) for item in given)
    op = MaxPoolWithIndices(False, size, strides, amounts, gaps, ceil_mode)
    if any(isinstance(part, Value) for part in op.parts()):
        raise RefusedError("its window depends on an open size")
    return with_indices(call, op, x)


@reads_torch(*ranks("avg_pool{}d"))
@batch_is_optional
def avg_pool(
    call: TorchCall,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    return _torch_pool(
        call, x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


@reads_torch(*ranks("lp_pool{}d"))
@batch_is_optional
def lp_pool(
    call: TorchCall,
    x: Value,
    norm_type: float,
    kernel_size: Ints,
    stride: Ints | None = None,
    ceil_mode: bool = False,
) -> Value:
    """Read whole, since PyTorch's steps keep the gradient finite at zero only in PyTorch."""
    if not 0 < norm_type < math.inf:
        raise RefusedError(f"its norm_type is {norm_type}")
    means = _torch_pool(call, compute(call, "Pow", x, norm_type), kernel_size, stride, 0, ceil_mode)
    sums = compute(call, "Mul", means, math.prod(per_axis(kernel_size, x.rank - 2)))
    is_zero = compute(call, "Equal", sums, 0)
    roots = compute(call, "Pow", compute(call, "SelectV2", is_zero, 1, sums), 1 / norm_type)
    return compute(call, "SelectV2", is_zero, 0, roots)


@reads_torch(
    *ranks("adaptive_avg_pool{}d", "adaptive_max_pool{}d", "adaptive_max_pool{}d_with_indices")
)
@batch_is_optional
def torch_adaptive_pool(
    call: TorchCall, x: Value, output_size: OneOrMany[Size | None], return_indices: bool = False
) -> Value | list[Value]:
    reduction, asked = _reduction(call), per_axis(output_size, x.rank - 2)
    pairs = zip(asked, lengths_of(call, x)[2:], strict=True)
    size = tuple(old if new is None else new for new, old in pairs)
    if len(call.results) > 1:
        return with_indices(call, AdaptiveMaxPoolWithIndices(False, size), x)
    if all(new in (1, None) for new in asked):
        axes = [axis for axis, new in enumerate(asked, start=2) if new]
        return reduced(call, METHODS[reduction], x, axes, True) if axes else x
    if _shrinks(x, size):
        windows = [
            divmod(old or 0, new or 1) for old, new in zip(x.shape[2:], known(size), strict=True)
        ]
        steps = tuple(step for step, _ in windows)
        if not any(rest for _, rest in windows):
            return x if max(steps) == 1 else _torch_pool(call, x, steps, steps, 0, False)
    elif reduction == "max":
        return with_indices(call, AdaptiveMaxPoolWithIndices(False, size), x)
    return call.add(AdaptivePool(False, reduction, size), x)

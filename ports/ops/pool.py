"""Pooling. The global pools are traced through to `reduce`."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.tree import Expression, Omittable, compact, omit_if_default
from ports.graph.core import Size, Value
from ports.ops.activation import Activation
from ports.ops.indexing import along, with_new_axis
from ports.ops.pad import absorbing_pad, padded
from ports.ops.parameters import Ints, OneOrMany, Sizes
from ports.ops.reduce import reduced
from ports.ops.registry import Call, RefusedError, is_last, ranks, reads, reads_torch
from ports.ops.resize import torch_resample
from ports.ops.sizes import Length
from ports.ops.torch_call import TorchCall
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
    size: tuple[int, ...]

    def describe(self) -> str:
        return f"{self.reduction} to {compact(self.size)}"

    def to_torch(self, emitter: Emitter) -> None:
        order = self.order(emitter.x.rank)
        function = f"F.adaptive_{self.reduction}_pool{len(self.size)}d"
        emitter.give(tree.call(function, emitter.get(emitter.x, order), compact(self.size)), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        order = self.keras_order(emitter.x.rank)
        kind = f"layers.Adaptive{KERAS_NAMES[self.reduction]}Pooling{len(self.size)}D"
        emitter.give(
            emitter.layer(kind, emitter.get(emitter.x, order), {"output_size": compact(self.size)}),
            order,
        )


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
) -> Value:
    """`counted` padding is zeros that an average includes. What `ceil_mode` adds never is."""
    rank = int(call.kind[-2])
    size, strides, amounts = (per_axis(item, rank) for item in (size, stride or size, padding))
    if any(isinstance(item, Value) for item in (*size, *strides)):
        if call.result.shape[2:] == (1,) * rank and all(
            _is_whole(k, x, a) for a, k in enumerate(size, 2)
        ):
            return reduced(call, METHODS[_reduction(call)], x, range(x.rank - rank, x.rank), True)
        raise RefusedError("its window depends on an open size")
    if x.rank == rank + 1:
        inner = dataclasses.replace(call, results=[Value((1, *call.result.shape))])
        y = _torch_pool(
            inner, with_new_axis(call, x, 0), size, strides, amounts, ceil_mode, counted
        )
        return along(call, y, 0, 0)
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
    if counted:
        x = padded(call, x, [(0, 0), (0, 0), *((p, p) for p in amounts)])
        pads = [(0, after - before) for before, after in pads]
    op = Pool(False, size, strides, (1,) * rank, tuple(pads), _reduction(call))
    return call.add(*absorbing_pad(op, x, -math.inf, uneven=True))


@reads_torch(*ranks("max_pool{}d"))
def max_pool(
    call: TorchCall,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Value:
    if return_indices or max(per_axis(dilation, 1)) > 1:
        raise RefusedError("Keras's max pool has no dilation, and gives no indices")
    return _torch_pool(call, x, kernel_size, stride, padding, ceil_mode)


@reads_torch(*ranks("avg_pool{}d"))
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
    if divisor_override:
        raise RefusedError("its average pool has a divisor_override")
    return _torch_pool(call, x, kernel_size, stride, padding, ceil_mode, count_include_pad)


@reads_torch(*ranks("adaptive_avg_pool{}d", "adaptive_max_pool{}d"))
def torch_adaptive_pool(
    call: TorchCall, x: Value, output_size: OneOrMany[Size | None], return_indices: bool = False
) -> Value:
    rank, reduction = int(call.kind[-2]), _reduction(call)
    sides = list(zip(x.shape[-rank:], call.result.shape[-rank:], strict=True))
    asked = per_axis(output_size, rank)
    if all(size in (1, None) for size in asked):
        axes = [x.rank - rank + axis for axis, size in enumerate(asked) if size]
        return reduced(call, METHODS[reduction], x, axes, True) if axes else x
    if not all(n and m for n, m in sides):
        raise RefusedError(
            "Keras pools adaptively only at fixed sizes; fix them with --input-shape"
        )
    size = tuple((n or 0) // (m or 1) for n, m in sides)
    if all((n or 0) % (m or 1) == 0 for n, m in sides):
        return x if max(size) == 1 else _torch_pool(call, x, size, size, 0, False)
    if reduction == "avg" and not all(size):  # it enlarges, which Keras's layer does not
        return torch_resample(call, x, rank)
    return call.add(AdaptivePool(False, reduction, tuple(m or 0 for _, m in sides)), x)

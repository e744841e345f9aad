"""Max pools that tell where each maximum was, and unpooling by those indices.

An index counts the places of one channel of one image, row by row, as PyTorch's does.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.program import Role
from ports.codegen.tree import compact, omit_if_default
from ports.graph.core import Size, Value
from ports.ops.elementwise import compute
from ports.ops.indexing import ALL, indexed, with_new_axis
from ports.ops.parameters import Ints, Sizes
from ports.ops.registry import Call, RefusedError, ranks, reads, reads_torch
from ports.ops.sizes import Create, arithmetic, lengths_of, product
from ports.ops.torch_call import TorchCall
from ports.ops.unbatched import batch_is_optional
from ports.ops.windows import ChannelOp, Window, give_results, per_axis


@dataclass(frozen=True)
class MaxPoolWithIndices(ChannelOp):
    size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool

    def to_torch(self, emitter: Emitter) -> None:
        order = self.order(emitter.x.rank)
        code = tree.call(
            f"F.max_pool{len(self.size)}d",
            emitter.get(emitter.x, order),
            compact(self.size),
            stride=omit_if_default(compact(self.strides), compact(self.size)),
            padding=omit_if_default(compact(self.padding), 0),
            dilation=omit_if_default(compact(self.dilation), 1),
            ceil_mode=omit_if_default(self.ceil_mode, False),
            return_indices=True,
        )
        give_results(emitter, code, order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        order = self.keras_order(emitter.x.rank)
        code = tree.call(
            "max_pool_with_indices",
            emitter.get(emitter.x, order),
            self.size,
            stride=self.strides,
            padding=self.padding,
            dilation=self.dilation,
            ceil_mode=omit_if_default(self.ceil_mode, False),
        )
        give_results(emitter, code, order)


@dataclass(frozen=True)
class AdaptiveMaxPoolWithIndices(ChannelOp):
    size: tuple[Size, ...]

    def to_torch(self, emitter: Emitter) -> None:
        x, size = emitter.get(emitter.x), tuple(map(emitter.size, self.size))
        function = f"F.adaptive_max_pool{len(size)}d"
        give_results(emitter, tree.call(function, x, size, return_indices=True))

    def to_keras(self, emitter: KerasEmitter) -> None:
        order = self.keras_order(emitter.x.rank)
        x, size = emitter.get(emitter.x, order), tuple(map(emitter.size, self.size))
        give_results(emitter, tree.call("adaptive_max_pool_with_indices", x, size), order)


@dataclass(frozen=True)
class MaxUnpool(ChannelOp):
    size: tuple[Size, ...]  # of the result

    def to_torch(self, emitter: Emitter) -> None:
        """`F.max_unpool2d` would check the size against a window, which does not matter."""
        (x, indices), size = map(emitter.get, emitter.inputs), [*map(emitter.size, self.size)]
        shape = x.attribute("shape")
        zeros = x.method("new_zeros", shape[0], shape[1], *size).method("flatten", 2)
        flat = zeros.method("scatter", 2, indices.method("flatten", 2), x.method("flatten", 2))
        emitter.give(flat.method("unflatten", 2, tuple(size)))

    def to_keras(self, emitter: KerasEmitter) -> None:
        order, size = self.keras_order(emitter.x.rank), tuple(map(emitter.size, self.size))
        x, indices = (emitter.get(value, order) for value in emitter.inputs)
        emitter.give(tree.call("max_unpool", x, indices, size), order, role=Role.HELPER)


def with_indices(call: Call, op: ChannelOp, x: Value) -> list[Value]:
    """The maxima and their indices, or as many of the two as the call gives."""
    like = call.result
    indices = Value(like.shape, "int64", examples=like.examples)
    return call.add_many(op, [x], [like, indices])[: len(call.results)]


@reads("tf.MaxPoolWithArgmax")
def max_pool_with_argmax(
    call: Call, *, ksize: list[int], strides: list[int], padding: str, include_batch_in_index: bool
) -> list[Value]:
    """TensorFlow's indices also count the channels, and perhaps the batch."""
    x, size, steps = call.x, tuple(ksize[1:3]), tuple(strides[1:3])
    channels, is_same = x.shape[-1], padding == "SAME"
    pads = Window(True, size, steps, (1, 1), padding.lower()).pads(x)
    if is_same and size == steps == (2, 2):
        pads = (0, 1), (0, 1)
    if pads is None or not channels or {ksize[0], ksize[3], strides[0], strides[3]} != {1}:
        raise RefusedError("its padding depends on an open size, or it pools across the channels")
    ceil_mode = any(before != after for before, after in pads)
    if ceil_mode and any(step == 1 or step > k for step, k in zip(steps, size, strict=True)):
        raise RefusedError("its padding is uneven")
    before = tuple(amount for amount, _ in pads)
    y, places = with_indices(
        call, MaxPoolWithIndices(True, size, steps, before, (1, 1), ceil_mode), x
    )
    if include_batch_in_index:
        batch, *sides, _ = lengths_of(call, x)
        rows = call.add(Create("arange", (batch,)), x, shape=x.shape[:1], dtype="int64")
        rows = indexed(call, rows, [ALL, None, None, None])
        offsets = compute(call, "Mul", rows, product(call, sides), dtype="int64")
        places = compute(call, "AddV2", places, offsets, dtype="int64")
    places = compute(call, "Mul", places, channels, dtype="int64")
    return [y, compute(call, "AddV2", places, np.arange(channels), dtype="int64")]


@reads_torch(*ranks("max_unpool{}d"))
@batch_is_optional
def max_unpool(
    call: TorchCall,
    x: Value,
    indices: Value,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Ints = 0,
    output_size: Sequence[Size] | None = None,
) -> Value:
    rank = x.rank - 2
    if output_size is None:
        settings = (per_axis(item, rank) for item in (kernel_size, stride or kernel_size, padding))
        output_size = []
        for length, size, step, pad in zip(lengths_of(call, x)[2:], *settings, strict=True):
            reach = arithmetic(call, "*", arithmetic(call, "-", length, 1), step)
            output_size.append(arithmetic(call, "+", reach, arithmetic(call, "-", size, 2 * pad)))
    if indices.rank < x.rank:
        indices = with_new_axis(call, indices, 0)
    return call.add(MaxUnpool(False, tuple(output_size[-rank:])), x, indices)

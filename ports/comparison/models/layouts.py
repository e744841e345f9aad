"""Where a graph's tensors have their channels, and in which order flattened images have theirs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ports.comparison.models.anchors import MAJOR
from ports.graph.core import Node, Value
from ports.graph.orders import Order, source_order
from ports.ops.dense import Dense, Einsum, Embedding, Flatten, MatMul
from ports.ops.recurrent import Recurrent
from ports.ops.shape import Join, Reshape, Transpose
from ports.ops.windows import ChannelOp

Consumers = dict[Value, list[Node]]


@dataclass
class Layouts:
    """Relates the values of one graph to the channels-last layout, which both models share."""

    inputs: dict[Value, Order]  # for each input, its axes with the channels last
    consumers: Consumers

    def order(self, value: Value) -> Order:
        """Its axes with the channels last, going by the nearest earlier layer that has channels."""
        rank = value.rank
        axes_here = source_order(rank)  # where each of its axes is in the value reached so far
        is_product = False
        while True:
            node = value.node
            if value in self.inputs:
                order = self.inputs[value]
                break
            if node and isinstance(node.op, ChannelOp):
                order = node.op.keras_order(rank)
                break
            operand = self._main_operand(node, rank) if node else None
            if node is None or operand is None or isinstance(node.op, Reshape):
                if is_product:  # as attention's heads are, whose axes are no image's
                    return source_order(rank)
                order = source_order(rank)
                break
            is_product |= isinstance(node.op, MatMul | Einsum)
            if isinstance(node.op, Transpose):
                axes_here = tuple(node.op.axes[axis] for axis in axes_here)
            value = operand
        return tuple(axes_here.index(axis) for axis in order)

    def _main_operand(self, node: Node, rank: int) -> Value | None:
        """Of its operands of this rank that are no constants, the one that is least broadcast."""
        operands = [value for value in node.inputs if value.node]
        operands += [value for value in node.inputs if value in self.inputs]
        same_rank = [value for value in operands if value.rank == rank]
        return max(same_rank, key=lambda value: len(squeezed(value.shape)), default=None)

    def feature_order(self, value: Value) -> np.ndarray:
        """For each index along its last axis, the index it would have with images channels last.

        That is 0, 1, 2, ... unless the axis is a flattened image, or is about to become an image.
        """
        size = value.shape[-1] or 0
        while node := value.node:
            op = node.op
            if isinstance(op, Dense):
                return self._order_before_unflattening(value)
            if isinstance(op, Embedding | Recurrent | ChannelOp):
                break
            if isinstance(op, Join) and op.axis == value.rank - 1 and not op.stack:
                return self._order_after_concatenating(node.inputs)
            if isinstance(op, Flatten | Reshape) and node.inputs[0].shape[-1] != size:
                return self._order_after_flattening(node.inputs[0], size)
            operands = [x for x in node.inputs if x.shape[-1:] == (size,) and x.constant is None]
            if not operands:
                break
            value = max(operands, key=lambda operand: operand.rank)
        return np.arange(size)

    def _order_after_concatenating(self, parts: Sequence[Value]) -> np.ndarray:
        orders, offset = [], 0
        for part in parts:
            order = self.feature_order(part)
            orders.append(order + offset)
            offset += len(order)
        return np.concatenate(orders)

    def _order_after_flattening(self, image: Value, size: int) -> np.ndarray:
        for first_axis in reversed(range(1, image.rank)):
            if _count(image.shape[first_axis:]) == size:
                flattened = [axis for axis in self.order(image) if axis >= first_axis]
                return _flat_indices(image, flattened)
        return np.arange(size)

    def _order_before_unflattening(self, features: Value) -> np.ndarray:
        """For a dense layer's result, which a decoder reshapes into an image."""
        size = features.shape[-1] or 0
        image = self._image_made_from(features)
        if image is None or _count(image.shape[1:]) != size:
            return np.arange(size)
        value = image
        while users := self.consumers.get(value):
            op, value = users[0].op, users[0].outputs[0]
            if isinstance(op, ChannelOp):
                return _flat_indices(image, op.keras_order(image.rank)[1:])
            if isinstance(op, Dense | Transpose) or value.rank != image.rank:
                break
        return np.arange(size)

    def _image_made_from(self, value: Value) -> Value | None:
        while value.rank == 2 and (users := self.consumers.get(value)):
            op, value = users[0].op, users[0].outputs[0]
            if isinstance(op, Dense):
                break
            if isinstance(op, Reshape) and value.rank > 2:
                return value
        return None


def first_channel_op(value: Value, consumers: Consumers) -> ChannelOp | None:
    """The convolution, pool or the like that shows where a model's input has its channels."""
    while True:
        users = [node for node in consumers.get(value, ()) if node.outputs[0].rank == value.rank]
        if not users:
            return None
        op = users[0].op
        if isinstance(op, ChannelOp):
            return op
        if isinstance(op, MAJOR | Transpose):
            return None
        value = users[0].outputs[0]


def squeezed(shape: Sequence[int | None]) -> list[int | None]:
    """A shape without its axes of length one."""
    return [size for size in shape if size != 1]


def _count(sizes: Sequence[int | None]) -> int:
    """The number of elements, or zero if an axis is open."""
    return math.prod(size or 0 for size in sizes)


def _flat_indices(image: Value, axes: Sequence[int]) -> np.ndarray:
    """For each element of the flattened image, its index if the axes came in this order."""
    sizes = [image.shape[axis] or 0 for axis in axes]
    indices = np.arange(math.prod(sizes)).reshape(sizes)
    return indices.transpose(np.argsort(axes)).reshape(-1)

"""How one model's tensors and weights lie in the other: their axes, and flattened features."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ports import tolerances
from ports.comparison.models.anchors import Anchor, weights_of
from ports.errors import ModelError
from ports.graph.core import Node, Value, Weight
from ports.graph.orders import Order, source_order
from ports.ops.activation import PReLU
from ports.ops.conv import Conv
from ports.ops.dense import Dense, Embedding, Flatten
from ports.ops.norm import LayerNorm, Norm
from ports.ops.recurrent import Recurrent
from ports.ops.shape import Join, Reshape, Transpose
from ports.ops.windows import ChannelOp


@dataclass
class Layouts:
    """One model's arrays, and the order in which its inputs' axes are the Keras model's."""

    inputs: dict[Value, Order]
    consumers: dict[Value, list[Node]]

    def order(self, value: Value) -> Order:
        """Its axes with the channels last, as the nearest layer before it that cares has them."""
        moves = source_order(value.rank)
        while value not in self.inputs:
            node = value.node
            if node and isinstance(node.op, ChannelOp):
                return tuple(map(moves.index, node.op.keras_order(value.rank)))
            earlier = [v for v in node.inputs if v.rank == value.rank and v.node] if node else []
            earlier += (
                [v for v in node.inputs if v in self.inputs and v.rank == value.rank]
                if node
                else []
            )
            if not (node and earlier) or isinstance(node.op, Reshape):
                return tuple(map(moves.index, source_order(value.rank)))
            if isinstance(node.op, Transpose):
                moves = tuple(node.op.axes[axis] for axis in moves)
            value = max(earlier, key=lambda v: sum(size != 1 for size in v.shape))
        return tuple(map(moves.index, self.inputs[value]))

    def features(self, value: Value) -> np.ndarray:
        """For each place along its last axis, where that would be if images were channels last."""
        size = value.shape[-1] or 0
        while (node := value.node) and not isinstance(
            node.op, Dense | Embedding | Recurrent | ChannelOp
        ):
            if isinstance(node.op, Join) and node.op.axis == value.rank - 1 and not node.op.stack:
                parts = [self.features(part) for part in node.inputs]
                starts = itertools.accumulate(map(len, parts), initial=0)
                return np.concatenate(
                    [part + start for part, start in zip(parts, starts, strict=False)]
                )
            if isinstance(node.op, Flatten | Reshape) and node.inputs[0].shape[-1] != size:
                return self._merged(node.inputs[0], size)
            same = [v for v in node.inputs if v.shape[-1:] == (size,) and v.constant is None]
            if not same:
                break
            value = max(same, key=lambda v: v.rank)
        return self._unflattened(value) if node and isinstance(node.op, Dense) else np.arange(size)

    def _unflattened(self, value: Value) -> np.ndarray:
        """The same for a dense layer's result that is made into an image, as in a decoder."""
        size, image = value.shape[-1] or 0, None
        while value.rank == 2 and not image and (users := self.consumers.get(value)):
            if isinstance(users[0].op, Dense) or users[0].outputs[0].rank < 2:
                break
            value = users[0].outputs[0]
            image = value if isinstance(users[0].op, Reshape) and value.rank > 2 else None
        while (
            image
            and math.prod(n or 0 for n in image.shape[1:]) == size
            and (users := self.consumers.get(value))
        ):
            if isinstance(op := users[0].op, ChannelOp):
                return _places(image, op.keras_order(image.rank)[1:])
            if isinstance(op, Dense | Transpose) or users[0].outputs[0].rank != image.rank:
                break
            value = users[0].outputs[0]
        return np.arange(size)

    def _merged(self, x: Value, size: int) -> np.ndarray:
        for start in range(x.rank - 1, 0, -1):
            if math.prod(n or 0 for n in x.shape[start:]) == size:
                return _places(x, [axis for axis in self.order(x) if axis >= start])
        return np.arange(size)


def _places(x: Value, axes: Any) -> np.ndarray:
    """For `x` flattened as it is, where each value would be if these axes were in this order."""
    sizes = [x.shape[axis] or 0 for axis in axes]
    return np.arange(math.prod(sizes)).reshape(sizes).transpose(np.argsort(axes)).reshape(-1)


def _reordering(values: Any, layouts: Any) -> np.ndarray | None:
    """PyTorch's feature i is Keras's `result[i]`."""
    ours, theirs = (layout.features(value) for value, layout in zip(values, layouts, strict=True))
    differ = len(ours) == len(theirs) and not np.array_equal(ours, theirs)
    return np.argsort(ours)[theirs] if differ else None


@dataclass(frozen=True, eq=False)
class Link:
    """Two weights with one role. Either may be missing."""

    role: str
    keras: Weight | None
    torch: Weight | None
    rows: np.ndarray | None = None  # PyTorch's row i is Keras's `rows[i]`
    columns: np.ndarray | None = None

    @property
    def fits(self) -> bool:
        return bool(self.keras and self.torch and self.keras.array.size == self.torch.array.size)

    def _axes(self) -> Order | None:
        """For a weight that is an image, which PyTorch has channels first."""
        assert self.keras and self.torch
        ours, theirs = (np.squeeze(weight.array).shape for weight in (self.keras, self.torch))
        image = self.role in ("value", "scale", "shift") and ours != theirs
        return (
            (len(ours) - 1, *range(len(ours) - 1))
            if image and theirs == (ours[-1], *ours[:-1])
            else None
        )

    def to_torch(self, array: np.ndarray) -> np.ndarray:
        assert self.torch
        array = array if self.columns is None else array[..., self.columns]
        array = array if self.rows is None else array.reshape(len(self.rows), -1)[self.rows]
        return (np.squeeze(array).transpose(axes) if (axes := self._axes()) else array).reshape(
            self.torch.array.shape
        )

    def to_keras(self, array: np.ndarray) -> np.ndarray:
        assert self.keras
        if axes := self._axes():
            array = np.squeeze(array).transpose(np.argsort(axes))
        if self.rows is not None:
            array = array.reshape(len(self.rows), -1)[np.argsort(self.rows)]
        array = array.reshape(self.keras.array.shape)
        return array if self.columns is None else array[..., np.argsort(self.columns)]


class Pair:
    """Two aligned layers."""

    def __init__(self, keras: Anchor, torch: Anchor, layouts: tuple[Layouts, Layouts]) -> None:
        self.keras, self.torch, self.fits = keras.node, torch.node, keras.sizes == torch.sizes
        nodes = self.keras, self.torch
        self.channels = [_channel_axis(n, layout) for n, layout in zip(nodes, layouts, strict=True)]
        self.rows: np.ndarray | None = None
        flat = all(
            n.inputs and axis in (-1, n.inputs[0].rank - 1)
            for n, axis in zip(nodes, self.channels, strict=True)
        )
        if self.fits and flat and not isinstance(self.keras.op, Embedding | ChannelOp):
            self.rows = _reordering([node.inputs[0] for node in nodes], layouts)
        self.columns: np.ndarray | None = None
        if self.fits and all(isinstance(node.op, Dense) for node in nodes):
            self.columns = _reordering([node.outputs[0] for node in nodes], layouts)
        self.keeps_features = isinstance(self.keras.op, Norm | PReLU)
        theirs_by_role = weights_of(self.torch.op)
        self.links = [
            Link(role, weight, theirs_by_role[role], self._rows_of(role, weight), self.columns)
            for role, weight in weights_of(self.keras.op).items()
            if weight or theirs_by_role[role]
        ]

    def _rows_of(self, role: str, weight: Weight | None) -> np.ndarray | None:
        follows = role == "kernel" or (self.keeps_features and weight and weight.array.size > 1)
        return self.rows if follows else None

    @property
    def is_pointwise(self) -> bool:
        """Whether it treats every position alike, so that their order does not matter."""
        return all(
            (
                not isinstance(op, Recurrent | ChannelOp)
                and (not isinstance(op, Norm) or (len(op.axes) == 1 and not hasattr(op, "groups")))
            )
            or (
                isinstance(op, Conv)
                and {*op.size, *op.strides} == {1}
                and op.padding in ("valid", "same", ((0, 0),) * len(op.size))
            )
            for op in (self.keras.op, self.torch.op)
        )


def _channel_axis(node: Any, layouts: Layouts) -> int:
    op = node.op
    if isinstance(op, ChannelOp):
        return -1 if op.channels_last else 1
    if isinstance(op, Norm) and len(op.axes) == 1:
        return op.axes[0]
    if isinstance(op, LayerNorm | PReLU):
        return getattr(op, "axis", None) or layouts.order(node.inputs[0])[-1]
    return -1


@dataclass(frozen=True)
class Arrangement:
    """From Keras's array at a layer to PyTorch's."""

    pair: Pair
    places: Order | None = None  # of the axes other than the channels
    shape: tuple[int, ...] | None = None  # and their sizes, where a reshape is needed

    def apply(self, array: np.ndarray, is_input: bool) -> np.ndarray:
        try:
            return self._apply(array, is_input)
        except (ValueError, IndexError) as error:  # NumPy's, for an axis or a size that it lacks
            raise ModelError(f"a tensor of {array.shape} does not fit the other layer") from error

    def _apply(self, array: np.ndarray, is_input: bool) -> np.ndarray:
        pair, ids = self.pair, is_input and isinstance(self.pair.keras.op, Embedding)
        array = np.moveaxis(array[..., None] if ids else array, pair.channels[0], -1)
        if pair.rows is not None and (is_input or pair.keeps_features):
            array = array[..., pair.rows]
        if pair.columns is not None and not is_input:
            array = array[..., pair.columns]
        if self.places and len(self.places) == array.ndim - 1:
            array = array.transpose(*self.places, -1)
        if self.shape:
            array = array.reshape(*self.shape, -1)
        array = np.moveaxis(array, -1, pair.channels[1])
        return array[..., 0] if ids else array


def arrangements(
    pair: Pair, keras: np.ndarray, torch: np.ndarray, free: bool
) -> Iterator[Arrangement]:
    """The plain one first. If the layer is `free` to, also those that move positions about."""
    if isinstance(pair.keras.op, Embedding):
        keras, torch = keras[..., None], torch[..., None]
    ours, theirs = (
        np.moveaxis(x, axis, -1).shape[:-1]
        for x, axis in zip((keras, torch), pair.channels, strict=True)
    )
    if free and math.prod(ours) == math.prod(theirs):
        orders = list(itertools.permutations(range(len(ours))))[:120]
        long = [n for n in theirs if n != 1]
        fitting = [o for o in orders if [ours[axis] for axis in o if ours[axis] != 1] == long]
        yield from (Arrangement(pair, order, theirs) for order in fitting or orders[:1])
    else:
        yield Arrangement(pair)


def as_output(keras: np.ndarray, torch: np.ndarray) -> np.ndarray:
    """Keras's output as PyTorch's has it: as it is, or channels first, whichever is closer."""
    options = [keras, np.moveaxis(keras, -1, 1)] if keras.ndim > 2 else [keras]
    options = [
        x.reshape(torch.shape) if np.squeeze(x).shape == np.squeeze(torch).shape else x
        for x in options
    ]
    return min(
        options[::-1] if keras.ndim > 3 else options,
        key=lambda x: tolerances.relative_error(torch, x),
    )

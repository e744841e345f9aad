"""Two aligned layers, and how the weights of one become those of the other."""

from dataclasses import dataclass

import numpy as np

from ports.comparison.models.anchors import Anchor
from ports.comparison.models.layouts import Layouts
from ports.comparison.models.sides import Sides
from ports.graph.core import Node, Value, Weight
from ports.graph.orders import Order
from ports.ops.activation import PReLU
from ports.ops.dense import Dense, Embedding
from ports.ops.norm import LayerNorm, Norm
from ports.ops.recurrent import Recurrent
from ports.ops.windows import ChannelOp

# Weights that act element by element, and so can have the shape of an image.
ELEMENTWISE_ROLES = ("value", "scale", "shift")


@dataclass(frozen=True, eq=False)
class WeightPair:
    """The weights that have one role in two aligned layers. Either may be missing."""

    role: str
    keras: Weight | None
    torch: Weight | None
    rows: np.ndarray | None = None  # PyTorch's row i is Keras's row `rows[i]`
    columns: np.ndarray | None = None  # and the same for columns

    @property
    def fits(self) -> bool:
        """Whether both exist, and can hold each other's values."""
        if self.keras is None or self.torch is None:
            return False
        return self.keras.array.size == self.torch.array.size

    def to_torch(self, array: np.ndarray) -> np.ndarray:
        """Rearrange an array that is laid out as the Keras weight, such as its gradient."""
        assert self.torch
        if self.columns is not None:
            array = array[..., self.columns]
        if self.rows is not None:
            array = array.reshape(len(self.rows), -1)[self.rows]
        if axes := self._channels_first_axes():
            array = np.squeeze(array).transpose(axes)
        return array.reshape(self.torch.array.shape)

    def to_keras(self, array: np.ndarray) -> np.ndarray:
        """The inverse of `to_torch`."""
        assert self.keras
        if axes := self._channels_first_axes():
            array = np.squeeze(array).transpose(np.argsort(axes))
        if self.rows is not None:
            array = array.reshape(len(self.rows), -1)[np.argsort(self.rows)]
        array = array.reshape(self.keras.array.shape)
        if self.columns is not None:
            array = array[..., np.argsort(self.columns)]
        return array

    def _channels_first_axes(self) -> Order | None:
        """The transposition, if the weight is an image that PyTorch has channels first."""
        assert self.keras and self.torch
        keras_shape = np.squeeze(self.keras.array).shape
        torch_shape = np.squeeze(self.torch.array).shape
        if self.role not in ELEMENTWISE_ROLES or keras_shape == torch_shape:
            return None
        if torch_shape != (keras_shape[-1], *keras_shape[:-1]):
            return None
        last = len(keras_shape) - 1
        return (last, *range(last))


class LayerPair:
    """A Keras layer and the PyTorch layer that was aligned with it."""

    def __init__(self, anchors: Sides[Anchor], layouts: Sides[Layouts]) -> None:
        self.keras = keras = anchors.keras.node
        self.torch = torch = anchors.torch.node
        self.fits = anchors.keras.sizes == anchors.torch.sizes  # they can swap weights
        self.channel_axes = Sides(
            _channel_axis(keras, layouts.keras), _channel_axis(torch, layouts.torch)
        )
        # Next to a flattened image, PyTorch's feature i is Keras's feature `input_order[i]`.
        self.input_order: np.ndarray | None = None
        self.output_order: np.ndarray | None = None
        if self.fits and self._takes_features():
            self.input_order = _reordering(Sides(keras.inputs[0], torch.inputs[0]), layouts)
        if self.fits and isinstance(keras.op, Dense) and isinstance(torch.op, Dense):
            self.output_order = _reordering(Sides(keras.outputs[0], torch.outputs[0]), layouts)
        self.weights = self._pair_weights()

    @property
    def nodes(self) -> Sides[Node]:
        return Sides(self.keras, self.torch)

    @property
    def names(self) -> Sides[str]:
        return Sides(self.keras.origin.name, self.torch.origin.name)

    @property
    def is_recurrent(self) -> bool:
        return isinstance(self.keras.op, Recurrent)

    @property
    def is_pointwise(self) -> bool:
        """Whether both treat every position alike, so that the positions' order does not matter."""
        return self.keras.op.is_pointwise and self.torch.op.is_pointwise

    @property
    def keeps_features(self) -> bool:
        """Whether each feature of the result comes from the same feature of the input."""
        return isinstance(self.keras.op, Norm | PReLU)

    def _takes_features(self) -> bool:
        """Whether both act along their input's last axis, which may be a flattened image."""
        if isinstance(self.keras.op, Embedding | ChannelOp):
            return False
        return all(
            node.inputs and axis in (-1, node.inputs[0].rank - 1)
            for node, axis in zip(self.nodes, self.channel_axes, strict=True)
        )

    def _pair_weights(self) -> list[WeightPair]:
        torch_weights = self.torch.op.weights_by_role()
        pairs = []
        for role, keras in self.keras.op.weights_by_role().items():
            torch = torch_weights[role]
            if keras is None and torch is None:
                continue
            is_per_feature = self.keeps_features and keras and keras.array.size > 1
            rows = self.input_order if role == "kernel" or is_per_feature else None
            pairs.append(WeightPair(role, keras, torch, rows, self.output_order))
        return pairs


def _reordering(values: Sides[Value], layouts: Sides[Layouts]) -> np.ndarray | None:
    """For each of PyTorch's features, its index in Keras. None where the two have one order."""
    keras = layouts.keras.feature_order(values.keras)
    torch = layouts.torch.feature_order(values.torch)
    if len(keras) != len(torch) or np.array_equal(keras, torch):
        return None
    return np.argsort(keras)[torch]


def _channel_axis(node: Node, layouts: Layouts) -> int:
    """The axis of its input that the layer's weights run along."""
    op = node.op
    if isinstance(op, ChannelOp):
        return -1 if op.channels_last else 1
    if isinstance(op, Norm) and len(op.axes) == 1:
        return op.axes[0]
    if isinstance(op, PReLU) and op.axis:
        return op.axis
    if isinstance(op, LayerNorm | PReLU):
        return layouts.order(node.inputs[0])[-1]
    return -1

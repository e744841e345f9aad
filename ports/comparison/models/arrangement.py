"""Rearranging Keras's tensors at a pair of layers, so that they lie as PyTorch's do."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from ports import tolerances
from ports.comparison.models.layouts import squeezed
from ports.comparison.models.pairs import LayerPair
from ports.comparison.models.sides import Sides
from ports.errors import ModelError
from ports.graph.orders import Order
from ports.ops.dense import Embedding

MAX_PERMUTATIONS = 120  # all those of five axes


@dataclass(frozen=True)
class Arrangement:
    """Moves the channels and reorders the features, and may also move the other axes about."""

    pair: LayerPair
    position_order: Order | None = None  # of the axes other than the channels
    position_shape: tuple[int, ...] | None = None  # their sizes in PyTorch

    @property
    def swaps_batch_and_steps(self) -> bool:
        return self.position_order == (1, 0)

    def of_input(self, array: np.ndarray) -> np.ndarray:
        with _fitting(array):
            if isinstance(self.pair.keras.op, Embedding):  # ids have no channel axis
                return self._rearranged(array[..., None], self.pair.input_order)[..., 0]
            return self._rearranged(array, self.pair.input_order)

    def of_output(self, array: np.ndarray) -> np.ndarray:
        pair = self.pair
        feature_order = pair.input_order if pair.keeps_features else pair.output_order
        with _fitting(array):
            return self._rearranged(array, feature_order)

    def _rearranged(self, array: np.ndarray, feature_order: np.ndarray | None) -> np.ndarray:
        array = np.moveaxis(array, self.pair.channel_axes.keras, -1)
        if feature_order is not None:
            array = array[..., feature_order]
        if self.position_order and len(self.position_order) == array.ndim - 1:
            array = array.transpose(*self.position_order, -1)
        if self.position_shape:
            array = array.reshape(*self.position_shape, -1)
        return np.moveaxis(array, -1, self.pair.channel_axes.torch)


@contextmanager
def _fitting(array: np.ndarray) -> Iterator[None]:
    try:
        yield
    except (ValueError, IndexError) as error:  # NumPy's, for an axis or a size that it lacks
        raise ModelError(f"a tensor of {array.shape} does not fit the other layer") from error


def arrangements(pair: LayerPair, inputs: Sides[np.ndarray]) -> list[Arrangement]:
    """The ways in which Keras's input to the layer may be PyTorch's, the plainest first."""
    keras_shape = _position_shape(pair, inputs.keras, pair.channel_axes.keras)
    torch_shape = _position_shape(pair, inputs.torch, pair.channel_axes.torch)
    may_move_positions = pair.is_pointwise or pair.is_recurrent
    if not may_move_positions or math.prod(keras_shape) != math.prod(torch_shape):
        return [Arrangement(pair)]
    permutations = itertools.permutations(range(len(keras_shape)))
    orders = list(itertools.islice(permutations, MAX_PERMUTATIONS))
    fitting = [
        order
        for order in orders
        if squeezed([keras_shape[axis] for axis in order]) == squeezed(torch_shape)
    ]
    return [Arrangement(pair, order, torch_shape) for order in fitting or orders[:1]]


def _position_shape(pair: LayerPair, array: np.ndarray, channel_axis: int) -> tuple[int, ...]:
    """The shape of a layer's input without its channels."""
    if isinstance(pair.keras.op, Embedding):
        array = array[..., None]
    return np.moveaxis(array, channel_axis, -1).shape[:-1]


def as_torch_output(keras: np.ndarray, torch: np.ndarray) -> np.ndarray:
    """Keras's output as it is, or channels first: whichever is closer to PyTorch's."""
    # In a tie the first wins. PyTorch mostly has images channels first, and sequences not.
    if keras.ndim > 3:
        layouts = [np.moveaxis(keras, -1, 1), keras]
    elif keras.ndim == 3:
        layouts = [keras, np.moveaxis(keras, -1, 1)]
    else:
        layouts = [keras]
    candidates = [
        array.reshape(torch.shape) if squeezed(array.shape) == squeezed(torch.shape) else array
        for array in layouts
    ]
    return min(candidates, key=lambda array: tolerances.relative_error(torch, array))

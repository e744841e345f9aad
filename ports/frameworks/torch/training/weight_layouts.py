"""How Keras sees each tensor of a PyTorch port, for optimizers that take a weight as a whole."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from ports.frameworks import writing
from ports.graph.core import Weight
from ports.graph.optimizers import Optimizer, OptimizerKind
from ports.graph.training import UnportableError


class Layout(NamedTuple):
    shape: tuple[int, ...]  # of a view of the tensor, whose first dim counts Keras's weights
    dims: tuple[int, ...]  # of that view, which are the last two axes of Keras's weight


def unusual_layouts(
    record: Optimizer, weights: list[Weight], port: writing.Port
) -> dict[str, Layout]:
    """By the tensor's name, where `LayerwiseOptimizer` would assume another."""
    found = {}
    for weight in weights:
        location = port.locations[weight][0]
        if location.column is not None:
            raise UnportableError(
                f"{record.kind} takes each weight whole, and the port splits one at {location.name}"
            )
        shape = port.shapes[location.name]
        count = max(math.prod(shape) // weight.array.size, 1)
        usual = Layout((1, *shape), (1, 2) if len(shape) > 1 else ())
        if _takes_matrix(record, weight):
            layouts = _matrix_layouts(weight, count, port)
            if usual not in layouts and layouts:
                found[location.name] = layouts[0]
        elif count > 1 or _would_take_matrix(record, shape):
            found[location.name] = Layout((count, -1), ())
    return found


def _takes_matrix(record: Optimizer, weight: Weight) -> bool:
    if record.kind is OptimizerKind.MUON:
        return weight in record.orthogonalised
    return _would_take_matrix(record, weight.array.shape)


def _would_take_matrix(record: Optimizer, shape: tuple[int, ...]) -> bool:
    if record.kind is OptimizerKind.MUON:
        return len(shape) == 2
    return record.kind is OptimizerKind.ADAFACTOR and len(shape) > 1


def _matrix_layouts(weight: Weight, count: int, port: writing.Port) -> list[Layout]:
    """Each order of the weight's axes in which the tensor holds its values."""
    shape, mapping = weight.array.shape, port.locations[weight][0].mapping
    places = np.arange(weight.array.size).reshape(shape)
    ported = mapping.to_torch(places)
    if len(shape) == ported.ndim == 2:  # the order of rows and of columns does not matter
        return [Layout((count, *ported.shape), (1, 2))]
    layouts = []
    for order in itertools.permutations(range(len(shape))):
        moved = places.transpose(order)
        if np.array_equal(moved, ported.reshape(moved.shape)):
            dims = tuple(1 + dim for dim, axis in enumerate(order) if axis >= len(shape) - 2)
            layouts.append(Layout((count, *moved.shape), dims))
    return layouts

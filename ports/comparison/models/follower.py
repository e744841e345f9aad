"""Calling one model, the follower, on the inputs of another, the leader."""

import itertools
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ports.checking.cases import Cases
from ports.checking.effects import refuse_rare_updates, stateless
from ports.errors import ModelError, PortsError
from ports.framework import Framework
from ports.frameworks.replay import activated
from ports.frameworks.source import Source
from ports.graph.core import Shape, Value
from ports.graph.orders import Order, channels_first, channels_last, source_order
from ports.graph.text import TEXT, is_text
from ports.sources.given import Given
from ports.sources.reading import signature_of

MAX_ATTEMPTS = 64  # at finding layouts and dtypes that the follower accepts

T = TypeVar("T")


@dataclass(frozen=True)
class InputAdapter:
    """How an input of the leader becomes the follower's."""

    order: Order
    dtype: str
    adds_channel: bool = False

    def __call__(self, array: np.ndarray) -> np.ndarray:
        if self.dtype == TEXT:
            return array
        array = array.transpose(self.order).astype(self.dtype, order="C")
        return array[:, None] if self.adds_channel else array

    def shape(self, shape: Shape) -> Shape:
        batch, *sizes = (shape[axis] for axis in self.order)
        return (batch, 1, *sizes) if self.adds_channel else (batch, *sizes)

    def undo_layout(self, array: np.ndarray) -> np.ndarray:
        """For the user's data in the follower's layout. Data of another rank stays as it is."""
        if self.adds_channel and array.ndim > len(self.order):
            array = array[:, 0]
        return array.transpose(np.argsort(self.order)) if array.ndim == len(self.order) else array


class Follower:
    """A model that takes the leader's inputs, and gives its outputs in the leader's order."""

    def __init__(
        self,
        source: Source,
        cases: Cases,
        *,
        title: str,
        are_images: list[bool],
        leader_is_channels_last: bool,
    ) -> None:
        """`cases` are the leader's. For images, the other layout is tried before the same one."""
        self.source = source
        self.leader = cases.source
        arrays = cases[0].arrays
        if len(source.inputs) != len(arrays):
            raise PortsError(
                f"{title} has {len(source.inputs)} input(s), and the other {len(arrays)}."
            )
        # For each of its inputs, the index of that input in the leader.
        self.input_indices = source.input_naming.places_in(self.leader.input_naming)
        self.adapters: list[InputAdapter] = []  # in the leader's order
        candidates = [
            _candidate_adapters(array, is_image, leader_is_channels_last)
            for array, is_image in zip(arrays, are_images, strict=True)
        ]
        self._choose_adapters(candidates, cases, title)
        # For each of the leader's outputs, the index of that output in the follower.
        self.output_indices = self.leader.output_naming.places_in(source.output_naming)
        self._outputs_are_settled = False
        self.unfollowed = ""  # as in `Signature`
        self._read_signature(cases)

    def __call__(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return self.in_leader_order(self.source.run(self.adapt_inputs(arrays)))

    def adapt_inputs(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return [self.adapters[index](arrays[index]) for index in self.input_indices]

    def take_outputs(self, indices: list[int]) -> None:
        """For outputs that were paired by more than their names and positions."""
        self.output_indices, self._outputs_are_settled = indices, True

    def in_leader_order(self, outputs: list[T]) -> list[T]:
        """Outputs stay as they are if the two models have unlike numbers of them."""
        if len(outputs) != len(self.output_indices):
            return outputs
        return [outputs[index] for index in self.output_indices]

    def describe_inputs(self, shapes: list[Shape]) -> None:
        """Tell a PyTorch model, which does not know, that it takes the leader's `shapes`."""
        described = []
        for value, index in zip(self.source.inputs, self.input_indices, strict=True):
            adapter = self.adapters[index]
            described.append(Value(adapter.shape(shapes[index]), adapter.dtype, value.name))
        self.source.inputs = described

    def unlike_output_names(self) -> list[str]:
        """Lines for the report, on outputs that both give by name, but under other names."""
        leader, follower = self.leader.output_naming, self.source.output_naming
        if self._outputs_are_settled or not (leader.keyed and follower.keyed):
            return []
        if Framework.ONNX in (self.leader.framework, self.source.framework):
            return []
        partners = (follower.names[index] for index in self.output_indices)
        return [
            f"the names of the outputs {name} and {partner}, which were paired by position"
            for name, partner in zip(leader.names, partners, strict=False)
            if name != partner
        ]

    def _choose_adapters(
        self, candidates: list[list[InputAdapter]], cases: Cases, title: str
    ) -> None:
        """Take the first combination of the candidates on which the model runs."""
        failures = []
        for adapters in itertools.islice(itertools.product(*candidates), MAX_ATTEMPTS):
            self.adapters = list(adapters)
            arrays = self.adapt_inputs(cases[0].arrays)
            try:
                with self.source.watching(cases.thresholds):
                    self.source.run(arrays)
                return
            except ModelError as error:
                shapes = ", ".join(str(array.shape) for array in arrays)
                failures.append(f"{shapes}: {error}")
        raise PortsError(f"{title} does not run on the other model's inputs, of {failures[0]}")

    def _read_signature(self, cases: Cases) -> None:
        """Refuse state, and add the sizes at which its code acts otherwise to those to try."""
        if self.source.framework is Framework.TORCH:
            self.describe_inputs([value.shape for value in cases.graph.inputs])
        given = Given(None, self.adapt_inputs(cases[1].arrays))
        with activated(None), stateless(self.source, given):  # a replay would hide its draws
            signature = signature_of(self.source, given)
        refuse_rare_updates(signature)
        cases.thresholds.lengths |= signature.thresholds
        self.unfollowed = signature.unfollowed


def unknown_inputs(leader: Source) -> list[Value] | dict[str, Value]:
    """For a PyTorch model: as many as the leader takes, and by name if it takes them so."""
    values = [Value((None,), name=name) for name in leader.input_naming.names]
    return {value.name: value for value in values} if leader.input_naming.keyed else values


def _candidate_adapters(
    array: np.ndarray, is_image: bool, is_channels_last: bool
) -> list[InputAdapter]:
    """The likeliest first."""
    rank = array.ndim
    if is_text(array):
        return [InputAdapter(source_order(rank), TEXT)]
    orders = [source_order(rank)]
    if rank > 2:
        moved = channels_first(rank) if is_channels_last else channels_last(rank)
        orders = [moved, *orders] if is_image else [*orders, moved]
    adapters = [InputAdapter(order, dtype) for dtype in _dtypes_for(array) for order in orders]
    if rank in (2, 3):
        adapters.append(InputAdapter(source_order(rank), "float32", adds_channel=True))
    return adapters


def _dtypes_for(array: np.ndarray) -> list[str]:
    if array.dtype == bool:
        return ["bool", "int64", "float32", "int32"]
    if array.dtype.kind != "f":
        return list(dict.fromkeys(["int64", "float32", "int32", array.dtype.name]))
    if np.array_equal(array, array.round()):  # Keras takes ids as floats too
        return ["float32", "int64", "int32"]
    return ["float32"]

"""The second model, called on the first model's inputs and giving its outputs in that order."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ports.checking.cases import Cases
from ports.checking.effects import stateless
from ports.errors import ModelError, PortsError
from ports.framework import Framework
from ports.frameworks.source import Source
from ports.graph.core import Value
from ports.graph.orders import Order, channels_first, channels_last, source_order
from ports.sources.given import Given
from ports.sources.reading import signature_of

MAX_WAYS = 64


@dataclass(frozen=True)
class Feed:
    """How an input of one model becomes the other's."""

    order: Order
    dtype: str
    adds_channel: bool = False

    def __call__(self, array: np.ndarray) -> np.ndarray:
        array = array.transpose(self.order).astype(self.dtype, order="C")
        return array[:, None] if self.adds_channel else array

    def shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        batch, *sizes = (shape[axis] for axis in self.order)
        return (batch, 1, *sizes) if self.adds_channel else (batch, *sizes)


class Follower:
    def __init__(
        self, source: Source, cases: Cases, images: list[bool], last: bool, title: str
    ) -> None:
        """`images` are the inputs whose channels it likely takes elsewhere; they are now `last`."""
        self.source, self.leader, arrays = source, cases.source, cases[0].arrays
        if len(source.inputs) != len(arrays):
            raise PortsError(
                f"{title} has {len(source.inputs)} input(s), and the other {len(arrays)}."
            )
        self.input_places = source.input_naming.places_in(self.leader.input_naming)
        ways = itertools.product(*map(_feeds_for, arrays, images, itertools.repeat(last)))
        failure, self.unfollowed = "", ""
        for feeds in itertools.islice(ways, MAX_WAYS):
            self.feeds = list(feeds)
            try:
                with source.watching(cases.thresholds):
                    source.run(self.fed(arrays))
                break
            except ModelError as error:
                shapes = ", ".join(str(array.shape) for array in self.fed(arrays))
                failure = failure or f"{shapes}: {error}"
        else:
            raise PortsError(f"{title} does not run on the other model's inputs, of {failure}")
        self.output_places = self.leader.output_naming.places_in(source.output_naming)

    def fed(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return [self.feeds[place](arrays[place]) for place in self.input_places]

    def __call__(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        outputs = self.source.run(self.fed(arrays))
        if len(outputs) != len(self.output_places):
            return outputs
        return [outputs[place] for place in self.output_places]

    def describe_inputs(self, shapes: list[tuple[int | None, ...]]) -> None:
        """Tell a PyTorch model, which does not know, that it takes the leader's `shapes`."""
        places = zip(self.source.inputs, self.input_places, strict=True)
        self.source.inputs = [
            Value(self.feeds[place].shape(shapes[place]), self.feeds[place].dtype, value.name)
            for value, place in places
        ]

    def examine(self, cases: Cases) -> None:
        """Refuse state, and add the sizes at which its code acts otherwise to those to try."""
        if self.source.framework is Framework.TORCH:
            self.describe_inputs([value.shape for value in cases.graph.inputs])
        given = Given(None, self.fed(cases[1].arrays))
        with stateless(self.source, given):
            signature = signature_of(self.source, given)
        cases.thresholds.lengths |= signature.thresholds
        self.unfollowed = signature.unfollowed

    def unlike_names(self) -> list[str]:
        """What is to be said of outputs that both give by name, and under other names."""
        ours, theirs = self.leader.output_naming, self.source.output_naming
        if not (ours.keyed and theirs.keyed) or Framework.ONNX in (
            self.leader.framework,
            self.source.framework,
        ):
            return []
        pairs = zip(ours.names, (theirs.names[place] for place in self.output_places), strict=False)
        return [
            f"the names of the outputs {a} and {b}, which were paired by position"
            for a, b in pairs
            if a != b
        ]


def unknown_inputs(leader: Source) -> list[Value] | dict[str, Value]:
    """For a PyTorch model: as many as the leader takes, and by name if it takes them so."""
    values = [Value((None,), name=name) for name in leader.input_naming.names]
    return {value.name: value for value in values} if leader.input_naming.keyed else values


def _feeds_for(array: np.ndarray, moves_first: bool, last: bool) -> Iterator[Feed]:
    rank = array.ndim
    moves = [(channels_first if last else channels_last)(rank)] if rank > 2 else []
    orders = [*moves, source_order(rank)] if moves_first else [source_order(rank), *moves]
    if array.dtype == bool:
        dtypes = ["bool", "int64", "float32", "int32"]
    elif array.dtype.kind != "f":
        dtypes = ["int64", "float32", "int32", array.dtype.name]
    elif np.array_equal(array, array.round()):  # Keras takes ids as floats too
        dtypes = ["float32", "int64", "int32"]
    else:
        dtypes = ["float32"]
    yield from (Feed(order, dtype) for dtype in dict.fromkeys(dtypes) for order in orders)
    if rank in (2, 3):
        yield Feed(source_order(rank), "float32", adds_channel=True)

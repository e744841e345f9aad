"""The source, made with other values of its hyper-parameters."""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np

from ports import sources
from ports.checking.effects import carry_state, rehearsal_of
from ports.codegen.table import UnlikeError
from ports.conversion.hyperparameters.rules import Operands, watching_rules
from ports.conversion.hyperparameters.trial_values import Numbers
from ports.conversion.reading import Reading, complete, graph_with_state
from ports.errors import ModelError, PortsError
from ports.frameworks.host import unnoticed
from ports.frameworks.source import Generating, Source
from ports.graph.core import Graph, Shape, Unsupported
from ports.graph.text import plain_input
from ports.sources.constructor import Constructor
from ports.sources.given import Given

MAX_GROWTH, SMALL = 3, 256  # an argument grows at most that many times, or to that size


@dataclass
class Variant:
    values: Numbers  # those that differ from the source's
    opened: sources.Opened
    source: Source
    given: Given
    constructor: Constructor
    ranks: list[int]  # of its outputs
    has_state: bool

    @functools.cached_property
    def graph(self) -> Graph:
        """Raises `UnlikeError` where it cannot be read as the source was."""
        try:
            if self.has_state:
                carry_state(self.source, rehearsal_of(self.source), self.given)
            graph = graph_with_state(self.source, self.given)
            if any(isinstance(node.op, Unsupported) for node in graph.all_nodes()):
                raise UnlikeError
            complete(graph, self.source, self.opened, self.constructor)
        except (PortsError, ModelError) as error:
            raise UnlikeError from error
        return graph


@dataclass
class Maker:
    original: Reading
    constructor: Constructor

    @functools.cached_property
    def usual(self) -> Numbers:
        """A rate of zero or a negative axis says what the model is, and not how large."""
        return {
            name: value
            for name, value in self.constructor.arguments.items()
            if (type(value) is int and value >= 0) or (type(value) is float and 0 < value < np.inf)
        }

    @property
    def lengths(self) -> set[int]:
        """Of the inputs' fixed axes."""
        return {size for value in self.original.graph.inputs for size in value.shape if size}

    def variant(self, values: Numbers) -> Variant | None:
        """None unless the source takes these values, and then runs."""
        if any(value > max(MAX_GROWTH * self.usual[name], SMALL) for name, value in values.items()):
            return None
        sizes = {int(self.usual[n]): int(values[n]) for n in values if n in self._input_sizes}
        return self.made(values, sizes)

    def feeds_a_rule(self, variant: Variant) -> bool:
        """Whether its values change what a cap, a cycle or a comparison in the source is given."""
        return bool(self._usual_operands) and self._operands(variant.values) != self._usual_operands

    @functools.cached_property
    def _usual_operands(self) -> Operands:
        return self._operands({})

    def _operands(self, values: Numbers) -> Operands:
        with watching_rules() as found:
            self.variant(values)
        return found

    def is_input_size(self, name: str) -> bool:
        return name in self._input_sizes

    def made(self, values: Numbers, sizes: dict[int, int] | None = None) -> Variant | None:
        """`sizes` are the new lengths of the inputs' fixed axes, by the old."""
        graph, constructor = self.original.graph, self.constructor
        given = self.original.given.resized(graph.inputs, sizes or {})
        try:
            with unnoticed(), constructor.framework.building_quickly():
                opened = sources.Opened(constructor.make(**values))
                opened.is_trained_on = self.original.is_trained_on
                source = sources.source_of(opened, given)
                if isinstance(source, Generating):
                    source.decoding = getattr(self.original.source, "decoding", None)
                pairs = zip(source.inputs, graph.signature.traced_at, strict=True)
                outputs = source.run([_ones(v.shape, traced, v.dtype) for v, traced in pairs])
        except (PortsError, ModelError):
            return None
        own = dataclasses.replace(
            constructor,
            arguments=constructor.arguments | values,
            passed=constructor.passed | values,
            watched=opened.model,
        )
        ranks = [output.ndim for output in outputs]
        return Variant(values, opened, source, given, own, ranks, bool(self.original.source.state))

    @functools.cached_property
    def _input_sizes(self) -> set[str]:
        """The arguments that say how long an input's axis is, as `image_size` does."""
        found = set()
        for name, size in self.usual.items():
            if isinstance(size, int) and size in self.lengths:
                doubled: Numbers = {name: 2 * size}
                if not self.made(doubled) and self.made(doubled, {size: 2 * size}):
                    found.add(name)
        return found


def _ones(shape: Shape, traced: tuple[int, ...], dtype: str) -> np.ndarray:
    """With the open axes as long as they were in the trace."""
    return plain_input(
        [fixed or length for fixed, length in zip(shape, traced, strict=True)], dtype
    )

"""The inputs that a port is checked on, with what the source gives on each."""

import enum
import functools
import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from ports.checking import inputs, layers
from ports.checking.indices import Indices
from ports.checking.sequence_lengths import SequenceLengths
from ports.checking.variations import Variations
from ports.codegen.plan import Plan
from ports.errors import ModelError, PortsError, explained
from ports.frameworks.source import Generating, Source
from ports.frameworks.structures import in_order
from ports.frameworks.thresholds import Thresholds
from ports.graph.core import Origin, Value
from ports.graph.signature import Shapes
from ports.graph.text import as_input
from ports.ops.branch import Branch
from ports.ops.loop import Loop
from ports.sources.given import Given
from ports.sources.sizes import BATCH_SIZES, first_length, refuse_large, shapes_to_try

# A batch's cost is the number of values that its layers give.
BATCH_COST, MAX_ROWS = 1 << 26, 256
COST_OF_AN_INPUT_VALUE = 1 << 10  # for a source whose layers cannot be listened to
TRAINING_ROWS = 5
LONG = 512  # steps


class Kind(enum.Enum):
    ORDINARY = enum.auto()  # checked after every layer too
    GIVEN = enum.auto()  # the user's rows
    REVEALING = enum.auto()  # made up to reveal differences, and maybe outside what a model takes


@dataclass
class Case:
    arrays: list[np.ndarray]
    outputs: list[np.ndarray]
    kind: Kind = Kind.ORDINARY
    # The rows that were made in one way, by words that complete "on inputs ...".
    groups: dict[str, slice] = field(default_factory=dict)
    first_row: int = 0  # among the user's
    probes: list[layers.Probe] = field(default_factory=list)
    cost: int = 0
    noisy_outputs: list[list[np.ndarray]] = field(default_factory=list)  # with other rounding

    @property
    def shapes(self) -> Shapes:
        return [array.shape for array in self.arrays]

    @property
    def inner_shapes(self) -> Shapes:
        return [shape[1:] for shape in self.shapes]


class Cases:
    """The source's answers, found when first asked for. `cases[0]` and `cases[1]` are ordinary."""

    def __init__(self, source: Source, plan: Plan, given: Given) -> None:
        self.source, self.plan, self.graph, self.given = source, plan, plan.graph, given
        self.domains = inputs.domains(self.graph)
        self.sequence_lengths = SequenceLengths(self.graph)
        ops = [node.op for node in self.graph.all_nodes()]
        self.has_branches = any(isinstance(op, Branch) for op in ops)
        # Nothing stops a port in a loop that never ends, so the source must try each input first.
        self.may_not_end = any(isinstance(op, Loop) and op.condition for op in ops)
        self.indices = Indices(self.graph)
        self.indices.narrow(self.domains)
        # Of the source, and of any other model that the caller watches.
        self.thresholds = Thresholds(lengths=set(self.graph.signature.thresholds))
        self._ordinary: list[Case] = []
        self._empty, self._filled = dict[Value, Origin](), set[Value]()

    @functools.cached_property
    def examples(self) -> list[np.ndarray]:
        if not self.given.arrays:
            return []
        return self._typed(in_order(self.given.arrays, self.graph.inputs))

    def _typed(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        pairs = zip(arrays, self.graph.inputs, strict=True)
        return [as_input(array, value) for array, value in pairs]

    def run(self, arrays: list[np.ndarray]) -> Case:
        """An ordinary case of these inputs."""
        observer = layers.Observer(self.plan)
        outputs = self.source.run(arrays, observer)
        if observer.saw_nothing_left:
            raise ModelError("the input is too short: a layer's result is empty")
        self._empty |= observer.empty
        self._filled.update(probe.value for probe in observer.probes)
        cost = observer.cost or COST_OF_AN_INPUT_VALUE * sum(array.size for array in arrays)
        return Case(arrays, outputs, probes=observer.probes, cost=cost)

    def outputs(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        """Listening to its layers would take a model of `transformers` a second call."""
        is_listened_to = not isinstance(self.source, Generating)
        return self.run(arrays).outputs if is_listened_to else self.source.run(arrays)

    def starved_layers(self) -> list[str]:
        """Those that have had nothing to work on so far, since a mask selected nothing."""
        origins = (origin for value, origin in self._empty.items() if value not in self._filled)
        return list(dict.fromkeys(origin.name for origin in origins))

    def forget(self) -> None:
        """For when the source's weights have changed."""
        self._ordinary = [self.run(case.arrays) for case in self._ordinary]

    def __getitem__(self, index: int) -> Case:
        if not self._ordinary:
            with self.source.watching(self.thresholds):
                self._ordinary.append(self._next(BATCH_SIZES[0]))
        if index and not self._ordinary[1:]:
            self._ordinary.append(self._next(BATCH_SIZES[1]))
        return self._ordinary[index]

    def _next(self, rows: int) -> Case:
        """On the first inputs that the source accepts, at sizes that are new if it can."""
        rows = self.graph.signature.batch or rows
        used, failure = [case.inner_shapes for case in self._ordinary], ""
        for arrays in self._candidates(rows):
            if self.graph.has_open_axes and [x.shape[1:] for x in arrays] in used:
                continue
            try:
                case = self.run(arrays)
            except ModelError as error:
                failure = failure or str(error)
                continue
            if case.outputs and all(is_usable(output) for output in case.outputs):
                return case
            failure = "its outputs are empty or not finite"
        try:
            if self._ordinary:
                return self.run(_rows(self._ordinary[-1].arrays, rows))
        except ModelError as error:
            failure = f"on a batch of {rows}, {error}"
        raise PortsError(
            f"{self.source.framework.label} cannot run the model, so nothing is checked: {failure}",
            "Pass real inputs with --example.",
        )

    def _candidates(self, rows: int) -> Iterator[list[np.ndarray]]:
        graph, random = self.graph, np.random.default_rng(len(self._ordinary))
        batches = dict.fromkeys([rows, rows + 1, *(row[0][0] for row in graph.signature.examples)])
        if graph.signature.batch:
            batches = {graph.signature.batch: None}
        takes_rows = self.examples and self.indices.rows_are_samples
        if takes_rows and not (self._ordinary and graph.has_open_axes):
            options = [_rows(self.examples, batch, len(self._ordinary)) for batch in batches]
            admitted = (x for x in options if graph.signature.admits([a.shape for a in x]))
            yield self.sequence_lengths.valid(next(admitted, options[0]))
            return
        hints = self.given.hints or [array.shape for array in self.examples]
        usual = (row for batch in batches for row in shapes_to_try(graph.inputs, batch, hints))
        for shapes in itertools.chain(self._a_little_longer(rows), usual, graph.signature.examples):
            refuse_large(shapes)
            if graph.signature.admits(shapes):
                yield self.like_ordinary(shapes, random)
                while self._lengthen_sentences():
                    yield self.like_ordinary(shapes, random)

    def _a_little_longer(self, rows: int) -> Iterator[Shapes]:
        """Where only a long sequence would do. The next usual length is twice as long, or more."""
        inputs = self.graph.inputs
        if not self._ordinary or any(value.rank > 3 for value in inputs):
            return
        pairs = [*zip(inputs, self._ordinary[-1].inner_shapes, strict=True)]
        axes = [[*zip(value.shape[1:], shape, strict=True)] for value, shape in pairs]
        if any(not fixed and length >= LONG for own in axes for fixed, length in own):
            yield [
                (
                    first_length(value, rows),
                    *(fixed or length + length // 8 for fixed, length in own),
                )
                for value, own in zip(inputs, axes, strict=True)
            ]

    def _lengthen_sentences(self) -> bool:
        """A convolution over words, say, needs enough of them."""
        have_grown = [domain.column.lengthen() for domain in self.domains if domain.column]
        return any(have_grown)

    def _drawn(self, shapes: Shapes, random: np.random.Generator) -> list[np.ndarray]:
        pairs = zip(self.domains, shapes, strict=True)
        return [domain.draw(shape, random) for domain, shape in pairs]

    def like_ordinary(self, shapes: Shapes, random: np.random.Generator) -> list[np.ndarray]:
        """The example says best what the model takes, so it is stretched to these shapes."""
        if batch := self.graph.signature.batch:
            pairs = zip(self.graph.inputs, shapes, strict=True)
            shapes = [(first_length(value, batch), *shape[1:]) for value, shape in pairs]
        if not self.examples:
            arrays = self.indices.drawn(self._drawn(shapes, random), random)
            return self.sequence_lengths.valid(arrays)
        arrays = self.examples
        if self.indices.rows_are_samples:
            arrays = _rows(arrays, shapes[0][0], start=int(random.integers(MAX_ROWS)))
        before = [array.shape for array in self.examples]
        arrays = self.indices.rescaled([*map(_stretched, arrays, shapes)], before)
        return self.sequence_lengths.valid(arrays)

    @property
    def row_cost(self) -> int:
        return max(self[0].cost // len(self[0].arrays[0]), 1)

    def rows_of(self, arrays: list[np.ndarray], title: str) -> Iterator[Case]:
        """Every row of the user's, in batches that the source takes."""
        if not arrays:
            return
        if len(arrays) != len(self.graph.inputs):
            raise PortsError(
                f"The model has {len(self.graph.inputs)} inputs, and there is one {title}."
            )
        if not self.indices.rows_are_samples:
            whole = self._typed(arrays)
            with explained(f"{self.source.framework.label} cannot run the inputs {title}"):
                case = Case(whole, self.source.run(whole), Kind.GIVEN, {title: slice(None)})
            yield case
            return
        growth = arrays[0][:1].size / self[0].arrays[0][:1].size
        usual, count, start = len(self[1].arrays[0]), max(map(len, arrays)), 0
        size = int(np.clip(BATCH_COST // (self.row_cost * growth), usual, MAX_ROWS))
        while start < count:
            batch = self._typed(_rows(arrays, min(size, count - start), start))
            outputs = None
            if self.graph.signature.admits([array.shape for array in batch]):
                with suppress(ModelError):
                    outputs = self.source.run(batch)
            if outputs is None:  # so it may take only batches of the usual size
                batch = self._typed(_rows(arrays, usual, start))
                try:
                    outputs = self.source.run(batch)
                except ModelError as error:
                    rows = f"{usual} rows {title} from row {start:,}, of shape {batch[0].shape}"
                    raise PortsError(
                        f"{self.source.framework.label} cannot run {rows}: {error}"
                    ) from error
            yield Case(batch, outputs, Kind.GIVEN, {title: slice(None)}, first_row=start)
            start += len(batch[0])

    def example_rows(self) -> Iterator[Case]:
        return self.rows_of(self.examples, "of the example")

    def variations(self, random: np.random.Generator) -> Variations:
        markers = self.thresholds.markers
        kept = [marker for marker in markers if any((x == marker).any() for x in self.examples)]
        missing = sorted(self.thresholds.searched_in(self[0].arrays), key=str)
        return Variations(self.thresholds, kept, missing, self.domains, random)

    def for_training(self) -> list[Case]:
        """Batches of two rows or more, which differ in size and length where the source allows.

        The second has every model's padding, and ids that repeat.
        """
        first, random = self[1], np.random.default_rng(1)
        plain = self._next(TRAINING_ROWS)
        arrays = [x.copy() for x in plain.arrays]
        for array, domain in zip(arrays, self.domains, strict=True):
            if domain.ids:
                array[-1] = array[-2]
        for row, variation in enumerate(self.variations(random).paddings()):
            rows = [row % len(arrays[0])]
            for array, domain in zip(arrays, self.domains, strict=True):
                array[rows] = variation.change(array[rows], domain)
        if not all(map(np.array_equal, arrays, plain.arrays)):
            with suppress(ModelError):  # what one model takes for padding, the source may reject
                padded = self.run(arrays)
                plain = padded if all(map(is_usable, padded.outputs)) else plain
        return [first, plain]


def is_usable(output: np.ndarray) -> bool:
    """Masking may leave infinities."""
    return bool(np.isfinite(output).any() and not np.isnan(output).any())


def _rows(arrays: list[np.ndarray], count: int, start: int = 0) -> list[np.ndarray]:
    """Going round to the first row again."""
    return [array[np.arange(start, start + count) % len(array)] for array in arrays]


def _stretched(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Each step is repeated or skipped, so that padding stays on its side."""
    for axis, length in enumerate(shape):
        if length != array.shape[axis]:
            array = array.take(np.arange(length) * array.shape[axis] // length, axis)
    return array

"""Checking a written port after every layer. Tensors are paired by value, so that this needs
nothing from the writer, however it folded and nested the code.

Rounding piles up in a deep model. Where that passes the limit, the port runs again, and after each
layer goes on from the source's own result.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ports import tolerances
from ports.checking import bounds
from ports.codegen.plan import Plan
from ports.frameworks.loaded import Expected, Sample, sample
from ports.frameworks.rounding import Rounding
from ports.frameworks.source import CallKey, Source
from ports.graph.core import SIZE, Origin, Value
from ports.graph.text import TEXT
from ports.ops.complex_parts import is_complex, phases


@dataclass
class Probe:
    origin: Origin
    value: Value
    expected: Expected


class Observer:
    """Listens to the source, and makes a probe of each tensor that the port should have too."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.probes = plan, list[Probe]()
        self.cost, self.saw_nothing_left = 0, False
        self._may_select_nothing = plan.graph.has_sizes_that_follow_values
        self.empty: dict[Value, Origin] = {}  # where a mask selected nothing
        made = {value for node in plan.graph.all_nodes() for value in node.outputs}
        self._unseen = {
            value for value in made & plan.placements.keys() if value.dtype not in (SIZE, TEXT)
        }
        # These are judged by the tensors that are computed from them.
        self._unseen -= {*filter(is_complex, made), *phases(plan.graph)}

    def __call__(self, key: CallKey, results: list[Any]) -> list[np.ndarray | None] | None:
        shapes = [tuple(result.shape) for result in results if hasattr(result, "shape")]
        self.cost += sum(
            math.prod(size or 1 for size in shape) for shape in shapes
        )  # some are ragged
        origin, values = self.plan.graph.layer_outputs.get(key, (None, ()))
        instead: list[np.ndarray | None] = [None] * len(results)
        for place, (value, result) in enumerate(zip(values, results, strict=False)):
            if not (origin and isinstance(value, Value)):
                continue
            if not self._may_select_nothing:
                self.saw_nothing_left |= 0 in np.shape(result) and 0 not in value.shape
            if value in self._unseen:
                self._unseen.remove(value)
                array = np.asarray(result)
                if self._may_select_nothing and not array.size:
                    self.empty[value] = origin
                if array.size and array.ndim == value.rank:  # `squeeze()` drops a batch of one
                    instead[place] = self.on_tensor(origin, value, array)
        return instead if any(array is not None for array in instead) else None

    def on_tensor(self, origin: Origin, value: Value, array: np.ndarray) -> np.ndarray | None:
        scale = bounds.largest(array)
        limit = tolerances.OUTPUTS * scale if array.dtype.kind == "f" else 0.0
        arranged = self.plan.placements[value].arrange(array)
        self.probes.append(Probe(origin, value, Expected(sample(arranged), scale, limit)))
        return None


class WholeTensors(Observer):
    """Keeps each tensor, for the port to go on from."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.arrays: dict[Value, np.ndarray] = {}

    def on_tensor(self, origin: Origin, value: Value, array: np.ndarray) -> None:
        super().on_tensor(origin, value, array)
        self.arrays[value] = array.copy()  # the source may yet change it in place
        self.probes[-1].expected.array = self.plan.placements[value].arrange(self.arrays[value])

    def allow_for_noise(self, source: Source, arrays: list[np.ndarray], rounding: Rounding) -> None:
        """Widen each limit by what rounding does within that layer, from its usual input."""
        source.run(arrays, noise := _LayerNoise(self.plan, self.arrays), rounding)
        for probe in self.probes:
            if (moved := noise.moved.get(probe.value)) is not None:
                probe.expected.limits = np.maximum(probe.expected.limits, moved)


class _LayerNoise(Observer):
    def __init__(self, plan: Plan, usual: dict[Value, np.ndarray]) -> None:
        super().__init__(plan)
        self.usual, self.moved = usual, dict[Value, np.ndarray]()

    def on_tensor(self, origin: Origin, value: Value, array: np.ndarray) -> np.ndarray | None:
        usual = self.usual.get(value)
        if usual is None or usual.shape != array.shape:
            return None
        allowed = bounds.for_noise([array], usual)
        self.moved[value] = sample(self.plan.placements[value].arrange(allowed))[1]
        return usual


@dataclass(frozen=True)
class Match:
    error: float  # as a share of the tensor's scale
    fits: bool


def matches(probes: list[Probe], tensors: list[Sample]) -> Iterator[Match]:
    """Each probe against the closest tensor that the port computed, up to the first miss."""
    by_shape: dict[tuple[int, ...], list[np.ndarray]] = defaultdict(list)
    for shape, values in tensors:
        by_shape[shape].append(values)
    cursors: dict[tuple[int, ...], int] = defaultdict(int)
    for expected in (probe.expected for probe in probes):
        shape, best = expected.sample[0], Match(float("inf"), False)
        options, start = by_shape[shape], cursors[shape]
        # Outwards from the last match, since both sides compute in nearly the same order.
        for place in sorted(range(len(options)), key=lambda place: abs(place - start - 0.25)):
            error = float(expected.gaps(options[place]).max()) / max(expected.scale, 1e-30)
            if expected.fits(options[place]):
                best, cursors[shape] = Match(error, True), place
                break
            best = min(best, Match(error, False), key=lambda match: match.error)
        yield best
        if not best.fits:
            return

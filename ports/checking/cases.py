"""What the source gives on the inputs that a port is checked on, at its outputs and inside."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ports import tolerances
from ports.checking import inputs
from ports.errors import MismatchError, PortsError, reason
from ports.frameworks.loaded import Sample, sample
from ports.frameworks.structures import in_order
from ports.graph.core import SIZE, Origin, Value
from ports.graph.layout import Order, Plan
from ports.report.result import Report
from ports.sources.given import Given
from ports.sources.sizes import BATCH_SIZES

NEXT_FLOAT = 1 + np.finfo(np.float32).eps


class Source(Protocol):
    """A live model of either framework."""

    framework: str

    def run(
        self, arrays: list[np.ndarray], on_layer: Callable[[Any, list[Any]], None]
    ) -> list[np.ndarray]: ...


@dataclass
class Probe:
    """What a source layer gave, arranged and sampled as the port should have it."""

    origin: Origin
    sample: Sample
    scale: float

    @classmethod
    def of(cls, origin: Origin, array: np.ndarray) -> "Probe":
        shape, values = sample(array)
        scale = max(float(array.max()), -float(array.min()))
        if not np.isfinite(scale):
            scale = float(np.abs(values[np.isfinite(values)]).max(initial=0))
        return cls(origin, (shape, values), scale)

    def error(self, values: np.ndarray) -> float:
        expected = self.sample[1]
        # Masking leaves infinities, and those must only be in the same places.
        same = ~np.isfinite(expected) & (values == expected)
        return tolerances.relative_error(
            np.where(same, 0, values), np.where(same, 0, expected), self.scale
        )


@dataclass
class Case:
    arrays: list[np.ndarray]
    outputs: list[np.ndarray]
    probes: list[Probe]

    @property
    def inner_shapes(self) -> list[tuple[int, ...]]:
        return [array.shape[1:] for array in self.arrays]


def observe(source: Source, plan: Plan, arrays: list[np.ndarray]) -> Case:
    graph, probes = plan.graph, []
    unseen = {value for node in graph.nodes for value in node.outputs} & plan.held.keys()

    def on_layer(key: Any, results: list[Any]) -> None:
        origin, values = graph.layer_outputs.get(key, (None, ()))
        for value, result in zip(values, results, strict=False):
            if origin and isinstance(value, Value) and value in unseen and value.dtype != SIZE:
                unseen.remove(value)
                array = np.asarray(result)
                if array.size and array.ndim == value.rank:  # `squeeze()` drops a batch of one
                    probes.append(Probe.of(origin, plan.held[value].arrange(array)))

    return Case(arrays, source.run(arrays, on_layer), probes)


class Cases:
    """The source's answers for each batch size, found when first asked for."""

    def __init__(self, source: Source, plan: Plan, given: Given) -> None:
        self.source, self.graph, self.given = source, plan.graph, given
        self.run = functools.partial(observe, source, plan)
        self._found: list[Case] = []

    def forget(self) -> None:
        """For when the source's weights have changed."""
        self._found = [self.run(case.arrays) for case in self._found]

    def __getitem__(self, index: int) -> Case:
        while len(self._found) <= index:
            self._found.append(self._next())
        return self._found[index]

    def __iter__(self) -> Iterator[Case]:
        return map(self.__getitem__, range(len(BATCH_SIZES)))

    def for_training(self) -> list[Case]:
        """Batches of two rows or more, which differ in size and length where the source allows."""
        case = self[1]
        return [case, self.run([np.concatenate([x, x[:2]]) for x in case.arrays])]

    def _next(self) -> Case:
        """On the first inputs that the source accepts, at sizes that are new if it can."""
        graph, given, failure = self.graph, self.given, ""
        examples = in_order(given.arrays, graph.inputs) if given.arrays else None
        used = [case.inner_shapes for case in self._found if graph.has_open_axes]
        for arrays in inputs.candidates(graph, examples, given.hints, len(self._found)):
            if [array.shape[1:] for array in arrays] in used:
                continue
            try:
                case = self.run(arrays)
            except Exception as error:  # the source rejects this size, in any way that it likes
                failure = failure or reason(error)
                continue
            if case.outputs and all(y.size and np.isfinite(y).all() for y in case.outputs):
                return case
            failure = "its outputs are empty or not finite"
        if not used:
            raise PortsError(
                f"{self.source.framework} cannot run the model, so nothing is checked: {failure}",
                "Pass real inputs with --example.",
            )
        return self.run([np.concatenate([array] * 3) for array in self._found[0].arrays])

    def limits(self, case: Case, errors: list[float]) -> list[float]:
        """The bound for each probe and output: wider only where the source itself is unsteady.

        To measure that, every input moves to the next float32, which makes each layer round anew.
        """
        noise = [0.0] * (len(case.probes) + len(case.outputs))
        if any(tolerances.OUTPUTS < error <= tolerances.UNSTEADY_OUTPUTS for error in errors):
            again = self.run([x * NEXT_FLOAT if x.dtype.kind == "f" else x for x in case.arrays])
            noise = [a.error(b.sample[1]) for a, b in zip(case.probes, again.probes, strict=True)]
            noise += map(tolerances.relative_error, again.outputs, case.outputs)
        return [tolerances.given_noise(worst) for worst in itertools.accumulate(noise, max)]

    def judge(
        self, case: Case, inner: list[float], outer: dict[str, float], report: Report
    ) -> None:
        """Enter the errors at the probes and outputs, or raise at the first that is too large."""
        places = [f"The first layer that differs is {p.origin.name}:" for p in case.probes]
        places += [f"The output {name} differs:" for name in outer]
        errors = [*inner, *outer.values()]
        for place, error, limit in zip(places, errors, self.limits(case, errors), strict=False):
            if error > limit:
                size = f"by {error:.1e} of its scale, and the limit is {limit:.0e}"
                size = size if np.isfinite(error) else "in shape, or by values that are not finite"
                advice = [
                    "If an open axis is in fact fixed, give that in --input-shape."
                ] * self.graph.has_open_axes
                raise MismatchError(
                    "Verification failed, and nothing was written.", f"{place} {size}.", *advice
                )
            if error > tolerances.OUTPUTS:
                report.tolerance = max(report.tolerance or 0, limit)
        report.error = max(report.error or 0, *outer.values())
        report.checked_shapes.append([list(array.shape) for array in case.arrays])

    def note_limits(self, report: Report) -> None:
        if report.tolerance != tolerances.OUTPUTS:
            report.not_compared.append(
                f"differences under {report.tolerance:.0e}: rounding alone moves the source nearly "
                "as far from itself"
            )
        if self.graph.has_open_axes and self[0].inner_shapes == self[1].inner_shapes:
            report.not_compared.append(
                "a second size of the open axes: the source accepts none that was tried"
            )


def output_error(ours: np.ndarray, theirs: np.ndarray, order: Order | None = None) -> float:
    """`order` arranges the source's output as ours is."""
    if theirs.ndim == ours.ndim - 1 and len(ours) == 1:  # `squeeze()` drops a batch of one
        theirs = theirs[None]
    return tolerances.relative_error(ours, theirs.transpose(order) if order else theirs)

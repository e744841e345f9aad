"""What the source gives on the inputs that a port is checked on, at its outputs and inside."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ports import tolerances
from ports.conversion import inputs
from ports.errors import PortsError, reason
from ports.frameworks.fresh import Sample, sample
from ports.frameworks.process import silenced
from ports.frameworks.structures import in_order
from ports.graph.core import SIZE, Graph, Origin, Value
from ports.graph.layout import Plan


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

    with silenced():
        return Case(arrays, source.run(arrays, on_layer), probes)


def next_case(
    source: Source,
    graph: Graph,
    given: inputs.Given,
    before: list[Case],
    run: Callable[[list[np.ndarray]], Case],
) -> Case:
    """The source's answers on the first inputs that it accepts, at sizes that are new if it can."""
    examples = in_order(given.arrays, graph.inputs) if given.arrays else None
    used = [inner_shapes(case.arrays) for case in before if graph.has_open_axes]
    failure = ""
    for arrays in inputs.candidates(graph, examples, given.hints, len(before)):
        if inner_shapes(arrays) in used:
            continue
        try:
            case = run(arrays)
        except Exception as error:  # the source rejects this size, in any way that it likes
            failure = failure or reason(error)
            continue
        if all(output.size and np.isfinite(output).all() for output in case.outputs):
            return case
        failure = "its outputs are empty or not finite"
    if not used:
        raise PortsError(
            f"{source.framework} cannot run the model, so nothing can be checked: {failure}",
            "Pass real inputs with --example.",
        )
    return run([np.concatenate([array] * 3) for array in before[0].arrays])


def inner_shapes(arrays: list[np.ndarray]) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in arrays]

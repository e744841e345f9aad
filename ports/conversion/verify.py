"""Checking the written files against the source, at the outputs and after every layer."""

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ports import tolerances
from ports.conversion import inputs
from ports.errors import MismatchError, PortsError, reason
from ports.frameworks.process import silenced
from ports.frameworks.torch.run import Runner, Sample, sample_places
from ports.frameworks.torch.write import Port
from ports.graph.core import Graph, Value
from ports.graph.layout import Order
from ports.report.result import Endpoint, Finding, Layer, Report

if TYPE_CHECKING:
    from ports.frameworks.keras.run import Source


@dataclass
class Probe:
    """What a source layer gave, arranged and sampled as the port should have it."""

    layer: str
    sample: Sample
    scale: float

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


def verify(
    source: "Source", graph: Graph, port: Port, given: inputs.Given, runner: Runner
) -> Report:
    """The report of a port that agrees. One that does not raises `MismatchError`."""
    modules = {member.source: path for path, member in reversed([*port.model.walk()]) if path}
    names = graph.output_keys or [
        value.node.origin.name if value.node else "output" for value in graph.outputs
    ]
    report = Report(
        ok=True,
        error=0.0,
        tolerance=tolerances.OUTPUTS,
        inputs=[
            _endpoint(v.name or "input", v, o)
            for v, o in zip(graph.inputs, port.input_orders, strict=True)
        ],
        outputs=[
            _endpoint(*row) for row in zip(names, graph.outputs, port.output_orders, strict=True)
        ],
        trainable_parameters=port.trainable_parameters,
    )
    errors: dict[str, float] = {}
    cases: list[Case] = []
    for _ in inputs.BATCH_SIZES:
        cases.append(case := _run_source(source, graph, port, given, cases, report))
        runner.send(
            [x.transpose(order) for x, order in zip(case.arrays, port.input_orders, strict=True)]
        )
        result = runner.receive()
        for probe, error in _matched(case.probes, result.tensors):
            errors[probe.layer] = max(errors.get(probe.layer, 0), error)
            _require(error, f"The first layer that differs is {probe.layer}:")
        if len(result.outputs) != len(case.outputs):
            raise MismatchError(
                f"The port gives {len(result.outputs)} outputs for {len(case.outputs)}."
            )
        for name, ours, theirs, order in zip(
            names, result.outputs, case.outputs, port.output_orders, strict=True
        ):
            error = tolerances.relative_error(ours, theirs.transpose(order))
            _require(error, f"The output {name} differs:")
            report.error = max(report.error or 0, error)
        if result.trainable_parameters != port.trainable_parameters:
            raise MismatchError(
                f"The port has {result.trainable_parameters:,} trainable parameters, and the "
                f"source {port.trainable_parameters:,}. Nothing was written."
            )
        report.checked_shapes.append([list(array.shape) for array in case.arrays])

    report.layers = [Layer(name, modules.get(name), error) for name, error in errors.items()]
    places = {node.origin.name: place for place, node in reversed([*enumerate(graph.nodes)])}
    for note in sorted(dict.fromkeys(graph.notes), key=lambda note: places.get(note.layer, 0)):
        finding = Finding(
            "training", note.cause, note.layer, modules.get(note.layer), note.message, note.fix
        )
        report.findings.append(finding)
    return report


def _require(error: float, where: str) -> None:
    if error > tolerances.OUTPUTS:
        size = (
            f"by {error:.1e} of its scale"
            if np.isfinite(error)
            else "in shape, or by values that are not finite"
        )
        raise MismatchError(
            "Verification failed, and nothing was written.",
            f"{where} {size}, and the limit is {tolerances.OUTPUTS:.0e}.",
        )


def _endpoint(name: str, value: Value, order: Order) -> Endpoint:
    return Endpoint(name, list(value.shape), [value.shape[axis] for axis in order], list(order))


def _run_source(
    source: "Source",
    graph: Graph,
    port: Port,
    given: inputs.Given,
    before: list[Case],
    report: Report,
) -> Case:
    """The source's answers on the first inputs that it accepts, at sizes that are new if it can."""
    live = {value for node in graph.nodes for value in node.outputs} & port.plan.held.keys()
    probes: list[Probe] = []

    def on_layer(key: Any, results: list[Any]) -> None:
        origin, values = graph.layer_outputs.get(key, (None, ()))
        for value, result in zip(values, results, strict=False):
            if origin and isinstance(value, Value) and value in unseen and value.dtype != "size":
                unseen.remove(value)
                array = port.plan.held[value].arrange(np.asarray(result))
                sample = array.flat[sample_places(array.size)]
                scale = float(max(array.max(), -float(array.min())))
                scale = (
                    scale
                    if np.isfinite(scale)
                    else float(np.abs(sample[np.isfinite(sample)]).max(initial=0))
                )
                probes.append(Probe(origin.name, (array.shape, sample), scale))

    examples = source.in_order(given.arrays) if given.arrays else None
    is_open = any(None in value.shape[1:] for value in graph.inputs)
    used = [[array.shape[1:] for array in case.arrays] for case in before if is_open]
    failure = ""
    for arrays in inputs.candidates(graph, examples, given.hints, len(before)):
        if [array.shape[1:] for array in arrays] in used:
            continue
        unseen = set(live)
        probes.clear()
        try:
            with silenced():
                outputs = source.run(arrays, on_layer)
        except Exception as error:  # the source rejects this size, in any way that it likes
            failure = failure or reason(error)
            continue
        if all(output.size and np.isfinite(output).all() for output in outputs):
            return Case(arrays, outputs, list(probes))
        failure = "its outputs are empty or not finite"
    if not used:
        raise PortsError(
            f"Keras cannot run the model, so no port can be checked: {failure}",
            "Pass real inputs with --example.",
        )
    report.not_compared.append(
        "a second size of the open axes: the source accepts none that was tried"
    )
    unseen = set(live)
    probes.clear()
    arrays = [np.concatenate([array] * 3) for array in before[0].arrays]
    return Case(arrays, source.run(arrays, on_layer), probes)


def _matched(probes: list[Probe], tensors: list[Sample]) -> list[tuple[Probe, float]]:
    """Each probe with its distance to the closest tensor that the port computed, up to a miss.

    Matching by value needs nothing from the written code, however that was folded and nested.
    """
    by_shape: dict[tuple[int, ...], list[np.ndarray]] = defaultdict(list)
    for shape, values in tensors:
        by_shape[shape].append(values)
    cursors: dict[tuple[int, ...], int] = defaultdict(int)
    found = []
    for probe in probes:
        shape, best = probe.sample[0], float("inf")
        options, start = by_shape[shape], cursors[shape]
        # Outwards from the last match, since both sides compute in nearly the same order.
        for distance in range(2 * len(options)):
            place = start + (distance + 1) // 2 * (1 if distance % 2 else -1)
            if 0 <= place < len(options):
                best = min(best, probe.error(options[place]))
                if best <= tolerances.OUTPUTS:
                    cursors[shape] = place
                    break
        found.append((probe, best))
        if best > tolerances.OUTPUTS:
            break
    return found

"""Checking the written files against the source, at the outputs and after every layer."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from ports import tolerances
from ports.conversion import inputs
from ports.conversion.cases import Case, Probe, Source, inner_shapes, next_case, observe
from ports.errors import MismatchError
from ports.frameworks.fresh import Result, Runner, Sample, sample
from ports.frameworks.writing import Port
from ports.graph.core import Value
from ports.graph.layout import Order
from ports.report.result import Endpoint, Finding, Layer, Report

NEXT_FLOAT = 1 + np.finfo(np.float32).eps


def verify(source: Source, port: Port, given: inputs.Given, runner: Runner) -> Report:
    """The report of a port that agrees. One that does not raises `MismatchError`."""
    graph, run = port.plan.graph, functools.partial(observe, source, port.plan)
    report = _outline(source, port)
    errors: dict[str, float] = {}
    cases: list[Case] = []
    for _ in inputs.BATCH_SIZES:
        cases.append(case := next_case(source, graph, given, cases, run))
        pairs = zip(case.arrays, port.input_orders, strict=True)
        runner.send(sent := [array.transpose(order) for array, order in pairs])
        result = runner.receive()
        _check_counts(port, case, result)
        inner = list(_layer_errors(case.probes, [*map(sample, sent), *result.tensors]))
        outer = [
            tolerances.relative_error(ours, _arranged(theirs, ours, order))
            for ours, theirs, order in zip(
                result.outputs, case.outputs, port.output_orders, strict=True
            )
        ]
        layers = [probe.origin.name for probe in case.probes]
        places = [f"The first layer that differs is {name}:" for name in layers]
        places += [f"The output {end.name} differs:" for end in report.outputs]
        limits = _limits(case, run, needed=max(inner + outer) > tolerances.OUTPUTS)
        for place, error, limit in zip(places, inner + outer, limits, strict=False):
            _require(place, error, limit)
            if error > tolerances.OUTPUTS:
                report.tolerance = max(report.tolerance or 0, limit)
        for name, error in zip(layers, inner, strict=True):
            errors[name] = max(errors.get(name, 0), error)
        report.error = max(report.error or 0, *outer)
        report.checked_shapes.append([list(array.shape) for array in case.arrays])

    if report.tolerance != tolerances.OUTPUTS:
        report.not_compared.append(
            f"differences under {report.tolerance:.0e}: rounding alone moves the source nearly as "
            "far from itself"
        )
    if graph.has_open_axes and inner_shapes(cases[0].arrays) == inner_shapes(cases[1].arrays):
        report.not_compared.append(
            "a second size of the open axes: the source accepts none that was tried"
        )
    _add_layers(report, port, errors)
    return report


def _arranged(theirs: np.ndarray, ours: np.ndarray, order: Order) -> np.ndarray:
    squeezed = theirs.ndim == len(order) - 1 and len(ours) == 1  # `squeeze()` on a batch of one
    return (theirs[None] if squeezed else theirs).transpose(order)


def _limits(case: Case, run: Callable[[list[np.ndarray]], Case], needed: bool) -> list[float]:
    """The bound for each probe and output. It is wider only where the source itself is unsteady.

    That is measured by moving every input to the next float32, which makes each layer round anew.
    """
    noise = [0.0] * (len(case.probes) + len(case.outputs))
    if needed:
        again = run([x * NEXT_FLOAT if x.dtype.kind == "f" else x for x in case.arrays])
        noise = [a.error(b.sample[1]) for a, b in zip(case.probes, again.probes, strict=True)]
        noise += map(tolerances.relative_error, again.outputs, case.outputs)
    return [tolerances.given_noise(worst) for worst in itertools.accumulate(noise, max)]


def _require(place: str, error: float, limit: float) -> None:
    if error > limit:
        size = f"by {error:.1e} of its scale, and the limit is {limit:.0e}"
        size = size if np.isfinite(error) else "in shape, or by values that are not finite"
        raise MismatchError("Verification failed, and nothing was written.", f"{place} {size}.")


def _check_counts(port: Port, case: Case, result: Result) -> None:
    for what, ours, theirs in (
        ("outputs", len(result.outputs), len(case.outputs)),
        ("trainable parameters", result.trainable_parameters, port.trainable_parameters),
    ):
        if ours != theirs:
            raise MismatchError(
                f"The port has {ours:,} {what}, and the source {theirs:,}. Nothing was written."
            )


def _layer_errors(probes: list[Probe], tensors: list[Sample]) -> Iterator[float]:
    """Each probe's distance to the closest tensor that the port computed, up to a clear miss.

    Matching by value needs nothing from the written code, however that was folded and nested.
    """
    by_shape: dict[tuple[int, ...], list[np.ndarray]] = defaultdict(list)
    for shape, values in tensors:
        by_shape[shape].append(values)
    cursors: dict[tuple[int, ...], int] = defaultdict(int)
    for probe in probes:
        shape, best = probe.sample[0], float("inf")
        options, start = by_shape[shape], cursors[shape]
        # Outwards from the last match, since both sides compute in nearly the same order.
        for distance in range(2 * len(options)):
            place = start + (distance + 1) // 2 * (1 if distance % 2 else -1)
            if 0 <= place < len(options) and (error := probe.error(options[place])) < best:
                best, cursors[shape] = error, place
                if best <= tolerances.OUTPUTS:
                    break
        yield best
        if best > tolerances.UNSTEADY_OUTPUTS:
            return


def _outline(source: Source, port: Port) -> Report:
    graph = port.plan.graph
    names = graph.output_keys or [
        value.node.origin.name if value.node and value.node.origin.layer else f"output_{place}"
        for place, value in enumerate(graph.outputs)
    ]

    def endpoint(name: str, value: Value, order: Order) -> Endpoint:
        ported = [value.shape[axis] for axis in order]
        if source.framework == "Keras":
            return Endpoint(name, value.dtype, list(value.shape), ported, list(order))
        return Endpoint(name, value.dtype, ported, list(value.shape), np.argsort(order).tolist())

    takes = zip(graph.inputs, port.input_orders, strict=True)
    return Report(
        ok=True,
        source=source.framework,
        tolerance=tolerances.OUTPUTS,
        inputs=[endpoint(value.name or "input", value, order) for value, order in takes],
        outputs=list(map(endpoint, names, graph.outputs, port.output_orders)),
        trainable_parameters=port.trainable_parameters,
    )


def _add_layers(report: Report, port: Port, errors: dict[str, float]) -> None:
    graph = port.plan.graph

    def sides(name: str) -> tuple[str | None, str | None]:
        pair = name, port.layer_names.get(name)
        return pair if report.source == "Keras" else (pair[1], pair[0])

    report.layers = [Layer(*sides(name), error) for name, error in errors.items()]
    places = {node.origin.name: place for place, node in reversed([*enumerate(graph.nodes)])}
    for note in sorted(dict.fromkeys(graph.notes), key=lambda note: places.get(note.layer, 0)):
        finding = Finding("training", note.cause, *sides(note.layer), note.message, note.fix)
        report.findings.append(finding)

"""Checking the written files against the source, at the outputs and after every layer."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ports import tolerances
from ports.checking.cases import Case, Cases, Probe, Source, output_error
from ports.checking.worker import Runner
from ports.errors import MismatchError
from ports.frameworks.loaded import Result, Sample, sample
from ports.frameworks.writing import Port
from ports.graph.core import Value
from ports.graph.layout import Order
from ports.report.result import Endpoint, Finding, Layer, Report


def verify(source: Source, port: Port, cases: Cases, runner: Runner) -> Report:
    """The report of a port that agrees. One that does not raises `MismatchError`."""
    report = _outline(source, port)
    errors: dict[str, float] = {}
    given = []
    for case in cases:
        given.append([*map(np.transpose, case.arrays, port.input_orders)])
        runner.ask("port.run", given[-1])
    for case, sent in zip(cases, given, strict=True):
        result = runner.receive()
        _check_counts(port, case, result)
        inner = list(_layer_errors(case.probes, [*map(sample, sent), *result.tensors]))
        outer = map(output_error, result.outputs, case.outputs, port.output_orders)
        names = (f"{place} ({end.name})" for place, end in enumerate(report.outputs))
        cases.judge(case, inner, dict(zip(names, outer, strict=True)), report)
        for probe, error in zip(case.probes, inner, strict=True):
            errors[probe.origin.name] = max(errors.get(probe.origin.name, 0), error)
    cases.note_limits(report)
    _add_layers(report, port, errors)
    return report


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
        finding = Finding(
            "training", note.cause, *sides(note.layer), note.message, note.fix, error=note.size
        )
        report.findings.append(finding)

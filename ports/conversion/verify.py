"""Checking the written files against the source, at the outputs and after every layer."""

import functools
import itertools
from concurrent.futures import Future

import numpy as np

from ports.checking import layers
from ports.checking.cases import Case, Cases
from ports.checking.judge import Difference, Judge, View
from ports.checking.worker import PortRaisedError, Runner
from ports.checking.written_port import WrittenPort
from ports.codegen.plan import Plan
from ports.errors import MismatchError
from ports.framework import Framework
from ports.frameworks.loaded import Result, sample
from ports.frameworks.source import Source
from ports.frameworks.writing import Port
from ports.graph.core import Value
from ports.graph.orders import Order
from ports.graph.text import is_text
from ports.report.causes import Scope
from ports.report.result import Endpoint, Finding, Layer, Report

NOISY_RUNS = 3  # for the limit of a layer that amplifies rounding by itself


class Verifier:
    """The port starts on the ordinary cases when this is made."""

    def __init__(self, source: Source, port: Port, cases: Cases, runner: Runner) -> None:
        self.port, self.judge, self.runner = port, Judge(cases, _outline(source, port)), runner
        self.errors: dict[str, float] = {}  # by the source's layer
        self.ordinary = [(case, self._run(case, [])) for case in (cases[0], cases[1])]

    def verify(self, sides: list[Case]) -> Report:
        """The report of a port that agrees. One that does not raises `MismatchError`.

        `sides` take each side of its branches.
        """
        further = self.judge.further_cases()
        first = [*itertools.islice(further, 1)]  # while the port works
        for case, answer in self.ordinary:
            result = answer.result()
            _check_counts(self.port, case, result)
            self.judge.count(case)
            self.check_layers(case, result)
            self.check_outputs(case, result.outputs)
        for case in sides:
            result = self._run(case, []).result()
            self.judge.report.checked_rows += len(case.arrays[0])
            self.check_layers(case, result)
            self.check_outputs(case, result.outputs)
        answers = self.judge.answers(itertools.chain(first, further), self.outputs, PortRaisedError)
        for case, outputs in answers:
            self.check_outputs(case, outputs)
        self.judge.conclude(layers_agree=True)
        _add_layers(self.judge.report, self.port, self.errors)
        return self.judge.report

    def inputs(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return [*map(np.transpose, arrays, self.port.input_orders)]

    def outputs(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        return self.runner.ask(WrittenPort.outputs, self.inputs(arrays)).result()

    def check_outputs(self, case: Case, outputs: list[np.ndarray]) -> None:
        titles = (f"{place} ({end.name})" for place, end in enumerate(self.judge.report.outputs))
        views = output_views(self.port.plan)
        self.judge.require(case, dict(zip(titles, outputs, strict=True)), views)

    def check_layers(self, case: Case, result: Result) -> None:
        matches = self._matches(case, case.probes, result)
        if not all(match.fits for match in matches):
            matches = self._each_on_the_sources_input(case)
        for probe, match in zip(case.probes, matches, strict=False):
            name = probe.origin.name
            if not match.fits:
                words = Difference(match.error, "", 0).words
                raise self.judge.mismatch(f"The first layer that differs is {name}: {words}.")
            self.errors[name] = max(self.errors.get(name, 0), match.error)

    def _matches(
        self, case: Case, probes: list[layers.Probe], result: Result
    ) -> list[layers.Match]:
        inputs = [sample(x) for x in self.inputs(case.arrays) if not is_text(x)]
        return [*layers.matches(probes, [*inputs, *result.tensors])]

    def _each_on_the_sources_input(self, case: Case) -> list[layers.Match]:
        source, tensors = self.judge.cases.source, layers.WholeTensors(self.port.plan)
        source.run(case.arrays, tensors)
        matches = self._going_on_from(case, tensors.probes)
        if not all(match.fits for match in matches) and self.judge.is_repeatable:
            for seed in range(NOISY_RUNS):
                tensors.allow_for_noise(source, case.arrays, self.judge.rounding(seed))
            matches = self._going_on_from(case, tensors.probes)
        return matches

    def _going_on_from(self, case: Case, probes: list[layers.Probe]) -> list[layers.Match]:
        return self._matches(case, probes, self._run(case, probes).result())

    def _run(self, case: Case, probes: list[layers.Probe]) -> Future[Result]:
        expected = [probe.expected for probe in probes]
        return self.runner.ask(WrittenPort.run, self.inputs(case.arrays), expected)


def output_views(plan: Plan) -> list[View]:
    return [functools.partial(_arranged, order=end.order) for end in plan.outputs]


def _arranged(output: np.ndarray, order: Order) -> np.ndarray:
    """The source's output as the port's is."""
    if output.ndim == len(order) - 1:  # `squeeze()` drops a batch of one
        output = output[None]
    return output.transpose(order) if output.ndim == len(order) else output


def _check_counts(port: Port, case: Case, result: Result) -> None:
    for what, ours, theirs in (
        ("outputs", len(result.outputs), len(case.outputs)),
        ("trainable parameters", result.trainable_parameters, port.trainable_parameters),
    ):
        if ours != theirs:
            raise MismatchError(
                f"The port has {ours:,} {what}, and the source {theirs:,}. Nothing was written."
            )


def _outline(source: Source, port: Port) -> Report:
    graph = port.plan.graph
    names = graph.output_keys or [
        value.node.origin.name if value.node and value.node.origin.layer else f"output_{place}"
        for place, value in enumerate(graph.outputs)
    ]

    def endpoint(name: str, value: Value, order: Order) -> Endpoint:
        ported = [value.shape[axis] for axis in order]
        if source.framework is Framework.KERAS:
            return Endpoint(name, value.dtype, list(value.shape), ported, list(order))
        return Endpoint(name, value.dtype, ported, list(value.shape), np.argsort(order).tolist())

    takes = zip(graph.inputs, port.input_orders, strict=True)
    return Report(
        ok=True,
        source=source.framework.label,
        inputs=[endpoint(value.name or "input", value, order) for value, order in takes],
        outputs=list(map(endpoint, names, graph.outputs, port.output_orders)),
        trainable_parameters=port.trainable_parameters,
    )


def _add_layers(report: Report, port: Port, errors: dict[str, float]) -> None:
    graph = port.plan.graph

    def sides(name: str) -> tuple[str | None, str | None]:
        pair = name, port.layer_names.get(name)
        return pair if report.is_from_keras else (pair[1], pair[0])

    report.layers = [Layer(*sides(name), error) for name, error in errors.items()]
    places = {node.origin.name: place for place, node in reversed([*enumerate(graph.nodes)])}
    for note in sorted(dict.fromkeys(graph.notes), key=lambda note: places.get(note.layer, 0)):
        finding = Finding(
            Scope.TRAINING, note.cause, *sides(note.layer), note.message, note.fix, error=note.size
        )
        report.findings.append(finding)

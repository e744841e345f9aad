"""The stages of a conversion, which end in a verified port in a draft folder."""

from dataclasses import dataclass
from pathlib import Path

from ports import sources
from ports.checking import effects
from ports.checking.cases import Cases
from ports.checking.worker import Runner
from ports.conversion import backward, training
from ports.conversion.verify import Verifier
from ports.errors import PortsError, listed
from ports.framework import Framework
from ports.frameworks.adapter import ADAPTERS
from ports.graph.core import Graph, Unsupported
from ports.graph.training import Parts
from ports.ops.idioms import recognise_idioms
from ports.report.result import Report
from ports.sources.constructor import add_initializers, constructor_of
from ports.sources.given import Given
from ports.sources.reading import graph_of


@dataclass(frozen=True)
class Target:
    """The port that is asked for."""

    framework: Framework
    keep_layout: bool
    draft: Path  # the folder to write it in


def write_verified(
    opened: sources.Opened, given: Given, parts: Parts, target: Target, runner: Runner
) -> Report:
    if opened.framework is target.framework:
        raise PortsError(f"That is a {target.framework.label} model already.")
    if opened.parts and parts == Parts():
        parts = opened.parts
    adapter = ADAPTERS[opened.framework]
    adapter.check_parts(opened, parts)
    source = sources.source_of(opened, given)
    with effects.stateless(source, given):
        graph = graph_of(source, given)
        _refuse_unsupported(graph, adapter.way_around_unsupported)
    opened.not_compared += add_initializers(graph, opened.model, constructor_of(opened))
    recognise_idioms(graph)
    port = ADAPTERS[target.framework].write_port(graph, target.draft, target.keep_layout)
    runner.load(target.draft)
    cases = Cases(source, port.plan, given)
    # Both give the port its work at once, so that it does not wait while the source runs.
    checker = backward.Checker(source, port, cases, runner)
    verifier = Verifier(source, port, cases, runner)
    in_training = checker.check()  # first, for the notes that it makes
    report = verifier.verify()
    report.training_error = in_training.output_error
    report.gradient_error = in_training.gradient_error
    training.carry(opened, parts, port, cases, runner, report)
    report.not_compared += [*in_training.not_compared, *opened.not_compared]
    return report


def _refuse_unsupported(graph: Graph, way_out: str) -> None:
    problems: dict[tuple[str, str], None] = {}
    for node in graph.nodes:
        if isinstance(node.op, Unsupported):
            name, kind, place = node.origin.name, node.origin.kind, node.origin.place
            problems[f"{name} ({', '.join(filter(None, (kind, place)))})", node.op.reason] = None
    if problems:
        lines = [f"{layer}: {why}" for layer, why in problems]
        raise PortsError("These layers cannot be ported exactly:", *listed(lines, 100), way_out)

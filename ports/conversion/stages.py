"""The stages of a conversion, which end in a verified port in a draft folder."""

import functools
from dataclasses import dataclass
from pathlib import Path

from ports import sources
from ports.checking.cases import Cases
from ports.checking.own_gradients import scheduled_gradients
from ports.checking.worker import Runner
from ports.conversion import (
    backward,
    branches,
    draws,
    generation,
    half_precision,
    hyperparameters,
    loops,
    training,
    verify_state,
)
from ports.conversion.reading import Reading, read
from ports.conversion.verify import Verifier
from ports.errors import PortsError
from ports.framework import Framework
from ports.frameworks.adapter import ADAPTERS
from ports.frameworks.source import Generating
from ports.frameworks.writing import Draft, Port
from ports.graph.training import Parts
from ports.report.result import Report
from ports.sources.given import Given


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
    if opened.parts and not parts.has_torch_parts:
        parts = opened.parts
    ADAPTERS[opened.framework].check_parts(opened, parts)
    not_compared = [*opened.not_compared]
    reading = None
    try:
        reading = read(opened, given, generates=True, parts=parts)
        return _ported(reading, opened, parts, target, runner)
    except generation.GenerationError as error:
        opened.not_compared = [*not_compared, f"generation, so the port has no `generate`: {error}"]
    except PortsError as error:
        if not (reading and reading.graph.step):
            raise
        opened.not_compared = not_compared
        opened.step_failure = f"no port serves both the model and its own step: {error.args[-1]}"
    return _ported(read(opened, given), opened, parts, target, runner)


def _ported(
    original: Reading, opened: sources.Opened, parts: Parts, target: Target, runner: Runner
) -> Report:
    given, writer = original.given, ADAPTERS[target.framework]
    drafter = functools.partial(writer.draft_port, keep_layout=target.keep_layout)
    draft, variants = hyperparameters.draft_with_arguments(original, drafter)
    source = original.source

    def written(draft: Draft) -> tuple[Port, Cases, branches.SideCases]:
        draws.refuse_chance_in_control(original.graph)
        port = writer.write_port(draft, target.draft)
        runner.load(target.draft)
        runner.replay = draws.replay_for(port)
        cases = Cases(source, port.plan, given)
        return port, cases, branches.side_cases(port, cases, runner)

    with draws.replayed(source, original.graph):
        try:
            port, cases, sides = written(draft)
        except branches.MissedSidesError as error:
            branches.close_missed_sides(original.graph, error)
            original.graph.model_call.settings, variants = {}, []  # which would take other sides
            port, cases, sides = written(drafter([original.graph]))
        if (decoding := original.graph.decoding) and isinstance(source, Generating):
            original.graph.not_compared += generation.verify(source, decoding, cases, runner)
        loops.add_turn_cases(sides, port, cases, runner)
        # Both give the port its work at once, so that it does not wait while the source runs.
        checker = backward.Checker(source, port, cases, runner, sides.training)
        verifier = Verifier(source, port, cases, runner)
        about_draws = draws.count(port, cases, runner)
        in_training = checker.check()  # first, for the notes that it makes
        port.plan.graph.notes += scheduled_gradients(source, port.plan.graph, cases[1].arrays)
        report = verifier.verify(sides.inference)
        report.generates = bool(decoding)
        report.training_error = in_training.output_error
        report.gradient_error = in_training.gradient_error
        verify_state.verify(port, cases, runner, report)
        if dtype := original.graph.half_precision:
            half_precision.measure(dtype, verifier, report)
        if variants:
            report.not_compared += hyperparameters.prove(port, variants[-1], runner)
        hyperparameters.add_to_report(report, original, port, variants)
        training.carry(opened, parts, port, cases, runner, report)
    report.not_compared += [*sides.not_compared, *in_training.not_compared, *about_draws]
    report.not_compared += [*dict.fromkeys(original.graph.not_compared), *opened.not_compared]
    return report

"""The cases on which a port's loops run their bodies. No body is claimed without one."""

from collections.abc import Callable

import numpy as np

from ports.checking.cases import MAX_ROWS, Cases
from ports.checking.coverage import Side
from ports.checking.sides import Arrays, Coverage, cover
from ports.checking.worker import Runner
from ports.checking.written_port import WrittenPort
from ports.conversion.branches import SideCases
from ports.errors import PortsError, listed
from ports.framework import Framework
from ports.frameworks.writing import Port
from ports.ops.loop import Loop


def add_turn_cases(sides: SideCases, port: Port, cases: Cases, runner: Runner) -> None:
    """Refuses a port with a loop that no input enters. One from PyTorch was traced in its body."""
    nodes = [node for node in cases.graph.all_nodes() if isinstance(node.op, Loop)]
    if not nodes or cases.source.framework is Framework.TORCH:
        return
    names = {path: name for name, path in port.layer_names.items()}
    layers = " or ".join(dict.fromkeys(node.origin.name for node in nodes))

    def missed(coverage: Coverage) -> list[str]:
        idle = (side for side in coverage.missed if side.outcome)
        return [f"{names.get(s.module) or layers}, in its loop `{s.condition}`" for s in idle]

    inference = _coverage(port, cases, runner, WrittenPort.outputs)
    if missed(inference):
        raise PortsError(
            "No input was found on which these loops run, so they cannot be verified:",
            *listed(missed(inference), 100),
            *filter(None, [inference.failure]),
            f"Pass rows on which they run with --example, among its first {MAX_ROWS}.",
        )
    training = _coverage(port, cases, runner, WrittenPort.outputs_in_training)
    sides.inference += inference.cases
    sides.training += training.cases
    sides.not_compared += [
        f"training mode and gradients in {loop}, since no input was found on which that runs"
        for loop in missed(training)
    ]


def _coverage(port: Port, cases: Cases, runner: Runner, method: Callable[..., object]) -> Coverage:
    def turns_of(arrays: Arrays) -> list[Side]:
        given = [*map(np.transpose, arrays, port.input_orders)]
        return runner.ask(WrittenPort.turns, port.classes, method, given).result()

    found = cover(cases, turns_of)
    # The usual case is checked anyway, and is enough where every loop runs on it.
    every = {side for path in found.paths for side in path}
    if not cases.may_not_end and found.paths and every == set(found.paths[0]):
        found.cases = [case for case in found.cases[:1] if case.arrays is not cases[1].arrays]
    return found

"""The cases on which each side of a port's branches is checked. No side is claimed without one."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ports.checking.cases import MAX_ROWS, Case, Cases
from ports.checking.coverage import Side
from ports.checking.sides import Arrays, Coverage, cover
from ports.checking.worker import Runner
from ports.checking.written_port import WrittenPort
from ports.errors import PortsError, listed
from ports.frameworks.writing import Port
from ports.ops.branch import Branch


@dataclass
class SideCases:
    inference: list[Case] = field(default_factory=list)
    training: list[Case] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)


def side_cases(port: Port, cases: Cases, runner: Runner) -> SideCases:
    """Refuses a port with a side that no input takes in inference."""
    if not cases.has_branches:
        return SideCases()
    inference = coverage_of(port, cases, runner, WrittenPort.outputs)
    if inference.missed or not inference.cases:
        problems = [describe(side, port) for side in inference.missed]
        raise PortsError(
            "No input was found that takes these sides of branches, so they cannot be verified:",
            *listed(problems or _branching_layers(port), 100),
            *filter(None, [inference.failure]),
            f"Pass rows that take each side with --example, among its first {MAX_ROWS}.",
        )
    # Batch statistics and dropout may send the same input another way.
    training = coverage_of(port, cases, runner, WrittenPort.outputs_in_training)
    left_out = [
        f"training mode and gradients in {describe(side, port)}, since no input was found for that"
        for side in training.missed
    ]
    return SideCases(inference.cases, training.cases, left_out)


def coverage_of(
    port: Port, cases: Cases, runner: Runner, method: Callable[..., object], *first: object
) -> Coverage:
    """`method` of the written port takes the arguments `first`, and then the inputs."""
    orders = [end.order for end in cases.plan.inputs]

    def sides_of(arrays: Arrays) -> set[Side]:
        arguments = (*first, [*map(np.transpose, arrays, orders)])
        return runner.ask(WrittenPort.sides, port.classes, method, arguments).result()

    return cover(cases, sides_of)


def describe(side: Side, port: Port) -> str:
    names = {path: name for name, path in port.layer_names.items()}
    layer = names.get(side.module) or side.module or " or ".join(_branching_layers(port))
    return f"{layer}, where `{side.condition}` is {str(side.outcome).lower()}"


def _branching_layers(port: Port) -> list[str]:
    nodes = (node for node in port.plan.graph.nodes if isinstance(node.op, Branch))
    return list(dict.fromkeys(node.origin.name for node in nodes))

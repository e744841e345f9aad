"""The cases on which each side of a port's branches is checked. No side is claimed without one."""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ports.checking import effects
from ports.checking.cases import MAX_ROWS, Case, Cases
from ports.checking.coverage import Side
from ports.checking.sides import Arrays, Coverage, cover
from ports.checking.worker import Runner
from ports.checking.written_port import WrittenPort
from ports.errors import PortsError, listed
from ports.frameworks.writing import Port
from ports.graph.core import Graph, Node, walk
from ports.ops.branch import Branch
from ports.ops.loop import Loop


@dataclass
class SideCases:
    inference: list[Case] = field(default_factory=list)
    training: list[Case] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)


class MissedSidesError(PortsError):
    """No input was found for some sides."""

    def __init__(self, port: Port, coverage: Coverage) -> None:
        problems = [describe(side, port) for side in coverage.missed]
        super().__init__(
            "No input was found that takes these sides of branches, so they cannot be verified:",
            *listed(problems or _branching_layers(port), 100),
            *filter(None, [coverage.failure]),
            f"Pass rows that take each side with --example, among its first {MAX_ROWS}.",
        )
        self.coverage = coverage


def close_missed_sides(graph: Graph, error: MissedSidesError) -> None:
    """Have the port raise on them. A port takes its branches in the order of the graph's."""
    taken: dict[Node, set[bool]] = defaultdict(set)

    def follow(nodes: list[Node], outcomes: deque[bool]) -> None:
        for node in nodes:
            if isinstance(node.op, Branch) and outcomes:
                taken[node].add(outcome := outcomes.popleft())
                follow((node.op.then if outcome else node.op.otherwise).nodes, outcomes)

    loops = (node for node in graph.all_nodes() if isinstance(node.op, Loop))
    is_repeated = any(isinstance(node.op, Branch) for node in walk(list(loops)))
    if error.coverage.failure or is_repeated:
        raise error
    for path in error.coverage.paths:
        follow(graph.nodes, deque(side.outcome for side in path))
    for node, outcomes in taken.items():
        if len(outcomes) == 1:
            assert isinstance(node.op, Branch)
            node.op = dataclasses.replace(node.op, always=outcomes.pop())


def side_cases(port: Port, cases: Cases, runner: Runner) -> SideCases:
    """Refuses a port with a side that no input takes in inference, unless it raises there."""
    if not cases.has_branches:
        return SideCases()
    inference = coverage_of(port, cases, runner, WrittenPort.outputs)
    ops = (node.op for node in cases.graph.all_nodes())
    closed = sum(isinstance(op, Branch) and op.always is not None for op in ops)
    if len(inference.missed) != closed or not inference.cases or (closed and inference.failure):
        raise MissedSidesError(port, inference)
    on_each_path = dict(zip(map(tuple, inference.paths), inference.cases, strict=True))
    pairs = [pair for case in on_each_path.values() for pair in _calls_in_turn(cases, case)]
    effects.refuse_state_on_a_side(cases.source, pairs)
    # Batch statistics and dropout may send the same input another way.
    training = coverage_of(port, cases, runner, WrittenPort.outputs_in_training)
    left_out = [
        f"{describe(side, port)}, since no input was found for that: the port raises there. "
        "To have it verified, pass rows that take it with --example"
        for side in inference.missed
    ]
    left_out += [
        f"training mode and gradients in {describe(side, port)}, since no input was found for that"
        for side in training.missed
        if side not in inference.missed
    ]
    return SideCases(inference.cases, training.cases, left_out)


def _calls_in_turn(cases: Cases, case: Case) -> Iterator[tuple[Arrays, Arrays]]:
    """The case before ordinary inputs, and longer inputs before the case."""
    yield case.arrays, cases[1].arrays
    if cases.graph.has_open_axes:
        shapes = [
            (
                shape[0],
                *(
                    fixed or n + 1 + n // 4
                    for fixed, n in zip(value.shape[1:], shape[1:], strict=True)
                ),
            )
            for value, shape in zip(cases.graph.inputs, case.shapes, strict=True)
        ]
        yield cases.like_ordinary(shapes, np.random.default_rng(0)), case.arrays


def coverage_of(
    port: Port, cases: Cases, runner: Runner, method: Callable[..., object], *first: object
) -> Coverage:
    """`method` of the written port takes the arguments `first`, and then the inputs."""
    orders = [end.order for end in cases.plan.inputs]

    def sides_of(arrays: Arrays) -> list[Side]:
        arguments = (*first, [*map(np.transpose, arrays, orders)])
        return runner.ask(WrittenPort.sides, port.classes, method, arguments).result()

    return cover(cases, sides_of)


def describe(side: Side, port: Port) -> str:
    names = {path: name for name, path in port.layer_names.items()}
    layer = names.get(side.module) or side.module or " or ".join(_branching_layers(port))
    return f"{layer}, where `{side.condition}` is {str(side.outcome).lower()}"


def _branching_layers(port: Port) -> list[str]:
    nodes = (node for node in port.plan.graph.all_nodes() if isinstance(node.op, Branch))
    return list(dict.fromkeys(node.origin.name for node in nodes))

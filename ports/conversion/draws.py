"""Checking a port that draws random numbers. Both sides replay the same ones throughout."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress

import numpy as np

from ports.checking import effects
from ports.checking.cases import Cases
from ports.checking.worker import PortRaisedError, Runner
from ports.checking.written_port import WrittenPort
from ports.conversion.registered_draws import check_replayed
from ports.errors import MismatchError, ModelError, PortsError
from ports.frameworks.adapter import ADAPTERS
from ports.frameworks.replay import ACTIVE, Replay, Tally
from ports.frameworks.source import Source
from ports.frameworks.writing import Port
from ports.graph.core import Graph, Note, Value, walk
from ports.ops.branch import Branch
from ports.ops.loop import Loop
from ports.ops.registered import Registered, ports_in
from ports.ops.sampling import draws
from ports.report.causes import Cause


def _drawing_classes(graph: Graph) -> set[str]:
    """There are none where the only noise is that of stock layers in training.

    What is registered was not read, and so may draw.
    """
    nodes = [*graph.all_nodes(), *(graph.step.all_nodes() if graph.step else ())]
    origins = [node.origin for node in nodes if draws(node.op) or isinstance(node.op, Registered)]
    return {each.kind for origin in origins for each in (origin, *origin.scopes)}


def replayed(source: Source, graph: Graph) -> AbstractContextManager[None]:
    classes = _drawing_classes(graph)
    return ADAPTERS[source.framework].replaying(Replay(classes)) if classes else nullcontext()


def replay_for(port: Port) -> Replay | None:
    """If the source has one."""
    registered = [each.__name__ for each in ports_in(port.plan.graph)]
    return Replay([*port.classes, *registered]) if ACTIVE.get() else None


def refuse_chance_in_control(graph: Graph) -> None:
    """A replay has one outcome for each draw. It may miss a side, or keep a loop from ending."""
    by_chance: set[Value] = set()
    for node in graph.all_nodes():
        op, problem = node.op, ""
        draws_inside = any(draws(inner.op) for inner in walk([node]))
        if isinstance(op, Branch) and op.always is not None and node.inputs[0] in by_chance:
            problem = "branches on a random number"
        if isinstance(op, Loop) and op.condition and draws_inside:
            problem = "draws random numbers in a loop that runs until a condition holds"
        if problem:
            raise PortsError(
                f"{node.origin.name} {problem}, which cannot be verified.",
                "Compute every outcome, and choose between them with `where`.",
            )
        if draws_inside or not by_chance.isdisjoint(node.uses):
            by_chance.update(node.outputs)


def count(port: Port, cases: Cases, runner: Runner) -> list[str]:
    """A replay gives alike draws the same numbers, so one could pass for two, or two for one.

    Gives what is left uncompared. What the port lacks in training is entered in the graph's notes.
    """
    if runner.replay is None:
        return []
    rehearsal, arrays = effects.rehearsal_of(cases.source), cases[1].arrays
    inputs, left_out = [*map(np.transpose, arrays, port.input_orders)], []
    check_replayed(cases.source, rehearsal, port.plan.graph, arrays)

    def tallies(training: bool) -> tuple[Tally, Tally]:
        answer = runner.ask(WrittenPort.draws, inputs, training)
        return rehearsal.draws(arrays, training), answer.result()

    theirs, ours = tallies(training=False)
    for kind in ours:
        if ours[kind] != theirs[kind]:
            raise MismatchError(
                "Verification failed, and nothing was written.",
                f"The port draws {_described([kind])} {ours[kind]} times, and the source "
                f"{theirs[kind]} times.",
            )
    if unused := theirs - ours:  # no output was seen to depend on them
        left_out.append(f"other outcomes of {_described(unused)}, which only the source draws")
    with suppress(ModelError, PortRaisedError):  # checking the gradients says what cannot run
        theirs, ours = tallies(training=True)
        if differing := (theirs - ours) + (ours - theirs):
            message = f"In training the port does not draw {_described(differing)} as often."
            note = Note(Cause.TRAINING_BRANCH, rehearsal.root, message, effects.BY_HAND)
            port.plan.graph.notes.append(note)
    return left_out


def _described(kinds: Iterable[tuple[str, tuple[int, ...]]]) -> str:
    return " and ".join(f"{name} numbers of shape {shape}" for name, shape in kinds)

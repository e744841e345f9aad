"""Checking a port that draws random numbers. Both sides replay the same ones throughout."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress

import numpy as np

from ports.checking import effects
from ports.checking.cases import Cases
from ports.checking.worker import PortRaisedError, Runner
from ports.checking.written_port import WrittenPort
from ports.conversion.registered_draws import check_replayed
from ports.errors import MismatchError, ModelError
from ports.frameworks.adapter import ADAPTERS
from ports.frameworks.replay import ACTIVE, Replay, Tally
from ports.frameworks.source import Source
from ports.frameworks.writing import Port
from ports.graph.core import Graph, Note, walk
from ports.ops.branch import Branch
from ports.ops.in_training import InTraining
from ports.ops.registered import Registered, ports_in
from ports.ops.sampling import draws
from ports.report.causes import Cause


def _drawing_classes(graph: Graph) -> set[str]:
    """There are none where the only noise is that of stock layers in training.

    What is registered was not read, and so may draw.
    """
    nodes = graph.all_nodes()
    origins = [node.origin for node in nodes if draws(node.op) or isinstance(node.op, Registered)]
    return {each.kind for origin in origins for each in (origin, *origin.scopes)}


def replayed(source: Source, graph: Graph) -> AbstractContextManager[None]:
    classes = _drawing_classes(graph)
    return ADAPTERS[source.framework].replaying(Replay(classes)) if classes else nullcontext()


def replay_for(port: Port) -> Replay | None:
    """If the source has one."""
    registered = [each.__name__ for each in ports_in(port.plan.graph)]
    return Replay([*port.classes, *registered]) if ACTIVE.get() else None


def count(port: Port, cases: Cases, runner: Runner) -> list[str]:
    """A replay gives alike draws the same numbers, so one could pass for two, or two for one.

    Gives what is left uncompared. What the port lacks in training is entered in the graph's notes.
    """
    if runner.replay is None:
        return []
    rehearsal, arrays = effects.rehearsal_of(cases.source), cases[1].arrays
    inputs, left_out = [*map(np.transpose, arrays, port.input_orders)], _untaken_sides(port)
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


def _untaken_sides(port: Port) -> list[str]:
    noisy = [node for node in port.plan.graph.nodes if isinstance(node.op, InTraining)]
    layers = [node.origin.name for node in walk(noisy) if isinstance(node.op, Branch)]
    return [
        f"one side of the branch that {name} takes in training" for name in dict.fromkeys(layers)
    ]


def _described(kinds: Iterable[tuple[str, tuple[int, ...]]]) -> str:
    return " and ".join(f"{name} numbers of shape {shape}" for name, shape in kinds)

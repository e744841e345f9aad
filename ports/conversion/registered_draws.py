"""A registered layer was not read, so it may draw in ways that no replay stands in for."""

from contextlib import suppress

import numpy as np

from ports import tolerances
from ports.checking import effects
from ports.errors import ModelError, PortsError
from ports.frameworks.rehearsal import Arrays, Rehearsal
from ports.frameworks.source import Source
from ports.graph.core import Graph, Note
from ports.ops.registered import Registered
from ports.report.causes import Cause

UNREPLAYED = "random numbers that cannot be replayed, so no port of that can be checked"


def check_replayed(source: Source, rehearsal: Rehearsal, graph: Graph, arrays: Arrays) -> None:
    """Under a replay, a source that differs from itself has drawn outside of it."""
    names = [node.origin.name for node in graph.all_nodes() if isinstance(node.op, Registered)]
    if not names:
        return
    if not _agree(source.run(arrays), source.run(arrays)):
        raise PortsError(
            f"{' or '.join(dict.fromkeys(names))} draws {UNREPLAYED}.",
            "Draw as docs/randomness.md lists, or pass the numbers in as an input.",
        )

    def in_training() -> Arrays:
        try:
            return rehearsal.call(arrays, training=True)
        finally:
            rehearsal.state.restore()

    with suppress(ModelError):  # checking the gradients says that it cannot run in training
        if not _agree(in_training(), in_training()):
            message = f"In training it draws {UNREPLAYED}."
            graph.notes.append(
                Note(Cause.TRAINING_BRANCH, rehearsal.root, message, effects.BY_HAND)
            )


def _agree(first: Arrays, second: Arrays) -> bool:
    return all(
        a.shape == b.shape and np.allclose(a, b, tolerances.OUTPUTS, equal_nan=True)
        for a, b in zip(first, second, strict=True)
        if a.dtype.kind in "biufc"
    )

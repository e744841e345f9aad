"""A backward function that may follow a schedule, which no single backward pass shows."""

from ports.checking.effects import rehearsal_of
from ports.checking.memory import Memory
from ports.errors import ModelError
from ports.frameworks.rehearsal import Arrays
from ports.frameworks.source import Source
from ports.graph.core import Graph, Note
from ports.ops.gradients import WithGradient
from ports.report.causes import Cause


def scheduled_gradients(source: Source, graph: Graph, arrays: Arrays) -> list[Note]:
    """A note for each layer that has a gradient of its own, and counts its calls in training."""
    origins = [node.origin for node in graph.all_nodes() if isinstance(node.op, WithGradient)]
    if not origins:
        return []
    rehearsal = rehearsal_of(source)
    layers = {
        rehearsal.root,
        *(each.name for origin in origins for each in (origin, *origin.scopes)),
    }
    try:
        changes = Memory(rehearsal, arrays, training=True, carried=source.state).changes
    except ModelError:
        return []
    counters = {
        slot.layer: slot.name
        for slot, value in changes.items()
        if slot.layer in layers and _is_one_number(value)
    }
    fix = "If the gradient follows it, do the same in model.py."
    return [
        Note(
            Cause.CUSTOM_GRADIENT,
            layer,
            f"In training it changes {name}, and the port's backward function has fixed numbers.",
            fix,
        )
        for layer, name in counters.items()
    ]


def _is_one_number(value: object) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) in ((), (1,))

"""The layer call that each op of a trace belongs to."""

from collections.abc import Iterator

import tensorflow as tf

from ports.frameworks.keras.branches import loop_graphs, sides_of
from ports.frameworks.keras.trace import LayerCall, Trace

OwnedOp = tuple[tf.Operation, LayerCall | None]  # with the innermost call around it


def owned_ops(trace: Trace, graph: tf.Graph, around: LayerCall | None = None) -> list[OwnedOp]:
    """`around` is the call that the whole graph is in, if it is a side of a branch."""
    owners = [around] * graph.version
    for call in trace.calls:
        if call.graph is graph:
            owners[call.start : call.stop] = [call] * (call.stop - call.start)
    return list(zip(graph.get_operations(), owners, strict=True))


def with_sides(trace: Trace, ops: list[OwnedOp]) -> Iterator[OwnedOp]:
    for op, call in ops:
        yield op, call
        for side in (*sides_of(op), *loop_graphs(op)):
            yield from with_sides(trace, owned_ops(trace, side, call))

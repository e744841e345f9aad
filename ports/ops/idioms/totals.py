"""The sums and means that a loss ends in, as one would write them."""

import functools

from ports.ops.elementwise import Elementwise
from ports.ops.idioms.matching import Rewrite, Rewrites, Surroundings
from ports.ops.reduce import Reduce
from ports.ops.shape import Join


def total(around: Surroundings) -> Rewrites:
    """A sum of stacked numbers is `a + b`, and a mean of means is one mean."""
    node = around.node
    op, result = node.op, node.outputs[0] if node.outputs else None
    if not (isinstance(op, Reduce) and result and result.rank == 0 and result.dtype == "float32"):
        return
    if not (before := around.maker(node.inputs[0])):
        return
    rewrite, parts = Rewrite(result, [before, node]), before.inputs
    is_stack = isinstance(before.op, Join) and before.op.stack and before.outputs[0].rank == 1
    if op.method == "sum" and is_stack and len(parts) > 1:
        if all(part.constant is None for part in parts):
            functools.reduce(functools.partial(rewrite.call.add, Elementwise("AddV2")), parts)
            yield rewrite
    elif op.method == "mean" and isinstance(before.op, Reduce) and before.op.method == "mean":
        rewrite.call.add(Reduce("mean", tuple(range(parts[0].rank)), keep=False), parts[0])
        yield rewrite

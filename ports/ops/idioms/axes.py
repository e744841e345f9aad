"""Reshapes that leave the open axes alone, as those into heads and back do.

TensorFlow spells out every size of a reshape, often from another tensor than the one that it
reshapes. Where those sizes are provably the tensor's own, the port does without them.
"""

import functools
from collections.abc import Sequence

from ports.graph.core import Node, Value
from ports.graph.formulas import UNKNOWN, Axis, Formula
from ports.ops.idioms.contractions import contraction
from ports.ops.idioms.matching import Rewrite, Rewrites, Surroundings
from ports.ops.indexing import ALL, Index
from ports.ops.lengths import Lengths, combined
from ports.ops.rearrange import RepeatEach
from ports.ops.regroup import Regroup
from ports.ops.shape import Repeat, Reshape

MAX_STEPS_BACK = 40


class LocalLengths(Lengths):
    """In terms of what enters one module, so that all calls of the module find the same."""

    def __init__(self, around: Surroundings) -> None:
        self.inputs, self.around = {}, around
        self.of_axis = functools.cache(self._of_axis)
        self._symbols, self._depth = 0, 0

    def _of_axis(self, value: Value, axis: int) -> Formula:
        if length := value.shape[axis]:
            return Formula.of(length)
        node, found = self.around.maker(value), UNKNOWN
        if node and self._depth < MAX_STEPS_BACK:
            self._depth += 1
            found = self._of_product(node, axis) or super()._of_axis(value, axis)
            self._depth -= 1
        if found.is_known:
            return found
        self._symbols += 1
        return Formula.of(Axis(self._symbols, axis))

    def _of_product(self, node: Node, axis: int) -> Formula | None:
        if not (product := contraction(node)):
            return None
        letter = product.result.letters[axis]
        operands = (each for each in (product.left, product.right) if letter in each.letters)
        lengths = (self.of_axis(each.value, each.letters.index(letter)) for each in operands)
        return functools.reduce(functools.partial(combined, "max"), lengths)


def regrouped_axes(around: Surroundings) -> Rewrites:
    node = around.node
    if type(node.op) is not Reshape or node.outputs[0].shape.count(None) < 2:
        return
    x, y, lengths = node.inputs[0], node.outputs[0], LocalLengths(around)
    before, after = ([lengths.of_axis(v, axis) for axis in range(v.rank)] for v in (x, y))
    if repeated := _repeated(around, x):
        original, op = repeated
        if _merges(before, after, op.axis) and y.rank == original.rank:
            rewrite = Rewrite(y, [node])
            rewrite.call.add(op, original)
            yield rewrite
    fewer, more = sorted((before, after), key=len)
    axis = next((axis for axis in reversed(range(len(fewer))) if _merges(more, fewer, axis)), None)
    if axis is not None:
        rewrite = Rewrite(y, [node])
        rewrite.call.add(Regroup(node.op.shape, axis), x)
        yield rewrite


def _merges(more: Sequence[Formula], fewer: Sequence[Formula], axis: int) -> bool:
    """Whether they differ only in that fixed axes from this one on become one."""
    end = axis + len(more) - len(fewer) + 1
    keeps_others = more[:axis] == fewer[:axis] and more[end:] == fewer[axis + 1 :]
    is_fixed = all(length.constant for length in (*more[axis:end], fewer[axis]))
    return len(more) > len(fewer) and keeps_others and is_fixed


def _repeated(around: Surroundings, value: Value) -> tuple[Value, RepeatEach] | None:
    """`tf.repeat` adds an axis and tiles along it, before it reshapes."""
    match around.maker(value):
        case Node(Repeat("repeat", counts), [expanded]):
            maker = around.maker(expanded)
        case _:
            return None
    match maker:
        case Node(Index(items), [x]) if items.count(ALL) == x.rank == len(items) - 1:
            new = items.index(None)
            count = counts[new]
            if new and isinstance(count, int) and set(counts[:new] + counts[new + 1 :]) == {1}:
                return x, RepeatEach(new - 1, count)
    return None

"""The length of an axis anywhere in a graph, as a formula in the inputs' axes."""

import functools
import math

from ports.graph.core import Graph, Node, Size, Value
from ports.graph.formulas import UNKNOWN, Formula, larger, smaller
from ports.graph.signature import Condition
from ports.ops import sizes
from ports.ops.augmentation import Augmentation
from ports.ops.branch import Branch
from ports.ops.conv import ConvTranspose
from ports.ops.dense import Flatten
from ports.ops.elementwise import Elementwise
from ports.ops.indexing import ALL, Gather, Index
from ports.ops.pad import Pad
from ports.ops.reduce import Reduce
from ports.ops.scatter import Segments
from ports.ops.shape import Join, Repeat, Reshape, Split, Transpose
from ports.ops.windows import Window


class Lengths:
    """An axis that has passed through any op but the common ones is `UNKNOWN`."""

    def __init__(self, graph: Graph) -> None:
        self.inputs = dict(zip(graph.inputs, graph.signature.inputs, strict=True))
        self.of_axis = functools.cache(self._of_axis)

    def of_size(self, size: Size) -> Formula:
        if not isinstance(size, Value):
            return Formula.of(size)
        if size.constant is not None:
            is_whole = size.constant.size == 1 and size.constant.dtype.kind == "i"
            return Formula.of(size.constant.item()) if is_whole else UNKNOWN
        match size.node:
            case Node(sizes.Length(axis), [x]):
                return self.of_axis(x, axis)
            case Node(sizes.Arithmetic(sign, operands)):
                return combined(sign, *map(self.of_size, operands))
        return UNKNOWN

    def _of_axis(self, value: Value, axis: int) -> Formula:
        if (length := value.shape[axis]) is not None:
            return Formula.of(length)
        if value in self.inputs:
            return Formula.of(self.inputs[value].shape[axis] or 0)
        if not (value.node and value.node.inputs):
            return UNKNOWN
        op, inputs, x = value.node.op, value.node.inputs, value.node.inputs[0]
        match op:
            case Elementwise():
                back = axis - value.rank
                aligned = [self.of_axis(v, v.rank + back) for v in inputs if v.rank >= -back]
                return functools.reduce(functools.partial(combined, "max"), aligned or [UNKNOWN])
            case Branch(then, otherwise):
                place = value.node.outputs.index(value)
                ours, theirs = (
                    self.of_axis(side.results[place], axis) for side in (then, otherwise)
                )
                return ours if ours == theirs else UNKNOWN
            case Transpose(axes):
                return self.of_axis(x, axes[axis])
            case Reduce(_, axes, keep):
                return self.of_axis(x, [a for a in range(x.rank) if keep or a not in axes][axis])
            case Join(along, False) if along == axis:
                return sum((self.of_axis(part, axis) for part in inputs), Formula.of(0))
            case Join(_, False):
                return self.of_axis(x, axis)
            case Join(along, True):
                return self.of_axis(x, axis - 1 if axis > along else axis)
            case Split(along, _, False) if along != axis:
                return self.of_axis(x, axis)
            case Repeat("repeat", counts) if len(counts) == x.rank:
                return combined("*", self.of_axis(x, axis), self.of_size(counts[axis]))
            case Reshape(shape) if _is_a_length(shape[axis]):
                return self.of_size(shape[axis])
            case Reshape() if _has_one_open_axis(x, value):
                return self.of_axis(x, x.shape.index(None))
            case Pad(pads):
                return sum(map(self.of_size, pads[axis]), self.of_axis(x, axis))
            case Index(items):
                place = [p for p, item in enumerate(items) if isinstance(item, slice | None)][axis]
                source = place - items[:place].count(None)
                return self.of_axis(x, source) if items[place] == ALL else UNKNOWN
            case sizes.Create("full", lengths) | sizes.Create("arange", [_] as lengths):
                return self.of_size(lengths[axis])
            case Segments(_, count):
                return self.of_axis(x, axis) if axis else self.of_size(count)
            case Gather(along, pointwise):
                index = inputs[1]
                if pointwise or along <= axis < along + index.rank:
                    return self.of_axis(index, axis if pointwise else axis - along)
                return self.of_axis(x, axis if axis < along else axis - index.rank + 1)
            case Window() | Flatten() | Augmentation() if axis == 0:
                return self.of_axis(x, 0)
            case Window() if not isinstance(op, ConvTranspose):
                return _slid(op, self.of_axis(x, axis), op.order(x.rank).index(axis) - 2)
        follows = op.keeps_open_axes and (axis == 0 or value is value.node.outputs[0])
        return self.of_axis(x, axis) if follows and axis < x.rank else UNKNOWN


def _is_a_length(size: Size) -> bool:
    """A computed size might come to -1, which stands for the rest."""
    return isinstance(size, Value) and bool(size.node and isinstance(size.node.op, sizes.Length))


def _has_one_open_axis(*values: Value) -> bool:
    """Each of them, beside equally many fixed places."""
    fixed = {math.prod(filter(None, value.shape)) for value in values}
    return len(fixed) == 1 and all(value.shape.count(None) == 1 for value in values)


def combined(sign: str, a: Formula, b: Formula) -> Formula:
    if not (a.is_known and b.is_known):
        return UNKNOWN
    if sign in ("min", "max"):
        return (smaller if sign == "min" else larger)(a, b, {})
    return sizes.OPERATORS[sign](a, b)


def _slid(window: Window, length: Formula, place: int) -> Formula:
    if place < 0 or not length.is_known:
        return UNKNOWN
    if window.padding not in ("same", "causal"):
        padding = 0 if isinstance(window.padding, str) else sum(window.padding[place])
        length += padding - window.extents[place] + 1
    return length.divided_up(window.strides[place])


def require(graph: Graph, condition: Condition) -> None:
    """Enter a condition in the signature, or why the port cannot check it."""
    signature = graph.signature
    if not condition.formula.is_known:
        signature.unfollowed = signature.unfollowed or (
            f"{condition.place} branches on the size of an open axis that earlier layers have "
            "changed. A port cannot follow that."
        )
    elif not condition.always_holds({}) and condition not in signature.conditions:
        signature.conditions.append(condition)

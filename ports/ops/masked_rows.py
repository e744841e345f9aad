"""`x[mask]` at a size that does not follow the mask's values, so that a loss can be compiled.

All rows are kept, and the reductions over them leave out those that the mask does not select.
"""

import dataclasses
from dataclasses import dataclass, field

from ports.codegen import tree
from ports.codegen.keras_emitter import KerasEmitter
from ports.graph.core import SIZE, Graph, Node, Op, Region, Value, walk
from ports.ops.activation import Activation
from ports.ops.branch import Branch
from ports.ops.cross_entropy import CrossEntropy
from ports.ops.elementwise import Cast, Elementwise
from ports.ops.gather import TakeAt
from ports.ops.indexing import ALL, Gather, Index, OneHot
from ports.ops.reduce import Reduce
from ports.ops.selection import Nonzero
from ports.ops.sizes import Arithmetic, Length

REDUCTIONS = ("sum", "mean", "amax", "amin")


@dataclass(frozen=True)
class Masked(Op):
    """A call of a helper in `keras_ref/compat/masks.py`."""

    function: str
    options: tuple[tuple[str, object], ...] = ()

    def to_keras(self, emitter: KerasEmitter) -> None:
        inputs = map(emitter.get, emitter.inputs)
        emitter.give(tree.call(self.function, *inputs, **dict(self.options)))


class MixedRowsError(Exception):
    """A step needs the selected rows to stand by themselves."""


def keep_all_rows(graph: Graph) -> None:
    """Where that cannot be done, the graph stays as it is."""
    if not any(isinstance(node.op, Nonzero) for node in graph.all_nodes()):
        return
    try:
        graph.nodes = Rewriter().region(Region(graph.nodes, graph.outputs)).nodes
    except MixedRowsError:
        return
    for node in walk(graph.nodes):
        for value in node.outputs:
            value.node = node


@dataclass
class Rewriter:
    places: dict[Value, Node] = field(default_factory=dict)  # the results of each `Nonzero`
    masks: dict[Value, Value] = field(default_factory=dict)  # of the values with selected rows
    counts: set[Value] = field(default_factory=set)  # sizes that follow from a number of those

    def region(self, region: Region) -> Region:
        nodes = [new for node in region.nodes for new in self._nodes(node)]
        if any(value in self.masks or value in self.places for value in region.results):
            raise MixedRowsError
        return dataclasses.replace(region, nodes=nodes)

    def _nodes(self, node: Node) -> list[Node]:
        op = node.op
        if isinstance(op, Nonzero):
            self.places |= dict.fromkeys(node.outputs, node)
            return []
        if isinstance(op, Branch) and node.inputs[0] not in self.masks:
            then, otherwise = self.region(op.then), self.region(op.otherwise)
            branch = dataclasses.replace(op, then=then, otherwise=otherwise)
            return [dataclasses.replace(node, op=branch)]
        if self.counts.intersection(node.uses):
            if not isinstance(op, Arithmetic | Elementwise | Cast):
                raise MixedRowsError
            self.counts.update(value for value in node.outputs if value.dtype == SIZE)
        if any(value in self.places for value in node.uses):
            return [self._selection(node)]
        masks = {self.masks[value] for value in node.uses if value in self.masks}
        if len(masks) > 1:
            raise MixedRowsError
        return self._on_rows(node, masks.pop()) if masks else [node]

    def _selection(self, node: Node) -> Node:
        x, *indices = node.inputs
        search = self.places.get(indices[0]) if indices else None
        selects = node.op in (Gather(0), TakeAt()) and search and search.outputs == tuple(indices)
        if not (selects and search) or x in self.masks or search.inputs[0] in self.masks:
            raise MixedRowsError
        mask = self.masks[node.outputs[0]] = search.inputs[0]
        return dataclasses.replace(node, op=Masked("padded_selection"), inputs=(x, mask))

    def _on_rows(self, node: Node, mask: Value) -> list[Node]:
        op, x = node.op, node.inputs[0] if node.inputs else None
        if self._treats_rows_alike(node):
            self.masks[node.outputs[0]] = mask
            return [node]
        if op == Length(0):
            self.counts.add(node.outputs[0])
            return [dataclasses.replace(node, op=Masked("count_selected"), inputs=(mask,))]
        if isinstance(op, Length):
            return [node]
        if isinstance(op, Reduce) and op.method in REDUCTIONS and not op.keep and x:
            axes = () if len(op.axes) == x.rank else (("axis", op.axes),)
            reduction = Masked("reduce_selected", (("method", op.method), *axes))
            return [dataclasses.replace(node, op=reduction, inputs=(x, mask))]
        if isinstance(op, CrossEntropy) and x and self._all_have_rows(node.inputs[:2]):
            _, labels, *weight = node.inputs
            kept = Value(labels.shape, labels.dtype)
            filling = Masked("fill_unselected", (("value", op.ignore_index),))
            ignoring = Node(filling, (labels, mask), (kept,), node.origin)
            return [ignoring, dataclasses.replace(node, inputs=(x, kept, *weight))]
        raise MixedRowsError

    def _all_have_rows(self, values: tuple[Value, ...]) -> bool:
        return all(value in self.masks for value in values)

    def _treats_rows_alike(self, node: Node) -> bool:
        """Whether each row of its result follows from that row alone."""
        rank = node.outputs[0].rank
        match node.op:
            case Elementwise() | Cast():
                return all(
                    x.rank == rank if x in self.masks else x.rank < rank or x.shape[0] == 1
                    for x in node.inputs
                )
            case Activation(axis=axis):
                return axis is None or bool(axis % rank)
            case Reduce(axes=axes):
                return 0 not in axes
            case Index(items):
                return items[0] == ALL
            case Gather(axis, True):
                return axis != 0 and self._all_have_rows(node.inputs)
            case Gather(axis):
                is_lookup = axis == 0 and node.inputs[0] not in self.masks
                return is_lookup or (axis != 0 and node.inputs[1] not in self.masks)
            case CrossEntropy(reduction="none"):
                return self._all_have_rows(node.inputs[:2])
        return isinstance(node.op, OneHot)

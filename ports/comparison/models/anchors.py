"""Finding a graph's anchors, and the traits by which each is matched with the other graph's."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import TypeAlias

from ports.comparison.models import attention
from ports.comparison.models.flow import data_of
from ports.comparison.models.normal_form import QueryKeyValue
from ports.graph.core import SIZE, Graph, Node, Op, Value, Weight
from ports.ops.activation import Activation
from ports.ops.conv import Conv, ConvTranspose
from ports.ops.dense import Dense, Einsum, Embedding, MatMul
from ports.ops.elementwise import Elementwise
from ports.ops.indexing import Flip
from ports.ops.norm import Norm
from ports.ops.recurrent import Recurrent
from ports.ops.shape import Join

# Major anchors are aligned first. The others, such as norms, are often missing on one side.
MAJOR = Conv | ConvTranspose | Dense | Embedding | Recurrent
ORDERED_ARITHMETIC = (Elementwise("Sub"), Elementwise("RealDiv"))
SUM_AND_PRODUCT = (Elementwise("AddV2"), Elementwise("Mul"))
# Which operands the query, the key and the value are in attention's two matrix products.
QUERY_KEY_VALUE_OPERANDS = ((0, 0), (1, 0), (1,))
QUERY_KEY_VALUE_ROLES = (attention.QUERY, attention.KEY, "")
MAX_ROUTE_OPERANDS = 4
MAX_ROUTE_OPS = 3

# A major anchor, or the index of one of the graph's inputs or outputs.
Neighbour: TypeAlias = "Anchor | int"


@dataclass(frozen=True)
class Route:
    """How a value travels to the next major anchor. It tells parallel branches apart."""

    operands: tuple[int, ...] = ()  # which operand it is, of the first ops where that matters
    ops: tuple[str, ...] = ()  # the first activations, sums, products and flips that it meets
    role: str = ""  # if it becomes attention's queries or keys

    def through(self, op: Op, operand: int) -> "Route":
        """The route of a value that is this operand of `op`, whose result then takes `self`."""
        operands, role = self.operands, self.role
        if isinstance(op, QueryKeyValue):
            operands, role = QUERY_KEY_VALUE_OPERANDS[operand], QUERY_KEY_VALUE_ROLES[operand]
        elif isinstance(op, Join | MatMul | Einsum) or op in ORDERED_ARITHMETIC:
            operands = (operand, *operands)

        ops = self.ops
        if isinstance(op, Activation) or (isinstance(op, Elementwise) and op in SUM_AND_PRODUCT):
            ops = (op.name, *ops)
        elif isinstance(op, Flip):
            ops = ("flip", *ops)
        return Route(operands[:MAX_ROUTE_OPERANDS], ops[:MAX_ROUTE_OPS], role)


@dataclass(eq=False)
class Anchor:
    """A layer with weights, and its place in the data flow."""

    node: Node
    before: set[Neighbour] = field(default_factory=set)  # the nearest ones that feed it
    after: set[Neighbour] = field(default_factory=set)  # the nearest ones that it feeds
    route: Route = Route()  # of its result

    @property
    def name(self) -> str:
        return self.node.origin.name

    @property
    def is_major(self) -> bool:
        return isinstance(self.node.op, MAJOR)

    @property
    def family(self) -> type[Op]:
        """Convolutions count as dense layers, since ports often swap a 1x1 convolution for one."""
        op = self.node.op
        return Dense if isinstance(op, Conv | Dense) else type(op)

    @property
    def main_weight(self) -> Weight | None:
        weights = self.node.op.weights_by_role().values()
        return next((weight for weight in weights if weight), None)

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        """The same for layers that can hold each other's weights."""
        op, weight = self.node.op, self.main_weight
        if weight is None:
            assert isinstance(op, Norm)  # with neither scale nor shift
            return op.sizes(self.node.inputs[0])
        if isinstance(op, Conv | Dense):
            *window, inputs, outputs = weight.array.shape
            if isinstance(op, Conv) and op.depthwise:
                inputs, outputs = 1, inputs * outputs
            return (*(size for size in window if size > 1), inputs, outputs)
        return weight.array.shape if self.is_major else (weight.array.size,)

    @functools.cached_property
    def checksum(self) -> float:
        """Equal for equal weights, however their values are arranged."""
        if self.main_weight is None:
            return 0.0
        total = abs(self.main_weight.array).sum(dtype=float)
        return float(f"{total:.6g}")

    def is_like(self, other: "Anchor") -> bool:
        return self.family == other.family and self.sizes == other.sizes


def find_anchors(graph: Graph) -> list[Anchor]:
    """The graph's anchors, in data-flow order."""
    anchors = {node: Anchor(node) for node in graph.nodes if node.op.weights_by_role()}
    _look_upstream(graph, anchors)
    _look_downstream(graph, anchors)
    return list(anchors.values())


def _look_upstream(graph: Graph, anchors: dict[Node, Anchor]) -> None:
    """Set each anchor's `before`."""
    sources: dict[Value, set[Neighbour]] = {value: {i} for i, value in enumerate(graph.inputs)}
    for node in graph.nodes:
        upstream: set[Neighbour] = set()
        for value in data_of(node):
            if value.dtype != SIZE:
                upstream |= sources.get(value, set())
        if anchor := anchors.get(node):
            anchor.before = upstream
            if anchor.is_major:
                upstream = {anchor}
        for value in node.outputs:
            sources[value] = upstream


def _look_downstream(graph: Graph, anchors: dict[Node, Anchor]) -> None:
    """Set each anchor's `after` and `route`."""
    sinks: dict[Value, set[Neighbour]] = {value: {i} for i, value in enumerate(graph.outputs)}
    routes: dict[Value, Route] = {}
    roles = attention.roles_of_operands(graph)
    for node in reversed(graph.nodes):
        downstream: set[Neighbour] = set()
        for value in node.outputs:
            downstream |= sinks.get(value, set())
        route = next((routes[value] for value in node.outputs if value in routes), Route())
        if anchor := anchors.get(node):
            anchor.after, anchor.route = downstream, route
            if anchor.is_major:
                downstream, route = {anchor}, Route()
        if node.outputs[0].dtype == SIZE or not data_of(node):  # no data flows through a size
            continue
        for operand, value in enumerate(node.inputs):
            sinks[value] = sinks.get(value, set()) | downstream
            routes[value] = route.through(node.op, operand)
            if node in roles:
                routes[value] = dataclasses.replace(routes[value], role=roles[node][operand])

"""Telling attention's queries from its keys, in whichever order a model multiplies them."""

from ports.comparison.models.flow import data_of
from ports.graph.core import Graph, Node, Value
from ports.ops.activation import Activation
from ports.ops.dense import Dense
from ports.ops.elementwise import Cast, Elementwise
from ports.ops.idioms.contractions import contraction
from ports.ops.shape import Reshape, Transpose

QUERY, KEY = "query", "key"


def roles_of_operands(graph: Graph) -> dict[Node, tuple[str, str]]:
    """For each product that gives scores. A softmax runs along the keys."""
    found: dict[Node, tuple[str, str]] = {}
    for node in graph.nodes:
        if isinstance(node.op, Activation) and node.op.axis is not None:
            scores = node.inputs[0]
            found |= _products_behind(scores, node.op.axis % scores.rank - scores.rank)
    return found


def fused_projections(graph: Graph) -> set[Node]:
    """The dense layers that give both the queries and the keys of some attention."""
    roles, found = roles_of_operands(graph), set[Node]()
    layers: dict[Value, set[Node]] = {}  # the nearest that each value comes from
    for node in graph.nodes:
        behind = [layers.get(value, set()) for value in data_of(node)]
        if node in roles:
            found |= behind[0] & behind[1]
        nearest = {node} if isinstance(node.op, Dense) else set[Node]().union(*behind)
        layers |= dict.fromkeys(node.outputs, nearest)
    return found


def _products_behind(scores: Value, keys_axis: int) -> dict[Node, tuple[str, str]]:
    """Axes count from the end, as in broadcasting."""
    found = {}
    pending, seen = [(scores, keys_axis)], set[Value]()
    while pending:
        value, axis = pending.pop()
        node = value.node
        if node is None or value in seen or value.rank < -axis:
            continue
        seen.add(value)
        if product := contraction(node):
            letter = product.result.letters[axis]
            if (letter in product.left.letters) != (letter in product.right.letters):
                found[node] = (KEY, QUERY) if letter in product.left.letters else (QUERY, KEY)
        elif isinstance(node.op, Transpose):
            pending.append((node.inputs[0], node.op.axes[axis] - value.rank))
        elif isinstance(node.op, Elementwise | Activation | Cast):
            pending += [(operand, axis) for operand in node.inputs]
        elif isinstance(node.op, Reshape) and node.inputs[0].shape[axis:] == value.shape[axis:]:
            pending.append((node.inputs[0], axis))
    return found

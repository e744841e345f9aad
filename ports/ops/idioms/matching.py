"""Looking around a node for the steps of an idiom, and building what takes their place."""

import dataclasses
import re
from collections.abc import Hashable, Iterator

import numpy as np

from ports.graph.core import Graph, Node, Op, Origin, Value, Weight
from ports.ops.activation import Activation
from ports.ops.custom import Parameter
from ports.ops.elementwise import Elementwise
from ports.ops.indexing import ALL, Index
from ports.ops.reduce import Reduce
from ports.ops.registry import Call
from ports.ops.shape import Reshape

MAX_NEIGHBOURS = 24  # more steps than any idiom has
# These say which of a layer's weights it is, and so are no part of the layer's name.
WEIGHT_WORDS = re.compile(r"(^|_)(weights?|kernel|gamma|scale|embeddings)$")


class Surroundings:
    """A node, and what can be seen from it: the steps of its own module."""

    def __init__(self, node: Node, consumers: dict[Value, list[Node]]) -> None:
        self.node, self.consumers = node, consumers

    def contains(self, node: Node) -> bool:
        return node.origin.scopes == self.node.origin.scopes

    def maker(self, value: Value) -> Node | None:
        return value.node if value.node and self.contains(value.node) else None

    def only_user(self, value: Value) -> Node | None:
        users = self.consumers.get(value, [])
        return users[0] if len(users) == 1 and self.contains(users[0]) else None

    def operands(self, value: Value, name: str) -> tuple[Value, ...]:
        """Those of the elementwise step `name`, if that is what makes the value."""
        node = self.maker(value)
        return node.inputs if node and elementwise_name(node) == name else ()

    def earlier_values(self) -> list[Value]:
        """The tensors that a formula leads from to the node, farthest first."""
        found = [self.node.inputs[0]]
        for value in found:
            node = self.maker(value)
            is_formula = node and isinstance(node.op, Elementwise | Activation | Reduce | Index)
            if node and is_formula and len(found) < MAX_NEIGHBOURS:
                found += [x for x in dict.fromkeys(node.inputs) if x not in found]
        return [value for value in reversed(found) if value.constant is None]

    def later_values(self) -> list[Value]:
        """The tensors that arithmetic leads to from the node, farthest first."""
        found = [self.node.outputs[0]]
        for value in found:
            for user in self.consumers.get(value, []):
                is_new = user.outputs[0] not in found and len(found) < MAX_NEIGHBOURS
                if is_new and self.contains(user) and elementwise_name(user):
                    found.append(user.outputs[0])
        return found[::-1]

    def parameter(self, value: Value) -> tuple[Node, Weight] | None:
        """The bare parameter that a value is, in its own shape or in another."""
        node = self.maker(value)
        while node and only_reshapes(node.op):
            node = self.maker(node.inputs[0])
        return (node, node.op.weight) if node and isinstance(node.op, Parameter) else None


class Rewrite:
    """New nodes that give the value `old`, in the place of some steps."""

    def __init__(self, old: Value, steps: list[Node], origin: Origin | None = None) -> None:
        """The steps are those that must not be needed afterwards."""
        assert old.node
        self.old, self.steps = old, steps
        self.call = Call("idiom", {}, {}, origin or old.node.origin, [old], graph=Graph(""))
        self.layer: object = None  # equal in all rewrites that may share its weights

    @property
    def nodes(self) -> list[Node]:
        """The last of them gives the value."""
        return self.call.graph.nodes

    @property
    def weights(self) -> list[Weight]:
        return self.call.graph.weights()

    def add_layer(self, op: Op, x: Value, shape: tuple[int | None, ...]) -> Value:
        self.layer = op
        return self.call.add(op, x, shape=shape)


Rewrites = Iterator[Rewrite]


def elementwise_name(node: Node) -> str:
    return node.op.name if isinstance(node.op, Elementwise) else ""


def number(value: Value) -> float | None:
    """The number that a value is, if it is a single constant."""
    array = value.constant
    if array is None or array.dtype == object or array.ndim:
        return None
    return float(array)


def both_orders(operands: tuple[Value, ...]) -> list[tuple[Value, Value]]:
    return [(operands[0], operands[1]), (operands[1], operands[0])] if operands else []


def varies_along(value: Value, like: Value, axes: tuple[int, ...]) -> bool:
    """Whether, broadcast against `like`, it has its lengths on these axes and 1 on the others."""
    shape = (1,) * (like.rank - value.rank) + value.shape
    return shape == tuple(size if axis in axes else 1 for axis, size in enumerate(like.shape))


def layer_origin(node: Node, weight: Weight, kind: str) -> Origin:
    """For a new layer among the steps of a module. It is named after its weight, or its kind."""
    owner = node.origin
    if not owner.is_scope:
        return owner
    path = weight.locations[0].name if weight.locations else weight.name
    name = WEIGHT_WORDS.sub("", path.removeprefix(f"{owner.name}.").replace(".", "_"))
    return new_origin(owner, name or kind, weight)


def new_origin(owner: Origin, attribute: str, identity: Hashable) -> Origin:
    """A layer beside the owner's other steps. Calls with one identity are of one layer."""
    layer = hash((owner.layer, identity))
    return dataclasses.replace(owner, layer=layer, named=False, attribute=attribute)


def is_close(a: float, b: float) -> bool:
    """As close as two spellings of one number come in float32."""
    return bool(np.isclose(a, b, rtol=1e-6, atol=0))


def only_reshapes(op: Op) -> bool:
    if isinstance(op, Index):
        return all(item in (None, ALL) for item in op.items)
    return isinstance(op, Reshape)

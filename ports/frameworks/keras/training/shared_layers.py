"""The port's own layers and weights, where a loss uses them."""

import itertools
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np

from ports.codegen import tree
from ports.codegen.plan import Placement, Plan
from ports.codegen.program import MEMBER, Member
from ports.codegen.tree import SELF, Expression, Omittable, call, omit_if_default
from ports.frameworks.keras.write_function import FunctionEmitter
from ports.frameworks.writing import Port
from ports.graph import mapping
from ports.graph.core import Node, Origin, Value, Weight, weights_of
from ports.graph.orders import Order, source_order
from ports.graph.training import SetupPart, UnportableError
from ports.ops.elementwise import Elementwise, is_number
from ports.ops.reduce import Reduce

WITH_ACTIVATIONS = ("layers.Dense", "layers.Conv1D", "layers.Conv2D", "layers.Conv3D")


def _refuse(weight: Weight, how: str) -> NoReturn:
    name = weight.root.locations[0].name
    raise UnportableError(f"its loss uses {name} {how}", SetupPart.LOSS)


@dataclass
class SharedLayers:
    port: Port
    own_weights: list[Weight]  # of the loss, which the port lacks
    activated: set[Node | None] = field(default_factory=set)  # as the port's layer is

    def is_shared(self, weight: Weight) -> bool:
        return all(weight.root is not own.root for own in self.own_weights)

    def holds(self, member: Member) -> bool:
        return any(map(self.is_shared, _sources(member)))

    def member_with(self, weight: Weight) -> Member:
        owners = self.port.plan.owners.items()
        found = (m for w, (m, _) in owners if w.root.locations == weight.root.locations)
        return next(found, None) or _refuse(weight, "in another way than the model does")

    def calling(self, member: Member, code: Expression, node: Node | None) -> Expression:
        """The code, with the port's layer in place of the member."""
        weight = _sources(member)[0]
        theirs = self.member_with(weight)
        name, _, inside = self.port.paths[theirs].partition(".")
        layer = SELF.attribute("model").method("get_layer", name).attribute(inside)
        if _making(member) == _making(theirs):
            if node in self.activated or _activation(member) == _activation(theirs):
                return tree.substituted(code, {MEMBER: layer})
            if isinstance(code, tree.Call) and member.kind in WITH_ACTIVATIONS:
                return call("without_activation", layer, code.arguments[0].value)
        _refuse(weight, "in another way than the model does")

    def variable(self, weight: Weight) -> tuple[Expression, Order | None]:
        """The port's variable for a parameter, and its order of axes if it only has another."""
        name, shape = weight.locations[0].name, weight.array.shape
        holders = [w for w in self.port.plan.graph.weights() if w.locations[0].name == name]
        is_whole = len(holders) == 1 and len(holders[0].locations) == 1
        if not is_whole or len(self.port.locations[holders[0]]) != 1:
            _refuse(weight, "by itself, and the port has it in another form")
        places = np.arange(weight.array.size).reshape(shape)
        location = self.port.locations[holders[0]][0]
        held = location.mapping.to_torch(mapping.gather(holders[0].locations, {name: places}))
        if held.size != places.size or held.shape != self.port.shapes[location.name]:
            _refuse(weight, "by itself, and the port has it in another form")
        layer, _, place = location.name.rpartition("/")
        code = SELF.attribute("model").method("get_layer", layer).attribute("weights")[int(place)]
        orders = itertools.permutations(range(len(shape)))
        return code, next((o for o in orders if np.array_equal(places.transpose(o), held)), None)


class StepEmitter(FunctionEmitter):
    def __init__(
        self, plan: Plan, origin: Origin, node: Node | None = None, *, shared: SharedLayers
    ) -> None:
        super().__init__(plan, origin, node)
        self.shared = shared

    def _parameter(self, value: Value, weight: Weight, order: Order) -> None:
        if not self.shared.is_shared(weight):
            return super()._parameter(value, weight, order)
        code, held = self.shared.variable(weight)
        if held is None and not self._ignores_order(value):
            _refuse(weight, "by itself, and the port has its values in another order")
        code = call("ops.reshape", code, value.shape) if held is None else code
        variable = self.step(code if held is None else call("ops.convert_to_tensor", code))
        self.plan.place(value, Placement(variable, held or source_order(value.rank)))
        return None

    def order(self, value: Value) -> Order:
        """A variable of the port's is used as it is held."""
        weight = getattr(value.node.op, "weight", None) if value.node else None
        if weight and value not in self.plan.placements and self.shared.is_shared(weight):
            self._parameter(value, weight, ())
        return super().order(value)

    def _ignores_order(self, value: Value) -> bool:
        """Whether it is only mapped and then reduced whole, as in a penalty."""
        for node in self.plan.consumers.get(value, ()):
            is_total = isinstance(node.op, Reduce) and len(node.op.axes) == value.rank
            others = (x for x in node.inputs if x is not value and not is_number(x))
            is_map = isinstance(node.op, Elementwise) and not any(others)
            if not (is_total or (is_map and self._ignores_order(node.outputs[0]))):
                return False
        return True

    def fuse_activation(self, order: Order) -> Omittable:
        """A layer of the port's has the activation that it was made with."""
        weights = weights_of([self.node]) if self.node else []
        if not (weights and self.shared.is_shared(weights[0])):
            return super().fuse_activation(order)
        wanted, users = (
            self.shared.member_with(weights[0]),
            self.plan.consumers.get(self.outputs[0]),
        )
        offered = users and getattr(users[0].op, "as_argument", lambda order: None)(order)
        fits = offered and tree.expression(offered) == _activation(wanted)
        if fits and super().fuse_activation(order).value:
            self.shared.activated.add(self.node)
        return omit_if_default(None, None)


def _sources(member: Member) -> list[Weight]:
    return [weight for tensor in member.tensors.values() for weight in tensor.sources]


def _activation(member: Member) -> Expression:
    return next((a.value for a in member.arguments if a.name == "activation"), tree.NONE)


def _making(member: Member) -> object:
    """All that decides what it computes, but its activation."""
    skipped = ("activation", "units", "filters")  # the port may have a name for a width
    arguments = [a for a in member.arguments if not (a.name in skipped or "init" in a.name)]
    tensors = member.tensors.values()
    places = [weight.root.locations for weight in _sources(member)]
    return member.kind, arguments, [(each.mapping, each.array.shape) for each in tensors], places

"""What an op's writer works with: its node's inputs, and a place for its code."""

import dataclasses
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from ports.codegen.plan import Features, LayoutConflictError, Placement, Plan
from ports.codegen.program import BUFFER, MEMBER, Member, Role, Step, Tensor
from ports.codegen.tree import Expression, Length, Variable, call, expression, one_or_tuple
from ports.graph.core import SIZE, Node, Origin, Size, Value
from ports.graph.orders import Order, source_order


class Emitter(ABC):
    """`TorchEmitter` and `KerasEmitter` add what each framework spells in its own way."""

    def __init__(self, plan: Plan, origin: Origin, node: Node | None = None) -> None:
        self.plan, self.origin, self.node = plan, origin, node
        self.inputs, self.outputs = (node.inputs, node.outputs) if node else ((), ())

    @abstractmethod
    def emit(self) -> None:
        """Have the node's op write its steps."""

    @abstractmethod
    def move(self, code: Expression, axes: Order) -> Expression: ...

    @abstractmethod
    def shape(self, code: Expression) -> Expression: ...

    @abstractmethod
    def image_order(self, rank: int) -> Order:
        """How the target holds an image that is in the source's usual layout."""

    # Reading inputs

    @property
    def x(self) -> Value:
        return self.inputs[0]

    def order(self, value: Value) -> Order:
        placement = self.plan.placements.get(value)
        return placement.order if placement else source_order(value.rank)

    def as_held(self, value: Value) -> tuple[Expression, Order]:
        return self.get(value, self.order(value)), self.order(value)

    def get(self, value: Value, order: Order | None = None) -> Expression:
        """Code for a value with its axes in `order`; by default in the source's."""
        order = source_order(value.rank) if order is None else order
        if value.constant is not None:
            constant = self.buffer(value.constant.transpose(order), value.name)
            self.plan.describe(constant, value, order)
            return constant
        placement = self.plan.placements[value]
        if placement.order == order:
            return placement.code
        moves = self.plan.moves.setdefault(value, {})
        if order not in moves or not self._is_within(moves[order].origin):
            axes = tuple(placement.order.index(axis) for axis in order)
            moved = self.step(self.move(placement.code, axes), role=Role.MOVE)
            self.plan.describe(moved, value, order)
            moves[order] = self.plan.steps[-1]
        return moves[order].target

    def _is_within(self, other: Origin) -> bool:
        """Whether this code sees the variables of the other's module."""
        return self.origin.scopes[: len(other.scopes)] == other.scopes

    def optional(self, value: Value | None) -> Expression | None:
        return self.get(value) if value else None

    def size(self, size: Size) -> Expression:
        return self.plan.placements[size].code if isinstance(size, Value) else expression(size)

    def length(self, value: Value, axis: int) -> Expression:
        code, order = self.as_held(value)
        is_sequence = axis > 0 and value.shape[1:].count(None) == 1
        name = "length" if is_sequence else self.plan.axis_name(value, axis)
        return Length(self.shape(code), order.index(axis), name)

    def leading_order(self, values: tuple[Value, ...]) -> Order:
        """The order of the largest value, for the others to follow."""
        rank = max(value.rank for value in values)
        full = [value for value in values if value.rank == rank and value.constant is None]
        if not full:
            return source_order(rank)
        largest = max(sum(size != 1 for size in value.shape) for value in full)
        full = [value for value in full if sum(size != 1 for size in value.shape) == largest]
        if rank > 3 and len(full) > 1:
            # Residual branches meet in one layout where they can, so that every block is alike.
            usual = self.image_order(rank)
            if any(usual == self.order(v) or usual in self.plan.moves.get(v, ()) for v in full):
                return usual
        if rank == 3:  # the order that a branch's last layer gave is the one that the next wants
            layers = [v for v in full if v.node and v.node.op.keeps_open_axes]
            return self.order(layers[-1] if layers else full[0])
        return self.order(full[0])

    def operand(self, value: Value, order: Order) -> Expression:
        """Code that broadcasts against a tensor in `order`. A single number is written out."""
        missing = len(order) - value.rank
        if value.constant is not None:
            if value.rank == 0:
                return expression(value.constant)
            array = value.constant[(None,) * missing].transpose(order)
            if missing:
                array = array.reshape([*itertools.dropwhile((1).__eq__, array.shape)] or [1])
            return self.small_buffer(array, value.name)
        if not missing or value.dtype == SIZE or not value.rank:
            return self.get(value, () if missing else order)
        code = self.get(value, tuple(axis - missing for axis in order if axis >= missing))
        axes = itertools.dropwhile(lambda axis: axis < missing, order)
        new = [place for place, axis in enumerate(axes) if axis < missing]
        return self.with_new_axes(code, new, value.rank) if new else code

    def with_new_axes(self, code: Expression, axes: Sequence[int], rank: int) -> Expression:
        """`axes` are places in the result, and `rank` is that of `code`."""
        return code[tuple(None if a in axes else slice(None) for a in range(rank + len(axes)))]

    def is_private(self, value: Value) -> bool:
        """Whether one node uses it, and nothing else."""
        return len(self.plan.consumers.get(value, ())) == 1 and value not in self.plan.graph.outputs

    def is_used(self, value: Value) -> bool:
        return value in self.plan.consumers or value in self.plan.graph.outputs

    # Making members

    def small_buffer(self, array: np.ndarray, name: str) -> Expression:
        """For a constant in arithmetic."""
        return self.buffer(array, name)

    def buffer(self, array: np.ndarray, name: str = "") -> Expression:
        array = np.array(array, order="C")
        member = Member(BUFFER, tensors={"": Tensor(array)})
        key = self.origin.layer, array.shape, array.dtype, array.tobytes()
        adopted = self.adopt(member, name.rpartition(".")[2] or "constant", key)
        return self.step(MEMBER, adopted, Role.BARE)

    def adopt(self, member: Member, suffix: str = "", key: object = None) -> Member:
        """Name a member after the layer, or give the one made by the layer's earlier call."""
        origin = self.origin
        weights = [weight for tensor in member.tensors.values() for weight in tensor.sources]
        key = key or (weights[0] if weights else (origin.layer, member.kind, suffix))
        if known := self.plan.members.get(key):
            if weights and _making(known) != _making(member):
                raise LayoutConflictError(origin.name)
            return known
        if any(weight in self.plan.owners for weight in weights):
            raise LayoutConflictError(origin.name)
        name = origin.name if origin.named or not origin.attribute else origin.attribute
        if origin.is_scope and suffix:
            member.name = suffix
        else:
            member.name = f"{name}_{suffix}" if suffix else name
        member.part, member.source = suffix, origin.name
        member.named = origin.named or bool(origin.attribute)
        for attribute, tensor in member.tensors.items():
            self.plan.owners.update(dict.fromkeys(tensor.sources, (member, attribute)))
        self.plan.members[key] = member
        return member

    # Writing steps

    def assign(
        self, target: Expression, code: Expression, member: Member | None, role: Role
    ) -> None:
        self.plan.steps.append(Step(target, code, self.origin, member, role, self.node))

    def step(
        self, code: Expression, member: Member | None = None, role: Role = Role.ARITHMETIC
    ) -> Variable:
        variable = Variable()
        self.assign(variable, code, member, role)
        return variable

    def variable(self, code: Expression) -> Variable:
        return code if isinstance(code, Variable) else self.step(code)

    def apply(
        self, member: Member, *arguments: Expression, role: Role = Role.LAYER, suffix: str = ""
    ) -> Variable:
        """Call a layer."""
        return self.step(call(MEMBER, *arguments), self.adopt(member, suffix), role)

    def unpack(self, code: Expression, count: int, member: Member | None = None) -> list[Variable]:
        """A step with several results. MEMBER in the code is `member`."""
        variables = [Variable() for _ in range(count)]
        self.assign(one_or_tuple(variables), code, member and self.adopt(member), Role.LAYER)
        return variables

    def give(
        self,
        code: Expression,
        order: Order | None = None,
        index: int = 0,
        role: Role = Role.ARITHMETIC,
    ) -> None:
        """Make `code` the node's result, held in `order`; by default in the source's."""
        output = self.outputs[index]
        # A size stays an expression, within the step that needs it.
        if not isinstance(code, Variable) and output.dtype != SIZE:
            code = self.step(code, role=role)
        # Only ops that leave the features in place may follow a flatten that was absorbed.
        before = self.plan.placements.get(self.x) if self.inputs else None
        features = before.features if before and self.x.shape == output.shape else None
        order = source_order(output.rank) if order is None else order
        self.plan.place(output, Placement(code, order, features))

    def give_all(self, results: Sequence[Expression], order: Order | None = None) -> None:
        """Results past the node's last are left unused."""
        for index, result in enumerate(results[: len(self.outputs)]):
            self.give(result, order, index)

    def hold_features(self, features: Features | None) -> None:
        placements, output = self.plan.placements, self.outputs[0]
        placements[output] = dataclasses.replace(placements[output], features=features)


def _making(member: Member) -> object:
    return member.construction, [tensor.mapping for tensor in member.tensors.values()]

"""Lowering to Keras."""

from collections import abc
from typing import Protocol, runtime_checkable

import numpy as np

from ports.codegen.emitter import Emitter
from ports.codegen.names import short_name
from ports.codegen.plan import Placement
from ports.codegen.program import MAX_WRITTEN_CONSTANT, MEMBER, PARAMETER, Member, Role, Tensor
from ports.codegen.tree import Expression, Omittable, argument, axis_numbers, call, omit_if_default
from ports.graph.core import Value, Weight
from ports.graph.mapping import Mapping, Permute
from ports.graph.orders import Order, channels_last, source_order


class KerasEmitter(Emitter):
    def emit(self) -> None:
        op = self.node and self.node.op
        if not isinstance(op, WritesKeras):
            raise TypeError(f"{type(op).__name__} has no to_keras")
        op.to_keras(self)

    def move(self, code: Expression, axes: Order) -> Expression:
        return call("ops.transpose", code, axis_numbers(axes))

    def shape(self, code: Expression) -> Expression:
        return call("ops.shape", code)

    def with_new_axes(self, code: Expression, axes: abc.Sequence[int], rank: int) -> Expression:
        """LiteRT has no built-in op for subscripts such as `[:, None, None]`."""
        return call("ops.expand_dims", code, axes[0] if len(axes) == 1 else tuple(axes))

    def image_order(self, rank: int) -> Order:
        return channels_last(rank)

    @property
    def in_a_class(self) -> bool:
        """Whether this code goes into a layer's `call`, where functions read better than layers."""
        return self.plan.uses_classes and bool(self.origin.scopes)

    def get(self, value: Value, order: Order | None = None) -> Expression:
        weight = getattr(value.node.op, "weight", None) if value.node else None
        if weight and value not in self.plan.placements:
            self._parameter(value, weight, source_order(value.rank) if order is None else order)
        return super().get(value, order)

    def _parameter(self, value: Value, weight: Weight, order: Order) -> None:
        """A bare parameter is stored in the order that its first user wants."""
        if weight in self.plan.owners:
            member = self.plan.owners[weight][0]
        else:
            tensor = Tensor.of(weight, Mapping((Permute(order),)))
            member = self.module(PARAMETER, {"shape": tensor.array.shape}, {"": tensor})
            self.adopt(member, weight.name)
        (stored,) = member.tensors[""].mapping.steps
        assert isinstance(stored, Permute)
        self.plan.place(value, Placement(self.step(MEMBER, member, Role.BARE), stored.axes))

    def as_tensor(self, code: Expression) -> Expression:
        """For the few functions of `keras.ops` that fail on a bare variable."""
        is_bare = any(step.target is code and step.role is Role.BARE for step in self.plan.steps)
        return call("ops.copy", code) if is_bare else code

    def small_buffer(self, array: np.ndarray, name: str) -> Expression:
        if array.size > MAX_WRITTEN_CONSTANT or self.in_a_class:
            return self.buffer(array, name)
        return call("np.array", array, array.dtype.name)

    def module(
        self,
        kind: str,
        positional: abc.Mapping[str, object],
        tensors: abc.Mapping[str, Tensor | None],
        **named: object,
    ) -> Member:
        """A layer, with its tensors in the order of its `weights`."""
        trainable = named.pop("trainable", None)
        member = Member.module(kind, positional, tensors, **named)
        if trainable is None:
            trainable = any(t.trainable for t in member.tensors.values() if not t.statistic)
        if member.tensors:
            member.arguments.append(argument("trainable", omit_if_default(trainable, True)))
        return member

    def layer(
        self,
        kind: str,
        x: Expression,
        positional: abc.Mapping[str, object] | None = None,
        role: Role = Role.LAYER,
        **named: object,
    ) -> Expression:
        """Call a layer that has no weights."""
        member = Member.module(kind, positional or {}, None, **named)
        # A class makes it once, however often it calls it.
        key = (self.origin.layer, member.construction) if self.in_a_class else member
        is_the_layer = not self.origin.is_scope and not kind.startswith("layers.ZeroPadding")
        adopted = self.adopt(member, "" if is_the_layer else short_name(kind), key)
        return self.step(call(MEMBER, x), adopted, role)

    def fuse_activation(self, order: Order) -> Omittable:
        """The `activation` argument that does the next node's work, where there is one."""
        (output,) = self.outputs
        if self.is_private(output):
            (following,) = self.plan.consumers[output]
            beside = following.origin.scopes == self.origin.scopes or not self.plan.uses_classes
            if beside and isinstance(following.op, Fusable) and following.op.as_argument(order):
                self.plan.fused.add(following)
                self.outputs = following.outputs
                return omit_if_default(following.op.as_argument(order), None)
        return omit_if_default(None, None)


@runtime_checkable
class WritesKeras(Protocol):
    def to_keras(self, emitter: KerasEmitter) -> None: ...


@runtime_checkable
class Fusable(Protocol):
    def as_argument(self, order: Order) -> str | None:
        """Its name as a Keras layer's `activation`, where that is the same."""

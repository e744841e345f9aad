"""Lowering to PyTorch."""

from typing import Protocol, runtime_checkable

from ports.codegen.emitter import Emitter
from ports.codegen.tree import Expression, axis_numbers
from ports.graph.orders import Order, channels_first


class TorchEmitter(Emitter):
    def emit(self) -> None:
        op = self.node and self.node.op
        if not isinstance(op, WritesTorch):
            raise TypeError(f"{type(op).__name__} has no to_torch")
        op.to_torch(self)

    def move(self, code: Expression, axes: Order) -> Expression:
        swapped = [place for place, axis in enumerate(axes) if place != axis]
        if len(swapped) == 2:
            return code.method("transpose", *axis_numbers(swapped))
        return code.method("permute", *axis_numbers(axes))

    def shape(self, code: Expression) -> Expression:
        return code.attribute("shape")

    def image_order(self, rank: int) -> Order:
        return channels_first(rank)


@runtime_checkable
class WritesTorch(Protocol):
    def to_torch(self, emitter: Emitter) -> None: ...

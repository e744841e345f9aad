"""A reshape that touches only fixed axes. No reader gives it: `idioms/axes.py` does."""

from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.graph.orders import source_order
from ports.ops.shape import Reshape


@dataclass(frozen=True)
class Regroup(Reshape):
    """Splits one axis, or merges it with the next ones. PyTorch needs no open size for that."""

    axis: int

    def to_torch(self, emitter: Emitter) -> None:
        rank, order = emitter.x.rank, emitter.order(emitter.x)
        gained = len(self.shape) - rank
        old = tuple(range(self.axis, self.axis + 1 + max(-gained, 0)))
        new = tuple(range(self.axis, self.axis + 1 + max(gained, 0)))
        if order[order.index(self.axis) :][: len(old)] != old:
            order = source_order(rank)
        x, first = emitter.get(emitter.x, order), order.index(self.axis)
        end = first + len(old)
        if gained > 0:
            code = x.method("unflatten", first, tuple(self.shape[axis] for axis in new))
        else:
            ends = (first,) if end == rank else (first, end - 1)
            code = x.method("flatten", *tree.axis_numbers(ends))
        moved = [axis + gained if axis > self.axis else axis for axis in order]
        emitter.give(code, (*moved[:first], *new, *moved[end:]))

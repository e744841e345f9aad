"""Reductions and running sums: ops that remap their axes."""

from dataclasses import dataclass

from ports.graph.core import Op, Value
from ports.graph.layout import Site, without
from ports.graph.program import Unless, invoke
from ports.ops.registry import Call, axes, reads

METHODS = {"Sum": "sum", "Mean": "mean", "Max": "amax", "Min": "amin", "Any": "any", "All": "all"}
METHODS |= {"Prod": "prod", "ArgMax": "argmax", "ArgMin": "argmin"}


@dataclass(frozen=True)
class Reduce(Op):
    method: str
    axes: tuple[int, ...]
    keep: bool

    def to_torch(self, site: Site) -> None:
        code, order = site.as_held(site.x)
        dims = tuple(sorted(order.index(axis) for axis in self.axes))
        # `prod` takes one axis at a time.
        for dim in dims[::-1] if self.method == "prod" or len(dims) == 1 else [dims]:
            code = invoke(f"{code}.{self.method}", dim=dim, keepdim=Unless(self.keep, False))
        site.give(code, order if self.keep else without(order, self.axes))


@dataclass(frozen=True)
class Cumsum(Op):
    axis: int
    exclusive: bool
    reverse: bool

    def to_torch(self, site: Site) -> None:
        x, order = site.as_held(site.x)
        dim = order.index(self.axis)
        flip = f".flip({dim})" * self.reverse
        site.give(f"{x}{flip}.cumsum({dim}){flip}" + f" - {x}" * self.exclusive, order)


@reads(*(f"tf.{name}" for name in METHODS))
def reduce(call: Call, *, keep_dims: bool = False) -> Value:
    x, along = call.inputs
    reduced = axes(along, x.rank or 1)
    return call.add(Reduce(METHODS[call.kind[3:]], reduced, keep_dims), x) if reduced else x


@reads("ops.Argmax", "ops.Argmin", when=lambda call: call.options["axis"] is not None)
def extreme(call: Call, *, axis: int, keepdims: bool = False) -> Value:
    return call.add(Reduce(call.kind[4:].lower(), (axis % call.x.rank,), keepdims), call.x)


@reads("tf.Cumsum")
def cumsum(call: Call, *, exclusive: bool, reverse: bool) -> Value:
    x, axis = call.inputs
    return call.add(Cumsum(axes(axis, x.rank)[0], exclusive, reverse), x)

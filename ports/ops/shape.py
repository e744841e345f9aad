"""Reshaping, transposing, joining, splitting, padding and repeating."""

import dataclasses
import itertools
from dataclasses import dataclass

from ports.graph.core import Op, Size, Value
from ports.graph.layout import Site, channels_first, source_order, without
from ports.graph.program import Code, Member, Unless, invoke
from ports.ops.reduce import Reduce
from ports.ops.registry import Call, RefusedError, axes, numbers, reads, sizes
from ports.ops.windows import Pads, flat_pads


@dataclass(frozen=True)
class Reshape(Op):
    shape: tuple[Size, ...]

    def to_torch(self, site: Site) -> None:
        # Axes of length 1 can stand anywhere, which spares squeeze-and-excite blocks any moves.
        order, rank = site.order(site.x), len(self.shape)
        long = [axis for axis in order if site.x.shape[axis] != 1]
        x = site.get(site.x, order if long == sorted(long) else None)
        pooled = rank > 3 and {*self.shape[1:-1]} == {1}
        order = channels_first(rank) if pooled else source_order(rank)
        shape = [site.size(self.shape[axis]) for axis in order]
        site.give(invoke(f"{x}.reshape", *shape or ["()"]), order)


@dataclass(frozen=True)
class Transpose(Op):
    """Costs nothing: only the record of how the value is held changes."""

    axes: tuple[int, ...]

    def to_torch(self, site: Site) -> None:
        x, order = site.as_held(site.x)
        site.give(x, tuple(self.axes.index(axis) for axis in order))


@dataclass(frozen=True)
class Join(Op):
    axis: int
    stack: bool = False

    def to_torch(self, site: Site) -> None:
        order = None if self.stack else site.leading_order(site.inputs)
        parts = [Code(site.get(value, order)) for value in site.inputs]
        dim = self.axis if order is None else order.index(self.axis)
        site.give(invoke("torch.stack" if self.stack else "torch.cat", parts, dim=dim), order)


@dataclass(frozen=True)
class Split(Op):
    axis: int
    lengths: tuple[int, ...] | None = None  # None for equal parts
    unstack: bool = False

    def to_torch(self, site: Site) -> None:
        x, order = site.as_held(site.x)
        dim, count = order.index(self.axis), len(site.outputs)
        if self.unstack:
            code, order = f"{x}.unbind({dim})", without(order, [self.axis])
        else:
            code = invoke(
                f"{x}.{'split' if self.lengths else 'chunk'}", self.lengths or count, dim=dim
            )
        for index, part in enumerate(site.unpack(code, "{}, " * count)):
            site.give(part, order, index)


@dataclass(frozen=True)
class Pad(Op):
    pads: Pads
    mode: str = "constant"
    value: float = 0.0

    @property
    def is_zeros(self) -> bool:
        return (self.mode, self.value) == ("constant", 0)

    def to_torch(self, site: Site) -> None:
        order = site.order(site.x)
        if self.mode == "constant":
            pads = tuple(itertools.dropwhile((0, 0).__eq__, (self.pads[axis] for axis in order)))
        else:  # PyTorch mirrors only the axes after the first two
            order = tuple(sorted(order, key=lambda axis: any(self.pads[axis])))
            pads = tuple(self.pads[axis] for axis in order[2:])
        if site.origin.kind.startswith("ZeroPadding") and len(pads) <= site.x.rank - 2:
            # A module, so that blocks that differ only in their padding still fold.
            pads = tuple(self.pads[axis] for axis in order[2:])
            module = Member.module(f"nn.ZeroPad{len(pads)}d", {"pads": flat_pads(pads)})
            site.give(site.apply(module, site.get(site.x, order), role="prelude"), order)
            return
        options = {"mode": Unless(self.mode, "constant"), "value": Unless(self.value, 0.0)}
        site.give(
            invoke("F.pad", site.get(site.x, order), flat_pads(pads), **options),
            order,
            role="prelude",
        )


@dataclass(frozen=True)
class Repeat(Op):
    method: str  # repeat, by these counts; or expand, to these sizes
    amounts: tuple[Size, ...]

    def to_torch(self, site: Site) -> None:
        same_rank = site.x.rank == len(self.amounts)
        order = site.order(site.x) if same_rank else source_order(len(self.amounts))
        amounts = [site.size(self.amounts[axis]) for axis in order]
        x = site.get(site.x, order if same_rank else None)
        site.give(invoke(f"{x}.{self.method}", *amounts), order)


@reads("tf.Reshape")
def reshape(call: Call) -> Value:
    x, known = call.x, call.result.shape
    if known.count(None) > 1:
        pairs = zip(known, sizes(call.inputs[1]), strict=True)
        return call.add(Reshape(tuple(asked if size is None else size for size, asked in pairs)), x)
    if x.shape == known:
        return x
    if x.node and isinstance(reduction := x.node.op, Reduce):
        (whole,) = x.node.inputs
        if known == tuple(1 if a in reduction.axes else n for a, n in enumerate(whole.shape)):
            return call.add(dataclasses.replace(reduction, keep=True), whole)
    return call.add(Reshape(tuple(-1 if size is None else size for size in known)), x)


@reads("tf.Transpose")
def transpose(call: Call) -> Value:
    return call.add(Transpose(axes(call.inputs[1], call.x.rank)), call.x)


@reads("tf.ConcatV2", ignored=("N",))
def concatenate(call: Call) -> Value:
    *parts, axis = call.inputs
    return call.add(Join(axes(axis, call.result.rank)[0]), *parts)


@reads("tf.Pack", ignored=("N",))
def stack(call: Call, *, axis: int) -> Value:
    return call.add(Join(axis % call.result.rank, stack=True), *call.inputs)


@reads("tf.Unpack", ignored=("num",))
def unstack(call: Call, *, axis: int) -> list[Value]:
    return call.add_many(Split(axis % call.x.rank, unstack=True), [call.x], call.results)


@reads("tf.Split", ignored=("num_split",))
def split_evenly(call: Call) -> list[Value]:
    axis, x = call.inputs
    return call.add_many(Split(axes(axis, x.rank)[0]), [x], call.results)


@reads("tf.SplitV", ignored=("num_split",))
def split(call: Call) -> list[Value]:
    (axis,) = axes(call.inputs[2], call.x.rank)
    lengths = tuple(result.shape[axis] or 0 for result in call.results)
    if 0 in lengths:
        raise RefusedError("it splits off a part that is empty, or of open length")
    return call.add_many(Split(axis, lengths), [call.x], call.results)


@reads("tf.Pad", "tf.PadV2", "tf.MirrorPad")
def pad(call: Call, *, mode: str = "CONSTANT") -> Value:
    x, amounts, *fill = call.inputs
    flat = numbers(amounts)
    pads = tuple(zip(flat[::2], flat[1::2], strict=True))
    if not any(flat):
        return x
    if mode == "CONSTANT":
        return call.add(Pad(pads, value=float(numbers(fill[0])[0]) if fill else 0.0), x)
    if pads.count((0, 0)) < 2 or x.rank > 5 or (mode == "SYMMETRIC" and max(flat) > 1):
        raise RefusedError("PyTorch mirrors only spatial axes, and repeats at most one edge cell")
    return call.add(Pad(pads, "reflect" if mode == "REFLECT" else "replicate"), x)


@reads("tf.Tile", "tf.BroadcastTo")
def repeat(call: Call) -> Value:
    method = "repeat" if call.kind == "tf.Tile" else "expand"
    return call.add(Repeat(method, tuple(sizes(call.inputs[1]))), call.x)

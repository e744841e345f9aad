"""The readers of the marks that `frameworks/torch/loops` puts around a turn of a Python loop."""

from collections.abc import Sequence

from ports.graph.core import Region, Size, Value
from ports.ops.indexing import Flip, along
from ports.ops.loop import Loop
from ports.ops.loop_ranges import add_loop
from ports.ops.registry import reads_torch
from ports.ops.shape import joined, reshaped, transposed
from ports.ops.sizes import lengths_of, product
from ports.ops.torch_call import TorchCall


@reads_torch("begin_loop")
def begin(
    call: TorchCall, index: Value, first: int, count: Size, starts: Sequence[Value]
) -> list[Value]:
    parameters = [index, *call.results[1:]]
    call.made[index] = len(call.graph.nodes), (first, count, 1), starts, parameters
    return list(parameters)


@reads_torch("end_loop")
def end(
    call: TorchCall,
    index: Value,
    following: Sequence[Value],
    outputs: Sequence[Value],
    heads: Sequence[Sequence[Value]],
) -> list[Value]:
    start, bounds, starts, parameters = call.made.pop(index)
    nodes = call.graph.nodes
    body = Region(nodes[start:], [*following, *outputs], parameters)
    del nodes[start:]
    needed = body.needs(body.results)
    body.nodes = [node for node in body.nodes if needed.intersection(node.outputs)]
    return add_loop(call, Loop(body, bounds, heads=tuple(map(tuple, heads))), starts)


def _along(call: TorchCall, turns: Value, axis: int, flip: bool) -> Value:
    """A stack, with its turns moved to that axis."""
    if flip:
        turns = call.add(Flip((0,)), turns, shape=turns.shape, dtype=turns.dtype)
    axes = list(range(1, turns.rank))
    axes.insert(axis, 0)
    return transposed(call, turns, axes)


@reads_torch("join_turns")
def join(
    call: TorchCall,
    earlier: Sequence[Value],
    turns: Value,
    later: Sequence[Value],
    dim: int,
    stack: bool,
    flip: bool,
) -> Value:
    """`stack` or `cat` of a list that has an item from each turn, and others before and after."""
    middle = _along(call, turns, dim, flip)
    if stack:
        earlier, later = ([along(call, x, dim, None) for x in side] for side in (earlier, later))
    elif middle.shape[dim + 1] == 1:
        middle = along(call, middle, dim + 1, 0)
    else:
        lengths = lengths_of(call, middle)
        lengths[dim : dim + 2] = [product(call, lengths[dim : dim + 2])]
        middle = reshaped(call, middle, lengths)
    parts = [*earlier, middle, *later]
    return joined(call, parts[::-1] if flip else parts, dim) if parts[1:] else middle


@reads_torch("fill_turns")
def fill(
    call: TorchCall, x: Value, turns: Value, dim: int, margins: Sequence[int], flip: bool
) -> Value:
    """`x[:, t] = h` in each turn. `margins` are the places at each end that no turn writes."""
    parts, (before, after) = [_along(call, turns, dim, flip)], margins
    if before:
        parts.insert(0, along(call, x, dim, slice(before)))
    if after:
        parts.append(along(call, x, dim, slice(-after, None)))
    return joined(call, parts, dim) if parts[1:] else parts[0]

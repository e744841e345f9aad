"""Which places of an axis a loop visits, and taking those as a sequence in place of an index."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from ports.graph.core import SIZE, Graph, Node, Region, Size, Value, walk
from ports.graph.formulas import Formula, Unknown
from ports.graph.rewiring import rewire
from ports.ops import sizes
from ports.ops.indexing import ALL, Flip, Index
from ports.ops.lengths import Lengths
from ports.ops.loop import Loop, Slicing
from ports.ops.registry import Call
from ports.ops.shape import Transpose


@dataclass(frozen=True)
class Walk:
    """Neighbouring places, one for each turn."""

    first: Formula
    count: Formula
    is_backward: bool

    @property
    def lowest(self) -> Formula:
        return self.first - self.count + 1 if self.is_backward else self.first

    def margins(self, length: Formula) -> tuple[int, int] | None:
        """How many places it leaves out at each end of an axis, if that is always the same."""
        before, after = self.lowest.constant, (length - self.lowest - self.count).constant
        if before is None or after is None or min(before, after) < 0:
            return None
        return before, after


def walk_of(
    place: Formula, index: Formula, start: Formula, count: Formula, step: int = 1
) -> Walk | None:
    """That of `place`, while `index` takes `count` steps from `start`. None if it is no walk."""
    for sign in (1, -1) if abs(step) == 1 else ():
        rest = place - index * sign
        if set(index.variables()).isdisjoint(rest.variables()):
            return Walk(rest + start * sign, count, sign * step < 0)
    return None


class Formulas:
    """Sizes as formulas, with a variable of its own for each that `Lengths` does not know."""

    def __init__(self, graph: Graph) -> None:
        self.lengths = Lengths(graph)

    def of_size(self, size: Size) -> Formula:
        match size.node if isinstance(size, Value) else None:
            case Node(sizes.Length(axis), [x]):
                return self.of_axis(x, axis)
            case Node(sizes.Arithmetic("+" | "-" | "*" | "//" as sign, operands)):
                return sizes.OPERATORS[sign](*map(self.of_size, operands))
        known = self.lengths.of_size(size)
        return known if known.is_known else Formula.of(Unknown(f"size_{id(size)}"))

    def of_axis(self, value: Value, axis: int) -> Formula:
        if (known := self.lengths.of_axis(value, axis)).is_known:
            return known
        match value.node:
            case Node(Transpose(axes), [x]):
                return self.of_axis(x, axes[axis])
            case Node(Flip(), [x]):
                return self.of_axis(x, axis)
            case Node(Loop(bounds=(start, stop, 1)) as loop, _, outputs) if axis == 0:
                if (place := outputs.index(value) - len(loop.carried)) >= 0:
                    return self.of_size(stop) - self.of_size(start) + len(loop.heads[place])
        return Formula.of(Unknown(f"axis_{axis}_of_{id(value)}"))

    def walk(self, place: Size, index: Value, bounds: tuple[Size, Size, int]) -> Walk | None:
        start, stop, step = self.of_size(bounds[0]), self.of_size(bounds[1]), bounds[2]
        return walk_of(self.of_size(place), self.of_size(index), start, (stop - start) * step, step)


def add_loop(call: Call, loop: Loop, starts: Sequence[Value]) -> list[Value]:
    """For a loop that has no sequences yet."""
    body, count = loop.body, len(starts)
    _give_devices(call.graph, body)
    sequences = _take_sequences(call, loop) if loop.bounds else {}
    finals = [Value(value.shape, value.dtype, examples=value.examples) for value in loop.carried]
    body.parameters += sequences.values()
    stacks = [
        Value((_stacked_length(loop, heads), *value.shape), value.dtype)
        for value, heads in zip(body.results[count:], loop.heads, strict=True)
    ]
    loop = dataclasses.replace(loop, slicings=tuple(slicing for _, slicing in sequences))
    return call.add_many(loop, [*starts, *(x for x, _ in sequences)], [*finals, *stacks])


def _give_devices(graph: Graph, body: Region) -> None:
    """`arange(t)` would go on the device of the tensor that `t` is a length of. There is none."""
    for node in walk(body.nodes):
        if isinstance(node.op, sizes.Create) and node.inputs[0].dtype == SIZE:
            tensors = [v for v in body.outer_values() if v.rank and v.constant is None]
            node.inputs = (next(iter([*tensors, *graph.inputs])),)


def _stacked_length(loop: Loop, heads: tuple[Value, ...]) -> int | None:
    match loop.bounds:
        case int(start), int(stop), step:
            return len(heads) + len(range(start, stop, step))
    return None


def _take_sequences(call: Call, loop: Loop) -> dict[tuple[Value, Slicing], Value]:
    """Replace each `x[:, t]` by a slice that the body is given. Gives those slices.

    The gradient of `x[:, t]` is as large as `x`, in every turn.
    """
    assert loop.bounds
    body, formulas = loop.body, Formulas(call.graph)
    outer = set(body.outer_values())
    found: dict[tuple[Value, Slicing], Value] = {}
    for node in list(body.nodes):
        if not isinstance(node.op, Index) or node.inputs[0] not in outer:
            continue
        x, items = node.inputs[0], list(node.op.items)
        place = next((n for n, item in enumerate(items) if isinstance(item, Value)), None)
        if place is None or not isinstance(size := items.pop(place), Value):
            continue
        axis = place - items[:place].count(None)
        visited = formulas.walk(size, body.parameters[0], loop.bounds)
        if not (visited and (margins := visited.margins(formulas.of_axis(x, axis)))):
            continue
        slicing = Slicing(axis, margins, visited.is_backward)
        given = found.setdefault((x, slicing), _slice_like(x, axis))
        node.op, node.inputs = Index(tuple(items)), (given,)
        if all(item == ALL for item in items):
            body.nodes.remove(node)
            for user in body.nodes:
                rewire(user, {node.outputs[0]: given})
            body.results = [given if value in node.outputs else value for value in body.results]
            node.op = Transpose(tuple(range(given.rank)))  # so the slice gets the author's name
    return found


def _slice_like(x: Value, axis: int) -> Value:
    examples = tuple((*shape[:axis], *shape[axis + 1 :]) for shape in x.examples)
    return Value((*x.shape[:axis], *x.shape[axis + 1 :]), x.dtype, examples=examples)

"""From the variables of a `tf.while_loop` to a `Loop`.

Integers that count become the index of a range where they can. A `TensorArray` becomes a stacked
output, or a carried value for each of its items.
"""

from dataclasses import dataclass, field

from ports.graph.core import SIZE, Region, Size, Value
from ports.graph.formulas import Formula
from ports.graph.signature import Condition
from ports.ops.indexing import Flip, along
from ports.ops.loop import Loop
from ports.ops.loop_arrays import TensorArray, as_tensor, followed, tensor_array, with_items
from ports.ops.loop_ranges import Formulas, Walk, add_loop, walk_of
from ports.ops.registry import Call, RefusedError, sizes
from ports.ops.shape import joined
from ports.ops.sizes import Arithmetic, Create, arithmetic, lengths_of

MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
ONCE_A_TURN = "its loop must write a TensorArray once in each turn, and in order from one end"

Bounds = tuple[Size, Size, int]
Comparison = tuple[Size, str, Size]


@dataclass
class Counter:
    start: Size
    step: int


@dataclass
class Output:
    """What a turn writes to a `TensorArray`, at a place that held nothing before the loop."""

    place: Size
    item: Value
    walk: Walk | None  # None where every turn writes to the same place
    heads: tuple[Value, ...] = ()


@dataclass
class WhileLoop:
    """A reader declares the variables, and then gives it the condition and the body in turn."""

    call: Call
    starts: list[Value] = field(default_factory=list)
    carried: list[Value] = field(default_factory=list)
    counters: dict[Value, Counter] = field(default_factory=dict)
    bounds: Bounds | None = None
    condition: Region | None = None

    def __post_init__(self) -> None:
        self.index, self.formulas = Value((), SIZE), Formulas(self.call.graph)

    def variable(self, start: Value, like: Value, step: int | None = None) -> Value:
        """What the condition and the body have in its place. It has a `step` if it counts."""
        if like.dtype == "variant":
            array = followed(start)
            if array.rows:
                raise RefusedError("its loop writes to a TensorArray that is full")
            items = {key: (at, self.variable(x, x)) for key, (at, x) in array.items.items()}
            return with_items(self.call, array, items)
        value = Value(like.shape, SIZE if step else like.dtype)
        if step:
            self.counters[value] = Counter(sizes(start)[0], step)
        self.starts.append(start if step else as_tensor(self.call, start, like.dtype))
        self.carried.append(value)
        return value

    def run_while(self, region: Region, comparisons: list[Comparison]) -> None:
        """While the comparisons of sizes hold, and the region's results are true."""
        outer_nodes, varying = [], set(self.carried)
        for node in region.nodes:
            if varying.isdisjoint(node.uses):
                outer_nodes.append(node)
            else:
                varying.update(node.outputs)
        graph, before = self.call.graph, len(self.call.graph.nodes)
        graph.nodes += outer_nodes
        limits = [self._limit(comparison, varying) for comparison in comparisons]
        if not region.results and all(limits):
            self.bounds = self._shortest([limit for limit in limits if limit])
        if self.bounds:
            return
        graph.nodes[before:] = region.nodes
        terms = [self._computed(relation, a, b) for a, relation, b in comparisons] + region.results
        while len(terms) > 1:
            terms[:2] = [self._computed("&", terms[0], terms[1])]
        self.condition = Region(graph.nodes[before:], terms, list(self.carried))
        del graph.nodes[before:]

    def _computed(self, sign: str, a: Size, b: Size) -> Value:
        return self.call.add(Arithmetic(sign, (a, b)), shape=(), dtype=SIZE)

    def _limit(self, comparison: Comparison, varying: set[Value]) -> Bounds | None:
        """The range that a counter runs through before the comparison fails."""
        a, relation, b = comparison
        if b in self.counters:
            a, relation, b = b, MIRRORED[relation], a
        if not isinstance(a, Value) or a not in self.counters or b in varying:
            return None
        counter, direction = self.counters[a], 1 if "<" in relation else -1
        if counter.step * direction < 0:
            return None
        stop = arithmetic(self.call, "+", b, direction) if "=" in relation else b
        return counter.start, stop, counter.step

    def _shortest(self, limits: list[Bounds]) -> Bounds | None:
        """The range that ends first. None where no one range says that."""
        of_size = self.formulas.of_size
        counts = [self._turns(limit) for limit in limits]
        for limit, count in reversed([*zip(limits, counts, strict=True)]):  # the user's come last
            excesses = [(other - count).constant for other in counts]
            if all(excess is not None and excess >= 0 for excess in excesses):
                return limit
        if len({(of_size(start), step) for start, _, step in limits}) != 1:
            return None
        start, _, step = limits[0]
        stop, *others = {of_size(stop): stop for _, stop, _ in limits}.values()
        for other in others:
            stop = arithmetic(self.call, "min" if step > 0 else "max", stop, other)
        return start, stop, step

    def in_body(self, value: Value) -> Value:
        """The index stands for each counter that runs through the range."""
        counter, of_size = self.counters.get(value), self.formulas.of_size
        if not (counter and self.bounds):
            return value
        start, _, step = self.bounds
        is_index = (of_size(counter.start), counter.step) == (of_size(start), step)
        return self.index if is_index else value

    def finish(self, variables: list[Value], body: Region) -> list[Value]:
        """Add the loop, and give each variable's last value. The body gives their next ones."""
        call, pairs = self.call, [*zip(variables, body.results, strict=True)]
        outer_nodes, call.graph.nodes = call.graph.nodes, body.nodes
        try:
            following = [each for old, new in pairs for each in self._following(old, new)]
        finally:
            call.graph.nodes = outer_nodes
        arrays = {old: followed(new) for old, new in pairs if isinstance(old, TensorArray)}
        outputs = {old: found for old, new in arrays.items() if (found := self._output(old, new))}

        body.parameters = [self.index, *self.carried]
        body.results = [*following, *(output.item for output in outputs.values())]
        heads = tuple(output.heads for output in outputs.values())
        loop = Loop(body, self.bounds, self.condition, heads=heads)
        results = add_loop(call, loop, self.starts)
        finals = dict(zip(self.carried, results, strict=False))
        last_values = dict(zip(following, results, strict=False)) if self._always_turns() else {}
        stacks = dict(zip(outputs, results[len(finals) :], strict=True))

        for old, new in arrays.items():
            items = {key: (at, finals[value]) for key, (at, value) in old.items.items()}
            output = outputs.get(old)
            if output and output.walk:
                finals[old] = self._filled(new, stacks[old], output.walk, len(output.heads))
                continue
            if output:
                last = last_values.get(output.item) or along(call, stacks[old], 0, -1)
                items[self.formulas.of_size(output.place)] = output.place, last
            finals[old] = with_items(call, new, items)
        return [finals[variable] for variable in variables]

    def _following(self, old: Value, new: Value) -> list[Value]:
        if isinstance(old, TensorArray):
            return [followed(new).items[key][1] for key in old.items]
        return [new if old.dtype == SIZE else as_tensor(self.call, new, old.dtype)]

    def _turns(self, bounds: Bounds) -> Formula:
        start, stop = map(self.formulas.of_size, bounds[:2])
        return (stop - start if bounds[2] > 0 else start - stop).divided_up(abs(bounds[2]))

    def _always_turns(self) -> bool:
        if not self.bounds:
            return False
        count = self._turns(self.bounds)
        return Condition.that(count, ">=", 1).always_holds({})

    def _output(self, old: TensorArray, new: TensorArray) -> Output | None:
        added = [key for key in new.items if key not in old.items]
        if not added:
            return None
        place, item = new.items[added[0]]
        if len(added) > 1:
            raise RefusedError(ONCE_A_TURN)
        if all(key.constant is not None for key in new.items):
            return Output(place, item, None)
        walk = self._walk(place)
        if not walk or any(new.items[key][1] is not x for key, (_, x) in old.items.items()):
            raise RefusedError(ONCE_A_TURN)
        # What was written before the loop must lead up to the first turn's place.
        direction, count = -1 if walk.is_backward else 1, len(old.items)
        end = self.formulas.of_size(old.size) - 1 if walk.is_backward else Formula.of(0)
        *places, first = (end + direction * number for number in range(count + 1))
        reaches_zero = not walk.is_backward or walk.lowest == Formula.of(0)
        if walk.first != first or set(places) != old.items.keys() or not reaches_zero:
            raise RefusedError(ONCE_A_TURN)
        starts = dict(zip(self.carried, self.starts, strict=True))
        return Output(place, item, walk, tuple(starts[old.items[key][1]] for key in places))

    def _walk(self, place: Size) -> Walk | None:
        of_size = self.formulas.of_size
        if self.bounds:
            walk = self.formulas.walk(place, self.index, self.bounds)
            if walk:
                return walk
        # Without bounds the index is not used, and can stand for an unknown count.
        count = self._turns(self.bounds) if self.bounds else of_size(self.index)
        walks = (
            walk_of(of_size(place), of_size(value), of_size(counter.start), count, counter.step)
            for value, counter in self.counters.items()
        )
        return next(filter(None, walks), None)

    def _filled(self, array: TensorArray, rows: Value, walk: Walk, heads: int) -> TensorArray:
        """The places that the loop did not reach hold zeros."""
        call = self.call
        if walk.is_backward:
            rows = call.add(Flip((0,)), rows, shape=rows.shape, dtype=rows.dtype)
        is_full = self.formulas.of_size(array.size) == walk.count + heads
        if not (is_full or (array.grows and array.size == 0)):
            if isinstance(array.size, Value) and array.size.dtype != SIZE:
                raise RefusedError("the size of its TensorArray depends on the values in a tensor")
            written, *others = lengths_of(call, rows)
            missing = arithmetic(call, "max", arithmetic(call, "-", array.size, written), 0)
            shape = None, *rows.shape[1:]
            zeros = Create("full", (missing, *others), 0)
            rows = joined(call, [rows, call.add(zeros, rows, shape=shape, dtype=rows.dtype)], 0)
        return tensor_array(call, lengths_of(call, rows)[0], rows)

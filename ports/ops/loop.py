"""A region that runs again and again: over a range, or while a condition holds."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from ports.codegen import regions, tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.plan import Placement
from ports.codegen.program import Role
from ports.codegen.tree import Expression, Variable, omit_if_default
from ports.graph.core import SIZE, Node, Op, Region, Size, Value, walk
from ports.graph.orders import Order, source_order, without
from ports.ops.registry import sizes
from ports.ops.shape import Transpose
from ports.ops.windows import ChannelOp


@dataclass(frozen=True)
class Slicing:
    """How a loop goes through a sequence."""

    axis: int
    margins: tuple[int, int]  # how many places it leaves out at each end
    is_backward: bool

    def trimmed(self, code: Expression, place: int) -> Expression:
        """`place` is where the code has the axis."""
        before, after = self.margins
        if not (before or after):
            return code
        part = slice(before or None, -after or None)
        return code[(*[slice(None)] * place, part)] if place else code[part]


@dataclass(frozen=True)
class Loop(Op):
    """Takes the starts of the carried values, and then the sequences.

    The body is given the index, the carried values and a slice of each sequence. It gives the next
    carried values, and then its outputs. The node's results are the last carried values, and then
    each output of every turn, stacked along a new first axis.
    """

    body: Region
    bounds: tuple[Size, Size, int] | None  # of the index, as `range` takes them
    condition: Region | None = None  # in place of bounds; it is given the carried values
    slicings: tuple[Slicing, ...] = ()  # one for each sequence
    heads: tuple[tuple[Value, ...], ...] = ()  # for each output, what is stacked before the turns'

    @property
    def title(self) -> str:
        return "loop"

    @property
    def carried(self) -> list[Value]:
        return self.body.parameters[1 : len(self.body.parameters) - len(self.slicings)]

    @property
    def slices(self) -> list[Value]:
        return self.body.parameters[1 + len(self.carried) :]

    def drop_unused(self, node: Node, needed: set[Value]) -> None:
        body, count = self.body, len(self.carried)
        kept = [place for place, output in enumerate(node.outputs) if output in needed]
        in_condition = self.condition.needs(self.condition.results) if self.condition else set()
        while True:  # a carried value is also needed where another result is computed from it
            used = in_condition | body.needs([body.results[place] for place in kept])
            more = [p for p, value in enumerate(self.carried) if value in used and p not in kept]
            if not more:
                break
            kept = sorted(kept + more)
        sliced = [place for place, value in enumerate(self.slices) if value in used]
        inputs = [*(place for place in kept if place < count), *(count + p for p in sliced)]
        index, *given = body.parameters
        body.parameters = [index, *(given[place] for place in inputs)]
        body.results = [body.results[place] for place in kept]
        node.inputs = tuple(node.inputs[place] for place in inputs)
        node.outputs = tuple(node.outputs[place] for place in kept)
        node.op = dataclasses.replace(
            self,
            slicings=tuple(self.slicings[place] for place in sliced),
            heads=tuple(self.heads[place - count] for place in kept if place >= count),
        )

    # Writing

    def to_torch(self, emitter: Emitter) -> None:
        starts, state = self._carry(emitter)
        sequences, items = [], []
        for x, slicing, value in self._sequences(emitter):
            code, order = emitter.as_held(x)
            place = order.index(slicing.axis)
            code = slicing.trimmed(code, place).method("unbind", *tree.axis_numbers([place]))
            sequences.append(tree.call("reversed", code) if slicing.is_backward else code)
            items.append(_slice(emitter, value, without(order, [slicing.axis])))
        item, iterable = self._in_python(emitter, items, sequences)
        test = regions.lowered(emitter, self.condition)[0] if self.condition else None
        heads = [[*map(emitter.get, each)] for each in self.heads]
        lists = [Variable("outputs") for _ in heads]

        regions.begin(emitter, self.body, [*state, *lists, *tree.variables_in(item)])
        following, outputs, orders = self._results(emitter)
        for each, output in zip(lists, outputs, strict=True):
            emitter.assign(tree.Tuple(()), each.method("append", output), None, Role.ARITHMETIC)
        loop = tree.Iteration(
            tuple(map(tree.expression, [*starts, *heads])),
            (*state, *lists),
            item,
            iterable,
            test,
            regions.OpenSuite((), tree.one_or_tuple([*following, *lists])),
        )
        results = regions.end(emitter, loop, len(emitter.outputs))
        self._give_carried(emitter, results)
        for index, order in enumerate(orders, len(state)):
            dim = _wanted_place(emitter, emitter.outputs[index])
            stacked = tree.call("torch.stack", results[index], dim=omit_if_default(dim, 0))
            _give(emitter, index, emitter.step(stacked), _with_turns(order, dim))

    def _in_python(
        self, emitter: Emitter, items: Sequence[Expression], sequences: list[Expression]
    ) -> tuple[Expression, Expression | None]:
        """What stands before and after the `in` of a `for`."""
        if not self.bounds:
            return tree.Tuple(()), None
        if self._uses_index or not sequences:
            items = [_parameter(emitter, self.body.parameters[0], (), "t"), *items]
            sequences = [self._range(emitter, "range"), *sequences]
        if len(sequences) == 1:
            return items[0], sequences[0]
        return tree.Tuple(tuple(items)), tree.call("zip", *sequences, strict=True)

    def to_keras(self, emitter: KerasEmitter) -> None:
        """Only a PyTorch source comes here, and its loops have bounds."""
        starts, state = self._carry(emitter)
        sequences, items = list[Expression](), list[Variable]()
        if self._uses_index or not self.slicings:
            sequences.append(self._range(emitter, "ops.arange"))
            items.append(_parameter(emitter, self.body.parameters[0], (), "t"))
        for x, slicing, value in self._sequences(emitter):
            code, order = emitter.as_held(x)
            if place := order.index(slicing.axis):
                code = emitter.move(code, (place, *range(place), *range(place + 1, x.rank)))
            code = slicing.trimmed(code, 0)
            first_axis = tree.axis_numbers([0])
            sequences.append(
                tree.call("ops.flip", code, *first_axis) if slicing.is_backward else code
            )
            items.append(_slice(emitter, value, without(order, [slicing.axis])))
        # Without a head for each output, `scan` learns their shapes from a first turn.
        first = [emitter.get(head) for (head,) in self.heads] if all(self.heads) else None

        regions.begin(emitter, self.body, [*state, *items])
        following, outputs, orders = self._results(emitter)
        suite = regions.OpenSuite((), tree.one_or_tuple([*following, *outputs]))
        updates = any(node.op.updates_in_training for node in walk(self.body.nodes))
        code = tree.call(
            "scan",
            tree.LocalFunction("step", (*state, *items), suite),
            starts,
            sequences,
            first=omit_if_default(first, None),
            layer=omit_if_default(tree.SELF if updates else None, None),
        )
        results = regions.end(emitter, code, len(emitter.outputs))
        self._give_carried(emitter, results)
        for index, (order, heads) in enumerate(zip(orders, self.heads, strict=True), len(state)):
            stacked = results[index]
            if heads and first is None:
                emitter.plan.describe(stacked, emitter.outputs[index], _with_turns(order, 0))
                head = tree.call("ops.expand_dims", emitter.get(heads[0]), *tree.axis_numbers([0]))
                stacked = emitter.step(tree.call("ops.concatenate", [head, stacked]))
            _give(emitter, index, stacked, _with_turns(order, 0))

    @property
    def _uses_index(self) -> bool:
        return self.body.parameters[0] in self.body.needs(self.body.results)

    def _range(self, emitter: Emitter, function: str) -> Expression:
        assert self.bounds
        start, stop, step = self.bounds
        given = (stop,) if (start, step) == (0, 1) else (start, stop, step)[: 2 if step == 1 else 3]
        return tree.call(function, *map(emitter.size, given))

    def _sequences(self, emitter: Emitter) -> list[tuple[Value, Slicing, Value]]:
        return [*zip(emitter.inputs[len(self.carried) :], self.slicings, self.slices, strict=True)]

    def _carry(self, emitter: Emitter) -> tuple[list[Expression], list[Variable]]:
        """The code of each start, and the variable that the body has it in."""
        has_images = any(isinstance(node.op, ChannelOp) for node in walk(self.body.nodes))
        starts, state = [], []
        for start, value in zip(emitter.inputs, self.carried, strict=False):
            if value.dtype == SIZE:
                starts.append(emitter.size(sizes(start)[0]))
                state.append(_parameter(emitter, value, (), "t"))
            else:
                is_image = has_images and value.rank > 3
                order = emitter.image_order(value.rank) if is_image else emitter.order(start)
                starts.append(emitter.get(start, order))
                state.append(_parameter(emitter, value, order, "state"))
        return starts, state

    def _results(self, emitter: Emitter) -> tuple[list[Expression], list[Expression], list[Order]]:
        """The code of the next carried values and of the outputs, and the orders of the outputs."""
        count, results = len(self.carried), self.body.results
        following = [*map(emitter.get, results[:count], map(emitter.order, self.carried))]
        orders = [
            source_order(value.rank) if heads else emitter.order(value)
            for value, heads in zip(results[count:], self.heads, strict=True)
        ]
        return following, [*map(emitter.get, results[count:], orders)], orders

    def _give_carried(self, emitter: Emitter, results: list[Variable]) -> None:
        for index, value in enumerate(self.carried):
            _give(emitter, index, results[index], emitter.order(value))


def _parameter(emitter: Emitter, value: Value, order: Order, hint: str) -> Variable:
    variable = Variable(hint)
    emitter.plan.place(value, Placement(variable, order))
    return variable


def _give(emitter: Emitter, index: int, variable: Variable, order: Order) -> None:
    emitter.plan.place(emitter.outputs[index], Placement(variable, order))


def _slice(emitter: Emitter, value: Value, order: Order) -> Variable:
    return _parameter(emitter, value, order, "mask_t" if value.dtype == "bool" else "x_t")


def _wanted_place(emitter: Emitter, stacked: Value) -> int:
    """Where the source moves the axis of the turns to, next."""
    users = (node.op for node in emitter.plan.consumers.get(stacked, ()))
    return next((op.axes.index(0) for op in users if isinstance(op, Transpose)), 0)


def _with_turns(order: Order, place: int) -> Order:
    """How a stack is held, if its items are held in `order` and are stacked along `place`."""
    axes = [axis + 1 for axis in order]
    axes.insert(place, 0)
    return tuple(axes)

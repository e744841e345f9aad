"""A choice between two regions, by a value that is known only when the model runs."""

from dataclasses import dataclass

from ports.codegen import regions, tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.plan import Orders
from ports.graph.core import SIZE, Op, Region, Value, walk
from ports.ops.elementwise import Elementwise
from ports.ops.registry import Call, RefusedError, reads, sizes
from ports.ops.sizes import Arithmetic

RELATIONS = {
    "Equal": "==", "NotEqual": "!=",
    "Less": "<", "LessEqual": "<=", "Greater": ">", "GreaterEqual": ">=",
}  # fmt: skip


@dataclass(frozen=True)
class Branch(Op):
    """Its input is the condition. Only one side runs, and its results are the node's."""

    then: Region
    otherwise: Region
    always: bool | None = None  # the only outcome that inputs were found for; the other raises

    @property
    def title(self) -> str:
        return "branch"

    def to_torch(self, emitter: Emitter) -> None:
        condition = emitter.get(emitter.x)
        if self.always is not None:
            condition = tree.call("always", self.always, condition)
        then, otherwise, orders = self._sides(emitter)
        _give(emitter, tree.Choice(condition, then, otherwise), orders)

    def to_keras(self, emitter: KerasEmitter) -> None:
        condition = emitter.get(emitter.x)
        if self.always is not None:
            if emitter.x.dtype == SIZE:
                condition = tree.call("ops.convert_to_tensor", condition)
            condition = emitter.layer("Always", condition, {"outcome": self.always})
        then, otherwise, orders = self._sides(emitter)
        sides = (
            tree.LocalFunction("if_true", (), then),
            tree.LocalFunction("if_false", (), otherwise),
        )
        inside = walk([*self.then.nodes, *self.otherwise.nodes])
        if emitter.x.dtype == SIZE:
            code = tree.call("cond_on_size", condition, *sides)
        elif any(node.op.updates_in_training for node in inside):
            code = tree.call("cond_with_state", condition, *sides, layer=tree.SELF)
        else:
            code = tree.call("ops.cond", condition, *sides)
        _give(emitter, code, orders)

    def _sides(self, emitter: Emitter) -> tuple[tree.Suite, tree.Suite, Orders]:
        then, orders = regions.lowered(emitter, self.then)
        return then, regions.lowered(emitter, self.otherwise, orders)[0], orders


def _give(emitter: Emitter, code: tree.Expression, orders: Orders) -> None:
    results = emitter.unpack(code, len(orders))
    for index, (result, order) in enumerate(zip(results, orders, strict=True)):
        emitter.give(result, order, index)


@reads("tf.If", "tf.StatelessIf")
def read_branch(call: Call, *, then: Region, otherwise: Region) -> list[Value]:
    if call.x.constant is not None:
        taken = then if call.x.constant else otherwise
        call.graph.nodes += taken.nodes
        return taken.results
    for ours, theirs in zip(then.results, otherwise.results, strict=True):
        if _holds_sizes(ours) or _holds_sizes(theirs):
            raise RefusedError("a side of its branch gives the size of an open axis")
        if ours.shape != theirs.shape:
            raise RefusedError(f"the sides of its branch give {ours.shape} and {theirs.shape}")
    return call.add_many(Branch(then, otherwise), [_condition(call)], call.results)


def _condition(call: Call) -> Value:
    """A comparison of sizes needs no tensors."""
    node = call.x.node
    if not (node and isinstance(node.op, Elementwise) and node.op.name in RELATIONS):
        return call.x
    if not all(x.dtype == SIZE or (x.constant is not None and not x.rank) for x in node.inputs):
        return call.x
    (a,), (b,) = map(sizes, node.inputs)
    return call.add(Arithmetic(RELATIONS[node.op.name], (a, b)), shape=(), dtype=SIZE)


def _holds_sizes(value: Value) -> bool:
    return value.dtype == SIZE or (value.constant is not None and value.constant.dtype == object)

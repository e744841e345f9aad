"""A choice between two regions, by a value that is known only when the model runs."""

from collections.abc import Callable
from dataclasses import dataclass

from ports.codegen import regions, tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.graph.core import SIZE, Op, Region, Value
from ports.ops.registry import Call, RefusedError, reads


@dataclass(frozen=True)
class Branch(Op):
    """Its input is the condition. Only one side runs, and its results are the node's."""

    then: Region
    otherwise: Region

    def to_torch(self, emitter: Emitter) -> None:
        self._write(emitter, tree.Choice)

    def to_keras(self, emitter: KerasEmitter) -> None:
        def cond(condition: tree.Expression, then: tree.Suite, otherwise: tree.Suite) -> tree.Call:
            sides = (
                tree.LocalFunction("if_true", (), then),
                tree.LocalFunction("if_false", (), otherwise),
            )
            return tree.call(
                "cond_on_size" if emitter.x.dtype == SIZE else "ops.cond", condition, *sides
            )

        self._write(emitter, cond)

    def _write(
        self,
        emitter: Emitter,
        choice: Callable[[tree.Expression, tree.Suite, tree.Suite], tree.Expression],
    ) -> None:
        condition = emitter.get(emitter.x)
        then, orders = regions.lowered(emitter, self.then)
        otherwise, _ = regions.lowered(emitter, self.otherwise, orders)
        results = emitter.unpack(choice(condition, then, otherwise), len(orders))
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
    return call.add_many(Branch(then, otherwise), [call.x], call.results)


def _holds_sizes(value: Value) -> bool:
    return value.dtype == SIZE or (value.constant is not None and value.constant.dtype == object)

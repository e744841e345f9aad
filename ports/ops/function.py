"""TensorFlow ops that are one call in PyTorch: of its own function, or of a helper."""

from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.graph.core import Op, Value
from ports.ops.registry import Call


@dataclass(frozen=True)
class Function(Op):
    """Its inputs and its results have their axes in the source's order."""

    name: str
    options: tuple[tuple[str, object], ...] = ()

    def describe(self) -> str:
        options = ", ".join(f"{name}={value}" for name, value in self.options)
        return f"{self.name}({options})"

    def to_torch(self, emitter: Emitter) -> None:
        operands = [
            x.constant if x.constant is not None and x.rank == 0 else emitter.get(x)
            for x in emitter.inputs
        ]
        code = tree.call(self.name, *operands, **dict(self.options))
        if len(emitter.outputs) == 1:
            emitter.give(code)
        else:
            emitter.give_all(emitter.unpack(code, len(emitter.outputs)))


def called(call: Call, name: str, *inputs: Value, **options: object) -> Value:
    """The call's first result, as that of the function."""
    return call.add(Function(name, tuple(options.items())), *inputs)


def called_for_all(call: Call, name: str, *inputs: Value, **options: object) -> list[Value]:
    """Each of the call's results, as those of the function."""
    return call.add_many(Function(name, tuple(options.items())), list(inputs), call.results)

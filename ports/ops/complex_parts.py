"""Complex tensors of a PyTorch source, as their real and imaginary parts.

Not every backend of Keras computes with complex numbers, so a reader turns each step on them into
steps on the two parts. A `Pair` node only holds the parts together, for the next reader to take
apart. None is left once the graph is pruned, unless the model gives a complex tensor.
"""

import dataclasses
from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.graph import mapping
from ports.graph.core import Graph, Op, Unsupported, Value
from ports.ops.custom import Parameter
from ports.ops.elementwise import Elementwise, compute, converted
from ports.ops.indexing import along
from ports.ops.registry import Call, RefusedError
from ports.ops.torch_call import TorchCall

COMPLEX, REAL = "complex64", "float32"
COMPLEX_OUTPUT = "its complex result leaves the model; give its real and imaginary parts instead"
ZEROS = Elementwise("ZerosLike")

Part = Value | float
Parts = tuple[Value, Value]


@dataclass(frozen=True)
class Pair(Unsupported):
    reason: str = COMPLEX_OUTPUT


@dataclass(frozen=True)
class Polar(Op):
    """Of a complex tensor, or of its two parts."""

    function: str  # abs or angle

    is_pure = True

    def _parts(self, emitter: Emitter) -> tuple[list[tree.Expression], tuple[int, ...]]:
        order = emitter.leading_order(emitter.inputs)
        return [emitter.get(value, order) for value in emitter.inputs], order

    def to_torch(self, emitter: Emitter) -> None:
        parts, order = self._parts(emitter)
        emitter.give(in_torch(parts).method(self.function), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        parts, order = self._parts(emitter)
        emitter.give(tree.call(f"complex_{self.function}", *map(emitter.as_tensor, parts)), order)


def in_torch(parts: list[tree.Expression]) -> tree.Expression:
    """One tensor, from itself or from its two parts."""
    return tree.call("torch.complex", *parts) if parts[1:] else parts[0]


def phases(graph: Graph) -> set[Value]:
    """Angles, and plain steps on them. The least rounding takes an angle from pi to -pi."""
    found: set[Value] = set()
    for node in graph.all_nodes():
        follows = node.op.is_pure and found.intersection(node.inputs)
        if node.op == Polar("angle") or follows:
            found.update(node.outputs)
    return found


def is_complex(item: object) -> bool:
    return isinstance(item, complex) or (isinstance(item, Value) and "complex" in item.dtype)


def for_a_part(call: TorchCall) -> TorchCall:
    """The same call, with real results."""
    results = [Value(like.shape, REAL, examples=like.examples) for like in call.results]
    return dataclasses.replace(call, results=results)


def parts_of(call: Call, item: Value | complex) -> tuple[Part, Part]:
    """A real tensor has the number 0 as its imaginary part."""
    if not isinstance(item, Value):
        return float(item.real), float(item.imag)
    if not is_complex(item):
        return converted(call, item, REAL), 0.0
    if item.constant is not None:
        halves = {"real": item.constant.real, "imag": item.constant.imag}
        real, imag = (Value.of(half.astype(REAL)) for half in halves.values())
        real.name, imag.name = (f"{item.name or 'constant'}_{half}" for half in halves)
        return real, imag
    assert item.node
    if isinstance(item.node.op, Pair):
        return item.node.inputs[0], item.node.inputs[1]
    if isinstance(item.node.op, Parameter) and isinstance(call, TorchCall):
        weight = call.take(item, mapping.COMPLEX)
        both = call.add(Parameter(weight), shape=weight.array.shape, dtype=REAL)
        return along(call, both, item.rank, 0), along(call, both, item.rank, 1)
    if isinstance(item.node.op, Unsupported):  # which is to be reported in its own words
        real = call.add(Elementwise("Abs"), item, shape=item.shape, dtype=REAL)
        return real, real
    raise RefusedError("it takes a complex tensor whose parts are not known")


def tensors_of(call: Call, x: Value) -> Parts:
    """As `parts_of`, with zeros for a part that is missing."""
    real, imag = parts_of(call, x)
    assert isinstance(real, Value)
    return real, imag if isinstance(imag, Value) else _zeros_like(call, real)


def _zeros_like(call: Call, x: Value) -> Value:
    return call.add(ZEROS, x, shape=x.shape, dtype=REAL)


def paired(call: Call, real: Part, imag: Part, like: Value | None = None) -> Value:
    """The complex tensor. Each part gets the shape that the two broadcast to."""
    like = like or call.result
    tensors = [part for part in (real, imag) if isinstance(part, Value)]
    whole = tensors[0]
    if tensors[-1].shape != whole.shape:
        whole = compute(call, "AddV2", real, imag, dtype=REAL)

    def broadcast(part: Part) -> Value:
        if isinstance(part, Value) and part.shape == whole.shape:
            return part
        zeros = _zeros_like(call, whole)
        return compute(call, "AddV2", zeros, part, dtype=REAL)

    parts = [broadcast(real), broadcast(imag)]
    for part in parts:
        part.examples = part.examples or like.examples
    return call.add_many(Pair(), parts, [like])[0]

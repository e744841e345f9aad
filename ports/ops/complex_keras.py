"""Complex tensors of a Keras source, which stay complex in PyTorch."""

from dataclasses import dataclass

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.graph.core import Graph, Op, Unsupported, Value
from ports.ops.complex_parts import COMPLEX, COMPLEX_OUTPUT, REAL, Polar, in_torch, is_complex
from ports.ops.registry import READERS, Call, RefusedError, reads

# TensorFlow's ops whose usual port also holds for complex numbers.
AS_FOR_REALS = """
    Add AddN AddV2 BatchMatMul BatchMatMulV2 BatchMatMulV3 BroadcastTo ConcatV2 Cos Cumsum Einsum
    EnsureShape Exp ExpandDims GatherV2 Identity Log MatMul Mean Mul Neg Pack Pad Pow RealDiv
    Reshape ReverseV2 Roll SelectV2 Shape Sin Size Slice Split SplitV Square Squeeze StopGradient
    StridedSlice Sub Sum Tile Transpose Unpack ZerosLike
"""
ONLY_FOR_COMPLEX = ("Angle", "Complex", "ComplexAbs", "Conj", "Imag", "Real")


@dataclass(frozen=True)
class Complex(Op):
    """From its two parts, or from a real tensor."""

    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        order = emitter.leading_order(emitter.inputs)
        tensors = [value for value in emitter.inputs if value.constant is None or value.rank]
        parts = [emitter.operand(value, order) for value in emitter.inputs]
        if len(parts) == 1:
            emitter.give(parts[0].method("cfloat"), order)
        elif len(tensors) == 2:
            emitter.give(in_torch(parts), order)
        elif not tensors:
            emitter.give(tree.call("torch.tensor", tree.call("complex", *parts)), order)
        elif not emitter.x.rank and emitter.x.constant == 0:
            emitter.give(parts[1] * tree.Name("1j"), order)
        else:
            emitter.give(parts[0] + parts[1] * tree.Name("1j"), order)


@dataclass(frozen=True)
class Attribute(Op):
    name: str  # real, imag or conj

    keeps_open_axes = True
    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        x, order = emitter.as_held(emitter.x)
        emitter.give(x.method("conj") if self.name == "conj" else x.attribute(self.name), order)


def involves_complex(call: Call) -> bool:
    return any(map(is_complex, (*call.inputs, *call.results)))


def read_complex(call: Call) -> list[Value]:
    """A TensorFlow op that takes or gives complex tensors."""
    name = call.kind.removeprefix("tf.")
    if {value.dtype for value in (*call.inputs, *call.results) if is_complex(value)} != {COMPLEX}:
        raise RefusedError(f"it computes in complex128, and only {COMPLEX} is supported")
    call.arguments = {key: _computed(call, value) for key, value in call.arguments.items()}
    if name == "Cast":
        return [_cast(call, call.x)]
    if name not in (*AS_FOR_REALS.split(), *ONLY_FOR_COMPLEX) and "FFT" not in name:
        raise RefusedError(f"it uses TensorFlow's {name} on complex numbers, which has no port")
    for key, option in zip(list(call.arguments), ("adj_x", "adj_y"), strict=False):
        if call.options.get(option):
            call.arguments[key] = _attribute(call, call.arguments[key], "conj")
    return READERS[call.kind](call)


def unless_complex(graph: Graph, output: Value) -> Value:
    """A model's output, or a refusal in its place, since only real numbers are verified."""
    if not (is_complex(output) and output.node):
        return output
    call = Call("output", {}, {}, output.node.origin, [output], graph=graph)
    return call.add(Unsupported(COMPLEX_OUTPUT), output)


def _computed(call: Call, value: Value) -> Value:
    """A complex constant is made from two real ones, so that no other code need know of it."""
    if value.constant is None or not is_complex(value):
        return value
    real, imag = Value.of(value.constant.real), Value.of(value.constant.imag)
    real.name, imag.name = (f"{value.name or 'constant'}_{half}" for half in ("real", "imag"))
    return call.add(Complex(), real, imag, shape=value.shape, dtype=COMPLEX)


def _cast(call: Call, x: Value) -> Value:
    if (x.dtype, call.result.dtype) == (REAL, COMPLEX):
        return call.add(Complex(), x)
    if (x.dtype, call.result.dtype) == (COMPLEX, REAL):
        return _attribute(call, x, "real")
    if x.dtype != call.result.dtype:
        raise RefusedError(f"it casts {x.dtype} to {call.result.dtype}; cast to {REAL} first")
    return x


def _attribute(call: Call, x: Value, name: str) -> Value:
    return call.add(Attribute(name), x, shape=x.shape, dtype=COMPLEX if name == "conj" else REAL)


@reads("tf.Complex")
def from_parts(call: Call) -> Value:
    return call.add(Complex(), *call.inputs)


@reads("tf.Real", "tf.Imag", "tf.Conj")
def attribute(call: Call) -> Value:
    return _attribute(call, call.x, call.kind.removeprefix("tf.").lower())


@reads("tf.ComplexAbs", "tf.Angle")
def size_or_angle(call: Call) -> Value:
    return call.add(Polar("angle" if call.kind == "tf.Angle" else "abs"), call.x)

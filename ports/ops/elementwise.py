"""Arithmetic, comparisons and casts: ops that follow their inputs' layout."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.tree import Expression, Name, Omittable, omit_if_default, operation
from ports.graph.core import SIZE, Op, Size, Value
from ports.ops.activation import Activation
from ports.ops.registry import Call, RefusedError, reads
from ports.report.causes import Cause


@dataclass(frozen=True)
class Spelling:
    torch: str = ""  # a function, unless both have an operator
    keras: str = ""  # in `keras.ops`, where a PyTorch source can have the op
    operator: str = ""


UNARY = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Erfc Exp Expm1 Floor Log Log1p
    Reciprocal Round Rsqrt Sign Sin Sinh Sqrt Square Tan IsNan IsInf IsFinite
""".split()  # noqa: SIM905
# Under TensorFlow's names.
SPELLINGS = {
    **{
        name: Spelling(f"torch.{name.lower()}", re.sub("^a(?=cos|sin|tan)", "arc", name.lower()))
        for name in (*UNARY, "Maximum", "Minimum", "Atan2")
    },
    "Rint": Spelling("torch.round"),
    "ZerosLike": Spelling("torch.zeros_like", "zeros_like"),
    "OnesLike": Spelling("torch.ones_like", "ones_like"),
    "TruncateMod": Spelling("torch.fmod"),
    "DivNoNan": Spelling("divide_no_nan"),
    "SelectV2": Spelling("torch.where", "where"),
    "ClipByValue": Spelling("torch.clamp", "clip"),
    "Neg": Spelling(keras="negative", operator="-"),
    "AddV2": Spelling(keras="add", operator="+"),
    "Sub": Spelling(keras="subtract", operator="-"),
    "Mul": Spelling(keras="multiply", operator="*"),
    "RealDiv": Spelling(keras="divide", operator="/"),
    "FloorDiv": Spelling(keras="floor_divide", operator="//"),
    "FloorMod": Spelling(keras="mod", operator="%"),
    "Pow": Spelling(keras="power", operator="**"),
    "Equal": Spelling(keras="equal", operator="=="),
    "NotEqual": Spelling(keras="not_equal", operator="!="),
    "Less": Spelling(keras="less", operator="<"),
    "LessEqual": Spelling(keras="less_equal", operator="<="),
    "Greater": Spelling(keras="greater", operator=">"),
    "GreaterEqual": Spelling(keras="greater_equal", operator=">="),
    "LogicalNot": Spelling(keras="logical_not", operator="~"),
    "LogicalAnd": Spelling(keras="logical_and", operator="&"),
    "LogicalOr": Spelling(keras="logical_or", operator="|"),
    "BitwiseAnd": Spelling(operator="&"),
    "BitwiseOr": Spelling(operator="|"),
    "BitwiseXor": Spelling("torch.bitwise_xor"),
    "Invert": Spelling(operator="~"),
    "LeftShift": Spelling("torch.bitwise_left_shift"),
    "RightShift": Spelling("torch.bitwise_right_shift"),
    "MulNoNan": Spelling("multiply_no_nan"),
    **{name: Spelling(name.lower()) for name in ("Xlogy", "Xlog1py", "Xdivy")},
    "NextAfter": Spelling("next_after"),
    "Igamma": Spelling("gammainc"),
    "Igammac": Spelling("gammaincc"),
    "Zeta": Spelling("torch.special.zeta"),
    **{name: Spelling(f"torch.{name.lower()}") for name in ("Lgamma", "Digamma", "Erfinv")},
    "Ndtri": Spelling("torch.special.ndtri"),
    **{
        f"Bessel{name}": Spelling(f"torch.special.{name.lower()}")
        for name in ("I0", "I0e", "I1", "I1e")
    },
    # `Elementwise` spells these out for PyTorch.
    "StopGradient": Spelling(keras="stop_gradient"),
    "SquaredDifference": Spelling(),
    "Bitcast": Spelling(),
}
# Other names that TensorFlow has for these.
SYNONYMS = {"Add": "AddV2", "Inv": "Reciprocal", "Mod": "TruncateMod"}
SHIFTS = ("LeftShift", "RightShift")  # `pointwise.py` reads them
# PyTorch's function takes no plain number.
ONLY_TENSORS = {"Atan2", "DivNoNan", "MulNoNan", "NextAfter", "Igamma", "Igammac"}
ONLY_TENSORS |= {"Xlogy", "Xlog1py", "Xdivy"}
COMPARISONS = {"eq": "Equal", "ne": "NotEqual", "lt": "Less", "le": "LessEqual"}
COMPARISONS |= {"gt": "Greater", "ge": "GreaterEqual"}
# TensorFlow lets a gradient of zero through these at zero, where PyTorch makes it NaN.
STEEP_AT_ZERO = ("tf.Sqrt", "tf.Rsqrt", "tf.Reciprocal")
CLAMPS = {"Maximum": "min", "Minimum": "max"}
# What PyTorch's arithmetic comes to on booleans, for which TensorFlow has none.
ON_BOOLEANS = dict.fromkeys(("AddV2", "Maximum"), "LogicalOr")
ON_BOOLEANS |= dict.fromkeys(("Mul", "Minimum"), "LogicalAnd")
NEUTRAL = {"AddV2": 0, "Sub": 0, "Mul": 1, "RealDiv": 1, "Pow": 1}  # as the second operand
CONSTANT_NAMES = {"AddV2": "offset", "Sub": "mean", "Mul": "scale", "RealDiv": "std"}
CASTS = {"float32": "float", "float64": "double", "int32": "int", "int64": "long", "bool": "bool"}
CASTS |= {"float16": "half", "uint8": "byte", "int8": "char", "int16": "short"}


def is_number(value: Value) -> bool:
    """Whether the port has it as a plain Python number."""
    return value.dtype == SIZE or (value.constant is not None and value.rank == 0)


def _is_zero(value: Value) -> bool:
    return is_number(value) and value.constant == 0


def _takes_operators(inputs: tuple[Value, ...]) -> bool:
    """In Keras, an operator is NumPy's or the backend's, and TensorFlow's mix no integer types."""
    first, tensors = inputs[0], [value for value in inputs if not is_number(value)]
    if (first.constant is not None and first.rank) or any(v.dtype == SIZE for v in inputs):
        return False
    return len(tensors) == 1 or not any("int" in value.dtype for value in tensors)


@dataclass(frozen=True)
class Elementwise(Op):
    """At a tie, TensorFlow's maximum and minimum give the gradient to their first operand, and
    PyTorch's `clamp` gives none. A longer spelling is worth it only for a limit of zero, on which
    padding and new weights put values.
    """

    name: str

    is_pure = True

    @property
    def makes_spare_result(self) -> bool:
        return self.name == "AddV2"

    def to_torch(self, emitter: Emitter) -> None:
        order = emitter.leading_order(emitter.inputs)
        operands = [emitter.operand(value, order) for value in emitter.inputs]
        plain = [is_number(value) for value in emitter.inputs]
        clamps = self.name in CLAMPS and plain.count(True) == 1
        if clamps and _is_zero(emitter.inputs[1]) and emitter.x.dtype.startswith("float"):
            beyond = operation("<" if self.name == "Maximum" else ">", operands[0], 0)
            code = tree.call("torch.where", beyond, 0, operands[0])
            emitter.give(code, order)
        elif clamps:
            tensor, limit = operands[plain.index(False)], operands[plain.index(True)]
            emitter.give(tensor.method("clamp", **{CLAMPS[self.name]: limit}), order)
        else:
            if all(plain) or (any(plain) and self.name in ONLY_TENSORS):
                pairs = zip(operands, plain, strict=True)
                operands = [tree.call("torch.as_tensor", x) if number else x for x, number in pairs]
            emitter.give(self._in_torch(*operands), order)

    def _in_torch(self, x: Expression, *others: Expression) -> Expression:
        match self.name:
            case "StopGradient":
                return x.method("detach")
            case "SquaredDifference":
                return (x - others[0]) ** 2
            case "Bitcast":
                return x.method("view", Name("torch.int32"))
        spelling = SPELLINGS[self.name]
        if spelling.operator:
            return operation(spelling.operator, x, *others)
        return tree.call(spelling.torch, x, *others)

    def to_keras(self, emitter: KerasEmitter) -> None:
        inputs, dtype = emitter.inputs, emitter.outputs[0].dtype
        order, spelling = emitter.leading_order(inputs), SPELLINGS[self.name]
        operands = [
            tree.call("ops.cast", emitter.size(value), dtype.replace("bool", "int32"))
            if value.dtype == SIZE
            else emitter.operand(value, order)
            for value in inputs
        ]
        if self.name == "SelectV2":  # JAX's `where` takes no variable
            operands = [emitter.as_tensor(operand) for operand in operands]
        has_gradient = dtype.startswith("float")
        if has_gradient and self.name in CLAMPS and is_number(inputs[1]):
            operands.reverse()
        if has_gradient and self.name == "ClipByValue" and any(map(_is_zero, inputs[1:])):
            x, low, high = operands
            emitter.give(tree.call("ops.minimum", high, tree.call("ops.maximum", low, x)), order)
        elif (
            spelling.operator
            and self.name not in ("Equal", "NotEqual")
            and _takes_operators(inputs)
        ):
            emitter.give(operation(spelling.operator, *operands), order)
        else:
            emitter.give(tree.call(f"ops.{spelling.keras}", *operands), order)


@dataclass(frozen=True)
class Guarded(Elementwise):
    """A root or a reciprocal whose gradient stays finite at zero."""

    def to_torch(self, emitter: Emitter) -> None:
        x, order = emitter.as_held(emitter.x)
        emitter.give(tree.call(f"safe_{self.name.lower()}", x), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        self.to_torch(emitter)  # the helpers have one name in both


@dataclass(frozen=True)
class Cast(Op):
    dtype: str

    keeps_open_axes = True
    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        x, order = emitter.as_held(emitter.x)
        if emitter.x.dtype == SIZE:
            x = tree.call("torch.scalar_tensor", x)
        emitter.give(x.method(CASTS[self.dtype]), order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, order = emitter.as_held(emitter.x)
        emitter.give(tree.call("ops.cast", x, self.dtype), order)


@dataclass(frozen=True)
class Triangle(Op):
    lower: Size | None  # how many diagonals are kept on each side; None for all
    upper: Size | None

    is_pure = True

    def _cuts(self, emitter: Emitter) -> Iterator[tuple[str, Omittable]]:
        """Each function that it takes, with its diagonal."""
        if self.lower is not None:
            first = -emitter.size(self.lower) if isinstance(self.lower, Value) else -self.lower
            yield "triu", omit_if_default(first, 0)
        if self.upper is not None:
            yield "tril", omit_if_default(emitter.size(self.upper), 0)

    def to_torch(self, emitter: Emitter) -> None:
        x = emitter.get(emitter.x)
        for function, diagonal in self._cuts(emitter):
            x = x.method(function, diagonal)
        emitter.give(x)

    def to_keras(self, emitter: KerasEmitter) -> None:
        x = emitter.get(emitter.x)
        for function, diagonal in self._cuts(emitter):
            x = tree.call(f"ops.{function}", x, diagonal)
        emitter.give(x)


def _simplest(value: Value, name: str, rank: int) -> Value:
    """A constant that repeats one number is that number, where another operand has its shape."""
    array = value.constant
    if array is None or array.dtype == object:
        return value
    single = array.size == 1 and array.ndim <= rank
    simple = Value.of(array.reshape(()) if single else array)
    simple.name = value.name or CONSTANT_NAMES.get(name, "")
    return simple


def combine(call: Call, name: str, *inputs: Value) -> Value:
    rank = max((value.rank for value in inputs if value.constant is None), default=0)
    operands = [_simplest(value, name, rank) for value in inputs]
    if name == "SelectV2" and is_number(operands[0]):
        chosen = operands[1 if operands[0].constant else 2]
        if chosen.shape == call.result.shape:
            return chosen
        operands[0] = Value.of([bool(operands[0].constant)])  # `where` wants a tensor
    if name in NEUTRAL:
        for kept, other in (operands, operands[::-1])[: 2 if name in ("AddV2", "Mul") else 1]:
            neutral = other.constant is not None and np.all(other.constant == NEUTRAL[name])
            if neutral and kept.shape == call.result.shape:
                return kept
    if name == "Mul" and (divisor := _divisor(operands[1])):
        return call.add(Elementwise("RealDiv"), operands[0], Value.of(divisor))
    return call.add(Elementwise(name), *operands)


def compute(call: Call, name: str, *given: Value | ArrayLike, dtype: str = "") -> Value:
    """Add an op on values and plain numbers. Those that are not a condition are cast to `dtype`."""
    dtype = dtype or call.result.dtype
    name = ON_BOOLEANS.get(name, name) if dtype == "bool" else name
    operands = [
        converted(call, item, "bool" if (name, place) == ("SelectV2", 0) else dtype)
        for place, item in enumerate(given)
    ]
    axes = itertools.zip_longest(*(value.shape[::-1] for value in operands), fillvalue=1)
    sizes = [_broadcast_length(lengths) for lengths in axes]
    like = Value(tuple(sizes[::-1]), "bool" if name in COMPARISONS.values() else dtype)
    return combine(dataclasses.replace(call, results=[like]), name, *operands)


def _broadcast_length(lengths: tuple[int | None, ...]) -> int | None:
    """Of one axis of the result. It is open only if no operand fixes it."""
    if {*lengths} - {1, None}:
        return max((length for length in lengths if length), default=1)
    return None if None in lengths else 1


def converted(call: Call, item: Value | ArrayLike, dtype: str) -> Value:
    if not isinstance(item, Value):
        return Value.of(np.asarray(item).astype(dtype))
    if item.dtype in (dtype, SIZE):
        return item
    if item.constant is not None and item.constant.dtype != object:
        return dataclasses.replace(Value.of(item.constant.astype(dtype)), name=item.name)
    return call.add(Cast(dtype), item, shape=item.shape, dtype=dtype)


def _divisor(factor: Value) -> np.float32 | None:
    """255 for 0.003921569, which is how its author wrote it."""
    if factor.constant is None or factor.rank or not 0 < factor.constant < 1:
        return None
    divisor = round(1 / float(factor.constant), 1)
    exact = np.float32(1 / divisor) == factor.constant and len(str(factor.constant[()])) > 8
    return np.float32(divisor) if exact else None


def _is_positive(value: Value) -> bool:
    """Whether its author has kept it from zero: it is a size, or has an epsilon or a floor."""
    if value.dtype == SIZE:
        return True
    if value.constant is not None:
        return value.constant.dtype != object and bool(np.all(value.constant > 0))
    op, operands = (value.node.op, value.node.inputs) if value.node else (None, ())
    if op in (Elementwise("AddV2"), Elementwise("Maximum")):
        return any(_is_positive(item) for item in operands if item.constant is not None)
    if op == Elementwise("ClipByValue"):
        return _is_positive(operands[1])
    return isinstance(op, Cast) and _is_positive(operands[0])


@reads(
    *(f"tf.{name}" for name in (*SPELLINGS, *SYNONYMS) if name not in SHIFTS),
    ignored=("incompatible_shape_error",),
)
def elementwise(call: Call) -> Value:
    if call.kind == "tf.Bitcast" and (call.x.dtype, call.result.dtype) != ("float32", "int32"):
        raise RefusedError("it reads the bits of one type as another")
    if call.kind in STEEP_AT_ZERO and not (is_number(call.x) or _is_positive(call.x)):
        return call.add(Guarded(call.kind[3:]), call.x)
    return combine(call, SYNONYMS.get(call.kind[3:], call.kind[3:]), *call.inputs)


@reads("tf.AddN", ignored=("N",))
def add_all(call: Call) -> Value:
    return functools.reduce(lambda a, b: combine(call, "AddV2", a, b), call.inputs)


@reads("tf.Cast", ignored=("Truncate",))
def cast(call: Call) -> Value:
    if call.result.dtype not in CASTS:
        raise RefusedError(f"it casts to {call.result.dtype}")
    return (
        call.x if call.x.dtype == call.result.dtype else call.add(Cast(call.result.dtype), call.x)
    )


@reads(
    "tf.Identity", "tf.Snapshot", "tf.EnsureShape", "tf.CheckNumerics", ignored=("shape", "message")
)
def identity(call: Call) -> Value:
    return call.x


@reads("tf.IdentityN")
def custom_gradient(call: Call) -> list[Value]:
    """What `tf.custom_gradient` leaves: the results, then the arguments. `tf.nn.silu` has one."""
    result, *arguments = call.inputs
    factors = result.node.inputs if result.node and result.node.op == Elementwise("Mul") else ()
    for factor in factors:
        if factor.node and factor.node.op == Activation("sigmoid"):
            (x,) = factor.node.inputs
            return [call.add(Activation("silu"), x) if x in factors else result, *arguments]
    message = "It has a custom gradient; the port has the gradient of its forward pass."
    call.note(Cause.CUSTOM_GRADIENT, message, "Write a torch.autograd.Function for it.")
    return call.inputs

"""The lengths of open axes. TensorFlow holds them in tensors; in the port they are integers."""

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.tree import Expression, Name, omit_if_default, operation
from ports.graph.core import SIZE, Op, Shape, Size, Value
from ports.ops.elementwise import Cast, compute
from ports.ops.parameters import OneOrMany, TensorOrNumber
from ports.ops.registry import Call, RefusedError, numbers, reads, reads_torch, sizes
from ports.ops.size_lists import measured
from ports.ops.torch_call import TorchCall

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv}
OPERATORS |= {"%": operator.mod, "max": max, "min": min}
SIGNS = {"AddV2": "+", "Add": "+", "Sub": "-", "Mul": "*", "FloorDiv": "//", "FloorMod": "%"}
SIGNS |= {"Maximum": "max", "Minimum": "min"}
SIGNS |= {"Sum": "+", "Prod": "*", "Max": "max", "Min": "min"}
REDUCTIONS = ("Sum", "Prod", "Max", "Min")
# These only move some of their operands about, whatever those hold. The others must be fixed.
FIRST, ALL_BUT_FIRST = slice(1), slice(1, None)
MOVES = {
    **dict.fromkeys(("StridedSlice", "Slice", "GatherV2", "Unpack", "SplitV", "Identity"), FIRST),
    **dict.fromkeys(("Reshape", "ExpandDims", "Squeeze", "Transpose", "ReverseV2", "Cast"), FIRST),
    **dict.fromkeys(("Pad", "PadV2", "Tile", "BroadcastTo"), FIRST),
    **dict.fromkeys(("Select", "SelectV2", "Split", "Fill"), ALL_BUT_FIRST),
    **dict.fromkeys(("Pack", "ConcatV2", "DynamicStitch"), slice(None)),
}
T = TypeVar("T")
MAX_SIZES = 32  # in a list; more are a tensor
STAND_IN = -(2**30)
FILLED_WITH = {0: "zeros", 1: "ones"}


@dataclass(frozen=True)
class Length(Op):
    axis: int

    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        # From the earliest tensor that has it, so that a function reads each size once.
        x = emitter.x
        while (node := x.node) and node.op.keeps_open_axes and x is node.outputs[0]:
            earlier = node.inputs[0]
            is_open = self.axis < earlier.rank and earlier.shape[self.axis] is None
            is_at_hand = (
                node.origin.scopes == emitter.origin.scopes and earlier in emitter.plan.placements
            )
            if not (is_open and is_at_hand):
                break
            x = earlier
        emitter.give(emitter.length(x, self.axis))

    to_keras = to_torch


@dataclass(frozen=True)
class Arithmetic(Op):
    sign: str
    operands: tuple[Size, Size]

    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        a, b = map(emitter.size, self.operands)
        emitter.give(
            tree.call(self.sign, a, b) if self.sign.isalpha() else operation(self.sign, a, b)
        )

    to_keras = to_torch


@dataclass(frozen=True)
class Create(Op):
    """A tensor of open size, on the device of the node's input."""

    function: str  # arange or full
    sizes: tuple[Size, ...]
    fill: Any = None

    is_pure = True

    @property
    def title(self) -> str:
        return "positions" if self.function == "arange" else "filled"

    def _call(self, emitter: Emitter, library: str, **options: object) -> Expression:
        sizes = tuple(map(emitter.size, self.sizes))
        if self.function == "arange":
            return tree.call(f"{library}.arange", *sizes, **options)
        if self.fill in FILLED_WITH:
            return tree.call(f"{library}.{FILLED_WITH[self.fill]}", sizes, **options)
        return tree.call(f"{library}.full", sizes, self.fill, **options)

    def to_torch(self, emitter: Emitter) -> None:
        device, dtype = emitter.as_held(emitter.x)[0].attribute("device"), emitter.outputs[0].dtype
        usual = "float32" if self.fill in FILLED_WITH or isinstance(self.fill, float) else "int64"
        if dtype == "int32":  # PyTorch's indices are longer
            dtype = "int64"
        option = omit_if_default(Name(f"torch.{dtype}"), Name(f"torch.{usual}"))
        emitter.give(self._call(emitter, "torch", dtype=option, device=device))

    def to_keras(self, emitter: KerasEmitter) -> None:
        dtype = emitter.outputs[0].dtype.replace("64", "32")
        option = omit_if_default(dtype, "float32") if self.fill in FILLED_WITH else dtype
        emitter.give(self._call(emitter, "ops", dtype=option))


def packed(items: Any) -> Value:
    """A value for an array of integers and open sizes."""
    array = np.asarray(items, dtype=object)
    if not any(isinstance(item, Value) for item in array.flat):
        return Value.of(array.astype(np.int32))
    return array.item() if array.ndim == 0 else Value.of(array)


def arithmetic(call: Call, sign: str, a: Size, b: Size) -> Size:
    if not isinstance(a, Value) and not isinstance(b, Value):
        return OPERATORS[sign](a, b)
    if (sign, a) in (("+", 0), ("*", 1)):
        return b
    if (sign, b) in (("+", 0), ("-", 0), ("*", 1), ("//", 1)):
        return a
    return call.add(Arithmetic(sign, (a, b)), shape=(), dtype=SIZE)


def lengths_of(call: Call, x: Value) -> list[Size]:
    return [
        call.add(Length(axis), x, shape=(), dtype=SIZE) if size is None else size
        for axis, size in enumerate(x.shape)
    ]


def known(lengths: Iterable[Size | None]) -> Shape:
    return tuple(None if isinstance(length, Value) else length for length in lengths)


def spread(arguments: tuple[OneOrMany[T], ...]) -> list[T]:
    """PyTorch takes sizes and axes one by one, or in a list."""
    items: list[T] = []
    for argument in arguments:
        items += argument if isinstance(argument, list | tuple) else [argument]
    return items


def product(call: Call, factors: Iterable[Size]) -> Size:
    total: Size = 1
    for factor in factors:
        total = arithmetic(call, "*", total, factor)
    return total


def on_sizes(call: Call) -> list[Value] | None:
    """The results of an integer op whose inputs are all constants and open sizes, if it is one."""
    name = call.kind.removeprefix("tf.")
    is_known = all(value.dtype == SIZE or value.constant is not None for value in call.inputs)
    if not (is_known and call.results and call.result.dtype in ("int32", "int64")):
        return None
    if math.prod(length or 1 for length in call.result.shape) > MAX_SIZES:
        return None
    arrays = [np.array(sizes(value), dtype=object).reshape(value.shape) for value in call.inputs]
    if name in MOVES:
        return _moved(call, arrays, MOVES[name])
    if name == "Neg":
        name, arrays = "Sub", [np.array(0, object), *arrays]
    if name not in SIGNS:
        return None
    step = functools.partial(arithmetic, call, SIGNS[name])
    if name not in REDUCTIONS:
        return [packed(np.frompyfunc(step, 2, 1)(*arrays))]
    if call.x.rank != 1 or arrays[1].size != 1:
        return None
    return [packed(np.full(call.result.shape, functools.reduce(step, arrays[0]), object))]


def _open_sizes(arrays: list[np.ndarray]) -> list[Value]:
    return [item for array in arrays for item in array.flat if isinstance(item, Value)]


def _moved(call: Call, arrays: list[np.ndarray], moved: slice) -> list[Value] | None:
    """TensorFlow moves numbers that stand in for the open sizes."""
    found = _open_sizes(arrays[moved])
    if len(found) < len(_open_sizes(arrays)):
        return None
    assert call.evaluate
    codes = {size: STAND_IN + number for number, size in enumerate(dict.fromkeys(found))}
    back = {code: size for size, code in codes.items()}
    encode, decode = (
        np.frompyfunc(lambda i, t=table: t.get(i, i), 1, 1) for table in (codes, back)
    )
    operands = [
        np.array(encode(array), bool if value.dtype == "bool" else np.int64)
        for array, value in zip(arrays, call.inputs, strict=True)
    ]
    return [packed(decode(result.astype(object))) for result in call.evaluate(*operands)]


def _aligned_shapes(call: Call) -> list[tuple[Size, Size]]:
    """Its two shapes, axis by axis, as broadcasting pairs them."""
    first, second = (sizes(value)[::-1] for value in call.inputs)
    return list(itertools.zip_longest(first, second, fillvalue=1))[::-1]


@reads("tf.BroadcastArgs")
def broadcast_shape(call: Call) -> Value:
    def length(a: Size, b: Size) -> Size:
        if isinstance(a, Value) and isinstance(b, Value):
            return arithmetic(call, "max", a, b)
        fixed, other = (b, a) if isinstance(a, Value) else (a, b)
        return other if fixed == 1 else fixed

    return packed([length(a, b) for a, b in _aligned_shapes(call)])


@reads("tf.BroadcastGradientArgs")
def broadcast_axes(call: Call) -> list[Value]:
    """Along which each operand's gradient is summed.

    An open axis is taken not to broadcast. Where it does, the reshape after the sum raises.
    """
    pairs = _aligned_shapes(call)
    return [packed([a for a, pair in enumerate(pairs) if pair[side] == 1]) for side in (0, 1)]


@reads("tf.Shape", "tf.Size")
def shape(call: Call) -> Value:
    lengths = lengths_of(call, call.x)
    if call.kind == "tf.Size":
        return packed(product(call, lengths))
    return packed(lengths)


@reads("tf.ShapeN", ignored=("N",))
def shapes(call: Call) -> list[Value]:
    return [packed(lengths_of(call, x)) for x in call.inputs]


@reads("tf.Rank")
def rank(call: Call) -> Value:
    return packed(call.x.rank)


def is_zeros(value: Value) -> bool:
    op = value.node and value.node.op
    if value.node and type(op).__name__ in ("Index", "Repeat", "Cast", "Reshape"):
        return is_zeros(value.node.inputs[0])
    return (
        op.fill == 0
        if isinstance(op, Create)
        else value.constant is not None and not value.constant.any()
    )


def _measured(lengths: list[Size]) -> Value:
    """A tensor whose length one of these is."""
    value = next((length for length in lengths if isinstance(length, Value)), None)
    if value is None:
        raise RefusedError("it makes a tensor whose values change from call to call")
    return measured(value)


def _bound(value: Value) -> Size:
    """Of a range: a number, an open size even if it was cast, or a tensor of one value."""
    if value.node and isinstance(value.node.op, Cast) and value.node.inputs[0].dtype == SIZE:
        return value.node.inputs[0]
    return value if value.constant is None else sizes(value)[0]


@reads("tf.Range")
def arange(call: Call) -> Value:
    start, stop, step = map(_bound, call.inputs)
    bounds = (stop,) if (start, step) == (0, 1) else (start, stop, step)
    return call.add(Create("arange", bounds), _measured(list(bounds)))


@reads("tf.Fill")
def fill(call: Call) -> Value:
    lengths, value = sizes(call.x), call.inputs[1]
    if value.constant is not None:
        return call.add(Create("full", tuple(lengths), numbers(value)[0]), _measured(lengths))
    zeros = call.add(Create("full", tuple(lengths), 0), measured(value))
    return compute(call, "AddV2", zeros, value)


def whole_if_possible(number: T) -> T | int:
    return int(number) if isinstance(number, float) and number.is_integer() else number


@reads_torch("arange")
def torch_arange(call: TorchCall, *bounds: Any, dtype: object = None, **named: Any) -> Value:
    if named.keys() - {"start", "end", "step"}:
        raise RefusedError(f"its arange has the options {', '.join(named)}")
    given = (*bounds, *(named[key] for key in ("start", "end", "step") if key in named))
    if "int" in call.result.dtype:  # TensorFlow makes no integer of a step of -1.0
        given = tuple(map(whole_if_possible, given))
    return call.add(Create("arange", given), _measured(list(given)))


def filled(call: TorchCall, lengths: list[Size], value: TensorOrNumber) -> Value:
    if isinstance(value, Value):
        raise RefusedError("it fills a tensor with another's value")
    if not any(isinstance(length, Value) for length in lengths):
        return Value.of(np.full(known(lengths), value, call.result.dtype))
    return call.add(Create("full", tuple(lengths), value), _measured(lengths))


@reads_torch("zeros", "ones", "new_zeros", "new_ones", "zeros_like", "ones_like")
def blank(call: TorchCall, *given: Any, size: Sequence[Size] = (), dtype: object = None) -> Value:
    if "like" in call.kind:
        lengths = lengths_of(call, given[0])
    elif "new" in call.kind:  # a method, so its tensor comes first
        lengths = spread(given[1:]) or [*size]
    else:
        lengths = spread(given) or [*size]
    return filled(call, lengths, 1 if "ones" in call.kind else 0)


@reads_torch("zero")
def zero(call: TorchCall, x: Value) -> Value:
    return filled(call, lengths_of(call, x), 0)


@reads_torch("full", "new_full", "full_like", "fill")
def full(call: TorchCall, *given: Any, fill_value: Any = None, dtype: object = None) -> Value:
    *_, like, value = given if fill_value is None else (*given, fill_value)
    return filled(call, lengths_of(call, like) if isinstance(like, Value) else [*like], value)

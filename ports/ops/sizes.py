"""The lengths of open axes. TensorFlow holds them in tensors; in the port they are integers."""

import functools
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ports.graph.core import SIZE, Op, Size, Value
from ports.graph.layout import Site
from ports.graph.program import Code, invoke, literal
from ports.ops.registry import Call, numbers, reads, sizes

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv}
OPERATORS |= {"%": operator.mod, "max": max, "min": min}
SIGNS = {"AddV2": "+", "Add": "+", "Sub": "-", "Mul": "*", "FloorDiv": "//", "FloorMod": "%"}
SIGNS |= {"Maximum": "max", "Minimum": "min"}
# These only move their first operands about, whatever those are.
MOVES = "StridedSlice Slice Pack Unpack ConcatV2 GatherV2 Reshape ExpandDims Squeeze Identity Cast"
STAND_IN = -(2**30)


@dataclass(frozen=True)
class Length(Op):
    axis: int

    def to_torch(self, site: Site) -> None:
        x, order = site.as_held(site.x)
        site.give(f"{x}.shape[{order.index(self.axis)}]", role="cheap")


@dataclass(frozen=True)
class Arithmetic(Op):
    sign: str
    operands: tuple[Size, Size]

    def to_torch(self, site: Site) -> None:
        a, b = map(site.size, self.operands)
        site.give(
            f"{self.sign}({a}, {b})" if self.sign.isalpha() else f"{a} {self.sign} {b}",
            role="cheap",
        )


@dataclass(frozen=True)
class Create(Op):
    """A tensor of open size, on the device of the node's input."""

    function: str
    sizes: tuple[Size, ...]
    fill: Any = None

    def to_torch(self, site: Site) -> None:
        arguments: list[Any] = [Code(site.size(size)) for size in self.sizes]
        if self.fill is not None:
            arguments = [tuple(arguments), literal(self.fill)]
        device = Code(f"{site.as_held(site.x)[0]}.device")
        site.give(invoke(self.function, *arguments, device=device))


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


def _product(call: Call, factors: Any) -> Size:
    total: Size = 1
    for factor in factors:
        total = arithmetic(call, "*", total, factor)
    return total


def on_sizes(call: Call) -> list[Value] | None:
    """The results of an integer op whose inputs are all constants and open sizes, if it is one."""
    name = call.kind.removeprefix("tf.")
    known = all(value.dtype == SIZE or value.constant is not None for value in call.inputs)
    if not (known and call.results and call.result.dtype in ("int32", "int64")):
        return None
    arrays = [np.array(sizes(value), dtype=object).reshape(value.shape) for value in call.inputs]
    if name in SIGNS:
        return [
            packed(np.frompyfunc(functools.partial(arithmetic, call, SIGNS[name]), 2, 1)(*arrays))
        ]
    if name == "Prod" and call.x.rank == 1:
        return [packed(np.full(call.result.shape, _product(call, arrays[0]), object))]
    moved = arrays if name in ("Pack", "ConcatV2") else arrays[:1]
    settings = (item for array in arrays[len(moved) :] for item in array.flat)
    if name not in MOVES.split() or any(isinstance(item, Value) for item in settings):
        return None
    # Let TensorFlow move numbers that stand in for the open sizes.
    assert call.evaluate
    found = dict.fromkeys(item for array in moved for item in array.flat if isinstance(item, Value))
    codes: dict[Any, Any] = {size: STAND_IN + number for number, size in enumerate(found)}
    back = {code: size for size, code in codes.items()}
    encode, decode = (
        np.frompyfunc(lambda i, t=table: t.get(i, i), 1, 1) for table in (codes, back)
    )
    results = call.evaluate(*(np.array(encode(array), np.int64) for array in arrays))
    return [packed(decode(result.astype(object))) for result in results]


@reads("tf.Shape", "tf.Size")
def shape(call: Call) -> Value:
    lengths = [
        call.add(Length(axis), call.x, shape=(), dtype=SIZE) if size is None else size
        for axis, size in enumerate(call.x.shape)
    ]
    if call.kind == "tf.Size":
        return packed(_product(call, lengths))
    return packed(lengths)


@reads("tf.Rank")
def rank(call: Call) -> Value:
    return packed(call.x.rank)


def _measured(lengths: list[Size]) -> Value:
    """A tensor whose length one of these is."""
    value = next(length for length in lengths if isinstance(length, Value))
    while value.dtype == SIZE and value.node:
        value = value.node.uses[0]
    return value


@reads("tf.Range")
def arange(call: Call) -> Value:
    start, stop, step = (sizes(value)[0] for value in call.inputs)
    bounds = (stop,) if (start, step) == (0, 1) else (start, stop, step)
    return call.add(Create("torch.arange", bounds), _measured(list(bounds)))


@reads("tf.Fill")
def fill(call: Call) -> Value:
    lengths, (value,) = sizes(call.x), numbers(call.inputs[1])
    return call.add(Create("torch.full", tuple(lengths), value), _measured(lengths))

"""PyTorch's arithmetic, read as the ops of `elementwise`."""

import math

import numpy as np

from ports.graph.core import Value
from ports.ops.activation import Activation
from ports.ops.counterparts import pointwise
from ports.ops.elementwise import (
    CASTS,
    COMPARISONS,
    UNARY,
    Elementwise,
    Triangle,
    compute,
    converted,
)
from ports.ops.parameters import TensorOrNumber
from ports.ops.registry import RefusedError, reads_torch
from ports.ops.selection import nonzero
from ports.ops.torch_call import TorchCall

TORCH_UNARY = {name.lower(): name for name in UNARY}
TORCH_UNARY |= {"neg": "Neg", "detach": "StopGradient", "data": "StopGradient"}
BINARY = {"mul": "Mul", "multiply": "Mul", "remainder": "FloorMod", "mod": "FloorMod"}
BINARY |= {"maximum": "Maximum", "minimum": "Minimum", "atan2": "Atan2", "floor_divide": "FloorDiv"}
BINARY |= {"clamp_min": "Maximum", "clamp_max": "Minimum", "floordiv": "FloorDiv"}
LOGICAL = {"and": "LogicalAnd", "or": "LogicalOr", "not": "LogicalNot", "invert": "LogicalNot"}


@reads_torch(*TORCH_UNARY)
def unary(call: TorchCall, x: Value) -> Value:
    name = TORCH_UNARY[call.kind[6:]]
    if name == "StopGradient" and "int" in x.dtype:
        return x
    if name.startswith("Is") and "int" in x.dtype:  # Keras's would need a fixed shape
        return compute(call, "Equal" if name == "IsFinite" else "NotEqual", x, x, dtype=x.dtype)
    if name.startswith("Is"):
        return call.add(Elementwise(name), x)
    return compute(call, name, x)


@reads_torch(*BINARY)
def binary(call: TorchCall, x: TensorOrNumber, other: TensorOrNumber) -> Value:
    return compute(call, BINARY[call.kind[6:]], x, other)


@reads_torch("pow")
def power(call: TorchCall, x: TensorOrNumber, exponent: TensorOrNumber) -> Value:
    return compute(call, "Pow", x, exponent)


@reads_torch("add", "sub", "rsub")
def add(call: TorchCall, x: TensorOrNumber, other: TensorOrNumber, *, alpha: float = 1) -> Value:
    if call.kind == "torch.rsub":
        x, other = other, x
    other = other if alpha == 1 else compute(call, "Mul", other, alpha)
    return compute(call, "AddV2" if call.kind == "torch.add" else "Sub", x, other)


@reads_torch("div", "true_divide")
def divide(
    call: TorchCall, x: TensorOrNumber, other: TensorOrNumber, *, rounding_mode: str | None = None
) -> Value:
    if rounding_mode == "trunc" and call.result.dtype.startswith("float"):
        return pointwise(call, "trunc", compute(call, "RealDiv", x, other))
    if rounding_mode == "trunc":
        return compute(
            call, "FloorDiv", compute(call, "Sub", x, pointwise(call, "fmod", x, other)), other
        )
    return compute(call, "FloorDiv" if rounding_mode else "RealDiv", x, other)


@reads_torch("addcmul")
def add_product(call: TorchCall, x: Value, a: Value, b: Value, *, value: float = 1) -> Value:
    return compute(call, "AddV2", x, compute(call, "Mul", compute(call, "Mul", a, b), value))


@reads_torch(*COMPARISONS)
def compare(call: TorchCall, x: Value, other: TensorOrNumber) -> Value:
    name, dtype = COMPARISONS[call.kind[6:]], x.dtype
    if isinstance(other, float) or getattr(other, "dtype", "") == "float32":
        dtype = "float32"
    elif dtype == "bool":  # TensorFlow can only tell whether two booleans are the same
        is_boolean = other.dtype == "bool" if isinstance(other, Value) else other in (0, 1)
        dtype = "bool" if is_boolean and name in ("Equal", "NotEqual") else "int64"
    return compute(call, name, x, other, dtype=dtype)


@reads_torch(
    *LOGICAL,
    *(f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "not")),
    "iand",
    "ior",
)
def logical(call: TorchCall, *operands: TensorOrNumber) -> Value:
    if call.result.dtype != "bool":
        raise RefusedError("it computes with the bits of integers")
    return compute(
        call, next(op for name, op in LOGICAL.items() if call.kind.endswith(name)), *operands
    )


@reads_torch("where")
def where(
    call: TorchCall,
    condition: Value,
    x: TensorOrNumber | None = None,
    other: TensorOrNumber | None = None,
) -> Value | list[Value]:
    if x is None or other is None:
        return nonzero(call, condition, as_tuple=True)
    if condition.dtype != "bool":  # `x.where(condition, other)`
        return compute(call, "SelectV2", x, condition, other)
    return compute(call, "SelectV2", condition, x, other)


@reads_torch("masked_fill")
def masked_fill(call: TorchCall, x: Value, mask: Value, value: TensorOrNumber) -> Value:
    return compute(call, "SelectV2", mask, value, x)


@reads_torch("clamp", "clip")
def clamp(
    call: TorchCall, x: Value, min: TensorOrNumber | None = None, max: TensorOrNumber | None = None
) -> Value:
    if isinstance(min, int | float) and isinstance(max, int | float) and min <= max:
        return compute(call, "ClipByValue", x, min, max)
    x = x if min is None else compute(call, "Maximum", x, min)
    return x if max is None else compute(call, "Minimum", x, max)


@reads_torch("hardtanh")
def hard_tanh(call: TorchCall, x: Value, min_val: float = -1, max_val: float = 1) -> Value:
    if name := {(0, 6): "relu6", (-1, 1): "hard_tanh"}.get((min_val, max_val)):  # type: ignore[arg-type]
        return call.add(Activation(name), x)
    return clamp(call, x, min_val, max_val)


@reads_torch("threshold", "_threshold")
def threshold(call: TorchCall, x: Value, threshold: float, value: float) -> Value:
    return compute(call, "SelectV2", compute(call, "Greater", x, threshold), x, value)


@reads_torch("softplus")
def softplus(call: TorchCall, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    scaled = compute(call, "Mul", x, beta)
    curve = compute(call, "RealDiv", call.add(Activation("softplus"), scaled), beta)
    if math.exp(-threshold) < np.finfo(np.float32).eps:  # the curve is the line by then
        return curve
    return compute(call, "SelectV2", compute(call, "Greater", scaled, threshold), x, curve)


@reads_torch(
    "to", "_to_copy", "type", "type_as", "contiguous", "clone", "cpu", "as_tensor", *CASTS.values()
)
def cast(
    call: TorchCall, x: object, *how: object, dtype: object = None, copy: bool = False
) -> Value:
    if not isinstance(x, Value):
        raise RefusedError("it makes a tensor of open sizes")
    if call.result.dtype not in CASTS:
        raise RefusedError(f"it computes in {call.result.dtype}, which has no port")
    return converted(call, x, call.result.dtype)


@reads_torch("alias", "lift_fresh", "lift_fresh_copy")
def same(call: TorchCall, x: Value) -> Value:
    return x


@reads_torch("triu", "tril")
def triangle(call: TorchCall, x: Value, diagonal: int = 0) -> Value:
    upper = call.kind == "torch.triu"
    return call.add(Triangle(-diagonal, None) if upper else Triangle(None, diagonal), x)

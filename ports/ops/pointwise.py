"""TensorFlow's pointwise ops that are a few steps of plain arithmetic.

Those that end in `Grad` come from a model that takes a gradient as part of its forward pass.
"""

from collections.abc import Callable

import numpy as np

from ports.graph.core import Value
from ports.ops.activation import Activation
from ports.ops.elementwise import SHIFTS, combine, compute
from ports.ops.function import called
from ports.ops.indexing import ALL, indexed
from ports.ops.registry import Call, is_last, reads


@reads("tf.BiasAdd")
def bias_add(call: Call, *, data_format: str) -> Value:
    x, bias = call.inputs
    if not is_last(data_format):
        bias = indexed(call, bias, [ALL, *[None] * (x.rank - 2)])
    return combine(call, "AddV2", x, bias)


@reads("tf.Select")
def select(call: Call) -> Value:
    """Unlike `SelectV2`, it takes a vector of conditions for whole rows."""
    condition, x, y = call.inputs
    if condition.rank == 1:
        condition = indexed(call, condition, [ALL, *[None] * (x.rank - 1)])
    return combine(call, "SelectV2", condition, x, y)


@reads(*(f"tf.{name}" for name in SHIFTS))
def shift(call: Call) -> Value:
    """TensorFlow shifts by at least nothing, and by less than the type's width."""
    x, places = call.inputs
    most = np.iinfo(call.result.dtype).bits - 1
    if places.constant is not None and places.constant.dtype != object:
        places = Value.of(places.constant.clip(0, most))
    else:
        places = compute(call, "ClipByValue", places, 0, most)
    return compute(call, call.kind[3:], x, places)


@reads("tf.TruncateDiv")
def divide_towards_zero(call: Call) -> Value:
    return called(call, "torch.div", *call.inputs, rounding_mode="trunc")


@reads("tf.ApproximateEqual")
def is_near(call: Call, *, tolerance: float) -> Value:
    dtype = call.x.dtype
    distance = compute(call, "Abs", compute(call, "Sub", *call.inputs, dtype=dtype), dtype=dtype)
    return compute(call, "Less", distance, tolerance, dtype=dtype)


def _tanh_slope(call: Call, y: Value) -> Value:
    return compute(call, "Sub", 1, compute(call, "Square", y))


def _sigmoid_slope(call: Call, y: Value) -> Value:
    return compute(call, "Mul", y, compute(call, "Sub", 1, y))


# From the function's result.
SLOPES: dict[str, Callable[[Call, Value], Value]] = {
    "tf.TanhGrad": _tanh_slope,
    "tf.SigmoidGrad": _sigmoid_slope,
    "tf.SqrtGrad": lambda call, y: compute(call, "RealDiv", 0.5, y),
    "tf.RsqrtGrad": lambda call, y: compute(call, "Mul", compute(call, "Pow", y, 3), -0.5),
    "tf.ReciprocalGrad": lambda call, y: compute(call, "Neg", compute(call, "Square", y)),
}


@reads(*SLOPES)
def gradient_by_result(call: Call) -> Value:
    y, upstream = call.inputs
    return compute(call, "Mul", upstream, SLOPES[call.kind](call, y))


@reads("tf.ReluGrad", "tf.LeakyReluGrad")
def relu_gradient(call: Call, *, alpha: float = 0.0) -> Value:
    upstream, x = call.inputs
    leaked = compute(call, "Mul", upstream, alpha) if alpha else 0
    return compute(call, "SelectV2", compute(call, "Greater", x, 0), upstream, leaked)


@reads("tf.EluGrad")
def elu_gradient(call: Call) -> Value:
    upstream, y = call.inputs
    slope = compute(call, "AddV2", compute(call, "Minimum", y, 0), 1)
    return compute(call, "Mul", upstream, slope)


@reads("tf.SoftplusGrad")
def softplus_gradient(call: Call) -> Value:
    upstream, x = call.inputs
    return compute(call, "Mul", upstream, call.add(Activation("sigmoid"), x))

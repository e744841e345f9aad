"""Functions that PyTorch has and `keras.ops` lacks."""

import math
from typing import Any

import numpy as np
from keras import ops


def polygamma(n: int, x: Any) -> Any:
    """The `n`th derivative of the digamma function."""
    is_reflected = ops.less(x, 0.5)
    y = ops.where(is_reflected, 1 - x, x)
    # The asymptotic series holds for large values, and a recurrence leads back from there.
    steps = 10
    far = y + steps
    total = math.factorial(n - 1) / far**n if n else -ops.log(far)
    total += math.factorial(n) / (2 * far ** (n + 1))
    for k, bernoulli in ((2, 1 / 6), (4, -1 / 30), (6, 1 / 42)):
        total += bernoulli * math.factorial(n + k - 1) / math.factorial(k) * (1 / far) ** (n + k)
    near = ops.expand_dims(y, -1) + np.arange(steps, dtype="float32")
    total += math.factorial(n) * ops.sum((1 / near) ** (n + 1), axis=-1)
    # Each derivative of the cotangent is a polynomial in the cotangent.
    polynomial = np.array([1.0, 0.0])
    for _ in range(n):
        polynomial = np.polymul([-1, 0, -1], np.polyder(polynomial))
    cotangent = 1 / ops.tan(math.pi * ops.where(is_reflected, x - ops.round(x), 0.25))
    derivative = 0.0
    for coefficient in polynomial.tolist():
        derivative = derivative * cotangent + coefficient
    reflected = -total - math.pi ** (n + 1) * derivative
    return ops.where(is_reflected, reflected, (-1) ** (n + 1) * total)


def running_argmax(x: Any, axis: int) -> Any:
    """For each place, where the largest value so far is: the last of equal ones, or of NaNs."""
    x = ops.moveaxis(ops.stop_gradient(x), axis, -1)
    places = ops.arange(ops.shape(x)[-1], dtype="int32")

    def look_further(reach: Any, values: Any, best: Any) -> tuple[Any, Any, Any]:
        before = ops.maximum(places - reach, 0)
        earlier = ops.take(values, before, axis=-1)
        stays = ops.logical_or(values >= earlier, ops.isnan(values))
        best = ops.where(stays, best, ops.take(best, before, axis=-1))
        return 2 * reach, ops.where(stays, values, earlier), best

    start = ops.convert_to_tensor(1, "int32"), x, ops.zeros_like(x, "int32") + places
    *_, best = ops.while_loop(lambda reach, *_: reach < ops.shape(x)[-1], look_further, start)
    return ops.moveaxis(best, -1, axis)


def matrix_exp(x: Any) -> Any:
    """By scaling and squaring: a Taylor series at `x / 2**n`, which is then squared `n` times."""
    identity = ops.eye(ops.shape(x)[-1], dtype=x.dtype)
    norm = ops.max(ops.sum(ops.abs(x), axis=-2, keepdims=True), axis=-1, keepdims=True)
    halvings = ops.stop_gradient(ops.ceil(ops.log2(ops.maximum(norm, 1.0))))
    small, result = x / ops.power(2.0, halvings), identity
    for term in range(10, 0, -1):
        result = identity + ops.matmul(small, result) / term
    # Past this many squarings no digit of a float32 is left.
    for done in range(24):
        result = ops.matmul(result, ops.where(halvings > done, result, identity))
    return result

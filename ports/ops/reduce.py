"""Reductions, and running sums and products: ops that remap their axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.tree import compact, omit_if_default
from ports.graph.core import Op, Value
from ports.graph.orders import Order, without, written_axis
from ports.ops.elementwise import Guarded, compute, converted
from ports.ops.parameters import Dims
from ports.ops.registry import Call, RefusedError, axes, reads, reads_torch
from ports.ops.sizes import arithmetic, lengths_of, product
from ports.ops.torch_call import TorchCall

METHODS = {"Sum": "sum", "Mean": "mean", "Max": "amax", "Min": "amin", "Any": "any", "All": "all"}
METHODS |= {"Prod": "prod", "ArgMax": "argmax", "ArgMin": "argmin"}


@dataclass(frozen=True)
class Reduce(Op):
    method: str
    axes: tuple[int, ...]
    keep: bool

    is_pure = True

    def places(self, order: Order) -> tuple[int, ...]:
        """Of its axes, in a tensor that is held in this order."""
        if len(self.axes) == 1:
            return (written_axis(order.index(self.axes[0]), len(order)),)
        return tuple(sorted(order.index(axis) for axis in self.axes))

    def describe(self) -> str:
        return "a global max" if self.method == "amax" else f"a global {self.method}"

    def to_torch(self, emitter: Emitter) -> None:
        code, order = emitter.as_held(emitter.x)
        if self.method in ("sum", "mean") and len(self.axes) == len(order) and not self.keep:
            emitter.give(code.method(self.method), ())
            return
        dims = self.places(order)
        options = {"correction": 0} if self.method == "var" else {}
        keepdim = omit_if_default(self.keep, False)
        # `prod` takes one axis at a time.
        for dim in dims[::-1] if self.method == "prod" or len(dims) == 1 else [dims]:
            code = code.method(self.method, dim=dim, keepdim=keepdim, **options)
        emitter.give(code, order if self.keep else without(order, self.axes))

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, order = emitter.as_held(emitter.x)
        axes, keep = self.places(order), omit_if_default(self.keep, False)
        spatial = axes == tuple(range(1, len(order) - 1)) and len(order) in (3, 4, 5)
        if spatial and self.method in ("mean", "amax") and emitter.x.dtype == "float32":
            kind = "Average" if self.method == "mean" else "Max"
            code = emitter.layer(f"layers.Global{kind}Pooling{len(axes)}D", x, keepdims=keep)
        else:
            code = tree.call(f"ops.{self.method}", x, axis=compact(axes), keepdims=keep)
        emitter.give(code, order if self.keep else without(order, self.axes))


@dataclass(frozen=True)
class Cumsum(Op):
    """Only TensorFlow's can be exclusive, or run in reverse."""

    axis: int
    exclusive: bool = False
    reverse: bool = False

    function: ClassVar[str] = "cumsum"
    start: ClassVar[float] = 0
    keeps_open_axes = True
    is_pure = True

    def to_torch(self, emitter: Emitter) -> None:
        code, order = emitter.as_held(emitter.x)
        dim = order.index(self.axis)
        if self.reverse:
            code = code.method("flip", dim)
        code = code.method(self.function, dim)
        if self.exclusive:
            code = tree.call("shifted", code, dim, self.start)
        emitter.give(code.method("flip", dim) if self.reverse else code, order)

    def to_keras(self, emitter: KerasEmitter) -> None:
        x, order = emitter.as_held(emitter.x)
        emitter.give(tree.call(f"ops.{self.function}", x, axis=order.index(self.axis)), order)


@dataclass(frozen=True)
class Cumprod(Cumsum):
    function = "cumprod"
    start = 1


@dataclass(frozen=True)
class CumulativeLogsumexp(Cumsum):
    function = "logcumsumexp"
    start = float(np.finfo(np.float32).min)


@reads(*(f"tf.{name}" for name in METHODS))
def reduce(call: Call, *, keep_dims: bool = False) -> Value:
    x, along = call.inputs
    reduced = axes(along, x.rank or 1)
    return call.add(Reduce(METHODS[call.kind[3:]], reduced, keep_dims), x) if reduced else x


@reads("ops.Argmax", "ops.Argmin", when=lambda call: call.options["axis"] is not None)
def extreme(call: Call, *, axis: int, keepdims: bool = False) -> Value:
    return call.add(Reduce(call.kind[4:].lower(), (axis % call.x.rank,), keepdims), call.x)


RUNNING = {f"tf.{kind.__name__}": kind for kind in (Cumsum, Cumprod, CumulativeLogsumexp)}


@reads(*RUNNING)
def running(call: Call, *, exclusive: bool, reverse: bool) -> Value:
    x, axis = call.inputs
    return call.add(RUNNING[call.kind](axes(axis, x.rank)[0], exclusive, reverse), x)


@reads("tf.EuclideanNorm")
def euclidean_norm(call: Call, *, keep_dims: bool) -> Value:
    x, along = call.inputs
    squares = call.add(Reduce("sum", axes(along, x.rank), keep_dims), compute(call, "Square", x))
    return compute(call, "Sqrt", squares)


def _along(x: Value, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return tuple(sorted(axis % x.rank for axis in dims))


def reduced(
    call: Call, method: str, x: Value, dim: int | Sequence[int] | None, keep: bool, dtype: str = ""
) -> Value:
    along = _along(x, dim)
    shape = (1 if a in along else n for a, n in enumerate(x.shape) if keep or a not in along)
    return call.add(Reduce(method, along, keep), x, shape=tuple(shape), dtype=dtype or x.dtype)


@reads_torch(*METHODS.values(), "logsumexp")
def torch_reduce(
    call: TorchCall, x: Value, dim: Dims = None, keepdim: bool = False, dtype: object = None
) -> Value:
    method = call.kind[6:]
    if method.startswith("arg") and dim is None:
        raise RefusedError(f"it takes {method} across the batch")
    x = x if method.startswith("arg") else converted(call, x, call.result.dtype)
    return reduced(call, method, x, dim, keepdim, call.result.dtype)


@reads_torch("max", "min")
def torch_extreme(
    call: TorchCall, x: Value, dim: int | Value | None = None, keepdim: bool = False
) -> list[Value]:
    name = call.kind[6:]
    if isinstance(dim, Value):
        return [compute(call, f"{name.title()}imum", x, dim)]
    values = reduced(call, f"a{name}", x, dim, keepdim)
    if dim is None:
        return [values]
    return [values, reduced(call, f"arg{name}", x, dim, keepdim, "int64")]


def _root(call: TorchCall, squares: Value) -> Value:
    """PyTorch gives a norm or a deviation of zero a gradient of zero."""
    return call.add(Guarded("Sqrt"), squares, shape=squares.shape, dtype=squares.dtype)


@reads_torch("var", "std", "var_mean", "std_mean")
def variance(
    call: TorchCall,
    x: Value,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> list[Value]:
    if isinstance(dim, bool):  # `x.var(False)`
        unbiased = dim
        dim = None
    spread = reduced(call, "var", x, dim, keepdim)
    if correction is None:
        correction = 1 if unbiased else 0
    if correction:
        lengths = lengths_of(call, x)
        count = product(call, (lengths[axis] for axis in _along(x, dim)))
        if isinstance(count, int):
            spread = compute(call, "Mul", spread, count / (count - correction))
        else:
            spread = compute(call, "Mul", spread, count)
            spread = compute(call, "RealDiv", spread, arithmetic(call, "-", count, correction))
    spread = _root(call, spread) if "std" in call.kind else spread
    return [spread, reduced(call, "mean", x, dim, keepdim)][: len(call.results)]


@reads_torch("norm", "linalg_vector_norm", "linalg_norm")
def vector_norm(
    call: TorchCall,
    x: Value,
    p: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    ord: float | str | None = None,
    dtype: object = None,
) -> Value:
    if p is None:
        p = ord
    if p in (None, "fro"):
        p = 2
    of_a_matrix = call.kind == "torch.linalg_norm" and len(_along(x, dim)) > 1
    if p not in (1, 2, math.inf) or of_a_matrix:
        raise RefusedError("only the 1, 2 and infinity norms of vectors are supported")
    if p == 2:
        return _root(call, reduced(call, "sum", compute(call, "Square", x), dim, keepdim))
    return reduced(call, "sum" if p == 1 else "amax", compute(call, "Abs", x), dim, keepdim)


@reads_torch("cosine_similarity")
def cosine(call: TorchCall, x1: Value, x2: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    if x1.rank != x2.rank or x1.shape[dim] != x2.shape[dim]:
        raise RefusedError("it broadcasts along the axis that it compares")
    units = (
        compute(
            call, "RealDiv", x, compute(call, "Maximum", vector_norm(call, x, 2, dim, True), eps)
        )
        for x in (x1, x2)
    )
    return reduced(call, "sum", compute(call, "Mul", *units), dim, False)


@reads_torch("pairwise_distance")
def distance(
    call: TorchCall, x1: Value, x2: Value, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Value:
    return vector_norm(
        call, compute(call, "AddV2", compute(call, "Sub", x1, x2), eps), p, -1, keepdim
    )


@reads_torch("cumsum")
def torch_cumsum(call: TorchCall, x: Value, dim: int, dtype: object = None) -> Value:
    return call.add(Cumsum(dim % x.rank, False, False), converted(call, x, call.result.dtype))


@reads_torch("cumprod")
def torch_cumprod(call: TorchCall, x: Value, dim: int, dtype: object = None) -> Value:
    return call.add(Cumprod(dim % x.rank), converted(call, x, call.result.dtype))

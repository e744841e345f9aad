"""PyTorch's functions of complex tensors, read as steps on the parts."""

import functools
from collections.abc import Callable
from typing import Any

from ports.graph.core import Value
from ports.ops.complex_parts import (
    COMPLEX,
    REAL,
    ZEROS,
    Part,
    Polar,
    for_a_part,
    is_complex,
    paired,
    parts_of,
    tensors_of,
)
from ports.ops.elementwise import compute
from ports.ops.indexing import along
from ports.ops.registry import TORCH_READERS, Function, RefusedError, reads_torch
from ports.ops.shape import joined
from ports.ops.sizes import spread
from ports.ops.torch_call import TorchCall

# These do the same to each part.
LINEAR = """
    T broadcast_to cat chunk clone concat concatenate contiguous copy cpu cumsum data detach expand
    expand_as fft_fftshift fft_ifftshift flatten flip gather getitem index_select mT masked_fill
    mean moveaxis movedim narrow neg new_zeros pad permute repeat repeat_interleave reshape
    reshape_as roll select setitem split squeeze stack sum swapaxes swapdims t tile transpose tril
    triu unbind unflatten unfold unsqueeze view view_as where zero zeros zeros_like
"""
# The places of the arguments at which a number stands for an element, and their names.
ELEMENTS = {"setitem": (2,), "masked_fill": (2,), "where": (1, 2), "pad": (3,)}
ELEMENT_NAMES = ("value", "input", "other")
SUFFIX = " (complex)"  # of a function's name in the registry
TAKE_PAIRS = ("fft_", "stft", "istft")  # their usual readers do

Number = Value | complex


def involves_complex(call: TorchCall, *args: Any, **kwargs: Any) -> bool:
    return any(map(is_complex, spread((*call.results, *args, *kwargs.values()))))


def read_complex(call: TorchCall, *args: Any, **kwargs: Any) -> list[Value]:
    name = call.kind.removeprefix("torch.")
    if any(is_complex(result) and result.dtype != COMPLEX for result in call.results):
        raise RefusedError(f"it computes in {call.result.dtype}, and only {COMPLEX} is supported")
    if name + SUFFIX in TORCH_READERS:
        return TORCH_READERS[name + SUFFIX](call, *args, **kwargs)
    if name.startswith(TAKE_PAIRS) and name in TORCH_READERS:
        return TORCH_READERS[name](call, *args, **kwargs)
    raise RefusedError(f"it uses {name} on complex numbers, which has no port")


def reads_complex(*names: str) -> Callable[[Function], Function]:
    return reads_torch(*(name + SUFFIX for name in names))


def _usual(call: TorchCall, *args: Any, **kwargs: Any) -> list[Value]:
    """Read the same function, of real tensors."""
    name = call.kind.removeprefix("torch.")
    if name not in TORCH_READERS:
        raise RefusedError(f"it uses {name} on complex numbers, which has no port")
    return TORCH_READERS[name](for_a_part(call), *args, **kwargs)


@reads_complex(*LINEAR.split())
def on_each_part(call: TorchCall, *args: Any, **kwargs: Any) -> list[Value]:
    if COMPLEX in args or not is_complex(call.result):
        raise RefusedError("it reads the bits of one type as another")
    elements = ELEMENTS.get(call.kind.removeprefix("torch."), ())
    kwargs.pop("dtype", None)

    def part(item: Any, half: int, is_element: bool) -> Any:
        if isinstance(item, list | tuple):
            return type(item)(part(each, half, False) for each in item)
        if isinstance(item, Value) and item.dtype in (COMPLEX, REAL):
            return tensors_of(call, item)[half]
        if is_element and item is not None:
            return parts_of(call, item)[half]
        return item

    reals, imags = (
        _usual(
            call,
            *(part(item, half, place in elements) for place, item in enumerate(args)),
            **{key: part(item, half, key in ELEMENT_NAMES) for key, item in kwargs.items()},
        )
        for half in (0, 1)
    )
    return [paired(call, *row) for row in zip(reals, imags, call.results, strict=True)]


# Arithmetic on parts, which leaves out those that are zero


def _is_zero(part: Part) -> bool:
    return not isinstance(part, Value) and part == 0


def _operands(call: TorchCall, item: Number) -> tuple[Part, Part]:
    """Its parts, with the number 0 for one of zeros."""
    real, imag = parts_of(call, item)
    if isinstance(imag, Value) and imag.node and imag.node.op == ZEROS:
        return real, 0.0
    if isinstance(real, Value) and real.node and real.node.op == ZEROS and not _is_zero(imag):
        return 0.0, imag
    return (Value.of(real), 0.0) if item == 0 else (real, imag)


def _step(call: TorchCall, name: str, *operands: Part) -> Value:
    return compute(call, name, *operands, dtype=REAL)


def _negated(call: TorchCall, a: Part) -> Part:
    return _step(call, "Neg", a) if isinstance(a, Value) else -a


def _plus(call: TorchCall, a: Part, b: Part) -> Part:
    if _is_zero(a) or _is_zero(b):
        return b if _is_zero(a) else a
    return _step(call, "AddV2", a, b)


def _minus(call: TorchCall, a: Part, b: Part) -> Part:
    if _is_zero(a) or _is_zero(b):
        return _negated(call, b) if _is_zero(a) else a
    return _step(call, "Sub", a, b)


def _product(
    call: TorchCall,
    x: tuple[Part, Part],
    y: tuple[Part, Part],
    multiply: Callable[[Part, Part], Value] | None = None,
) -> tuple[Part, Part]:
    def times(a: Part, b: Part) -> Part:
        if _is_zero(a) or _is_zero(b):
            return 0.0
        return multiply(a, b) if multiply else _step(call, "Mul", a, b)

    real = _minus(call, times(x[0], y[0]), times(x[1], y[1]))
    return real, _plus(call, times(x[0], y[1]), times(x[1], y[0]))


@reads_complex("add", "sub", "rsub")
def add(call: TorchCall, x: Number, other: Number, *, alpha: complex = 1) -> Value:
    if call.kind == "torch.rsub":
        x, other = other, x
    (a, b), (c, d) = _operands(call, x), _operands(call, other)
    if alpha != 1:
        c, d = _product(call, (c, d), _operands(call, alpha))
    combine = _plus if call.kind == "torch.add" else _minus
    return paired(call, combine(call, a, c), combine(call, b, d))


@reads_complex("mul", "multiply")
def multiply(call: TorchCall, x: Number, other: Number) -> Value:
    return paired(call, *_product(call, _operands(call, x), _operands(call, other)))


@reads_complex("div", "divide", "true_divide")
def divide(call: TorchCall, x: Number, other: Number) -> Value:
    parts, (c, d) = _operands(call, x), _operands(call, other)
    if not _is_zero(d):
        parts = _product(call, parts, (c, _negated(call, d)))
        c = _step(call, "AddV2", _step(call, "Square", c), _step(call, "Square", d))
    real, imag = (0.0 if _is_zero(part) else _step(call, "RealDiv", part, c) for part in parts)
    return paired(call, real, imag)


@reads_complex("reciprocal")
def reciprocal(call: TorchCall, x: Value) -> Value:
    return divide(call, 1, x)


@reads_complex("square", "pow")
def power(call: TorchCall, x: Number, exponent: Number = 2) -> Value:
    if exponent not in (1, 2, 3, 4):
        raise RefusedError("it raises a complex number to a power other than 1, 2, 3 or 4")
    factors = [_operands(call, x)] * int(exponent.real)
    return paired(call, *functools.reduce(functools.partial(_product, call), factors))


@reads_complex("matmul", "mm", "bmm", "outer", "linear")
def matmul(call: TorchCall, x: Value, other: Value, bias: Value | None = None) -> Value:
    operands = _operands(call, x), _operands(call, other)
    real, imag = _product(call, *operands, lambda a, b: _usual(call, a, b)[0])
    real_bias, imag_bias = _operands(call, bias) if bias else (0.0, 0.0)
    return paired(call, _plus(call, real, real_bias), _plus(call, imag, imag_bias))


@reads_complex("einsum")
def einsum(call: TorchCall, equation: str, *given: Value | list[Value]) -> Value:
    operands = [_operands(call, value) for value in spread(given)]
    if len(operands) != 2:
        raise RefusedError("its einsum of complex numbers does not have two operands")
    x, y = operands
    return paired(call, *_product(call, x, y, lambda a, b: _usual(call, equation, a, b)[0]))


# Between complex and real numbers


@reads_complex("complex")
def from_parts(call: TorchCall, real: Value, imag: Value) -> Value:
    return paired(call, real, imag)


@reads_complex("polar")
def polar(call: TorchCall, abs: Part, angle: Part) -> Value:
    real, imag = (_step(call, "Mul", abs, _step(call, name, angle)) for name in ("Cos", "Sin"))
    return paired(call, real, imag)


@reads_complex("exp")
def exp(call: TorchCall, x: Value) -> Value:
    real, imag = _operands(call, x)
    return polar(call, 1.0 if _is_zero(real) else _step(call, "Exp", real), imag)


@reads_complex("log")
def log(call: TorchCall, x: Value) -> Value:
    parts = tensors_of(call, x)
    size, angle = (for_a_part(call).add(Polar(name), *parts) for name in ("abs", "angle"))
    return paired(call, _step(call, "Log", size), angle)


@reads_torch("angle")
@reads_complex("abs", "absolute", "angle")
def size_or_angle(call: TorchCall, x: Value) -> Value:
    return call.add(Polar("angle" if call.kind == "torch.angle" else "abs"), *tensors_of(call, x))


@reads_complex("real", "imag")
def one_part(call: TorchCall, x: Value) -> Value:
    real, imag = tensors_of(call, x)
    return real if call.kind == "torch.real" else imag


@reads_complex("conj", "conj_physical")
def conjugate(call: TorchCall, x: Value) -> Value:
    real, imag = _operands(call, x)
    return paired(call, real, _negated(call, imag))


@reads_complex("view_as_real")
def view_as_real(call: TorchCall, x: Value) -> Value:
    return joined(call, [*tensors_of(call, x)], x.rank, stack=True)


@reads_complex("view_as_complex")
def view_as_complex(call: TorchCall, x: Value) -> Value:
    return paired(call, along(call, x, x.rank - 1, 0), along(call, x, x.rank - 1, 1))


@reads_complex("to", "type", "type_as", "cfloat", "float", "resolve_conj")
def cast(
    call: TorchCall, x: Value, *how: object, dtype: object = None, copy: bool = False
) -> Value:
    if call.result.dtype not in (COMPLEX, REAL):
        raise RefusedError(f"it casts a complex number to {call.result.dtype}")
    real, imag = tensors_of(call, x)
    return paired(call, real, imag) if is_complex(call.result) else real

"""The PyTorch functions that an exporter writes with another meaning, in steps that it keeps."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ports.frameworks.structures import flatten
from ports.frameworks.torch.export_resize import interpolate


def _remainder(a: torch.Tensor | float, b: torch.Tensor | float) -> torch.Tensor:
    """The exporters take `a - floor(a / b) * b` of floats, which is off by `b` near a multiple."""
    dtype = torch.result_type(a, b)
    if not dtype.is_floating_point:
        return torch.remainder(_tensor(a, dtype), b)
    a, b = _tensor(a, dtype), _tensor(b, dtype)
    rest = torch.fmod(a, b)
    return torch.where(rest * b.sign() < 0, rest + b, rest)


def _floor_divide(a: torch.Tensor | float, b: torch.Tensor | float) -> torch.Tensor:
    """The tracing exporter rounds towards zero."""
    dtype = torch.result_type(a, b)
    multiple = a - _remainder(a, b)
    if dtype.is_floating_point:
        return (multiple / b).round()
    return torch.div(multiple, b, rounding_mode="trunc" if torch.jit.is_tracing() else "floor")


def floor_divide_sizes(a: Any, b: Any) -> Any:
    """For dynamo, which rounds towards zero where arithmetic on sizes goes below it."""
    from onnxscript import opset18 as op  # slow to import, and tracing does without it

    return op.Div(op.Sub(a, op.Mod(a, b)), b)


def _divide(
    a: torch.Tensor | float, b: torch.Tensor | float, *, rounding_mode: str | None = None
) -> torch.Tensor:
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    return torch.div(a, b, rounding_mode=rounding_mode) if rounding_mode else torch.div(a, b)


def _linspace(start: Any, end: Any, steps: Any, **options: Any) -> torch.Tensor:
    """The exporters round otherwise, which shows where the values become indices."""
    from ports.frameworks.torch.decomposition.moves import linspace  # slow to import

    if all(isinstance(number, int | float) for number in (start, end, steps)):
        return torch.linspace(start, end, steps, **options)
    return linspace(start, end, steps).to(options.get("dtype") or torch.float32)


def _roll(x: torch.Tensor, shifts: Any, dims: Any = ()) -> torch.Tensor:
    """The exporters slice, which holds only for shifts that are shorter than the axis."""
    if dims in ((), []):
        return torch.roll(x, shifts)
    for shift, dim in zip(flatten(shifts), flatten(dims), strict=True):
        x = x.index_select(dim, _remainder(torch.arange(x.shape[dim]) - shift, x.shape[dim]))
    return x


def _atan2(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """The exporters give -pi on the negative axis, where PyTorch goes by the sign of the zero."""
    is_on_the_axis = (y == 0) & (x < 0)
    return torch.where(is_on_the_axis, math.pi * (1 / y).sign(), torch.atan2(y, x))


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *rest: Any,
    **options: Any,
) -> torch.Tensor:
    """A query that may attend to nothing gets zeros, where the exporters give a mean or NaN."""
    if attn_mask is None:
        return F.scaled_dot_product_attention(query, key, value, None, *rest, **options)
    allowed = attn_mask if attn_mask.dtype == torch.bool else attn_mask != -math.inf
    result = F.scaled_dot_product_attention(query, key, value, attn_mask, *rest, **options)
    return torch.where(allowed.any(-1, keepdim=True), result, 0)


def _tensor(number: torch.Tensor | float, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(number, torch.Tensor):
        return number if number.dtype == dtype else number.to(dtype)
    return torch.scalar_tensor(number, dtype=dtype)


def _forms(function: Callable[..., torch.Tensor], *names: str) -> dict[Any, Any]:
    """Each name as a function, a method, an operator, and their reflected and in-place forms."""
    forms: dict[Any, Any] = {}
    for name in names:
        for spelling, exact in {
            name: function,
            f"__{name}__": function,
            f"__r{name}__": lambda a, b: function(b, a),
            f"{name}_": lambda a, *rest, **options: a.copy_(function(a, *rest, **options)),
            f"__i{name}__": lambda a, b: a.copy_(function(a, b)),
        }.items():
            owners = (owner for owner in (torch, torch.Tensor) if hasattr(owner, spelling))
            forms |= {getattr(owner, spelling): exact for owner in owners}
    return forms


REPLACEMENTS = {
    F.interpolate: interpolate,
    F.scaled_dot_product_attention: _attention,
    torch.linspace: _linspace,
    **_forms(_roll, "roll"),
    **_forms(_atan2, "atan2", "arctan2"),
    **_forms(_floor_divide, "floor_divide", "floordiv"),
    **_forms(_remainder, "remainder", "mod"),
    **dict.fromkeys([torch.div, torch.divide, torch.Tensor.div, torch.Tensor.divide], _divide),
}


class ExactOps(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        options = dict(kwargs or {})
        if func not in REPLACEMENTS or "out" in options:
            return func(*args, **options)
        operands = [options.pop(name) for name in ("input", "other") if name in options]
        return REPLACEMENTS[func](*args, *operands, **options)

"""Listening to a construction, to learn which distribution each tensor is drawn from.

The record is kept by storage, so that a parameter, its `.data` and its views share it. A tensor
that anything else has written to has no record.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from types import FrameType
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ports.frameworks.construction import is_number

FAR = 4.0  # a normal that is cut this many deviations out is as good as whole
SAMPLE_SIZE = 1 << 16
FILLS = {"uniform_", "normal_", "fill_", "zero_", "kaiming_uniform_", "constant_"}
COPIES = {"clone", "to", "float", "double", "half", "bfloat16", "type", "contiguous", "cpu"}
IN_PLACE_OPERATORS = {"__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__"}
HARMLESS = {"requires_grad_", "share_memory_", "detach_", "unsqueeze_", "squeeze_", "t_"}


@dataclass(frozen=True)
class Draw:
    form: str  # constant, uniform, normal, orthogonal or identity
    mean: float = 0.0
    spread: float = 0.0  # a uniform's half width, a normal's deviation, or a matrix's gain
    cut: float = math.inf  # of a normal, in deviations
    fan: tuple[str, float] | None = None  # which the variance is known to be divided by
    is_stock: bool = False  # drawn by one of PyTorch's own modules
    patch: tuple[int, int, float] | None = None  # the flat places from and to, and their value

    @property
    def variance(self) -> float:
        """Before any cut."""
        return self.spread**2 / 3 if self.form == "uniform" else self.spread**2

    def scaled(self, factor: float, shift: float = 0.0) -> "Draw | None":
        if self.form in ("orthogonal", "identity") and (shift or factor < 0):
            return None
        if factor == 0:
            return Draw("constant", shift)
        patch = self.patch and (*self.patch[:2], self.patch[2] * factor + shift)
        mean, spread = self.mean * factor + shift, self.spread * abs(factor)
        return replace(self, mean=mean, spread=spread, patch=patch, is_stock=False)


def fans(shape: tuple[int, ...]) -> dict[str, float]:
    """As PyTorch counts them."""
    if len(shape) < 2:
        return {}
    fan_in, fan_out = (size * math.prod(shape[2:]) for size in (shape[1], shape[0]))
    return {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}


class DrawListener(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._draws = WeakIdKeyDictionary()

    def checked_draw(self, tensor: torch.Tensor) -> Draw | None:
        """What was heard of this tensor, if its values bear that out."""
        draw = self._draw_of(tensor)
        if tensor.is_meta or not _is_plain(tensor) or not tensor.numel():
            return draw
        if tensor.is_complex():
            return _of_each_part(tensor, draw)
        values = tensor.detach().flatten()
        if draw and draw.patch:
            values = torch.cat([values[: draw.patch[0]], values[draw.patch[1] :]])
        if draw and _bears_out(values, draw):
            return draw
        # One value may have been drawn in a way that was not heard.
        if (len(values) > 1 or self._draws.get(tensor.untyped_storage(), True)) and bool(
            (tensor == tensor.flatten()[0]).all()
        ):
            return Draw("constant", tensor.flatten()[0].item())
        return None

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        first = args[0] if args else kwargs.get("tensor")
        # Filling a tensor that has no values would only import PyTorch's compiler, in a second.
        skips = name in FILLS and isinstance(first, torch.Tensor) and first.is_meta
        result = first if skips else func(*args, **kwargs)
        if call := _init_call(sys._getframe(1)):
            function, given, is_stock = call
            draw = _from_init(function, given)
            self._write(given["tensor"], draw and replace(draw, is_stock=is_stock))
        elif name == "__setitem__":
            is_view = all(isinstance(i, int | slice) for i in _as_tuple(args[1]))
            draw = self._draw_of(args[2]) if is_view else None
            self._write(first.detach()[args[1]] if is_view else first, draw)
        elif name in IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__")):
            if name not in HARMLESS:
                self._write(first, self._follow(name, args, kwargs))
        elif _is_plain(result) and not _shares_storage(result, first):
            draw, earlier = self._follow(name, args, kwargs), self._draw_of(first)
            if draw or (earlier and earlier.form != "constant"):
                self._write(result, draw)
        return result

    def _draw_of(self, item: Any) -> Draw | None:
        if is_number(item):
            return Draw("constant", float(item))
        if not _is_plain(item):
            return None
        draw = self._draws.get(item.untyped_storage())
        if draw and not _is_whole(item) and (draw.patch or draw.form in ("orthogonal", "identity")):
            return None
        return draw

    def _write(self, tensor: object, draw: Draw | None) -> None:
        if not _is_plain(tensor):
            return
        if not _is_whole(tensor):
            draw = _patched(self._draws.get(tensor.untyped_storage()), tensor, draw)
        self._draws[tensor.untyped_storage()] = draw

    def _follow(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Draw | None:
        """What a function of PyTorch's makes of its arguments."""

        def given(place: int, key: str, default: Any = None) -> Any:
            return args[place] if place < len(args) else kwargs.get(key, default)

        x, y = self._draw_of(given(0, "input")), self._draw_of(given(1, "other"))
        match name.strip("_").removeprefix("new_").removesuffix("_like"):
            case "zero" | "zeros":
                return Draw("constant", 0.0)
            case "ones":
                return Draw("constant", 1.0)
            case "full":
                return self._draw_of(kwargs.get("fill_value", args[-1] if args else None))
            case "fill" | "copy":
                return y
            case "tensor" | "as_tensor":
                return x
            case "eye":
                return Draw("identity", spread=1.0)
            case "rand":
                return _uniform(0, 1)
            case "randn":
                return _normal(0, 1)
            case "uniform":
                return _uniform(given(1, "from", 0), given(2, "to", 1))
            case "normal" if name == "normal_":
                return _normal(given(1, "mean", 0), given(2, "std", 1))
            case "normal":
                return _normal(given(0, "mean"), given(1, "std"))
            case "erfinv":
                return _inverse_erf(x)
            case "clamp" | "clip":
                return x if x and _lies_within(x, given(1, "min"), given(2, "max")) else None
            case operation if operation in COPIES:
                return x
            case operation if x and y and not kwargs:
                return _arithmetic(operation.removeprefix("i"), x, y)
        return None


def _as_tuple(index: object) -> tuple[object, ...]:
    return index if isinstance(index, tuple) else (index,)


def _is_plain(item: Any) -> TypeGuard[torch.Tensor]:
    if type(item) not in (torch.Tensor, nn.Parameter):
        return False
    is_inexact = item.is_floating_point() or item.is_complex()
    return item.layout == torch.strided and is_inexact and torch._C._has_storage(item)


def _of_each_part(tensor: torch.Tensor, draw: Draw | None) -> Draw | None:
    """For a complex tensor whose two parts were drawn alike. They share a normal's variance."""
    if draw is None or draw.patch or draw.form not in ("constant", "uniform", "normal"):
        return None
    if draw.form == "normal":
        draw = replace(draw, spread=draw.spread / math.sqrt(2), fan=None)
    values = tensor.detach().flatten()
    return draw if _bears_out(values.real, draw) and _bears_out(values.imag, draw) else None


def _is_whole(tensor: torch.Tensor) -> bool:
    return tensor.numel() * tensor.element_size() >= tensor.untyped_storage().nbytes()


def _shares_storage(tensor: torch.Tensor, other: object) -> bool:
    return _is_plain(other) and tensor.untyped_storage() is other.untyped_storage()


def _patched(whole: Draw | None, part: torch.Tensor, draw: Draw | None) -> Draw | None:
    """One run of places may be set apart, as a padding row or a forget gate is."""
    if not (whole and draw and draw.form == "constant" and part.is_contiguous()):
        return None
    start = int(part.storage_offset())
    places = start, start + part.numel()
    if whole.patch and whole.patch[:2] != places:
        return None
    return whole if draw == whole else replace(whole, patch=(*places, draw.mean))


def _uniform(low: float, high: float) -> Draw:
    return Draw("uniform", float(low + high) / 2, float(high - low) / 2)


def _normal(mean: Any, std: Any, cut: float = math.inf) -> Draw | None:
    if not (is_number(mean) and is_number(std)):
        return None
    if std == 0:
        return Draw("constant", float(mean))
    return Draw("normal", float(mean), float(std), round(cut, 3) if cut < FAR else math.inf)


def _inverse_erf(draw: Draw | None) -> Draw | None:
    """Libraries draw a truncated normal this way, from a uniform."""
    if not draw or draw.form != "uniform" or abs(draw.mean) > 1e-6:
        return None
    share = (1 + draw.spread) / 2
    return _normal(0, math.sqrt(0.5), NormalDist().inv_cdf(share) if share < 1 else math.inf)


def _lies_within(draw: Draw, low: Any, high: Any) -> bool:
    if not (is_number(low) and is_number(high)):
        return False
    reach = 0.999 * draw.spread * (min(draw.cut, FAR) if draw.form == "normal" else 1)
    return low <= draw.mean - reach and draw.mean + reach <= high


def _arithmetic(operation: str, x: Draw, y: Draw) -> Draw | None:
    if x.form == "constant" and not x.patch and operation in ("add", "mul"):
        x, y = y, x
    if y.form != "constant" or y.patch:
        return None
    match operation:
        case "add" | "radd":
            return x.scaled(1, y.mean)
        case "sub":
            return x.scaled(1, -y.mean)
        case "rsub":
            return x.scaled(-1, y.mean)
        case "mul" | "rmul":
            return x.scaled(y.mean)
        case "div" | "truediv" if y.mean:
            return x.scaled(1 / y.mean)
    return None


def _init_call(frame: FrameType | None) -> tuple[str, dict[str, Any], bool] | None:
    """The function of `nn.init` that is running, its arguments, and whether PyTorch called it.

    Most of them are not announced to a listener, so they are found on the stack.
    """
    outermost: FrameType | None = None
    while frame and frame.f_globals.get("__name__") in ("torch.nn.init", "torch.overrides"):
        name = frame.f_code.co_name
        if name.endswith("_") and not name.startswith("_"):
            outermost = frame
        frame = frame.f_back
    if outermost is None:
        return None
    is_stock = frame is not None and frame.f_globals.get("__name__", "").startswith("torch.nn.")
    return outermost.f_code.co_name, dict(outermost.f_locals), is_stock


def _from_init(function: str, given: dict[str, Any]) -> Draw | None:
    match function:
        case "zeros_" | "ones_":
            return Draw("constant", 1.0 if function == "ones_" else 0.0)
        case "constant_" if is_number(given["val"]):
            return Draw("constant", float(given["val"]))
        case "uniform_":
            return _uniform(given["a"], given["b"])
        case "normal_":
            return _normal(given["mean"], given["std"])
        case "trunc_normal_" if given["std"]:
            below, above = (abs(given[end] - given["mean"]) / given["std"] for end in "ab")
            is_even = min(below, above) >= FAR or math.isclose(below, above)
            return _normal(given["mean"], given["std"], below) if is_even else None
        case "eye_":
            return Draw("identity", spread=1.0)
        case "orthogonal_":
            return Draw("orthogonal", spread=float(given["gain"]))
        case "xavier_uniform_" | "xavier_normal_":
            return _by_fan(function, given["tensor"], "fan_avg", given["gain"])
        case "kaiming_uniform_" | "kaiming_normal_":
            gain = nn.init.calculate_gain(given["nonlinearity"], given["a"])
            return _by_fan(function, given["tensor"], given["mode"].lower(), gain)
    return None


def _by_fan(function: str, tensor: torch.Tensor, mode: str, gain: float) -> Draw | None:
    fan = fans(tuple(tensor.shape)).get(mode)
    if not fan:
        return None
    if "uniform" in function:
        return Draw("uniform", spread=gain * math.sqrt(3 / fan), fan=(mode, fan))
    return Draw("normal", spread=gain / math.sqrt(fan), fan=(mode, fan))


def _bears_out(values: torch.Tensor, draw: Draw) -> bool:
    """Whether the range, mean and spread of these values are those of the draw."""
    if draw.form in ("orthogonal", "identity"):
        return bool(values.abs().max() <= 1.01 * draw.spread)
    offsets = values[:: max(1, len(values) // SAMPLE_SIZE)].double() - draw.mean
    rounding = 2 * torch.finfo(values.dtype).eps * (abs(draw.mean) + draw.spread)
    reach = draw.spread * (min(draw.cut, 7) if draw.form == "normal" else 1)
    if not offsets.abs().max() <= 1.001 * reach + rounding:
        return False
    deviation = math.sqrt(draw.variance)
    if draw.cut < math.inf:
        unit = NormalDist()
        deviation *= math.sqrt(1 - 2 * draw.cut * unit.pdf(draw.cut) / (2 * unit.cdf(draw.cut) - 1))
    allowed = 6 * deviation / math.sqrt(len(offsets)) + rounding  # six standard errors
    spread = offsets.square().mean().sqrt()
    return bool(offsets.mean().abs() <= allowed and (spread - deviation).abs() <= allowed)

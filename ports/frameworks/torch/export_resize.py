"""`F.interpolate` in steps that round in ONNX as they do in PyTorch.

`Resize` divides by a float32 factor, where PyTorch multiplies by its inverse and finds the size in
double. At some sizes that picks a neighbouring pixel, or gives one row more or less.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional as F

from ports.graph.signature import FIX_THE_SIZE

Length = Any  # an int if it is fixed; else a tensor when tracing, and a SymInt in dynamo
CUBIC_SHARPNESS = -0.75
SMALL_IMAGE = 128  # the height plus the width, up to which PyTorch uses its channels-last kernel
MAX_DENOMINATOR = 1 << 20  # a length times such a fraction is exact in double


def interpolate(
    x: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    rank, nearest = x.dim() - 2, mode.startswith("nearest")
    options: dict[str, Any] = {"mode": mode, "align_corners": align_corners, "antialias": antialias}
    factors = _per_axis(scale_factor, rank)
    if size is None:
        if not all(isinstance(factor, int | float) for factor in factors):
            raise ValueError(f"A scale factor is computed from a size. {FIX_THE_SIZE}")
        by_factor = not recompute_scale_factor and mode not in ("area", "nearest-exact")
        if by_factor and all(_rounds_alike(factor, nearest) for factor in factors):
            return F.interpolate(x, None, scale_factor, **options)
        size = [_scaled(x.size(axis), factor) for axis, factor in enumerate(factors, 2)]
        if recompute_scale_factor or align_corners or mode == "area":  # only the size counts
            factors = [None] * rank
    sizes = _per_axis(size, rank)
    if not nearest and factors[0] is None:
        return F.interpolate(x, sizes, **options)
    if antialias:  # only dynamo writes it, where a fixed length is an int
        if not all(isinstance(length, int) for length in sizes):
            raise ValueError(f"ONNX antialiases otherwise by a factor of {factors}. {FIX_THE_SIZE}")
        return F.interpolate(x, None, scale_factor, **options)

    channels_last = _uses_channels_last_kernel(x, sizes)
    for axis in reversed(range(2, x.dim())):  # the last is the slowest, so before the rows grow
        line = Line(x.size(axis), sizes[axis - 2], factors[axis - 2])
        if nearest:
            pick = line.nearest if mode == "nearest" else line.nearest_exact
            x = x.index_select(axis, pick(channels_last))
        else:
            shape = [-1] + [1] * (x.dim() - 1 - axis)
            taps = line.cubic() if mode == "bicubic" else line.linear()
            first, *others = (x.index_select(axis, at) * share.view(shape) for at, share in taps)
            x = sum(others, first)
    return x


def _per_axis(amount: Any, rank: int) -> list[Any]:
    return list(amount) if isinstance(amount, Sequence) else [amount] * rank


def _rounds_alike(factor: float, nearest: bool) -> bool:
    """A power of two does not round, and a whole factor rounds only the places between pixels."""
    return math.frexp(factor)[0] == 0.5 or (factor % 1 == 0 and not nearest)


def _scaled(length: Length, factor: float) -> Length:
    if isinstance(length, torch.Tensor):
        # As vectors: the tracing exporter narrows a scalar to float32.
        return (length.view(1).double() * torch.tensor([factor], dtype=torch.float64)).long()[0]
    if isinstance(length, int):
        return int(length * factor)
    numerator, denominator = float(factor).as_integer_ratio()
    if denominator > MAX_DENOMINATOR:  # dynamo would compute it in float32
        raise ValueError(f"ONNX rounds an open size times {factor} otherwise. {FIX_THE_SIZE}")
    return length * numerator // denominator


def _number(length: Length) -> torch.Tensor:
    if isinstance(length, torch.Tensor):
        return length.long()
    return torch.scalar_tensor(length, dtype=torch.int64)


def _uses_channels_last_kernel(x: torch.Tensor, sizes: list[Length]) -> torch.Tensor:
    """PyTorch has two kernels for the nearest pixel, and they do not always pick the same."""
    channels_last = (_number(x.size(1)) > 3) & torch.tensor(x.dim() > 3 and bool(x.stride(1) == 1))
    if x.dim() != 4:
        return channels_last
    return channels_last | (_number(sizes[0]) + _number(sizes[1]) <= SMALL_IMAGE)


class Line:
    """Where along one axis each pixel of the result comes from."""

    def __init__(self, length: Length, wanted: Length, factor: float | None) -> None:
        self.length, self.wanted = _number(length), _number(wanted)
        self.places, self.factor = torch.arange(wanted, dtype=torch.int64), factor
        if factor is None:  # in double, so that no optimiser merges the division with the product
            self.step = (self.length.view(1).double() / self.wanted.view(1).double()).float()
        else:
            self.step = torch.tensor([1 / factor], dtype=torch.float32)

    def nearest(self, channels_last: torch.Tensor) -> torch.Tensor:
        found = (self.places.float() * self.step).long()
        if self.factor:  # that kernel ignores it where an axis keeps its length or doubles
            halves = (self.places.float() * 0.5).long()
            found = torch.where(channels_last & (self.wanted == self.length), self.places, found)
            found = torch.where(channels_last & (self.wanted == self.length * 2), halves, found)
        return self._inside(found)

    def nearest_exact(self, channels_last: torch.Tensor) -> torch.Tensor:
        direct = (self.places.float() + 0.5) * self.step
        return self._inside(torch.where(channels_last, direct, self._centres() + 0.5).long())

    def linear(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Pixels and their shares. An axis that keeps its length is copied, whatever the factor."""
        centres = torch.where(self.wanted == self.length, self.places.float(), self._centres())
        before, past = centres.floor().long(), centres - centres.floor()
        return [(self._inside(before), 1 - past), (self._inside(before + 1), past)]

    def cubic(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        centres, a = self._centres(), CUBIC_SHARPNESS
        before, past = centres.floor().long(), centres - centres.floor()
        near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (past, 1 - past)]
        far = [((a * d - 5 * a) * d + 8 * a) * d - 4 * a for d in (past + 1, 2 - past)]
        shares = enumerate([far[0], *near, far[1]], -1)
        return [(self._inside(before + offset), share) for offset, share in shares]

    def _centres(self) -> torch.Tensor:
        """Rounded once, as by the fused multiply-add in PyTorch."""
        return ((self.places.double() + 0.5) * self.step.double() - 0.5).float()

    def _inside(self, places: torch.Tensor) -> torch.Tensor:
        places = torch.where(places < 0, 0, places)
        return torch.where(places < self.length, places, self.length - 1)

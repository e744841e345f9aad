"""Sizes after Fourier transforms, and after cutting out frames or adding them up."""

from collections.abc import Sequence
from typing import Any

from ports.frameworks.torch.shapes.rules import Amount, Amounts, Context, Operand, Sizes, rule
from ports.frameworks.torch.shapes.windows import slide
from ports.graph.formulas import Formula
from ports.ops.fourier import KINDS
from ports.ops.registry import ranks
from ports.ops.sizes import spread
from ports.ops.windows import per_axis, spatial_rank


@rule(*(f"fft_{kind}" for kind in KINDS))
def along_one_axis(
    context: Context, x: Operand, n: Amount | None = None, dim: int = -1, norm: str | None = None
) -> Sizes:
    return along_axes(context, x, None if n is None else [n], [dim])


@rule(*(f"fft_{kind}{suffix}" for kind in KINDS for suffix in "2n"))
def along_axes(
    context: Context,
    x: Operand,
    s: Amounts | None = None,
    dim: int | list[int] | None = None,
    norm: str | None = None,
) -> Sizes:
    asked: list[Amount] = [] if s is None else spread((s,))
    count = 2 if context.name.endswith("2") else len(asked) or x.rank
    axes: list[int] = list(range(-count, 0)) if dim is None else spread((dim,))
    sizes = list(x.sizes)
    if "irfft" in context.name:
        sizes[axes[-1]] = (sizes[axes[-1]] - 1) * 2
    for axis, length in zip(axes, asked, strict=False):
        if context.sample(length) != -1:
            sizes[axis] = Formula.of(length)
    if "_rfft" in context.name:
        sizes[axes[-1]] = sizes[axes[-1]] // 2 + 1
    return tuple(sizes)


@rule("stft")
def stft(
    context: Context,
    x: Operand,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Operand | None = None,
    center: bool = True,
    **options: object,
) -> tuple[Amount, ...]:
    padded = x.sizes[-1] + n_fft // 2 * 2 if center else x.sizes[-1]
    frames = (padded - n_fft) // (hop_length or n_fft // 4) + 1
    context.guards.know_positive([frames])
    bins, _, *parts = context.shapes[0][x.rank - 1 :]
    return *x.sizes[:-1], bins, frames, *parts


@rule("istft")
def istft(
    context: Context,
    x: Operand,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Operand | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Amount | None = None,
    return_complex: bool = False,
) -> tuple[Amount, ...]:
    if length is None:
        overhang = n_fft % 2 if center else n_fft
        length = (x.sizes[-1] - 1) * (hop_length or n_fft // 4) + overhang
    return *x.sizes[:-2], length


def _pair(given: Amounts) -> tuple[Amount, ...]:
    return per_axis(given, 2)


@rule("unfold")
def unfold(context: Context, x: Operand, *args: Any, **kwargs: Any) -> tuple[Amount, ...]:
    """Two functions have this name. The tensor's method adds an axis."""
    function = _unfold_axis if len(context.shapes[0]) == x.rank + 1 else _unfold_image
    return function(context, x, *args, **kwargs)


def _unfold_axis(
    context: Context, x: Operand, dimension: int, size: Amount, step: Amount
) -> tuple[Amount, ...]:
    count = (x.sizes[dimension] - size) // step + 1
    context.guards.know_positive([count])
    return *x.with_axis(dimension, count), size


def _unfold_image(
    context: Context,
    x: Operand,
    kernel_size: Amounts,
    dilation: Amounts = 1,
    padding: Amounts = 0,
    stride: Amounts = 1,
) -> tuple[Amount, ...]:
    rows, columns = slide(context, x, kernel_size, stride, padding, dilation, False, rank=2)
    height, width = _pair(kernel_size)
    return *x.sizes[:-3], x.sizes[-3] * height * width, rows * columns


@rule("fold")
def fold(
    context: Context, x: Operand, output_size: Amounts, kernel_size: Amounts, **options: object
) -> tuple[Amount, ...]:
    height, width = _pair(kernel_size)
    return *x.sizes[:-2], x.sizes[-2] // height // width, *_pair(output_size)


@rule(*ranks("max_unpool{}d"))
def max_unpool(
    context: Context,
    x: Operand,
    indices: Operand,
    kernel_size: Amounts,
    stride: Amounts | None = None,
    padding: Amounts = 0,
    output_size: Sequence[Amount] | None = None,
) -> tuple[Amount, ...]:
    rank = spatial_rank(context.name)
    if output_size is None:
        settings = (per_axis(item, rank) for item in (kernel_size, stride or kernel_size, padding))
        rows = zip(x.sizes[-rank:], *settings, strict=True)
        output_size = [(n - 1) * step + size - pad - pad for n, size, step, pad in rows]
    return *x.sizes[:-rank], *output_size[-rank:]

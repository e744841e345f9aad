"""Sizes after convolutions, pools and resizing."""

from fractions import Fraction
from typing import Any

from ports.frameworks.torch.shapes.rules import Amount, Amounts, Context, Operand, Sizes, rule
from ports.graph.formulas import Formula
from ports.ops.registry import ranks
from ports.ops.windows import per_axis, spatial_rank


def _formulas(given: Amounts, rank: int) -> Sizes:
    amounts: tuple[Amount, ...] = per_axis(given, rank)
    return tuple(map(Formula.of, amounts))


def slide(
    context: Context,
    x: Operand,
    kernel: Amounts,
    stride: Amounts,
    padding: Amounts,
    dilation: Amounts,
    ceil: bool,
    rank: int = 0,
) -> list[Formula]:
    """The counts of a window's places along the last axes, as many as its name says."""
    rank, counts = rank or spatial_rank(context.name), []
    settings = (_formulas(item, rank) for item in (kernel, stride, padding, dilation))
    for size, k, s, p, d in zip(x.sizes[-rank:], *settings, strict=True):
        room = size + p * 2 - d * (k - 1) - 1
        if ceil:  # a last window may overhang, but must start inside the input
            counts.append(context.smaller(room + s - 1, size + p - 1) // s + 1)
        else:
            counts.append(room // s + 1)
    context.guards.know_positive(counts)
    return counts


@rule(*ranks("conv{}d"))
def convolution(
    context: Context,
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Amounts = 1,
    padding: Amounts | str = 0,
    dilation: Amounts = 1,
    groups: Amount = 1,
) -> Sizes:
    filters, _, *kernel = weight.sizes
    sizes = [*x.sizes[-len(kernel) :]]
    if padding != "same":
        amounts = 0 if isinstance(padding, str) else padding  # "valid"
        sizes = slide(context, x, weight.sizes[2:], stride, amounts, dilation, False)
    return *x.sizes[: -len(kernel) - 1], filters, *sizes


@rule(*ranks("conv_transpose{}d"))
def transposed_convolution(
    context: Context,
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Amounts = 1,
    padding: Amounts = 0,
    output_padding: Amounts = 0,
    groups: Amount = 1,
    dilation: Amounts = 1,
) -> Sizes:
    _, filters, *kernel = weight.sizes
    rank = len(kernel)
    settings = (per_axis(item, rank) for item in (stride, padding, output_padding, dilation))
    rows = zip(x.sizes[-rank:], kernel, *settings, strict=True)
    sizes = ((n - 1) * s + (k - 1) * d + extra - p - p + 1 for n, k, s, p, extra, d in rows)
    return *x.sizes[: -rank - 1], filters * groups, *sizes


@rule(*ranks("max_pool{}d", "max_pool{}d_with_indices"))
def max_pool(
    context: Context,
    x: Operand,
    kernel_size: Amounts,
    stride: Amounts | None = None,
    padding: Amounts = 0,
    dilation: Amounts = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> list[Sizes]:
    sizes = slide(context, x, kernel_size, stride or kernel_size, padding, dilation, ceil_mode)
    return [(*x.sizes[: -len(sizes)], *sizes)] * len(context.shapes)


@rule(*ranks("avg_pool{}d"))
def average_pool(
    context: Context,
    x: Operand,
    kernel_size: Amounts,
    stride: Amounts | None = None,
    padding: Amounts = 0,
    ceil_mode: bool = False,
    *args: object,
    **kwargs: object,
) -> list[Sizes]:
    return max_pool(context, x, kernel_size, stride, padding, 1, ceil_mode)


@rule("interpolate")
def interpolate(
    context: Context,
    x: Operand,
    size: Amounts | None = None,
    scale_factor: Any = None,
    **options: object,
) -> Sizes | None:
    if size is not None:
        return *x.sizes[:2], *_formulas(size, x.rank - 2)
    factors = per_axis(scale_factor, x.rank - 2)
    sizes = []
    for length, factor, result in zip(x.sizes[2:], factors, context.shapes[0][2:], strict=True):
        if isinstance(factor, Formula):
            sizes.append(length * factor)
        elif length.constant is not None:
            sizes.append(Formula.of(result))
        elif (ratio := Fraction(factor)).denominator <= 1024:
            sizes.append(length * ratio.numerator // ratio.denominator)
        else:  # the product is rounded as a float
            sizes.append(context.guards.unknown(result))
    return *x.sizes[:2], *sizes

"""Functions of each value alone.

A side of `where` that is not chosen still gets a gradient of zero, which an infinite slope turns
into NaN. So such a side is given a harmless input.
"""

import math

import torch
from torch import Tensor

from ports.frameworks.torch.decomposition.table import decomposes
from ports.ops.registry import RefusedError


@decomposes("sinc", "special_sinc")
def sinc(x: Tensor) -> Tensor:
    is_zero = x == 0
    angle = math.pi * torch.where(is_zero, 1.0, x)
    return torch.where(is_zero, 1.0, angle.sin() / angle)


@decomposes("xlogy", "special_xlogy")
def xlogy(x: Tensor | float, other: Tensor | float) -> Tensor:
    x, other = torch.as_tensor(x), torch.as_tensor(other)
    return x * torch.where((x == 0) & (other <= 0), 1.0, other).log()


@decomposes("fmax")
def fmax(x: Tensor, other: Tensor) -> Tensor:
    return torch.where((x >= other) | other.isnan(), x, other)


@decomposes("fmin")
def fmin(x: Tensor, other: Tensor) -> Tensor:
    return torch.where((x <= other) | other.isnan(), x, other)


@decomposes("bitwise_xor")
def exclusive_or(x: Tensor, other: Tensor | bool) -> Tensor:
    if torch.result_type(x, other) != torch.bool:
        raise RefusedError("it computes with the bits of integers")
    return x != other


@decomposes("isin")
def is_in(
    elements: Tensor, test_elements: Tensor, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    found = (elements.unsqueeze(-1) == torch.as_tensor(test_elements).flatten()).any(-1)
    return ~found if invert else found


@decomposes("frac")
def fraction(x: Tensor) -> Tensor:
    return x - x.trunc()


@decomposes("sgn")
def sign(x: Tensor) -> Tensor:
    return x / torch.where(x == 0, 1.0, x.abs()) if x.is_complex() else x.sign()


@decomposes("lerp")
def lerp(x: Tensor, end: Tensor, weight: Tensor | float) -> Tensor:
    return x + weight * (end - x)


@decomposes("ldexp")
def ldexp(x: Tensor, other: Tensor) -> Tensor:
    return x * other.exp2()


@decomposes("frexp")
def mantissa_and_exponent(x: Tensor) -> tuple[Tensor, Tensor]:
    size = torch.where((x == 0) | ~x.isfinite(), 0.5, x.detach().abs())
    power = size.log2().floor()  # which rounding may leave one off
    power = power + (size >= 2 * power.exp2()).float() - (size < power.exp2()).float()
    return x / power.exp2() / 2, power.int() + 1


@decomposes("addcdiv")
def add_quotient(x: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return x + value * tensor1 / tensor2


@decomposes("logit", "special_logit")
def logit(x: Tensor, eps: float | None = None) -> Tensor:
    if eps is not None:
        x = torch.where(x < eps, eps, x.clamp(max=1 - eps))
    return (x / (1 - x)).log()


@decomposes("round")
def rounded(x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return (x * scale).round() / scale if decimals >= 0 else (x / scale).round() * scale


@decomposes("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def certain_dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """One that drops nothing, or everything."""
    if train and 0 < p < 1:
        raise RefusedError("it draws random numbers")
    return x * 0 if train and p == 1 else x


@decomposes("angle")
def angle(x: Tensor) -> Tensor:
    if x.is_complex():
        return torch.atan2(x.imag, x.real)
    return torch.where(x < 0, math.pi, torch.where(x.isnan(), x, 0.0))


@decomposes("mvlgamma", "special_multigammaln")
def multivariate_log_gamma(x: Tensor, p: int) -> Tensor:
    terms = (x.unsqueeze(-1) - torch.arange(p) / 2).lgamma()
    return terms.sum(-1) + p * (p - 1) / 4 * math.log(math.pi)

"""PyTorch's sampling functions, written with the few that `ops/sampling.py` reads.

The tracer follows these in place of PyTorch's own, and so does a replay.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# We seed PyTorch from here up. A lower seed was set by the model, whose draws are then fixed.
OUR_SEEDS = 1 << 62
STANDARD = ("randn", "rand", "randn_like", "rand_like", "randint", "randperm", "multinomial")
TINY = torch.finfo(torch.float32).tiny


def draws_anew(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("generator") is None and torch.initial_seed() >= OUR_SEEDS


@contextmanager
def unvalidated() -> Iterator[None]:
    """A distribution checks its arguments by branching on their values, which changes no result."""
    base = torch.distributions.Distribution
    before = base._validate_args
    base.set_default_validate_args(False)
    try:
        yield
    finally:
        base.set_default_validate_args(before)


def _uniform_like(x: Tensor) -> Tensor:
    return torch.rand_like(x, dtype=x.dtype if x.is_floating_point() else torch.float32)


def _shifted(x: Tensor, scale: Tensor | float, offset: Tensor | float) -> Tensor:
    """No gradient goes through the arguments of PyTorch's samplers."""
    scale, offset = (p.detach() if isinstance(p, Tensor) else p for p in (scale, offset))
    return x * scale + offset


def normal(
    mean: Tensor | float = 0.0, std: Tensor | float = 1.0, size: Any = None, **options: Any
) -> Tensor:
    if size is not None:
        return _shifted(torch.randn(size, **options), std, mean)
    tensors = [p for p in (mean, std) if isinstance(p, Tensor)]
    like = tensors[0] if len(tensors) == 1 else tensors[0] + tensors[1]
    return _shifted(torch.randn_like(like), std, mean)


def normal_(x: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    return x.copy_(_shifted(torch.randn_like(x), std, mean))


def log_normal_(x: Tensor, mean: float = 1.0, std: float = 2.0) -> Tensor:
    return x.copy_(_shifted(torch.randn_like(x), std, mean).exp())


def uniform_(x: Tensor, low: float = 0.0, to: float = 1.0, **named: float) -> Tensor:
    low = named.get("from", low)
    return x.copy_(_shifted(torch.rand_like(x), to - low, low))


def exponential_(x: Tensor, lambd: float = 1.0) -> Tensor:
    return x.copy_(-torch.rand_like(x).clamp(min=TINY).log() / lambd)


def cauchy_(x: Tensor, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    return x.copy_(_shifted((math.pi * (torch.rand_like(x) - 0.5)).tan(), sigma, median))


def bernoulli(input: Tensor, p: Tensor | float | None = None) -> Tensor:
    return (_uniform_like(input) < (input if p is None else p)).to(input.dtype)


def bernoulli_(x: Tensor, p: Tensor | float = 0.5) -> Tensor:
    return x.copy_(bernoulli(x, p))


def randint(*given: Any, **named: Any) -> Tensor:
    """With all three arguments, of which the first may be left out."""
    later = [named.pop(name) for name in ("low", "high", "size") if name in named]
    *bounds, size = *given, *later
    low, high = bounds if len(bounds) == 2 else (0, *bounds)
    return torch.randint(low, high, size, **named)


def randint_like(x: Tensor, *bounds: Any, dtype: torch.dtype | None = None, **named: Any) -> Tensor:
    named = {"device": x.device} | named
    return randint(*bounds, size=x.shape, **named).to(dtype or x.dtype)


def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> Tensor:
    if not training:
        return F.leaky_relu(input, (lower + upper) / 2)
    slopes = _shifted(torch.rand_like(input), upper - lower, lower)
    return torch.where(input > 0, input, input * slopes)


def rrelu_(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input.copy_(rrelu(input.clone(), *args, **kwargs))


SPELLED_OUT: dict[object, Callable[..., Tensor]] = {
    torch.normal: normal,
    Tensor.normal_: normal_,
    Tensor.log_normal_: log_normal_,
    Tensor.uniform_: uniform_,
    Tensor.exponential_: exponential_,
    Tensor.cauchy_: cauchy_,
    torch.bernoulli: bernoulli,
    Tensor.bernoulli: bernoulli,
    Tensor.bernoulli_: bernoulli_,
    torch.randint_like: randint_like,
    torch.rrelu: rrelu,
    torch.rrelu_: rrelu_,
}


def is_sampler(function: Callable[..., object]) -> bool:
    return function in SPELLED_OUT or function.__name__ in STANDARD


def spelled_out(function: object, args: Any, kwargs: dict[str, Any]) -> Callable[[], Tensor] | None:
    """A call that does the same with standard draws, if this one is a sampler's."""
    if function is Tensor.new and args[1:] and isinstance(args[1], torch.Size):
        return lambda: args[0].new_zeros(args[1])  # the old way to make room for a draw
    is_short = function is torch.randint and len(args) < 3
    spelling = randint if is_short else SPELLED_OUT.get(function)
    if spelling is None or not draws_anew(kwargs) or kwargs.get("out") is not None:
        return None
    options = {name: item for name, item in kwargs.items() if name not in ("generator", "out")}
    return lambda: spelling(*args, **options)

"""Giving a running PyTorch model the numbers of a replay, in place of random ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ports.frameworks.replay import ACTIVE, Replay, activated
from ports.frameworks.torch import sampling
from ports.frameworks.torch.slots import as_array
from ports.frameworks.torch.steady import Steady

WRITTEN_IN_PYTHON = (F.gumbel_softmax, F.rrelu)


@contextmanager
def replaying(replay: Replay) -> Iterator[None]:
    """A dropout that is on has the outcome that it keeps all its values."""
    with torch.random.fork_rng(devices=[]), activated(replay):
        torch.default_generator.manual_seed(sampling.OUR_SEEDS)
        with Steady(None, keeping=True), Replaying():
            yield


class Replaying(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        replay, kwargs = ACTIVE.get(), kwargs or {}
        if replay is None:
            return func(*args, **kwargs)
        if func in WRITTEN_IN_PYTHON:
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        if spelling := sampling.spelled_out(func, args, kwargs):
            with self:
                return spelling()
        name = func.__name__
        if name not in (*sampling.STANDARD, "_standard_gamma") or not sampling.draws_anew(kwargs):
            return func(*args, **kwargs)
        # The real call checks the arguments, and gives the shape and the type.
        with torch.random.fork_rng(devices=[]):
            result = func(*args, **kwargs)
        numbers = _numbers(replay, name, tuple(result.shape), args, kwargs)
        result.detach().copy_(torch.tensor(numbers).reshape(result.shape))
        return result


def _numbers(
    replay: Replay, name: str, shape: tuple[int, ...], args: Any, kwargs: dict[str, Any]
) -> np.ndarray:
    match name:
        case "randn" | "randn_like":
            return replay.normal(shape)
        case "rand" | "rand_like":
            return replay.uniform(shape)
        case "randint":
            return replay.integers(int(args[0]), int(args[1]), shape)
        case "randperm":
            return replay.permutation(shape[0])
        case "_standard_gamma":
            return replay.gamma(as_array(args[0]))
    weights = torch.atleast_2d(args[0] if args else kwargs["input"])
    logits = as_array(weights.where(weights >= sampling.TINY, 0).log())  # TensorFlow has no smaller
    replacement = args[2] if args[2:] else kwargs.get("replacement", False)
    if replacement or shape[-1] == 1:
        return replay.classes_of(logits, shape[-1])
    # The classes with the highest scores, after Gumbel noise, are drawn without replacement.
    scores = logits - np.log(-np.log(replay.uniform(logits.shape)))
    return np.argsort(-scores, axis=1, kind="stable")[:, : shape[-1]].copy()

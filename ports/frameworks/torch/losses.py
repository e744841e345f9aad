"""What a PyTorch loss is made of, found by calling it and watching for the stock functions."""

import inspect
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ports.frameworks.structures import flatten, mapped
from ports.graph.training import Term, UnportableError, rounded

# For each function, its kind and what it takes.
FUNCTIONS = {
    F.cross_entropy: ("cross_entropy", "logits"),
    F.nll_loss: ("cross_entropy", "log-probabilities"),
    F.binary_cross_entropy_with_logits: ("binary", "logits"),
    F.binary_cross_entropy: ("binary", "probabilities"),
    F.mse_loss: ("mse", ""),
    F.l1_loss: ("mae", ""),
    F.huber_loss: ("huber", ""),
    F.smooth_l1_loss: ("huber", ""),
    F.kl_div: ("kl", "log-probabilities"),
}


def shaped_as(outputs: Any, items: list[Any]) -> Any:
    """Targets, in the structure that the outputs have."""
    remaining = iter(items)
    return mapped(lambda output: None if output is None else next(remaining), outputs)


class Watcher(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, dict[str, Any], torch.Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in FUNCTIONS:
            given = inspect.signature(func).bind(*args, **(kwargs or {}))
            given.apply_defaults()
            self.calls.append((func, given.arguments, result))
        return result


def watch(loss: Callable[..., Any], outputs: Any, targets: list[Any]) -> list[Term | None]:
    """A term for each output. The caller must check that they add up to the loss."""
    outputs = mapped(lambda y: y if y is None else y.detach().requires_grad_(), outputs)
    leaves = [y for y in flatten(outputs) if y is not None]
    with Watcher() as watcher, warnings.catch_warnings(action="ignore"):
        total = loss(
            outputs, shaped_as(outputs, [t if t is None else torch.tensor(t) for t in targets])
        )
    terms: list[Term | None] = [None] * len(leaves)
    for function, given, result in watcher.calls:
        reached = torch.autograd.grad(result.sum(), leaves, retain_graph=True, allow_unused=True)
        places = [place for place, gradient in enumerate(reached) if gradient is not None]
        if len(places) != 1 or terms[places[0]] or result.dim():
            raise UnportableError(
                "its loss is not a weighted sum of one stock loss for each output"
            )
        (weight,) = torch.autograd.grad(total, result, retain_graph=True)
        terms[places[0]] = _term(function, given, rounded(float(weight)), leaves[places[0]])
    if not any(terms):
        raise UnportableError(
            f"the loss {getattr(loss, '__name__', type(loss).__name__)} has no port"
        )
    return terms


def _term(function: Any, given: dict[str, Any], weight: float, output: torch.Tensor) -> Term:
    (kind, takes), x, target = FUNCTIONS[function], given["input"], given["target"]
    classes = given.get("weight") if kind == "cross_entropy" else given.get("pos_weight")
    if (kind != "cross_entropy" and given.get("weight") is not None) or given.get("log_target"):
        raise UnportableError("its loss has a weight for each value, or a log_target")
    if function is F.smooth_l1_loss:
        kind, weight = ("huber", weight / given["beta"]) if given["beta"] else ("mae", weight)
    if given["reduction"] == "batchmean":
        weight *= x[0].numel()
    # Sequence models move their classes second, or merge the steps into the batch.
    second = x.shape == output.shape and torch.equal(x, output)
    return Term(
        kind,
        takes,
        weight,
        sparse=not target.is_floating_point(),
        axis=1 if second and kind == "cross_entropy" and x.dim() > 2 else -1,
        reduction="sum" if given["reduction"] == "sum" else "mean",
        smoothing=given.get("label_smoothing", 0.0),
        delta=given.get("delta", given.get("beta", 1.0)),
        ignored=given.get("ignore_index")
        if given.get("ignore_index") != -100 or output.dim() > 2
        else None,
        class_weight=None if classes is None else tuple(map(rounded, classes.flatten().tolist())),
        broadcasts=kind != "cross_entropy" and x.shape != target.shape,
    )


def find_terms(
    loss: Callable[..., Any], outputs: Any, arrays: list[np.ndarray]
) -> list[Term | None]:
    """With targets of the first kind that the loss accepts: class numbers, or like the output."""
    random, failure = np.random.default_rng(0), None
    kinds = [Term("cross_entropy", sparse=True, axis=axis) for axis in (1, -1)] + [Term("binary")]
    options = ([kind.targets(y, random) for kind in kinds[2 * (y.ndim < 2) :]] for y in arrays)
    for targets in itertools.islice(itertools.product(*options), 256):
        try:
            terms = watch(loss, outputs, list(targets))
        except UnportableError:
            raise
        except Exception as error:  # it rejects these targets, in any way that it likes
            failure = error
            continue
        if not any(t and (t.broadcasts or (t.sparse and t.kind != "cross_entropy")) for t in terms):
            return terms
    raise UnportableError(f"its loss cannot be called as loss(outputs, targets): {failure}")

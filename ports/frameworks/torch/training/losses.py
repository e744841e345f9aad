"""What a PyTorch loss is made of, found by calling it and watching every function that it calls."""

import dataclasses
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ports.errors import ModelError, our_code, users_code
from ports.frameworks.structures import flatten, mapped
from ports.frameworks.torch.calls import tensors_in
from ports.frameworks.torch.training.steps import refilled
from ports.graph.core import Value
from ports.graph.targets import like_example
from ports.graph.training import (
    LossKind,
    Reduction,
    Scores,
    Term,
    UnportableError,
    made_up_targets,
    rounded,
)

# Each stock loss, as the term that it is before its arguments are read.
FUNCTIONS = {
    F.cross_entropy: Term(LossKind.CROSS_ENTROPY, Scores.LOGITS),
    F.nll_loss: Term(LossKind.CROSS_ENTROPY, Scores.LOG_PROBABILITIES),
    F.binary_cross_entropy_with_logits: Term(LossKind.BINARY, Scores.LOGITS),
    F.binary_cross_entropy: Term(LossKind.BINARY, Scores.PROBABILITIES),
    F.mse_loss: Term(LossKind.MSE),
    F.l1_loss: Term(LossKind.MAE),
    F.huber_loss: Term(LossKind.HUBER),
    F.smooth_l1_loss: Term(LossKind.HUBER),
    F.kl_div: Term(LossKind.KL, Scores.LOG_PROBABILITIES),
}
# What may happen on the way to those. Each treats all values alike, so one batch shows its effect.
PREPARING = {
    "view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze",
    "unsqueeze", "permute", "transpose", "t", "movedim", "moveaxis", "swapaxes", "contiguous",
    "clone", "to", "cpu", "type", "type_as", "float", "double", "long", "int", "log_softmax", "log",
}  # fmt: skip
ADDING = {
    "add", "radd", "iadd", "mul", "rmul", "imul", "div", "truediv", "itruediv", "stack", "sum",
    "mean",
}  # fmt: skip
QUERIES = {"get", "size", "dim", "ndimension", "numel", "len", "is_floating_point"}
COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# The rows, and the length of each open axis, at which a loss must be the same.
SIZES = ((1, 7), (2, 2), (3, 300), (2, 5003), (64, 5), (1001, 3), (20_011, 2))
MAX_VALUES = 1 << 22
MAX_TARGET_TRIALS = 256

Loss = Callable[[Any, Any], Any]


class StockCall(NamedTuple):
    function: Callable[..., torch.Tensor]
    arguments: dict[str, Any]  # by name, with the defaults
    result: torch.Tensor


def shaped_as(outputs: object, items: list[torch.Tensor]) -> Any:
    """Targets, in the structure that the outputs have."""
    remaining = iter(items)
    return mapped(lambda output: None if output is None else next(remaining), outputs)


class Watcher(torch.overrides.TorchFunctionMode):
    """One call of a loss, on outputs that lead back to no model."""

    def __init__(self, loss: Loss, outputs: object, targets: list[np.ndarray]) -> None:
        super().__init__()
        self.name = getattr(loss, "__name__", type(loss).__name__)
        self.calls: list[StockCall] = []
        self.extras: list[str] = []  # the functions that do more than prepare and add
        self.pending: dict[int, str] = {}  # one of those, behind a tensor that may only be logged
        self.markers: set[float] = set()  # the numbers that it compares values with
        self.outputs = [
            y.detach().requires_grad_(y.is_floating_point()) for y in tensors_in(outputs)
        ]
        outputs = refilled(outputs, self.outputs)
        self.targets = tensors = [torch.tensor(target) for target in targets]
        # By id, and held so that no id comes twice.
        self.data = {id(tensor): tensor for tensor in (*self.outputs, *tensors)}
        self.losses: dict[int, torch.Tensor] = {}
        given = shaped_as(outputs, tensors)
        with self, warnings.catch_warnings(action="ignore"), users_code():
            self.total = loss(outputs, given)
        self.extras += filter(None, [self.pending.get(id(self.total))])

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        with our_code():
            if func in FUNCTIONS:
                given = inspect.signature(func).bind(*args, **(kwargs or {}))
                given.apply_defaults()
                self.calls.append(StockCall(func, given.arguments, result))
                result = result.clone()  # which the loss may change in place
                self.losses[id(result)] = result
                self._pass_on("", flatten([args, kwargs]), result)
            else:
                self._follow(func.__name__, flatten([args, kwargs]), result)
        return result

    def _follow(self, function: str, arguments: list[object], result: Any) -> None:
        name = function.strip("_")
        tensors = [item for item in arguments if isinstance(item, torch.Tensor)]
        if name in COMPARISONS:
            self.markers |= {item for item in arguments if isinstance(item, int | float)}
        if any(id(tensor) in self.data for tensor in tensors):
            self.data[id(result)] = result
            allowed = name in PREPARING or (name == "getitem" and _keeps_all(arguments, result))
        elif any(id(tensor) in self.losses for tensor in tensors):
            self.losses[id(result)] = result
            allowed = name in ADDING
        else:  # constants, unless they are the model's weights
            allowed = not any(tensor.requires_grad for tensor in tensors)
        extra = "" if allowed or name in QUERIES else name
        self._pass_on(extra, arguments, result)

    def _pass_on(self, extra: str, arguments: list[object], result: Any) -> None:
        """A step counts once it reaches the total, Python, or a tensor that it changes in place."""
        extra = next((self.pending[id(x)] for x in arguments if id(x) in self.pending), extra)
        results = tensors_in(result)
        if extra and (not results or any(result is item for item in arguments)):
            self.extras.append(extra)
        for tensor in results if extra else ():
            self.data[id(tensor)], self.pending[id(tensor)] = tensor, extra

    def terms(self) -> list[Term | None]:
        """One for each output. They add up to the loss only if it has no `extras`."""
        if not self.calls:
            raise UnportableError(f"the loss {self.name} has no port")
        terms: list[Term | None] = [None] * len(self.outputs)
        for call in self.calls:
            gradients = _gradients(call.result, self.outputs)
            places = [place for place, gradient in enumerate(gradients) if gradient is not None]
            weight = _gradients(self.total, [call.result])[0] if len(places) == 1 else None
            if weight is None or terms[places[0]]:
                raise UnportableError(
                    "its loss is not a weighted sum of one stock loss for each output"
                )
            output = self.outputs[places[0]]
            terms[places[0]] = _term(call, rounded(float(weight)), output)
        return terms

    def takes_them_as_they_are(self, terms: list[Term | None]) -> bool:
        """Whether each stock call gives the same for its output and its targets themselves."""
        for call in self.calls:
            gradients = _gradients(call.result, self.outputs)
            place = next(place for place, found in enumerate(gradients) if found is not None)
            term, output, target = terms[place], self.outputs[place], self.targets[place]
            assert term
            x, given = call.arguments["input"], call.arguments["target"]
            if term.kind is LossKind.CROSS_ENTROPY:
                scores = output.movedim(term.axis, -1).log_softmax(-1)
                output = scores.reshape(-1, scores.shape[-1])
                shares = () if term.sparse else (scores.shape[-1],)
                target = target if term.sparse else target.movedim(term.axis, -1)
                shapes = output.shape, (len(output), *shares)
            else:
                shapes = x.shape, given.shape
            try:
                with users_code(), warnings.catch_warnings(action="ignore"):
                    plain = {
                        "input": output.reshape(shapes[0]),
                        "target": target.reshape(shapes[1]),
                    }
                    plain["target"] = plain["target"].long() if term.sparse else plain["target"]
                    again = call.function(**call.arguments | plain)
            except ModelError:
                return False
            if not torch.allclose(again, call.result, 1e-5, 0):
                return False
        return True


def detached(output: torch.Tensor | None) -> torch.Tensor | None:
    return None if output is None else output.detach().requires_grad_(output.is_floating_point())


def _gradients(value: object, tensors: list[torch.Tensor]) -> list[torch.Tensor | None]:
    """None for each tensor that `value` does not depend on, and for all if it is no scalar."""
    if not isinstance(value, torch.Tensor) or value.dim() or not value.requires_grad:
        return [None] * len(tensors)
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    with users_code():
        found = iter(torch.autograd.grad(value, wanted, retain_graph=True, allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in tensors]


def _keeps_all(arguments: list[Any], result: torch.Tensor) -> bool:
    """Whether indexing only adds or drops axes of length one."""
    tensor, *index = arguments
    for item in index:
        is_whole_axis = isinstance(item, slice) and item == slice(None)
        if not (is_whole_axis or item is None or item is ... or isinstance(item, int)):
            return False
    return result.numel() == tensor.numel()


def _term(call: StockCall, weight: float, output: torch.Tensor) -> Term:
    stock, given = FUNCTIONS[call.function], call.arguments
    kind, x, target = stock.kind, given["input"], given["target"]
    is_cross_entropy = kind is LossKind.CROSS_ENTROPY
    if (not is_cross_entropy and given.get("weight") is not None) or given.get("log_target"):
        raise UnportableError("its loss has a weight for each value, or a log_target")
    if call.function is F.smooth_l1_loss:
        if given["beta"]:
            weight /= given["beta"]
        else:
            kind = LossKind.MAE

    if given["reduction"] not in list(Reduction):
        raise UnportableError(f"its loss has the reduction {given['reduction']}")
    reduction = Reduction(given["reduction"])
    if reduction is Reduction.BATCHMEAN and x.dim() <= 2:  # a mean, times the number of classes
        reduction = Reduction.MEAN
        weight *= math.prod(x.shape[1:])

    # Sequence models move their classes second, or merge the steps into the batch.
    takes_output_itself = x.shape == output.shape and torch.equal(x, output)
    has_classes_second = is_cross_entropy and x.dim() > 2 and takes_output_itself
    classes = given.get("weight" if is_cross_entropy else "pos_weight")
    sparse = not target.is_floating_point()
    return Term(
        kind,
        stock.takes,
        weight,
        sparse=sparse,
        axis=1 if has_classes_second else -1,
        reduction=reduction,
        smoothing=given.get("label_smoothing", 0.0),
        delta=given.get("delta", given.get("beta", 1.0)),
        ignored=given.get("ignore_index") if sparse else None,
        class_weight=None if classes is None else tuple(map(rounded, classes.flatten().tolist())),
        broadcasts=not is_cross_entropy and x.shape != target.shape,
    )


def exact_terms(
    loss: Loss, outputs: object, declared: list[Value], examples: list[np.ndarray]
) -> list[Term | None]:
    """The terms whose sum is the loss, at any size and on any targets like the `examples`."""
    arrays, random = _arrays(outputs), np.random.default_rng(0)
    if examples:
        if len(examples) != len(arrays):
            raise UnportableError("its targets are not one for each output")
        pairs = zip(examples, arrays, strict=True)
        targets = [like_example(x, y.shape).made_up(y, random) for x, y in pairs]
        terms = _only_terms(Watcher(loss, outputs, targets))
    else:
        terms = first_terms(loss, outputs, _only_terms)
    watcher = Watcher(loss, outputs, made_up_targets(terms, arrays, random))
    if not all(map(_got_fitting_targets, filter(None, terms))):
        raise UnportableError("its targets are not shaped as its outputs")
    if not watcher.takes_them_as_they_are(terms):
        raise UnportableError("its loss changes the outputs or the targets first")
    for resized in _resized(arrays, declared):
        given = refilled(outputs, [torch.tensor(y) for y in resized])
        try:
            there = _only_terms(Watcher(loss, given, made_up_targets(terms, resized, random)))
        except ModelError:  # so the source never trains at this size
            continue
        if [term and dataclasses.replace(term, broadcasts=False) for term in there] != terms:
            raise UnportableError(
                f"its loss depends on the size of the batch, as outputs of {resized[0].shape} show"
            )
    return terms


def _arrays(outputs: object) -> list[np.ndarray]:
    return [y.detach().numpy() for y in flatten(outputs) if y is not None]


def _only_terms(watcher: Watcher) -> list[Term | None]:
    if watcher.calls and watcher.extras:
        raise UnportableError(
            f"the losses differ, since PyTorch's also calls `{watcher.extras[0]}`, and only a "
            "weighted sum of stock losses is ported"
        )
    return watcher.terms()


def first_terms(
    loss: Loss, outputs: object, read: Callable[[Watcher], list[Term | None]]
) -> list[Term | None]:
    """With targets of the first kind that the loss accepts: class numbers, or like the output."""
    random, failure = np.random.default_rng(0), "its targets are not shaped as its outputs"
    candidates = [_candidate_targets(output, random) for output in _arrays(outputs)]
    for targets in itertools.islice(itertools.product(*candidates), MAX_TARGET_TRIALS):
        try:
            terms = read(Watcher(loss, outputs, list(targets)))
        except ModelError as error:
            failure = str(error)
            continue
        if all(_got_fitting_targets(term) for term in terms if term):
            return terms
    raise UnportableError(f"its loss cannot be called as loss(outputs, targets): {failure}")


def _candidate_targets(output: np.ndarray, random: np.random.Generator) -> list[np.ndarray]:
    terms = []
    if output.ndim > 1:
        terms += [Term(LossKind.CROSS_ENTROPY, sparse=True, axis=axis) for axis in (1, -1)]
    terms.append(Term(LossKind.BINARY))
    return [term.targets(output, random) for term in terms]


def _got_fitting_targets(term: Term) -> bool:
    """Other losses may run on class numbers too, but only a cross-entropy means them."""
    return not term.broadcasts and (term.kind is LossKind.CROSS_ENTROPY or not term.sparse)


def _resized(arrays: list[np.ndarray], declared: list[Value]) -> Iterator[list[np.ndarray]]:
    """The outputs, repeated or cut to each of `SIZES`."""
    for rows, length in SIZES:
        shapes = [
            [size or (length if axis else rows) for axis, size in enumerate(value.shape)]
            for value in declared
        ]
        if sum(map(math.prod, shapes)) <= MAX_VALUES:
            yield [np.resize(y, shape) for y, shape in zip(arrays, shapes, strict=True)]

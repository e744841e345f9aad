"""PyTorch's own table of ops and sample calls, converted to Keras. It needs `expecttest`.

Many samples of an op go into one model, with their tensors as its parameters. The port's outputs
and gradients are then compared with PyTorch's here, without the converter's help.
"""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import tensorflow as tf
import torch
from torch import nn
from torch.testing._internal import common_methods_invocations as table

from benchmarks.coverage import Outcome, Status, WrongResultError, outcome_of
from ports.conversion.forms import forms
from ports.errors import PortsError, explained
from ports.frameworks.structures import flatten
from ports.report.causes import Cause

OTHER_NAMESPACES = ("special.", "sparse.", "masked.", "linalg.", "fft.")
COMMON_IN_MODELS = (
    *("fft.fft", "fft.ifft", "fft.rfft", "fft.irfft", "fft.fft2", "fft.rfft2", "fft.irfft2"),
    *("linalg.norm", "linalg.vector_norm", "linalg.cross", "linalg.det", "linalg.inv"),
    *("linalg.solve", "linalg.cholesky"),
)
INTERNAL = ("torch.ops.", "native_")
ABOUT_GRADIENTS = (Cause.CUSTOM_GRADIENT, Cause.KINK, Cause.PADDING_ROW)
SAMPLES_IN_A_MODEL = 48
TOLERANCE = 1e-3  # of a tensor's largest value
RESIDUE = 1e-4  # what may be left where terms cancel; the samples are about 10 in size


def is_listed(op: Any) -> bool:
    """Whether it is a public, differentiable float32 op of the kind that models call."""
    name = op.name
    is_private = name.startswith("_") and not name.endswith("__")
    if is_private or name.startswith(INTERNAL) or name.endswith("_backward"):
        return False
    if name.startswith(OTHER_NAMESPACES) and name not in COMMON_IN_MODELS:
        return False
    return op.supports_autograd and torch.float32 in op.supported_dtypes("cpu")


@functools.cache
def listed_ops() -> dict[str, Any]:
    return {op.full_name: op for op in table.op_db if is_listed(op)}


def names() -> list[str]:
    return list(listed_ops())


def samples_of(name: str) -> list[Any]:
    torch.manual_seed(0)
    op = listed_ops()[name]
    return list(op.sample_inputs("cpu", torch.float32, requires_grad=True, set_seed=False))


class Calls(nn.Module):
    """Calls an op on each sample. Tensors that have a gradient are parameters."""

    def __init__(self, op: Callable[..., Any], samples: list[Any]) -> None:
        super().__init__()
        self.op = op
        self.calls = [
            _replaced(self._keep, (sample.input, sample.args, sample.kwargs)) for sample in samples
        ]
        # Such as an op on the memory around a view, or one that gives a sparse tensor.
        with torch.no_grad(), explained("It cannot be a model"):
            results = self._results()
            self.has_gaps = [not y.isfinite().all() for y in results]  # NaN or infinity
        self.is_empty = [y.numel() == 0 for y in results]

    def _keep(self, item: object) -> object:
        if not isinstance(item, torch.Tensor):
            return item
        name = _Attribute(f"tensor{len(self._parameters) + len(self._buffers)}")
        copy = item.detach().clone(memory_format=torch.contiguous_format)
        if item.requires_grad:
            self.register_parameter(str(name), nn.Parameter(copy))
        else:
            self.register_buffer(str(name), copy)
        return name

    def _fetch(self, item: object) -> object:
        return getattr(self, item) if isinstance(item, _Attribute) else item

    def _results(self) -> list[torch.Tensor]:
        found = []
        for call in self.calls:
            x, args, kwargs = _replaced(self._fetch, call)
            if self.op.__name__.endswith("_") and not self.op.__name__.endswith("__"):
                x = x.clone()  # it works in place
            found += flatten(self.op(x, *args, **kwargs))
        return [y for y in found if isinstance(y, torch.Tensor)]

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        """A model must give real, finite tensors that are not empty, so others are encoded."""
        outputs = [x + 1]
        for y, has_gaps, is_empty in zip(
            self._results(), self.has_gaps, self.is_empty, strict=True
        ):
            y = torch.stack([y.real, y.imag], -1) if y.is_complex() else y
            if y.dtype in (torch.float16, torch.bfloat16, torch.float64):
                y = y.float()
            if has_gaps:
                outputs += y.isnan(), y > 0, torch.where(y.isfinite(), y, 0)
            else:
                outputs.append((y * y).sum() if is_empty else y)
        return outputs


class _Attribute(str):
    """The name under which `Calls` keeps a tensor."""


def _replaced(function: Callable[[object], object], item: Any) -> Any:
    if isinstance(item, dict):
        return {key: _replaced(function, part) for key, part in item.items()}
    if type(item) in (list, tuple):
        return type(item)(_replaced(function, part) for part in item)
    return function(item)


class Model(nn.Module):
    def __init__(self, op: Callable[..., Any], samples: list[Any]) -> None:
        super().__init__()
        self.calls = Calls(op, samples)

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        return self.calls(x)


def run(name: str, read_only: bool, samples: list[Any] | None = None) -> list[Outcome]:
    op = listed_ops()[name]

    def function(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs)

    function.__name__ = op.name

    def attempt(group: list[Any], read_only: bool) -> Outcome:
        work = _draft if read_only else _convert_and_compare
        return outcome_of(lambda: work(Model(function, group)))

    # The table seeds each call of a random op, which would make its draws pass for constants.
    unseeded = mock.patch.object(table, "wrapper_set_seed", lambda f, *a, **k: f(*a, **k))
    with unseeded, warnings.catch_warnings(action="ignore"):
        samples = samples_of(name) if samples is None else samples
        starts = range(0, len(samples), SAMPLES_IN_A_MODEL)
        groups = [samples[start : start + SAMPLES_IN_A_MODEL] for start in starts]
        return [outcome for group in groups for outcome in _outcomes(group, read_only, attempt)]


def _outcomes(
    group: list[Any], read_only: bool, attempt: Callable[[list[Any], bool], Outcome]
) -> list[Outcome]:
    """Samples that cannot be read fail alone. Any later failure counts for all the rest."""
    outcome = attempt(group, read_only)
    if outcome.status is Status.CONVERTED or len(group) == 1:
        return [outcome] * len(group)
    alone = [attempt([sample], True) for sample in group]
    readable = [s for s, own in zip(group, alone, strict=True) if own.status is Status.CONVERTED]
    if readable and len(readable) < len(group):
        outcome = attempt(readable, read_only)
    return [outcome if own.status is Status.CONVERTED else own for own in alone]


def _draft(model: Model) -> None:
    forms(model, "keras", "1")


def _convert_and_compare(model: Model) -> None:
    porting = importlib.import_module("tests.conversion.to_torch.porting")  # it has no types
    ported = porting.convert(model, input_shape="1", keep_layout=True)
    try:
        _compare(model.eval(), ported.model)
    except WrongResultError as error:
        notes = (f.message for f in ported.report.findings if f.cause in ABOUT_GRADIENTS)
        if note := next(notes, None):
            raise PortsError(f"{error}, as its report says: {note}") from error
        raise


def _compare(model: Model, port: Any) -> None:
    x, random = np.zeros((3, 1), np.float32), np.random.default_rng(0)
    expected, again = model(torch.tensor(x)), model(torch.tensor(x))
    is_random = not all(map(torch.equal, expected, again))
    with tf.GradientTape() as tape:
        actual = flatten(port(x))
        ours, theirs = tf.zeros(()), torch.zeros((), requires_grad=True) + 0
        for y, wanted in zip(actual, expected, strict=True):
            if tuple(y.shape) != wanted.shape:
                raise WrongResultError(f"an output has shape {y.shape}, not {wanted.shape}")
            if not is_random and not _is_close(np.asarray(y), wanted.detach().numpy()):
                raise WrongResultError(f"an output of shape {y.shape} differs")
            if wanted.requires_grad:
                cotangent = np.asarray(random.normal(size=wanted.shape), np.float32)
                ours += tf.reduce_sum(y * cotangent)
                theirs = theirs + (wanted * torch.tensor(cotangent)).sum()
    if not is_random:  # the conversion has checked what is random, on the source's own draws
        theirs.backward()
        _compare_gradients(model, port, tape.gradient(ours, port.trainable_weights))


def _compare_gradients(model: Model, port: Any, gradients: list[Any]) -> None:
    """The port may hold a weight in another layout, so its entries are paired by value."""
    theirs = _sums_by_value(
        [(p.detach(), p.grad.numpy(force=True)) for p in model.parameters() if p.grad is not None]
    )
    dense = [None if g is None else tf.convert_to_tensor(g) for g in gradients]
    ours = _sums_by_value([*zip(port.trainable_weights, dense, strict=True)])
    for name, parameter in model.named_parameters():
        values = parameter.detach().flatten().nan_to_num().tolist()
        actual, expected = (np.array([sums.get(v, 0.0) for v in values]) for sums in (ours, theirs))
        is_finite = np.isfinite(expected)
        if not _is_close(actual[is_finite], expected[is_finite]):
            raise WrongResultError(f"the gradient of {name} {tuple(parameter.shape)} differs")


def _sums_by_value(pairs: list[tuple[Any, Any]]) -> dict[float, float]:
    sums: dict[float, float] = {}
    for weight, gradient in pairs:
        if gradient is not None:
            values = np.nan_to_num(weight.numpy()).ravel().tolist()
            for value, slope in zip(values, np.ravel(gradient).tolist(), strict=True):
                sums[value] = sums.get(value, 0.0) + slope
    return sums


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    limit = TOLERANCE * np.abs(expected).max(initial=0) + RESIDUE
    return actual.shape == expected.shape and bool(np.all(np.abs(actual - expected) <= limit))

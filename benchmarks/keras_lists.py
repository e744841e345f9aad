"""Converting a sample of the two Keras lists, and comparing its port with Keras on other inputs."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import torch

from benchmarks.coverage import Outcome, Status, WrongResultError, outcome_of
from ports import tolerances
from ports.conversion.forms import forms
from ports.errors import PortsError
from tests.conversion.to_torch.porting import Ported, convert, randomize

NO_SAMPLE = Outcome(Status.REFUSED, "the benchmark has no sample of it")
BATCH, DRAWS, STANDARD_ERRORS = 3, 40, 5
WORDS = np.array(["red", "green wine", "Blue!", "the red sea"], object)

Arrays = list[np.ndarray]


class Calling(keras.Layer):
    """A custom layer that calls a sample."""

    def __init__(self, sample: Callable[..., Any]) -> None:
        super().__init__()
        self.sample = sample

    def call(self, *inputs: Any) -> list[Any]:
        return keras.tree.flatten(self.sample(*inputs))

    def compute_output_spec(self, *inputs: Any) -> list[Any]:
        """From a real call, since not every function can tell its shapes for an open batch."""
        results = self.call(*(keras.ops.ones([n or 2 for n in x.shape]) for x in inputs))
        return [keras.KerasTensor([None] * len(y.shape), y.dtype) for y in results]


def outcome_for(make_model: Callable[[], keras.Model], read_only: bool) -> Outcome:
    def convert_and_compare() -> None:
        keras.utils.set_random_seed(0)
        model = randomize(make_model())
        if read_only:
            forms(model, "torch")
            return
        ported = convert(model)
        for finding in ported.report.findings:
            raise PortsError(f"its report has a finding: {finding.message}")
        for training in (False, True):
            Comparison(model, ported, training).check()

    return outcome_of(convert_and_compare)


def _inputs(model: keras.Model) -> Arrays:
    random, arrays = np.random.default_rng(7), []
    for spec in model.inputs:
        shape = (BATCH, *spec.shape[1:])
        if spec.dtype == "string":
            arrays.append(random.choice(WORDS, shape))
        elif "int" in spec.dtype:
            arrays.append(random.integers(0, 5, shape).astype(spec.dtype))
        elif spec.name == "pixels":
            arrays.append(random.uniform(0, 255, shape).astype("float32"))
        else:
            arrays.append(random.normal(size=shape).astype("float32"))
    return arrays


def _cotangent(shape: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(1).normal(size=shape).astype("float32")


def _require_close(what: str, actual: np.ndarray, expected: np.ndarray, limit: float) -> None:
    if actual.shape != expected.shape:
        raise WrongResultError(f"{what} has the shape {actual.shape}, and not {expected.shape}")
    finite = np.abs(expected[np.isfinite(expected)].astype("float64"))
    error = tolerances.gaps(actual, expected).max(initial=0) / max(finite.max(initial=0), 1e-2)
    if error > limit:
        raise WrongResultError(f"{what} differs by {error:.2g}")


class Comparison:
    def __init__(self, model: keras.Model, ported: Ported, training: bool) -> None:
        self.model, self.ported, self.training = model, ported, training
        self.arrays = _inputs(model)
        ported.model.train(training)

    def check(self) -> None:
        """Both models are called equally often, since a call may change their weights."""
        expected, actual = self._in_keras(), self._in_torch()
        before = self.model.get_weights()
        again = self._keras_outputs([*map(tf.constant, self.arrays)])
        pairs = zip(again, expected[0], strict=True)
        is_repeatable = all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)
        has_changed = not all(map(np.array_equal, before, self.model.get_weights()))
        is_random = self.training and any(
            hasattr(layer, "seed_generator") or hasattr(layer, "generator")
            for layer in self.model.layers
        )
        if is_random or not (is_repeatable or has_changed):
            self._check_draws()
            return
        for ours, theirs in zip(actual[0], expected[0], strict=True):
            _require_close("an output", ours, theirs, tolerances.OUTPUTS)
        for ours, theirs in zip(actual[1], expected[1], strict=False):
            if ours.shape == theirs.shape:  # a port may be finite where Keras is not
                ours = np.where(np.isfinite(theirs), ours, theirs)
            _require_close("a gradient", ours, theirs, tolerances.GRADIENTS)

    def _check_draws(self) -> None:
        """The mean and the spread of the first output, over many calls."""
        given = [*map(tf.constant, self.arrays)]
        theirs = np.array([self._keras_outputs(given)[0] for _ in range(DRAWS)])
        ours = np.array([self._torch_outputs(self._tensors())[0].detach() for _ in range(DRAWS)])
        centre = np.concatenate([ours, theirs]).mean(0)
        for what, measure in (("mean", np.asarray), ("spread", lambda y: np.abs(y - centre))):
            a, b = (measure(draws).reshape(DRAWS, -1).mean(1) for draws in (ours, theirs))
            chance = STANDARD_ERRORS * np.sqrt((a.var() + b.var()) / DRAWS)
            if abs(a.mean() - b.mean()) > chance + tolerances.OUTPUTS * np.abs(centre).max():
                raise WrongResultError(f"its draws have the {what} {a.mean()}, not {b.mean()}")

    def _keras_outputs(self, given: list[tf.Tensor]) -> list[tf.Tensor]:
        inputs = given if len(given) > 1 else given[0]
        return tf.nest.flatten(self.model(inputs, training=self.training))

    def _in_keras(self) -> tuple[Arrays, Arrays]:
        """The outputs and the gradients, of which there are none where Keras defines none."""
        given = [*map(tf.constant, self.arrays)]
        floats = [x for x in given if x.dtype.is_floating]
        weights = [weight.value for weight in self.model.trainable_weights]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            outputs = self._keras_outputs(given)
            terms = [y * _cotangent(y.shape) for y in outputs if y.dtype.is_floating]
        try:
            found = tape.gradient(terms, floats + weights, unconnected_gradients="zero")
        except (LookupError, NotImplementedError):
            return [y.numpy() for y in outputs], []
        gradients = [tf.convert_to_tensor(gradient).numpy() for gradient in found]
        return [y.numpy() for y in outputs], _with_weights_pooled(gradients, len(floats))

    def _tensors(self) -> list[torch.Tensor | np.ndarray]:
        """The inputs, with Keras's axes."""
        return [
            x if x.dtype == object else torch.tensor(x, requires_grad=x.dtype.kind == "f")
            for x in self.arrays
        ]

    def _torch_outputs(self, given: list[torch.Tensor | np.ndarray]) -> list[torch.Tensor]:
        report = self.ported.report
        inputs = [
            x.permute(end.axes) if torch.is_tensor(x) else x
            for x, end in zip(given, report.inputs, strict=True)
        ]
        pairs = zip(tf.nest.flatten(self.ported.model(*inputs)), report.outputs, strict=True)
        return [y.permute(np.argsort(end.axes).tolist()) for y, end in pairs]

    def _in_torch(self) -> tuple[Arrays, Arrays]:
        given = self._tensors()
        floats = [x for x in given if getattr(x, "requires_grad", False)]
        tensors = floats + [p for p in self.ported.model.parameters() if p.requires_grad]
        self.ported.model.zero_grad()
        outputs = self._torch_outputs(given)
        terms = [y * torch.tensor(_cotangent(y.shape)) for y in outputs if y.requires_grad]
        if terms:
            torch.autograd.backward([term.sum() for term in terms])
        gradients = [(torch.zeros_like(x) if x.grad is None else x.grad).numpy() for x in tensors]
        return [y.detach().numpy() for y in outputs], _with_weights_pooled(gradients, len(floats))


def _with_weights_pooled(gradients: Arrays, inputs: int) -> Arrays:
    """The weights' gradients as one sorted list, which is the same in any layout."""
    pooled = np.concatenate([np.zeros(0), *map(np.ravel, gradients[inputs:])])
    return [*gradients[:inputs], np.sort(pooled)]

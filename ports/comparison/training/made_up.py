"""Making up batches, with targets of a form that Keras's step takes."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from ports.checking.cases import Case
from ports.checking.steps import GRADIENT_SIZES
from ports.comparison.models.both import BothModels
from ports.comparison.training.batches import Batch
from ports.errors import ModelError, PortsError
from ports.frameworks.keras.training.setup import Training
from ports.frameworks.torch.training import losses
from ports.graph.step import StepTarget, target_forms
from ports.graph.targets import examples_of, unlike
from ports.graph.training import Term, UnportableError, made_up_targets

MakeTargets = Callable[[Case, np.random.Generator], list[np.ndarray]]


def make_up_batches(
    models: BothModels, keras: Training, torch_loss: losses.Loss | None, example_targets: Any
) -> list[Batch]:
    cases, examples = models.cases.for_training(), examples_of(example_targets)
    if keras.compiled.loss and not examples:
        with suppress(UnportableError):
            return _batches(cases, _for_terms(keras.terms()))

    def guesses() -> Iterator[MakeTargets]:
        if torch_loss and not (examples or keras.compiled.loss):
            with suppress(UnportableError):
                yield _for_terms(_terms_from_torch(models, torch_loss, cases[0].arrays))
        yield from map(_in_forms, target_forms(models.keras_graph, examples))

    failures = []
    for guess in guesses():
        found = _batches(cases, guess)
        failures.append(_why_rejected(keras, found[0]))
        if not failures[-1]:
            return found
    raise PortsError(
        f"Targets cannot be made up, since Keras's step takes no usual form: {failures[0]}",
        "Pass `batches` or --data.",
    )


def _batches(cases: list[Case], targets_for: MakeTargets) -> list[Batch]:
    """One for each case, and at least one for each size of gradient."""
    random, count = np.random.default_rng(0), max(len(cases), len(GRADIENT_SIZES))
    return [
        Batch(case.arrays, targets_for(case, random), f"inputs of {case.arrays[0].shape}")
        for case in itertools.islice(itertools.cycle(cases), count)
    ]


def _for_terms(terms: list[Term | None]) -> MakeTargets:
    return lambda case, random: made_up_targets(terms, case.outputs, random)


def _in_forms(forms: list[StepTarget]) -> MakeTargets:
    return lambda case, random: [
        each.form.made_up(each.like(case.arrays, case.outputs), random) for each in forms
    ]


def _terms_from_torch(
    models: BothModels, loss: losses.Loss, inputs: list[np.ndarray]
) -> list[Term | None]:
    """PyTorch's losses, in the order and the layout of Keras's outputs."""
    follower = models.follower
    outputs = models.torch.outputs(follower.adapt_inputs(inputs))
    terms = losses.first_terms(loss, outputs, losses.Watcher.terms)
    in_order = (terms[index] for index in follower.output_indices)
    return [replace(term, axis=-1) if term else None for term in in_order]


def _why_rejected(keras: Training, batch: Batch) -> str:
    """Tried at a batch size that no other axis has, so that a wrong form cannot broadcast."""
    if not any(value.shape[0] for value in keras.graph.inputs):
        shapes = [value.shape for value in keras.graph.outputs]
        shapes += (array.shape for array in batch.inputs + batch.targets)
        sizes = {size for shape in shapes for size in shape[1:]}
        batch = batch.with_rows(range(unlike(sizes)), about="")
    try:
        with keras.running(eagerly=True) as learner:
            found = learner.gradients(batch.inputs, batch.targets).gradients
    except ModelError as error:
        return str(error)
    return "" if all(np.isfinite(x).all() for x in found.values()) else "its gradients are NaN"

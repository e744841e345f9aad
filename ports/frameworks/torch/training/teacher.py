"""A PyTorch source's setup and its own steps, for the check of a `training.py`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ports.frameworks.learner import Teacher
from ports.frameworks.opened import Opened
from ports.frameworks.torch.run import Source
from ports.frameworks.torch.state import restoring_model
from ports.frameworks.torch.training import lightning, setup
from ports.frameworks.torch.training.learner import Learner
from ports.frameworks.torch.training.lightning_step import steps_of
from ports.frameworks.torch.training.read_loss import LossReader
from ports.frameworks.torch.training.steps import LossStep
from ports.graph import mapping
from ports.graph.core import Graph, Weight
from ports.graph.training import Gradients, Parts, Setup, SetupPart, UnportableError
from ports.report.causes import Cause

Arrays = dict[Weight, np.ndarray]


@contextmanager
def teaching(
    opened: Opened, source: Source, graph: Graph, inputs: list[np.ndarray], parts: Parts
) -> Iterator[Teacher]:
    own = lightning.configuration(opened.model, parts)
    parts = own.parts
    with setup.training(opened.model, source.call, parts, opened.trust) as training:
        record = Setup([None] * len(graph.outputs), missing=own.missing)
        record.left_out += (f"training.py lacks {what}." for what in own.left_out)
        if record.has_loss:
            with record.trying(SetupPart.LOSS), _restoring(training.loss):
                _enter_loss(record, training, LossReader(source, graph, inputs, parts.targets))
        weights = [*graph.weights(), *(record.objective.own_weights if record.objective else ())]
        learner = ByWeight(training.learner, [weight for weight in weights if weight.trainable])
        training.enter_optimizers(record, weights)
        yield Teacher(record, learner, bool(training.clip))


class WithoutPaddingRows(torch.overrides.TorchFunctionMode):
    """The row of an embedding's `padding_idx` gets a gradient, as it does in Keras."""

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is F.embedding:
            kwargs["padding_idx"] = None
        return func(*args, **kwargs)


def _restoring(loss: object) -> AbstractContextManager[None]:
    return restoring_model(loss) if isinstance(loss, nn.Module) else nullcontext()


def _enter_loss(record: Setup, training: setup.Training, reader: LossReader) -> None:
    """The learner then takes the user's real step, on targets as the port has them."""
    model = training.model
    if training.loss is not None:
        loss = reader.of_function(LossStep(training.loss, model, training.call))
    elif lightning.brings_setup(model):
        loss = reader.traced([*steps_of(reader.source, reader.inputs())])
    else:
        raise UnportableError("none was given")
    record.terms, record.objective = loss.terms, loss.objective
    # A finding says that the port trains these rows. All else is still to be checked.
    trains_padding_rows = any(note.cause == Cause.PADDING_ROW for note in reader.graph.notes)

    def backward(inputs: list[torch.Tensor], targets: list[torch.Tensor]) -> torch.Tensor:
        with WithoutPaddingRows() if trains_padding_rows else nullcontext():
            total = loss.on_model(model, inputs, targets, reader.structure)
        total.backward()
        return total

    training.learner.backward = backward


@dataclass
class ByWeight:
    """A PyTorch learner, whose arrays are by the graph's weights."""

    learner: Learner
    trained: list[Weight]

    def gradients(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> Gradients:
        found = self.learner.gradients(inputs, targets)
        return Gradients(found.loss, self._gathered(found.gradients, mapping.gather_one))

    def penalty(self) -> Gradients:
        """A module carries none."""
        return Gradients(0.0, {})

    def apply(self, gradients: Arrays) -> Arrays:
        after = self.learner.apply(self._scattered(gradients, mapping.scatter_all))
        return self._gathered(after, mapping.gather)

    def apply_sparse(self, gradients: Arrays) -> Arrays:
        return self.apply(gradients)

    def weights(self) -> Arrays:
        return self._gathered(self.learner.weights(), mapping.gather)

    def assign(self, arrays: Arrays) -> None:
        self.learner.assign(self._scattered(arrays, mapping.scatter))

    def _gathered(
        self, tensors: dict[str, np.ndarray], gather: Callable[..., np.ndarray]
    ) -> Arrays:
        return {weight: gather(weight.locations, tensors) for weight in self.trained}

    def _scattered(self, arrays: Arrays, scatter: Callable[..., None]) -> dict[str, np.ndarray]:
        own = self.learner.weights()
        tensors = {
            location.name: own[location.name] for weight in arrays for location in weight.locations
        }
        for weight, array in arrays.items():
            scatter(weight.locations, array, tensors)
        return tensors

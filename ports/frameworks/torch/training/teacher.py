"""A PyTorch source's setup and its own steps, for the check of a `training.py`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from ports.frameworks.learner import Teacher
from ports.frameworks.opened import Opened
from ports.frameworks.torch.run import Source
from ports.frameworks.torch.training import losses, setup
from ports.frameworks.torch.training.learner import Learner
from ports.graph import mapping
from ports.graph.core import Graph, Weight
from ports.graph.training import Gradients, Parts, Setup, SetupPart, UnportableError
from ports.report.causes import Cause

Arrays = dict[Weight, np.ndarray]


@contextmanager
def teaching(
    opened: Opened, source: Source, graph: Graph, inputs: list[np.ndarray], parts: Parts
) -> Iterator[Teacher]:
    weights = graph.weights()
    with setup.training(opened.model, source.call, parts, opened.trust) as training:
        record = Setup([None] * len(graph.outputs))
        with record.trying(SetupPart.LOSS):
            if training.loss is None:
                raise UnportableError("none was given")
            record.terms = losses.exact_terms(training.loss, source.outputs(inputs), graph.outputs)
        # A finding says that the port trains these rows. All else is still to be checked.
        training.trains_padding_rows = any(note.cause == Cause.PADDING_ROW for note in graph.notes)
        learner = ByWeight(training.learner, [weight for weight in weights if weight.trainable])
        training.enter_optimizers(record, weights)
        yield Teacher(record, learner, bool(training.clip))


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

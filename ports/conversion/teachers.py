"""The source's side of the check of a `training.py`: its setup, and its own steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ports.checking.cases import Case
from ports.graph import mapping
from ports.graph.core import Graph, Weight
from ports.graph.training import Gradients, Parts, Setup, UnportableError
from ports.report.causes import Cause
from ports.sources import Opened

Arrays = dict[Weight, np.ndarray]


@dataclass
class Teacher:
    setup: Setup
    learner: Any  # its arrays are by the graph's weights, and in their layout
    constrains: bool  # whether more than the gradients may decide the weights after a step
    lost: str = ""  # why the optimizer's saved state is


@contextmanager
def keras_teacher(
    opened: Opened, source: Any, graph: Graph, case: Case, class_weight: tuple[float, ...] | None
) -> Iterator[Teacher]:
    from ports.frameworks.keras.setup import Training

    assert opened.compiled
    training = Training(source, graph, opened.compiled, class_weight, case.arrays)
    setup = training.describe()
    if any(term and masked for term, masked in zip(setup.terms, training.masked(), strict=True)):
        raise UnportableError("Keras leaves the steps that its output masks out of the loss")
    if surprise := next(training.surprises(), None):
        raise UnportableError(surprise[1])
    setup.terms = training.applied_terms()
    # The graph that `fit` builds adds the offset in another order, which shows near 1.
    in_graph = any(term and term.log_offset for term in setup.terms)
    with training.running(in_graph=in_graph and not opened.model.run_eagerly) as learner:
        yield Teacher(setup, learner, bool(setup.constraints), training.lost)


@contextmanager
def torch_teacher(
    opened: Opened, source: Any, graph: Graph, case: Case, parts: Parts
) -> Iterator[Teacher]:
    from ports.frameworks.torch import losses, setup

    weights = graph.weights()
    with setup.training(opened.model, source.call, parts, opened.trust) as training:
        if training.hooked:
            raise UnportableError("its optimizer has a hook, which may act in any later step")
        terms = losses.exact_terms(training.loss, source.outputs(case.arrays), graph.outputs)
        # A finding says that the port trains these rows. All else is still to be checked.
        training.trains_padding_rows = any(note.cause == Cause.PADDING_ROW for note in graph.notes)
        learner = ByWeight(training.learner, [weight for weight in weights if weight.trainable])
        yield Teacher(Setup(terms, training.describe(weights)), learner, bool(training.clip))


@dataclass
class ByWeight:
    """A PyTorch learner, whose arrays are by the graph's weights."""

    learner: Any
    trained: list[Weight]

    def gradients(self, inputs: list[np.ndarray], targets: list[np.ndarray]) -> Gradients:
        found = self.learner.gradients(inputs, targets)
        return Gradients(found.loss, self._gathered(found.gradients, mapping.gather_one))

    def apply(self, gradients: Arrays) -> Arrays:
        after = self.learner.apply(self._scattered(gradients, mapping.scatter_all))
        return self._gathered(after, mapping.gather)

    def weights(self) -> Arrays:
        return self._gathered(self.learner.weights(), mapping.gather)

    def assign(self, arrays: Arrays) -> None:
        self.learner.assign(self._scattered(arrays, mapping.scatter))

    def _gathered(self, tensors: dict[str, np.ndarray], gather: Callable[..., Any]) -> Arrays:
        return {weight: gather(weight.locations, tensors) for weight in self.trained}

    def _scattered(self, arrays: Arrays, scatter: Callable[..., None]) -> dict[str, np.ndarray]:
        own = self.learner.weights()
        tensors = {
            location.name: own[location.name] for weight in arrays for location in weight.locations
        }
        for weight, array in arrays.items():
            scatter(weight.locations, array, tensors)
        return tensors

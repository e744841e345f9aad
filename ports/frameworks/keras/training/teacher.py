"""A Keras source's setup and its own steps, for the check of a `training.py`."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ports.frameworks.keras.run import Source
from ports.frameworks.keras.training.setup import Training
from ports.frameworks.learner import Teacher
from ports.frameworks.opened import Opened
from ports.graph.core import Graph
from ports.graph.training import Parts, UnportableError, class_weights


@contextmanager
def teaching(
    opened: Opened, source: Source, graph: Graph, inputs: list[np.ndarray], parts: Parts
) -> Iterator[Teacher]:
    assert opened.compiled
    class_weight = class_weights(parts.class_weight, graph.outputs[0].shape[-1] or 0)
    training = Training(source, graph, opened.compiled, class_weight, inputs, in_parts=True)
    setup = training.describe()
    if any(term and masked for term, masked in zip(setup.terms, training.masked(), strict=True)):
        raise UnportableError("Keras leaves the steps that its output masks out of the loss")
    if surprise := next(training.surprises(), None):
        raise UnportableError(surprise.clause)
    setup.terms = training.applied_terms()
    # The graph that `fit` builds adds the offset in another order, which shows near 1.
    in_graph = any(term and term.log_offset for term in setup.terms)
    with training.running(in_graph=in_graph and not opened.model.run_eagerly) as learner:
        yield Teacher(setup, learner, bool(setup.constraints), training.lost)

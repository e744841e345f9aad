"""A Keras source's setup and its own steps, for the check of a `training.py`."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ports.frameworks.keras.run import Source
from ports.frameworks.keras.training import traced_losses, weight_rules
from ports.frameworks.keras.training.evaluator import evaluating
from ports.frameworks.keras.training.setup import Training
from ports.frameworks.learner import Teacher
from ports.frameworks.opened import Opened
from ports.graph.core import Graph
from ports.graph.targets import examples_of
from ports.graph.training import Parts, Setup, SetupPart, UnportableError, class_weights


@contextmanager
def teaching(
    opened: Opened, source: Source, graph: Graph, inputs: list[np.ndarray], parts: Parts
) -> Iterator[Teacher]:
    assert opened.compiled
    class_weight = class_weights(parts.class_weight, graph.outputs[0].shape[-1] or 0)
    training = Training(source, graph, opened.compiled, class_weight, inputs, in_parts=True)
    setup = Setup(terms=[None] * len(graph.outputs), mixed_dtype=opened.mixed_dtype)
    with setup.trying(SetupPart.OPTIMIZER):
        training.describe_optimizers(setup)
    with setup.trying(SetupPart.STEP):
        _describe_step(training, setup)
    if setup.has_loss:
        with setup.trying(SetupPart.LOSS):
            setup.terms = training.applied_terms(examples_of(parts.targets))
    # The graph that `fit` builds adds the offset in another order, which shows near 1.
    in_graph = any(term and term.log_offset for term in setup.terms)
    runs_eagerly = bool(opened.model.run_eagerly)
    with (
        training.running(
            in_graph=in_graph and not runs_eagerly, with_loss=setup.has_loss
        ) as learner,
        evaluating(training, setup, parts.callbacks, runs_eagerly) as evaluator,
    ):
        constrains = bool(setup.constraints)
        yield Teacher(setup, learner, constrains, training.lost, learner.drop_terms, evaluator)


def _describe_step(training: Training, setup: Setup) -> None:
    """All that goes into the loss but the terms on the outputs."""
    if surprise := next(training.surprises(), None):
        raise UnportableError(surprise.clause)
    setup.penalties = weight_rules.penalties(training.weights)
    for place, is_masked in enumerate(training.masked()):
        if is_masked:
            setup.masks[place] = traced_losses.mask_function(training.source, place)

"""A Keras source's setup and its own steps, for the check of a `training.py`."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ports.frameworks.keras import state
from ports.frameworks.keras.run import Source
from ports.frameworks.keras.training import own_step, traced_losses, weight_rules
from ports.frameworks.keras.training.evaluator import evaluating
from ports.frameworks.keras.training.learner import Learner
from ports.frameworks.keras.training.setup import Training
from ports.frameworks.learner import Teacher
from ports.frameworks.opened import Opened
from ports.graph.core import Graph
from ports.graph.step import StepGraph, step_of
from ports.graph.targets import examples_of
from ports.graph.training import (
    LossKind,
    Parts,
    Setup,
    SetupPart,
    Term,
    UnportableError,
    class_weights,
)
from ports.ops.training_step import Penalty


@contextmanager
def teaching(
    opened: Opened, source: Source, graph: Graph, inputs: list[np.ndarray], parts: Parts
) -> Iterator[Teacher]:
    assert opened.compiled
    class_weight = class_weights(parts.class_weight, graph.outputs[0].shape[-1] or 0)
    training = Training(source, graph, opened.compiled, class_weight, inputs, in_parts=True)
    setup = Setup(terms=[None] * len(graph.outputs), mixed_dtype=opened.mixed_dtype)
    step, own = step_of(graph), state.own_methods(opened.model)
    updaters: list[own_step.Updater] = []
    with setup.trying(SetupPart.OPTIMIZER):
        if "train_step" in own:
            updaters = own_step.updaters(source, opened.compiled, training.variables, step, setup)
            setup.constraints = weight_rules.constraints(training.weights)
            training.lost = next((each.lost for each in updaters if each.lost), "")
        else:
            training.describe_optimizers(setup)
    is_from_file = isinstance(opened.compiled.optimizer, dict)
    if is_from_file and any(record.weight_decay for record in setup.optimizers.values()):
        setup.assumed.append("which weights are excluded from decay, since a file does not say")
    with setup.trying(SetupPart.STEP):
        if step:
            _describe_own_step(training, setup, step)
        elif own:
            raise UnportableError(opened.step_failure)
        else:
            _describe_step(training, setup)
    if setup.has_loss and not step:
        with setup.trying(SetupPart.LOSS):
            setup.terms = training.applied_terms(examples_of(parts.targets))
    # The graph that `fit` builds adds the offset in another order, which shows near 1.
    in_graph = any(term and term.log_offset for term in setup.terms)
    runs_eagerly = bool(opened.model.run_eagerly)
    kind = own_step.StepLearner if "train_step" in own else Learner
    with (
        training.running(
            bool(step), in_graph and not runs_eagerly, setup.has_loss, kind
        ) as learner,
        evaluating(training, setup, parts.callbacks, runs_eagerly) as evaluator,
    ):
        if isinstance(learner, own_step.StepLearner):
            learner.updaters = updaters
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


def _describe_own_step(training: Training, setup: Setup, step: StepGraph) -> None:
    if training.class_weight:
        raise UnportableError("class weights are not carried into a model's own step")
    if not step.is_whole and (surprise := next(training.surprises(), None)):
        raise UnportableError(surprise.clause)
    if any(isinstance(node.op, Penalty) for node in step.nodes):
        setup.penalties = weight_rules.penalties(training.weights)
    if not step.is_whole:
        setup.terms = [Term(LossKind.TRACED, target=target.form) for target in step.targets]
    if step.is_whole:
        setup.assumed.append(
            "an epoch's logs: the port's are means in which each batch counts alike"
        )
    setup.step = step

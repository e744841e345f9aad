"""Carrying a training setup across. Only a `training.py` that takes the source's steps is kept."""

import importlib
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ports import tolerances
from ports.checking.cases import NEXT_FLOAT, Case, Cases
from ports.checking.worker import Runner
from ports.errors import MismatchError, PortsError, explained, reason
from ports.frameworks.writing import Port
from ports.graph import mapping
from ports.graph.core import Graph, Weight
from ports.graph.layout import without
from ports.graph.training import Gradients, Parts, Setup, UnportableError
from ports.report.result import Finding, Report, Training
from ports.sources import Opened

FILES = ("training.py", "optimizer.safetensors", "optimizer.npz")
# Notes of what the port does otherwise in training, so that no setup could be exact.
OBSTACLES: tuple[str, ...] = (
    "extra_loss",
    "activity_regularizer",
    "training_branch",
    "custom_gradient",
)
OBSTACLES += ("frozen_statistics", "masked_statistics")
CARRIED = ("regularizer", "constraint", "merged_biases")  # notes that `training.py` settles
BATCHES = 3  # one that agrees is enough: a ReLU at zero may tip either way in the others
# The sizes of the gradients in the updates: usual, where epsilon decides, and where clipping does.
GRADIENT_SIZES = (None, 1e-6, 1e-6, 100.0, None)


@dataclass
class Teacher:
    """The source's setup, and its steps on arrays in the graph's layout."""

    setup: Setup
    gradients: Any
    apply: Any
    restoring: AbstractContextManager[None]
    lost: str = ""


def class_weights(given: Any, classes: int) -> tuple[float, ...] | None:
    """As `fit` reads them: a class that is not named weighs one."""
    if given is None:
        return None
    with explained('The class weights must be like {"0": 1, "1": 5}'):
        given = json.loads(given) if isinstance(given, str) else given
        weights = {
            int(k): float(v)
            for k, v in (given.items() if isinstance(given, dict) else enumerate(given))
        }
    if not weights.keys() <= {*range(classes := max(classes, 2))}:
        raise PortsError(
            f"The model has classes 0 to {classes - 1}, and the class weights name others."
        )
    return tuple(weights.get(label, 1.0) for label in range(classes))


def check_parts(opened: Opened, parts: Parts) -> None:
    torch_only = (
        parts.optimizer or parts.loss or parts.scheduler or parts.clip or parts.optimizer_state
    )
    if opened.framework == "keras" and torch_only:
        raise PortsError(
            "A Keras model brings its own optimizer and loss: compile it, and save it."
        )
    if opened.framework == "torch" and (
        parts.class_weight or (torch_only and not (parts.optimizer and parts.loss))
    ):
        raise PortsError(
            "A PyTorch setup needs both --optimizer and --loss, and has its class weights in the "
            "loss."
        )
    if parts.class_weight and not opened.compiled:
        raise PortsError("--class-weight needs a compiled model, and this one is not.")


def _keras_teacher(opened: Opened, source: Any, graph: Graph, parts: Parts) -> Teacher:
    from ports.frameworks.keras.learner import of_source

    assert opened.compiled
    weights = class_weights(parts.class_weight, graph.outputs[0].shape[-1] or 0)
    learner, describe, lost = of_source(source, graph, opened.compiled, weights)
    return Teacher(describe(), learner.gradients, learner.apply, learner.restoring(), lost)


def _torch_teacher(opened: Opened, source: Any, graph: Graph, parts: Parts, case: Case) -> Teacher:
    from ports.frameworks.torch import losses
    from ports.frameworks.torch.optimizer import Training as TorchTraining

    training, weights = (
        TorchTraining(opened.model, source.call, parts, opened.trust),
        graph.weights(),
    )
    terms = losses.find_terms(training.loss, source.outputs(case.arrays), case.outputs)
    learner = training.learner

    def gradients(inputs: list[np.ndarray], targets: list[Any]) -> Gradients:
        found = learner.gradients(inputs, targets)
        return Gradients(
            found.loss,
            {w: mapping.gather_one(w.homes, found.gradients) for w in weights if w.trainable},
        )

    def apply(given: dict[Weight, np.ndarray]) -> dict[Weight, np.ndarray]:
        arrays = {name: np.zeros_like(array) for name, array in learner.weights().items()}
        for weight, array in given.items():
            mapping.scatter_all(weight.homes, array, arrays)
        after = learner.apply(arrays)
        return {weight: mapping.gather(weight.homes, after) for weight in given}

    return Teacher(
        Setup(terms, training.describe(weights)),
        gradients,
        apply,
        learner.restoring(training.scheduler),
    )


def carry(
    opened: Opened,
    source: Any,
    port: Port,
    parts: Parts,
    cases: Cases,
    runner: Runner,
    folder: Path,
    report: Report,
) -> None:
    """Write `training.py` and enter it in the report, or enter why there is none."""
    case = cases.for_training()[0]
    graph, from_keras = port.plan.graph, opened.framework == "keras"
    if not (opened.compiled if from_keras else parts.optimizer):
        return
    writer = importlib.import_module(
        f"ports.frameworks.{'torch' if from_keras else 'keras'}.write_training"
    )
    try:
        if note := next((note for note in graph.notes if note.cause in OBSTACLES), None):
            raise UnportableError(f"the port trains otherwise at {note.layer} ({note.cause})")
        with _as_unportable():
            teacher = (
                _keras_teacher(opened, source, graph, parts)
                if from_keras
                else _torch_teacher(opened, source, graph, parts, case)
            )
            writer.write_training(teacher.setup, port, folder)
            with teacher.restoring:
                report.training = _verify(teacher, port, case, runner)
    except UnportableError as error:
        for name in FILES:
            (folder / name).unlink(missing_ok=True)
        message, fix = (
            f"No training.py was written: {error}.",
            "Write it by hand, and check it with `ports compare`.",
        )
        report.findings.append(Finding("training", "not_ported", None, None, message, fix))
        return
    report.findings = [finding for finding in report.findings if finding.cause not in CARRIED]
    if caveat := teacher.setup.optimizer.caveat:
        report.findings.append(
            Finding("training", "optimizer", None, None, caveat, "None is needed.")
        )
    if teacher.lost:
        message = f"The optimizer starts afresh, since its saved state is lost: {teacher.lost}."
        report.findings.append(
            Finding(
                "training", "lost_state", None, None, message, "Expect the loss to jump briefly."
            )
        )
    report.training.not_in_the_file = list(_not_in_the_file(parts, from_keras))


@contextmanager
def _as_unportable() -> Iterator[None]:
    """The model converts, whatever its setup raises. Only a slip in the options stops it."""
    try:
        yield
    except (UnportableError, PortsError) as error:
        if isinstance(error, MismatchError):
            raise UnportableError(error.args[0].rstrip(".")) from None
        raise
    except Exception as error:
        raise UnportableError(f"the source cannot take a step: {reason(error)}") from error


def _not_in_the_file(parts: Parts, from_keras: bool) -> Iterator[str]:
    if from_keras:
        yield from ["class weights (pass --class-weight)"] * (not parts.class_weight)
        yield "callbacks, such as ReduceLROnPlateau, and sample weights (add them to your loop)"
        return
    yield from ["the optimizer's state (pass --optimizer-state)"] * (
        isinstance(parts.optimizer, str) and not parts.optimizer_state
    )
    yield from ["clipping in the loop (pass --clip)"] * (not parts.clip)
    if not parts.scheduler:
        yield "a scheduler (pass --scheduler)"
    elif parts.steps_per_epoch == 1:
        yield "when the scheduler steps: here after every batch (else pass --steps-per-epoch)"


def _verify(teacher: Teacher, port: Port, case: Case, runner: Runner) -> Training:
    random, terms = np.random.default_rng(0), teacher.setup.terms
    for attempt in range(BATCHES):
        inputs = [
            x * np.float32(1 - attempt / 16)
            if x.dtype.kind == "f" and not np.array_equal(x, x.round())
            else x
            for x in case.arrays
        ]
        targets: list[Any] = [
            term and term.targets(y, random) for term, y in zip(terms, case.outputs, strict=True)
        ]
        moved = [
            term
            and target.transpose(without(order, [term.axis % len(order)]) if term.sparse else order)
            for term, target, order in zip(terms, targets, port.output_orders, strict=True)
        ]
        arrays = [*map(np.transpose, inputs, port.input_orders)]
        runner.ask("port_training.learn", "gradients", arrays, moved)
        expected, actual = teacher.gradients(inputs, targets), runner.receive()
        loss_error = tolerances.relative_error(actual.loss, expected.loss)
        gradient_error = tolerances.norm_error(actual.gradients, port.as_ported(expected.gradients))
        limit = tolerances.GRADIENTS
        if gradient_error > limit:
            again = teacher.gradients(
                [x * NEXT_FLOAT if x.dtype.kind == "f" else x for x in inputs], targets
            )
            limit = tolerances.gradients_given_noise(
                tolerances.norm_error(again.gradients, expected.gradients)
            )
        if loss_error <= tolerances.OUTPUTS and gradient_error <= limit:
            break
    else:
        raise UnportableError(
            f"on one batch the losses differ by {loss_error:.1e}, and the gradients by "
            f"{gradient_error:.1e}"
        )

    before, update_error = port.as_ported({w: w.array for w in expected.gradients}), 0.0
    for steps, size in enumerate(GRADIENT_SIZES, start=1):
        given = {
            w: g if size is None else (size * random.normal(size=g.shape)).astype("f")
            for w, g in expected.gradients.items()
        }
        runner.ask("port_training.learn", "apply", port.as_ported(given))
        after = teacher.apply(given)
        theirs, ours = port.as_ported({w: after[w] for w in given}), runner.receive()
        update_error = max(update_error, tolerances.update_error(ours, theirs, before, steps))
    if update_error > tolerances.UPDATES:
        raise UnportableError(f"from the same gradients, the updates differ by {update_error:.1e}")
    record = teacher.setup.optimizer
    return Training(record.kind, record.step, loss_error, gradient_error, update_error)

"""Carrying a training setup across. Only a `training.py` that takes the source's steps is kept."""

import importlib
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ports.checking.cases import Case, Cases
from ports.checking.worker import Runner
from ports.conversion.teachers import Teacher, keras_teacher, torch_teacher
from ports.conversion.verify_training import Check
from ports.errors import MismatchError, ModelError, PortsError, explained
from ports.framework import Framework
from ports.frameworks.writing import Port
from ports.graph.core import Graph
from ports.graph.training import Parts, UnportableError
from ports.report.causes import Cause, Scope
from ports.report.result import Finding, Report
from ports.sources import Opened

FILES = ("training.py", "optimizer.safetensors", "optimizer.npz")
# Notes of what the port does otherwise in training, so that no setup could be exact.
OBSTACLES = (
    Cause.EXTRA_LOSS, Cause.ACTIVITY_REGULARIZER, Cause.TRAINING_BRANCH, Cause.CUSTOM_GRADIENT,
    Cause.FROZEN_STATISTICS, Cause.MASKED_STATISTICS,
)  # fmt: skip
# Notes that the check has settled.
CARRIED = (Cause.REGULARIZER, Cause.CONSTRAINT, Cause.MERGED_BIASES)
SPARSE_GRADIENTS = (
    "Keras's optimizer gets an embedding's gradient as one row for each id in the batch. Where ids "
    "repeat or are absent, it takes another step than PyTorch's, which gets their sum.",
    "Expect the embedding to train otherwise. Under plain SGD the two agree.",
)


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
    if opened.framework is Framework.KERAS and torch_only:
        raise PortsError(
            "A Keras model brings its own optimizer and loss: compile it, and save it."
        )
    if opened.framework is Framework.TORCH and (
        parts.class_weight or (torch_only and not (parts.optimizer and parts.loss))
    ):
        raise PortsError(
            "A PyTorch setup needs both --optimizer and --loss, and has its class weights in the "
            "loss."
        )
    if parts.class_weight and not opened.compiled:
        raise PortsError("--class-weight needs a compiled model, and this one is not.")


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
    graph, from_keras = port.plan.graph, opened.framework is Framework.KERAS
    target = opened.framework.other
    try:
        if from_keras:
            _refuse_own_methods(opened.model)
        if not (opened.compiled if from_keras else parts.optimizer):
            return
        if note := next((note for note in graph.notes if note.cause in OBSTACLES), None):
            raise UnportableError(f"the port trains otherwise at {note.layer} ({note.cause})")
        batches = cases.for_training()
        with _teacher(opened, source, graph, batches[0], parts) as teacher:
            writer = importlib.import_module(f"ports.frameworks.{target}.write_training")
            writer.write_training(teacher.setup, port, folder)
            check = Check(teacher, port, runner, from_keras)
            check.run(batches)
    except (UnportableError, MismatchError, ModelError) as error:
        for name in FILES:
            (folder / name).unlink(missing_ok=True)
        why = f"the source cannot take a step: {error}" if isinstance(error, ModelError) else error
        message = f"No training.py was written: {str(why).rstrip('.')}."
        fix = "Write it by hand, and check it with `ports compare`."
        report.findings.append(Finding(Scope.TRAINING, Cause.NOT_PORTED, None, None, message, fix))
        return
    report.findings = [finding for finding in report.findings if finding.cause not in CARRIED]
    report.findings += _caveats(teacher, check)
    report.not_compared += dict.fromkeys(check.not_compared)
    report.training = check.result
    report.training.not_in_the_file = list(_not_in_the_file(parts, from_keras))


def _refuse_own_methods(model: Any) -> None:
    """Whatever they do in the steps that could be checked, they may do more in later ones."""
    from ports.frameworks.keras.state import own_methods

    if names := own_methods(model):
        raise UnportableError(f"the model has its own {' and '.join(names)}")


def _teacher(
    opened: Opened, source: Any, graph: Graph, case: Case, parts: Parts
) -> AbstractContextManager[Teacher]:
    if opened.framework is Framework.TORCH:
        return torch_teacher(opened, source, graph, case, parts)
    weights = class_weights(parts.class_weight, graph.outputs[0].shape[-1] or 0)
    return keras_teacher(opened, source, graph, case, weights)


def _caveats(teacher: Teacher, check: Check) -> Iterator[Finding]:
    """Where a `training.py` that is kept does not follow the source."""
    if caveat := teacher.setup.optimizer.caveat:
        yield Finding(Scope.TRAINING, Cause.OPTIMIZER, None, None, caveat, "None is needed.")
    if check.sparse_differs:
        yield Finding(Scope.TRAINING, Cause.SPARSE_GRADIENTS, None, None, *SPARSE_GRADIENTS)
    if teacher.lost:
        message = f"The optimizer starts afresh, since its saved state is lost: {teacher.lost}."
        fix = "Expect the loss to jump briefly."
        yield Finding(Scope.TRAINING, Cause.LOST_STATE, None, None, message, fix)


def _not_in_the_file(parts: Parts, from_keras: bool) -> Iterator[str]:
    if from_keras:
        if not parts.class_weight:
            yield "class weights (pass --class-weight)"
        yield "callbacks, such as ReduceLROnPlateau, and sample weights (add them to your loop)"
        return
    if isinstance(parts.optimizer, str) and not parts.optimizer_state:
        yield "the optimizer's state (pass --optimizer-state)"
    if not parts.clip:
        yield "clipping in the loop (pass --clip)"
    if not parts.scheduler:
        yield "a scheduler (pass --scheduler)"
    elif parts.steps_per_epoch == 1:
        yield "when the scheduler steps: here after every batch (else pass --steps-per-epoch)"

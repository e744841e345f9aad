"""Carrying a training setup across. A `training.py` holds only parts that take the source's steps.

Each other part is named in the report, and is an argument that the user must supply.
"""

from collections.abc import Iterator
from pathlib import Path

from ports.checking.cases import Case, Cases
from ports.checking.worker import Runner
from ports.conversion.training.sides import Sides
from ports.conversion.training.verify_fit import FitCheck
from ports.conversion.training.verify_groups import group_schedules_hold
from ports.conversion.training.verify_loss import LossCheck
from ports.conversion.training.verify_precision import autocast_holds
from ports.conversion.training.verify_schedules import schedules_hold, supply_rates
from ports.conversion.training.verify_updates import UpdateCheck
from ports.errors import MismatchError, ModelError
from ports.framework import Framework
from ports.frameworks.adapter import ADAPTERS
from ports.frameworks.writing import Port
from ports.graph.core import Graph, Note, weights_of
from ports.graph.training import Parts, SetupPart, UnportableError
from ports.ops.branch import Branch
from ports.report.causes import Cause, Scope
from ports.report.result import Finding, Report
from ports.sources import Opened

FILES = ("training.py", "optimizer.safetensors", "optimizer.npz", "training_weights.npz")
# Notes of what the port does otherwise in training, so that no step could be exact.
OBSTACLES = (
    Cause.TRAINING_BRANCH, Cause.CUSTOM_GRADIENT, Cause.FROZEN_STATISTICS, Cause.MASKED_STATISTICS,
)  # fmt: skip
ADDED_LOSSES = (Cause.EXTRA_LOSS, Cause.ACTIVITY_REGULARIZER)  # unless the graph has them
# Notes that are settled once these parts are carried.
CARRIED_WITH_THE_LOSS = (Cause.REGULARIZER, *ADDED_LOSSES)
CARRIED_WITH_THE_OPTIMIZER = (Cause.CONSTRAINT, Cause.MERGED_BIASES)
IDLE_SIDE = (
    "the model has a branch. For weights that the side taken does not use, Keras's optimizers step "
    "on a gradient of zero, and PyTorch's take no step"
)


def carry(
    opened: Opened, parts: Parts, port: Port, cases: Cases, runner: Runner, report: Report
) -> None:
    """Write `training.py` and enter it in the report, or enter why there is none."""
    graph, adapter = port.plan.graph, ADAPTERS[opened.framework]
    try:
        if not adapter.has_setup(opened, parts):
            return
        batches = cases.for_training()
        with adapter.read_setup(opened, cases.source, graph, batches[0].arrays, parts) as teacher:
            with teacher.setup.trying(SetupPart.STEP):
                _refuse_obstacles(graph, teacher.setup.settled)
            sides = Sides(teacher, port, runner, from_keras=opened.framework is Framework.KERAS)
            fit = FitCheck(sides, teacher.evaluator, batches) if teacher.evaluator else None
            _write_verified(sides, batches)
            if fit:
                fit.run(lambda: _write(sides))
    except (UnportableError, MismatchError, ModelError) as error:
        _remove(runner.folder)
        why = f"the source cannot take a step: {error}" if isinstance(error, ModelError) else error
        message = f"No training.py was written: {str(why).rstrip('.')}."
        fix = "Write it by hand, and check it with `ports compare`."
        report.findings.append(Finding(Scope.TRAINING, Cause.NOT_PORTED, None, None, message, fix))
        return
    _enter(sides, report)
    sides.result.not_in_the_file = list(adapter.missing_parts(parts))


def _refuse_obstacles(graph: Graph, settled: list[Note]) -> None:
    obstacles = OBSTACLES if graph.added_losses or graph.step else (*OBSTACLES, *ADDED_LOSSES)
    if note := next((n for n in graph.notes if n.cause in obstacles and n not in settled), None):
        raise UnportableError(f"the port trains otherwise at {note.layer} ({note.cause})")
    if graph.states:
        raise UnportableError(f"the model keeps {graph.states[0].title} between calls")
    if weights_of([node for node in graph.all_nodes() if isinstance(node.op, Branch)]):
        raise UnportableError(IDLE_SIDE)


def _write_verified(sides: Sides, batches: list[Case]) -> None:
    """The file is written again without each part that fails its check."""
    setup, real, repeating = sides.setup, None, None
    if sides.from_keras and setup.has_loss:
        with setup.trying(SetupPart.STEP if setup.step else SetupPart.LOSS):
            LossCheck(sides, batches).study_source()
        if not setup.has_loss:
            setup.terms = [None] * len(setup.terms)
    _write(sides)
    if not (schedules_hold if sides.from_keras else group_schedules_hold)(sides):
        _write(sides)
    if not autocast_holds(sides, batches[0]):
        _write(sides, reloads=True)
    if setup.has_loss:
        with setup.trying(SetupPart.STEP if setup.step else SetupPart.LOSS):
            check = LossCheck(sides, batches)
            real = check.run()
            repeating = check.repeating_ids() if check.sparse else None
        if not setup.has_loss:
            setup.terms = [None] * len(setup.terms)
            _write(sides)
    if SetupPart.LOSS in setup.missing and SetupPart.STEP not in setup.missing:
        with setup.trying(SetupPart.STEP):
            LossCheck(sides, batches).run_without_terms()
        if SetupPart.STEP in setup.missing:
            _write(sides)
    if SetupPart.OPTIMIZER not in setup.missing:
        before = len(setup.missing)
        with setup.trying(SetupPart.OPTIMIZER):
            UpdateCheck(sides).run(real, repeating)
        if len(setup.missing) > before:
            setup.missing.setdefault(SetupPart.OPTIMIZER, "its updates could not be checked")
            _write(sides)


def _write(sides: Sides, reloads: bool = False) -> None:
    """Both sides then have the weights that they began with."""
    setup, runner = sides.setup, sides.runner
    if not setup.has_loss and SetupPart.OPTIMIZER in setup.missing:
        raise UnportableError("; ".join(why.rstrip(".") for why in setup.missing.values()))
    if SetupPart.STEP in setup.missing:
        setup.step = None
    _remove(runner.folder)
    target = Framework.TORCH if sides.from_keras else Framework.KERAS
    ADAPTERS[target].write_setup(setup, sides.port, runner.folder)
    if setup.missing or reloads:
        runner.load(runner.folder)
        supply_rates(sides)
        sides.source.assign(sides.own)
        # Those of layers that only the loss uses are gone with it.
        sides.own = {weight: x for weight, x in sides.own.items() if weight in sides.port.locations}


def _remove(folder: Path) -> None:
    for name in FILES:
        (folder / name).unlink(missing_ok=True)


def _enter(sides: Sides, report: Report) -> None:
    setup, result = sides.setup, sides.result
    carried = [*CARRIED_WITH_THE_LOSS] if SetupPart.STEP not in setup.missing else []
    if SetupPart.OPTIMIZER not in setup.missing:
        carried += CARRIED_WITH_THE_OPTIMIZER
        kinds = dict.fromkeys(record.kind.value for record in setup.optimizers.values())
        result.optimizer, result.step = " and ".join(kinds), setup.optimizer.step
    result.missing = [part.value for part in setup.missing]
    report.findings = [finding for finding in report.findings if finding.cause not in carried]
    settled = {(note.cause, note.layer) for note in setup.settled}
    report.findings = [each for each in report.findings if (each.cause, each.torch) not in settled]
    report.findings += [*sides.findings, *_caveats(sides)]
    report.not_compared += dict.fromkeys([*sides.not_compared, *setup.assumed])
    report.training = result


def _caveats(sides: Sides) -> Iterator[Finding]:
    """Where a `training.py` that is kept does not follow the source."""
    setup = sides.setup
    for caveat in dict.fromkeys(filter(None, (each.caveat for each in setup.optimizers.values()))):
        yield Finding(Scope.TRAINING, Cause.OPTIMIZER, None, None, caveat, "None is needed.")
    if setup.step and setup.step.unlogged:
        message = f"The port's `train_step` does not log {', '.join(setup.step.unlogged)}."
        yield Finding(Scope.TRAINING, Cause.NOT_PORTED, None, None, message, "Add that by hand.")
    for message in setup.left_out:
        yield Finding(Scope.TRAINING, Cause.NOT_PORTED, None, None, message, "Add that by hand.")
    if lost := sides.teacher.lost:
        message = f"The optimizer starts afresh, since its saved state is lost: {lost}."
        fix = "Expect the loss to jump briefly."
        yield Finding(Scope.TRAINING, Cause.LOST_STATE, None, None, message, fix)
    for part, why in setup.missing.items():
        message = f"training.py lacks the {part}: {why.rstrip('.')}."
        fix = "Write it by hand, and pass it as the argument that training.py requires."
        yield Finding(Scope.TRAINING, Cause.NOT_PORTED, None, None, message, fix)

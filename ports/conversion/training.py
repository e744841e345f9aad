"""Carrying a training setup across. Only a `training.py` that takes the source's steps is kept."""

from collections.abc import Iterator

from ports.checking.cases import Cases
from ports.checking.worker import Runner
from ports.conversion.verify_training import Check
from ports.errors import MismatchError, ModelError
from ports.framework import Framework
from ports.frameworks.adapter import ADAPTERS
from ports.frameworks.learner import Teacher
from ports.frameworks.writing import Port
from ports.graph.core import weights_of
from ports.graph.training import Parts, UnportableError
from ports.ops.branch import Branch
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
IDLE_SIDE = (
    "the model has a branch. For weights that the side taken does not use, Keras's optimizers step "
    "on a gradient of zero, and PyTorch's take no step"
)
SPARSE_GRADIENTS = (
    "Keras's optimizer gets an embedding's gradient as one row for each id in the batch. Where ids "
    "repeat or are absent, it takes another step than PyTorch's, which gets their sum.",
    "Expect the embedding to train otherwise. Under plain SGD the two agree.",
)


def carry(
    opened: Opened, parts: Parts, port: Port, cases: Cases, runner: Runner, report: Report
) -> None:
    """Write `training.py` and enter it in the report, or enter why there is none."""
    source, folder = cases.source, runner.folder
    graph, adapter = port.plan.graph, ADAPTERS[opened.framework]
    try:
        if not adapter.has_setup(opened, parts):
            return
        if note := next((note for note in graph.notes if note.cause in OBSTACLES), None):
            raise UnportableError(f"the port trains otherwise at {note.layer} ({note.cause})")
        if graph.states:
            raise UnportableError(f"the model keeps {graph.states[0].title} between calls")
        if weights_of([node for node in graph.all_nodes() if isinstance(node.op, Branch)]):
            raise UnportableError(IDLE_SIDE)
        batches = cases.for_training()
        with adapter.read_setup(opened, source, graph, batches[0].arrays, parts) as teacher:
            ADAPTERS[opened.framework.other].write_setup(teacher.setup, port, folder)
            check = Check(teacher, port, runner, from_keras=opened.framework is Framework.KERAS)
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
    report.training.not_in_the_file = list(adapter.missing_parts(parts))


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

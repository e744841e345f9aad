"""Checking that a port still trains under autocast. Every other check runs it in float32."""

import math

from ports.checking.cases import Case
from ports.checking.written_port import WrittenPort
from ports.conversion.training.sides import Sides
from ports.errors import MismatchError
from ports.graph.training import SetupPart, made_up_targets
from ports.report.causes import Cause, Scope
from ports.report.result import Finding

ROUNDING = 0.1  # of the loss; beyond it, half precision has overflowed


def autocast_holds(sides: Sides, case: Case) -> bool:
    """Where it does not, the setup goes without it, and a finding says so."""
    setup = sides.setup
    if not setup.mixed_dtype or SetupPart.STEP in setup.missing:
        return True
    targets = made_up_targets(setup.terms, case.outputs, sides.random)
    batch = sides.as_ported(case.arrays), sides.as_ported_targets(targets)
    try:
        mixed, plain = sides.runner.ask(WrittenPort.mixed_losses, *batch).result()
        if math.isclose(mixed, plain, rel_tol=ROUNDING) or not math.isfinite(plain):
            return True
        why = f"under autocast its loss is {mixed:.3g}, and not {plain:.3g}"
    except MismatchError as error:
        why = str(error).rstrip(".")
    message = f"training.py computes in float32, and not in mixed {setup.mixed_dtype}: {why}."
    fix = "Try `torch.autocast` around the model on your own device."
    sides.findings.append(Finding(Scope.TRAINING, Cause.NOT_PORTED, None, None, message, fix))
    setup.mixed_dtype = ""
    return False

"""Why two optimizers take other steps from the same gradients, as far as their settings show."""

import math
from collections.abc import Iterator

from ports.comparison.models.sides import differ
from ports.comparison.training.explanation import USE_CONVERT, Explanation
from ports.graph.optimizers import EPSILON, Optimizer
from ports.graph.training import Setup
from ports.report.causes import Cause

UNLIKE_MOMENTUM = (
    "Even at equal rates the steps differ: Keras's momentum holds past steps, and PyTorch's past "
    "gradients."
)


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-5)


def of_update(keras: Optimizer, torch: Optimizer, penalties_apart: bool) -> Iterator[Explanation]:
    """For two updates that were measured to differ."""
    if keras.kind != torch.kind:
        message = differ("The optimizer", keras.kind, torch.kind)
        yield Explanation(Cause.OPTIMIZER, message, USE_CONVERT)
        return
    if not (keras.schedule or torch.schedule or _close(keras.rate, torch.rate)):
        message = differ("The learning rate", keras.rate, torch.rate)
        message += " Their defaults are not the same."
        yield Explanation(Cause.LEARNING_RATE, message, f"Pass lr={keras.rate}.")
    for name in sorted(keras.settings.keys() & torch.settings.keys()):
        # The two epsilons differ by default and seldom matter, so they are the last suspect.
        if name != EPSILON.name and not _close(keras.settings[name], torch.settings[name]):
            message = differ(f"The optimizer's {name}", keras.settings[name], torch.settings[name])
            yield Explanation(Cause.OPTIMIZER, message, USE_CONVERT)
    if keras.clipping != torch.clipping:
        message = differ("The clipping", keras.clipping or "none", torch.clipping or "none")
        message += " Keras's clipnorm takes each tensor by itself, and clip_grad_norm_ all at once."
        yield Explanation(Cause.CLIPPING, message, USE_CONVERT)
    yield from of_decay(keras, torch, penalties_apart)


def of_decay(keras: Optimizer, torch: Optimizer, penalties_apart: bool) -> Iterator[Explanation]:
    if penalties_apart and torch.weight_decay:
        return  # PyTorch's decay stands for Keras's penalties, and is compared with those
    # Under plain SGD it makes no difference whether the decay goes through the gradient.
    coupling_matters = torch.weight_decay and torch.coupled and not torch.is_plain_sgd
    if coupling_matters or not _close(keras.weight_decay, torch.weight_decay):
        how = "added to the gradient" if torch.coupled else "decoupled"
        in_keras, in_torch = f"{keras.weight_decay} (decoupled)", f"{torch.weight_decay} ({how})"
        message = differ("The weight decay", in_keras, in_torch)
        fix = "Use decoupled decay, as AdamW has, by the same amount."
        yield Explanation(Cause.WEIGHT_DECAY, message, fix)


def last_suspect(setup: Setup, torch: Optimizer, rates_agree: bool) -> Explanation | None:
    """For updates that differ though `of_update` finds nothing."""
    keras = setup.optimizer
    if (keras.schedule or torch.schedule) and (keras.has_momentum or not rates_agree):
        names = (each.schedule.name if each.schedule else "none" for each in (keras, torch))
        message = differ("The learning rate's schedule", *names)
        if keras.has_momentum:
            message += f" {UNLIKE_MOMENTUM}"
        return Explanation(Cause.SCHEDULE, message, USE_CONVERT)
    if keras.weight_decay and len(keras.undecayed) != len(torch.undecayed):
        what = "The number of weights that do not decay"
        message = differ(what, len(keras.undecayed), len(torch.undecayed))
        return Explanation(Cause.WEIGHT_DECAY, message, "Spare the same weights in both.")
    if setup.constraints:
        message = "Keras constrains weights after each step."
        return Explanation(Cause.CONSTRAINT, message, USE_CONVERT)
    if EPSILON.name in keras.settings:
        what = f"{keras.kind}'s epsilon"
        message = differ(what, keras.settings[EPSILON.name], torch.settings.get(EPSILON.name))
        if place := keras.spec.keras_adds_epsilon:
            message += (
                f" Keras adds it {place}, so no value makes the two agree on small gradients."
            )
        return Explanation(Cause.OPTIMIZER_EPSILON, message, USE_CONVERT)
    return None

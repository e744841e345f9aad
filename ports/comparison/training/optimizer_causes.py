"""Why two optimizers take other steps from the same gradients, as their records show."""

import math
from collections.abc import Iterator

from ports.comparison.models.layer_causes import differ
from ports.graph.training import Optimizer, Setup
from ports.report.causes import Cause

Explanation = tuple[Cause, str, str]  # with the message and the fix
ASK = "`ports convert` writes a training.py that takes the source's steps."
MOMENTUM = (
    "Even at equal rates the steps differ: Keras's momentum holds past steps, and PyTorch's past "
    "gradients."
)


def of_decay(ours: Optimizer, theirs: Optimizer, apart: bool) -> Iterator[Explanation]:
    """With `apart`, PyTorch's decay stands for Keras's penalties, and is compared with those."""
    if apart and theirs.weight_decay:
        return
    # Under plain SGD it makes no difference whether the decay goes through the gradient.
    is_plain = theirs.kind == "SGD" and not theirs.settings["momentum"]
    coupled = theirs.weight_decay and theirs.coupled and not is_plain
    if coupled or not math.isclose(ours.weight_decay, theirs.weight_decay, rel_tol=1e-5):
        how = "added to the gradient" if theirs.coupled else "decoupled"
        message = differ(
            "The weight decay", f"{ours.weight_decay} (decoupled)", f"{theirs.weight_decay} ({how})"
        )
        yield Cause.WEIGHT_DECAY, message, "Use decoupled decay, as AdamW has, by the same amount."


def of_update(setup: Setup, theirs: Optimizer, apart: bool) -> Iterator[Explanation]:
    ours = setup.optimizer
    if ours.kind != theirs.kind:
        yield Cause.OPTIMIZER, differ("The optimizer", ours.kind, theirs.kind), ASK
        return
    if not math.isclose(ours.rate, theirs.rate, rel_tol=1e-5) and not (
        ours.schedule or theirs.schedule
    ):
        message = (
            differ("The learning rate", ours.rate, theirs.rate)
            + " Their defaults are not the same."
        )
        yield Cause.LEARNING_RATE, message, f"Pass lr={ours.rate}."
    for name in sorted(ours.settings.keys() & theirs.settings.keys() - {"epsilon"}):
        if not math.isclose(ours.settings[name], theirs.settings[name], rel_tol=1e-5):
            yield (
                Cause.OPTIMIZER,
                differ(f"The optimizer's {name}", ours.settings[name], theirs.settings[name]),
                ASK,
            )
    if ours.clipping != theirs.clipping:
        message = differ(
            "The clipping", *(" ".join(map(str, o.clipping or ["none"])) for o in (ours, theirs))
        )
        yield (
            Cause.CLIPPING,
            f"{message} Keras's clipnorm takes each tensor by itself, and clip_grad_norm_ all at "
            "once.",
            ASK,
        )
    yield from of_decay(ours, theirs, apart)


def last_resort(setup: Setup, theirs: Optimizer, rates_agree: bool) -> Iterator[Explanation]:
    """What is left where the updates differ, and no setting does."""
    ours = setup.optimizer
    if (ours.schedule or theirs.schedule) and (ours.settings.get("momentum") or not rates_agree):
        kinds = (o.schedule.kind if o.schedule else "none" for o in (ours, theirs))
        message = differ("The learning rate's schedule", *kinds)
        if ours.settings.get("momentum"):
            message += f" {MOMENTUM}"
        yield Cause.SCHEDULE, message, ASK
    elif ours.weight_decay and len(ours.undecayed) != len(theirs.undecayed):
        message = differ(
            "The number of weights that do not decay", len(ours.undecayed), len(theirs.undecayed)
        )
        yield Cause.WEIGHT_DECAY, message, "Spare the same weights in both."
    elif setup.constraints:
        yield Cause.CONSTRAINT, "Keras constrains weights after each step.", ASK
    elif "epsilon" in ours.settings:
        values = differ(
            f"{ours.kind}'s epsilon", ours.settings["epsilon"], theirs.settings.get("epsilon")
        )
        where = {
            "Adam": "before the bias correction",
            "RMSprop": "inside the root",
            "Adagrad": "inside the root",
            "Adamax": "after the maximum",
        }
        placed = (
            f" Keras adds it {where[ours.kind]}, so no value makes the two agree on small "
            "gradients."
            if ours.kind in where
            else ""
        )
        yield Cause.OPTIMIZER_EPSILON, values + placed, ASK

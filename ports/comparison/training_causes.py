"""Why two training setups differ, from the stage at which they part and from their records."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ports import tolerances
from ports.comparison.heads import head_of
from ports.comparison.layer_causes import differ
from ports.comparison.twins import Reading
from ports.graph.core import Graph
from ports.graph.training import Optimizer, Setup, Term
from ports.report.result import Finding

Cause = tuple[str, str, str]  # its slug, the message and the fix
ASK = "`ports convert` writes a training.py that takes the source's steps."
SCALE_RATIO = 1.25  # of initial deviations, beyond which they are not one draw's luck
MIN_SAMPLE = 200


def _of_loss(ours: Term, theirs: Term, heads: tuple[str | None, str | None]) -> Iterator[Cause]:
    if theirs.takes == "logits" and heads[1] in ("softmax", "sigmoid"):
        message = (
            f"PyTorch's loss expects logits, and gets the output of a {heads[1]}, so that is "
            "applied twice."
        )
        yield "softmax_before_loss", message, "Return logits from the model."
    if ours.takes == "probabilities" and heads[0] is None and ours.kind != "kl":
        yield (
            "from_logits",
            "Keras's loss takes the model's logits for probabilities.",
            "Pass from_logits=True.",
        )
    if (
        theirs.takes == "log-probabilities"
        and heads[1] != "log_softmax"
        and theirs.kind == "cross_entropy"
    ):
        yield (
            "from_logits",
            "NLLLoss expects log-probabilities, and does not get them.",
            "Use CrossEntropyLoss on logits.",
        )
    if theirs.broadcasts:
        message = (
            "PyTorch broadcasts an output and a target of (N, 1) and (N,) to (N, N); Keras "
            "aligns them."
        )
        yield "broadcast", message, "Give the two one shape."
    if ours.class_weight and theirs.class_weight and theirs.reduction == "mean" and theirs.sparse:
        message = (
            "Keras divides a class-weighted loss by the batch size, and PyTorch by the total "
            "weight."
        )
        yield "class_weight_divisor", message, 'Use reduction="sum", and divide by the batch size.'
    elif (
        theirs.kind == ours.kind
        and (ours.reduction != theirs.reduction or ours.kind == "kl")
        and not ours.class_weight
    ):
        message = differ(
            "The reduction",
            "a mean over samples" if ours.reduction == "mean" else "a sum over samples",
            f"a {theirs.reduction} over all values",
        )
        yield (
            "loss_reduction",
            message,
            'Reduce alike. For KL divergence that is reduction="batchmean".',
        )
    scaled = ours.reduction == theirs.reduction and ours.kind != "kl"
    yield from _loss_settings(ours, theirs, "class_weight", *["weight"] * scaled)


def _loss_settings(ours: Term, theirs: Term, *more: str) -> Iterator[Cause]:
    theirs = dataclasses.replace(theirs, ignored=None if theirs.ignored == -100 else theirs.ignored)
    for name in ("kind", "smoothing", "ignored", *["delta"] * (ours.kind == theirs.kind), *more):
        pair = getattr(ours, name), getattr(theirs, name)
        if pair[0] != pair[1]:
            what = {"ignored": "ignored label"}.get(name, name.replace("_", " "))
            yield "loss", differ(f"The loss's {what}", *pair), "Use the same loss."


def unseen(
    setup: Setup, terms: list[Term | None], optimizer: Optimizer | None, hooked: bool
) -> Iterator[Finding]:
    """Settings that differ, though a few steps may not show it. A hook may do the decaying."""
    pairs = zip(setup.terms, terms, strict=False)
    found = [
        ("loss", c)
        for ours, theirs in pairs
        if ours and theirs
        for c in _loss_settings(ours, theirs)
    ]
    if optimizer and (optimizer.weight_decay or not hooked):
        found += (("update", c) for c in _of_update(setup, optimizer, False) if "decay" in c[0])
    for stage, (slug, message, fix) in found:
        yield Finding("training", slug, None, None, message, fix, stage=stage)


def _of_update(setup: Setup, theirs: Optimizer, apart: bool) -> Iterator[Cause]:
    """`apart` says that PyTorch's loss leaves out the penalties that Keras's has."""
    ours = setup.optimizer
    if ours.kind != theirs.kind:
        yield "optimizer", differ("The optimizer", ours.kind, theirs.kind), ASK
        return
    if not math.isclose(ours.rate, theirs.rate, rel_tol=1e-5) and not (
        ours.schedule or theirs.schedule
    ):
        message = (
            differ("The learning rate", ours.rate, theirs.rate)
            + " Their defaults are not the same."
        )
        yield "learning_rate", message, f"Pass lr={ours.rate}."
    for name in sorted(ours.settings.keys() & theirs.settings.keys() - {"epsilon"}):
        if not math.isclose(ours.settings[name], theirs.settings[name], rel_tol=1e-5):
            yield (
                "optimizer",
                differ(f"The optimizer's {name}", ours.settings[name], theirs.settings[name]),
                ASK,
            )
    if ours.clipping != theirs.clipping:
        message = differ(
            "The clipping", *(" ".join(map(str, o.clipping or ["none"])) for o in (ours, theirs))
        )
        yield (
            "clipping",
            f"{message} Keras's clipnorm takes each tensor by itself, and clip_grad_norm_ all at "
            "once.",
            ASK,
        )
    l2 = {2 * amounts[1] for amounts in setup.penalties.values()}
    if (
        l2
        and theirs.weight_decay
        and not (theirs.coupled and l2 == {theirs.weight_decay} and theirs.undecayed)
    ):
        message = (
            "Keras's l2(x) is a weight_decay of 2x, added to the gradient, on the regularised "
            "tensors only."
        )
        yield (
            "l2_or_weight_decay",
            message,
            "Add x * w.square().sum() to the loss, or use parameter groups.",
        )
    elif not l2 and (ours.weight_decay, False) != (
        theirs.weight_decay,
        bool(theirs.weight_decay) and theirs.coupled,
    ):
        how = "added to the gradient" if theirs.coupled else "decoupled"
        message = differ(
            "The weight decay", f"{ours.weight_decay} (decoupled)", f"{theirs.weight_decay} ({how})"
        )
        yield "weight_decay", message, "Use decoupled decay, as AdamW has, by the same amount."
    elif l2 and not theirs.weight_decay and apart:
        yield (
            "l2_or_weight_decay",
            "Keras penalises weights, and PyTorch does not.",
            "Add the penalty to the loss.",
        )


def _last_resort(setup: Setup, theirs: Optimizer) -> Iterator[Cause]:
    ours = setup.optimizer
    if ours.schedule or theirs.schedule:
        kinds = (o.schedule.kind if o.schedule else "none" for o in (ours, theirs))
        message = differ("The learning rate's schedule", *kinds)
        if ours.settings.get("momentum"):
            message += (
                " Even at equal rates the steps differ: Keras's momentum holds past steps, "
                "and PyTorch's past gradients."
            )
        yield "schedule", message, ASK
    elif setup.constraints:
        yield "constraint", "Keras constrains weights after each step.", ASK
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
        yield "optimizer_epsilon", values + placed, ASK


def explain(
    stages: dict[str, list[Any]],
    setup: Setup | None,
    terms: list[Term | None],
    optimizer: Optimizer | None,
    graph: Graph,
    reading: Reading,
    apart: bool,
) -> Iterator[Finding]:
    # One batch whose gradients agree is enough: a ReLU at zero may tip either way in the others.
    worst = {
        name: (min if name == "gradients" else max)(rows, key=lambda row: row.error)
        for name, rows in stages.items()
    }
    failed = [name for name, row in worst.items() if row.error > tolerances.OUTPUTS]
    for stage in (s for s in failed if not (s == "gradients" and "loss" in failed)):
        causes: list[Cause] = []
        pair = worst[stage].pair
        if stage == "loss" and setup:
            rows = zip(setup.terms, terms, graph.outputs, reading.graph.outputs, strict=False)
            causes = [
                c
                for ours, theirs, a, b in rows
                if ours and theirs
                for c in _of_loss(ours, theirs, (head_of(a), head_of(b)))
            ]
        elif stage == "update":
            causes = list(_of_update(setup, optimizer, apart)) if setup and optimizer else []
            if doubled := [
                p for p in reading.pairs if any(link.torch and link.torch.twice for link in p.links)
            ]:
                message = (
                    "PyTorch's two biases both train, so their sum moves twice as far as Keras's "
                    "one."
                )
                pair = doubled[0]
                causes.append(("two_biases", message, "Freeze bias_hh at zero."))
            if not causes and setup and optimizer:
                causes = list(_last_resort(setup, optimizer))
        unknown = "unknown", f"The two differ in the {stage}.", "Mend any other finding first."
        names = (pair.keras.origin.name, pair.torch.origin.name) if pair else (None, None)
        error = worst[stage].error if np.isfinite(worst[stage].error) else None
        for slug, message, fix in causes or [unknown]:
            yield Finding(
                "training",
                slug,
                names[0],
                names[1],
                message,
                fix,
                error=error,
                layer=names,
                stage=stage,
            )


def initial_scales(reading: Reading) -> Iterator[Finding]:
    """For a PyTorch model that still has its initial weights."""
    for pair in reading.pairs:
        link = pair.links[0]
        start = link.keras and link.keras.root.initializer
        if (
            start
            and link.torch
            and link.torch.array.size >= MIN_SAMPLE
            and start.kind in ("variance", "uniform")
        ):
            first, *_, last = start.arguments
            ours = (
                math.sqrt(first / last)
                if start.kind == "variance"
                else (last - first) / math.sqrt(12)
            )
            if not 1 / SCALE_RATIO < (theirs := float(link.torch.array.std())) / ours < SCALE_RATIO:
                message = differ(
                    f"The deviation of the initial {link.role}", f"{ours:.3g}", f"{theirs:.3g}"
                )
                names, fix = (
                    (pair.keras.origin.name, pair.torch.origin.name),
                    "Initialise it as Keras does: by default, nn.init.xavier_uniform_ and zero "
                    "biases.",
                )
                yield Finding(
                    "training",
                    "initial_scale",
                    names[0],
                    names[1],
                    message,
                    fix,
                    layer=names,
                    stage="start",
                )

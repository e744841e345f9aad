"""Why two training setups differ, from the stage at which they part and from their records."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from ports.comparison.arrangement import Pair
from ports.comparison.heads import head_of
from ports.comparison.layer_causes import differ
from ports.comparison.training_steps import Difference
from ports.comparison.twins import Reading
from ports.conversion.training import SPARSE_GRADIENTS
from ports.graph.core import Graph
from ports.graph.training import Optimizer, Setup, Term
from ports.ops.dense import Embedding
from ports.report.result import Finding

Cause = tuple[str, str, str]  # its slug, the message and the fix
ASK = "`ports convert` writes a training.py that takes the source's steps."
SCALE_RATIO = 1.25  # of initial deviations, beyond which they are not one draw's luck
MIN_SAMPLE = 200
DEFAULT_IGNORED = -100  # PyTorch's
STAGES = {"penalty": "loss", "sparse": "update"}  # of the parts of a step that are not one


@dataclass
class Records:
    """What is known of the two setups. Terms are in the order of Keras's outputs."""

    graph: Graph
    reading: Reading
    masked: bool  # Keras leaves masked steps out of the loss
    hooked: bool  # a hook of PyTorch's optimizer may do the decaying
    keras: Setup | None = None
    torch: Optimizer | None = None
    keras_terms: list[Term | None] = field(default_factory=list)
    torch_terms: list[Term | None] = field(default_factory=list)
    apart: bool = False  # PyTorch's loss leaves out the penalties that Keras's has
    own_methods: list[str] = field(default_factory=list)  # of the Keras model
    rates_agree: bool = True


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
    weighted_alike = ours.reduction == theirs.reduction and ours.kind != "kl"
    more = ["class_weight", "weight"] if weighted_alike else ["class_weight"]
    yield from _loss_settings(ours, theirs, *more)


def _loss_settings(ours: Term, theirs: Term, *more: str) -> Iterator[Cause]:
    names = ["kind", "smoothing", *more]
    if not (ours.ignored is None and theirs.ignored == DEFAULT_IGNORED):
        names.append("ignored")
    if ours.kind == theirs.kind:
        names.append("delta")
    for name in names:
        pair = getattr(ours, name), getattr(theirs, name)
        if pair[0] != pair[1]:
            what = {"ignored": "ignored label"}.get(name, name.replace("_", " "))
            yield "loss", differ(f"The loss's {what}", *pair), "Use the same loss."


def unseen(records: Records) -> Iterator[Finding]:
    """Settings that differ, though a few steps may not show it."""
    found: list[tuple[str, Cause]] = []
    for ours, theirs in zip(records.keras_terms, records.torch_terms, strict=False):
        if ours and theirs and not records.own_methods:
            found += (("loss", cause) for cause in _loss_settings(ours, theirs))
    setup, optimizer = records.keras, records.torch
    if setup and optimizer and (optimizer.weight_decay or not records.hooked):
        found += (
            ("update", cause) for cause in _of_decay(setup.optimizer, optimizer, records.apart)
        )
    for stage, (slug, message, fix) in found:
        yield Finding("training", slug, None, None, message, fix, stage=stage)


def _of_decay(ours: Optimizer, theirs: Optimizer, apart: bool) -> Iterator[Cause]:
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
        yield "weight_decay", message, "Use decoupled decay, as AdamW has, by the same amount."


def _of_penalties(records: Records) -> Cause:
    if not records.apart:
        message = "The two losses penalise the weights otherwise."
        return "l2_or_weight_decay", message, "Penalise the same tensors, by the same amounts."
    if records.torch and records.torch.weight_decay:
        message = (
            "Keras's l2(x) is a weight_decay of 2x, added to the gradient, on the regularised "
            "tensors only."
        )
        fix = "Add x * w.square().sum() to the loss, or use parameter groups."
        return "l2_or_weight_decay", message, fix
    message = "Keras penalises weights, and PyTorch does not."
    return "l2_or_weight_decay", message, "Add the penalty to the loss."


def _of_update(setup: Setup, theirs: Optimizer, apart: bool) -> Iterator[Cause]:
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
    yield from _of_decay(ours, theirs, apart)


def _last_resort(setup: Setup, theirs: Optimizer, rates_agree: bool) -> Iterator[Cause]:
    ours = setup.optimizer
    if (ours.schedule or theirs.schedule) and (ours.settings.get("momentum") or not rates_agree):
        kinds = (o.schedule.kind if o.schedule else "none" for o in (ours, theirs))
        message = differ("The learning rate's schedule", *kinds)
        if ours.settings.get("momentum"):
            message += (
                " Even at equal rates the steps differ: Keras's momentum holds past steps, "
                "and PyTorch's past gradients."
            )
        yield "schedule", message, ASK
    elif ours.weight_decay and len(ours.undecayed) != len(theirs.undecayed):
        message = differ(
            "The number of weights that do not decay", len(ours.undecayed), len(theirs.undecayed)
        )
        yield "weight_decay", message, "Spare the same weights in both."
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


def explain(differences: dict[str, Difference], records: Records) -> Iterator[Finding]:
    for part in ("penalty", "loss", "gradients", "update", "sparse", "statistics"):
        follows = {"gradients": "loss", "sparse": "update"}.get(part)
        if part not in differences or follows in differences:
            continue
        difference, stage = differences[part], STAGES.get(part, part)
        causes, pair = _causes(part, records), difference.pair
        doubled = [p for p in records.reading.pairs if _has_two_biases(p)]
        if part == "update" and doubled:
            message = (
                "PyTorch's two biases both train, so their sum moves twice as far as Keras's one."
            )
            causes, pair = [*causes, ("two_biases", message, "Freeze bias_hh at zero.")], doubled[0]
        if not causes and "penalty" in differences:
            continue
        names = (pair.keras.origin.name, pair.torch.origin.name) if pair else (None, None)
        error = difference.error if math.isfinite(difference.error) else None
        for slug, message, fix in causes or [_likeliest(stage, difference, records)]:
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


def _has_two_biases(pair: Pair) -> bool:
    return any(link.torch and link.torch.twice for link in pair.links)


def _causes(part: str, records: Records) -> list[Cause]:
    """Those that the records show."""
    if part == "penalty":
        return [_of_penalties(records)]
    if part == "sparse":
        return [("sparse_gradients", *SPARSE_GRADIENTS)]
    if part == "update" and records.keras and records.torch:
        return list(_of_update(records.keras, records.torch, records.apart))
    if part != "loss":
        return []
    outputs = records.graph.outputs, records.reading.graph.outputs
    rows = zip(records.keras_terms, records.torch_terms, *outputs, strict=False)
    return [
        cause
        for ours, theirs, a, b in rows
        if ours and theirs
        for cause in _of_loss(ours, theirs, (head_of(a), head_of(b)))
    ]


def _likeliest(stage: str, difference: Difference, records: Records) -> Cause:
    """Where no settings differ."""
    message = f"The two differ in the {stage}"
    message += f", with {difference.about}." if difference.about else "."
    if names := " and ".join(records.own_methods):
        fix = "Do the same in PyTorch's loss or loop."
        return "own_step", f"{message} The Keras model has its own {names}.", fix
    if stage == "loss" and records.masked:
        fix = "Leave the same steps out of PyTorch's loss."
        return "loss", f"{message} Keras leaves masked steps out of its loss.", fix
    embeds = difference.pair and isinstance(difference.pair.torch.op, Embedding)
    has_padding_row = any(note.cause == "padding_row" for note in records.reading.graph.notes)
    if stage == "gradients" and embeds and has_padding_row:
        message = "PyTorch never updates the row of its padding_idx, and Keras does."
        return "padding_row", message, "Leave out padding_idx, or mask those steps in both."
    unknown = "unknown", message, "Mend any other finding first."
    if stage == "update" and records.keras and records.torch:
        return next(_last_resort(records.keras, records.torch, records.rates_agree), unknown)
    return unknown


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

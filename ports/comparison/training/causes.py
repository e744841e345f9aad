"""Why two training setups differ, from the stage at which they part and from their records."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ports.comparison.models.arrangement import Pair
from ports.comparison.models.heads import head_of
from ports.comparison.models.layer_causes import differ
from ports.comparison.models.twins import Reading
from ports.comparison.training.optimizer_causes import (
    ASK,
    MOMENTUM,
    Explanation,
    last_resort,
    of_decay,
    of_update,
)
from ports.comparison.training.steps import Difference
from ports.conversion.training import SPARSE_GRADIENTS
from ports.graph.core import Graph
from ports.graph.training import Optimizer, Setup, Term
from ports.ops.dense import Embedding
from ports.report.causes import Cause, Scope, Stage
from ports.report.result import Finding

SCALE_RATIO = 1.25  # of initial deviations, beyond which they are not one draw's luck
MIN_SAMPLE = 200
# A difference in one of these parts of a step says nothing new after one in those.
FOLLOWS_FROM = {
    "gradients": ["loss"],
    "weights": ["update"],
    "sparse": ["update", "weights"],
    "scheduled": ["update", "weights", "penalty"],
    "later": ["update", "weights", "penalty", "scheduled"],
}
UPDATES = ("update", "weights", "sparse", "scheduled", "later")
DEFAULT_IGNORED = -100  # PyTorch's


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
    is_stock_loss: bool = False  # PyTorch's is no more than its terms

    def treat_classes_alike(self) -> bool:
        """Whether both losses are known to."""
        is_known = self.keras_terms and self.torch_terms and self.is_stock_loss
        terms = *self.keras_terms, *self.torch_terms
        return bool(is_known) and not any(term and term.class_weight for term in terms)


def _of_loss(
    ours: Term, theirs: Term, heads: tuple[str | None, str | None]
) -> Iterator[Explanation]:
    if theirs.takes == "logits" and heads[1] in ("softmax", "sigmoid"):
        message = (
            f"PyTorch's loss expects logits, and gets the output of a {heads[1]}, so that is "
            "applied twice."
        )
        yield Cause.SOFTMAX_BEFORE_LOSS, message, "Return logits from the model."
    if ours.takes == "probabilities" and heads[0] is None and ours.kind != "kl":
        yield (
            Cause.FROM_LOGITS,
            "Keras's loss takes the model's logits for probabilities.",
            "Pass from_logits=True.",
        )
    if (
        theirs.takes == "log-probabilities"
        and heads[1] != "log_softmax"
        and theirs.kind == "cross_entropy"
    ):
        yield (
            Cause.FROM_LOGITS,
            "NLLLoss expects log-probabilities, and does not get them.",
            "Use CrossEntropyLoss on logits.",
        )
    if theirs.broadcasts:
        message = (
            "PyTorch broadcasts an output and a target of (N, 1) and (N,) to (N, N); Keras "
            "aligns them."
        )
        yield Cause.BROADCAST, message, "Give the two one shape."
    if ours.class_weight and theirs.class_weight and theirs.reduction == "mean" and theirs.sparse:
        message = (
            "Keras divides a class-weighted loss by the batch size, and PyTorch by the total "
            "weight."
        )
        yield (
            Cause.CLASS_WEIGHT_DIVISOR,
            message,
            'Use reduction="sum", and divide by the batch size.',
        )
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
            Cause.LOSS_REDUCTION,
            message,
            'Reduce alike. For KL divergence that is reduction="batchmean".',
        )
    weighted_alike = ours.reduction == theirs.reduction and ours.kind != "kl"
    more = ["weight"] if weighted_alike else []
    named = list(_of_class_weights(ours, theirs))
    yield from named
    yield from _loss_settings(ours, theirs, *more, *([] if named else ["class_weight"]))


def _of_class_weights(ours: Term, theirs: Term) -> Iterator[Explanation]:
    """The class whose weights differ most, beyond a factor that all classes share."""
    given = ours.class_weight or theirs.class_weight
    if not given or {ours.kind, theirs.kind} != {"cross_entropy"}:
        return
    keras, torch = (np.array(term.class_weight or [1.0] * len(given)) for term in (ours, theirs))
    if len(keras) != len(torch):
        return
    counted = np.array([label not in (ours.ignored, theirs.ignored) for label in range(len(given))])
    scaled = keras * torch[counted].sum(), torch * keras[counted].sum()
    gaps = np.abs(scaled[0] - scaled[1]) * (counted & ~np.isclose(*scaled, rtol=1e-5, atol=0))
    if gaps.any():
        label = int(gaps.argmax())
        message = differ(f"The weight of class {label}", f"{keras[label]:g}", f"{torch[label]:g}")
        yield Cause.LOSS, message, "Weigh the classes alike."


def _loss_settings(ours: Term, theirs: Term, *more: str) -> Iterator[Explanation]:
    names = ["kind", "smoothing", *more]
    if not (ours.ignored is None and theirs.ignored == DEFAULT_IGNORED):
        names.append("ignored")
    if ours.kind == theirs.kind:
        names.append("delta")
    for name in names:
        pair = getattr(ours, name), getattr(theirs, name)
        if pair[0] != pair[1]:
            what = {"ignored": "ignored label"}.get(name, name.replace("_", " "))
            yield Cause.LOSS, differ(f"The loss's {what}", *pair), "Use the same loss."


def unseen(records: Records) -> Iterator[Finding]:
    """Settings that differ, though a few steps may not show it."""
    found: list[tuple[Stage, Explanation]] = []
    for ours, theirs in zip(records.keras_terms, records.torch_terms, strict=False):
        if ours and theirs and not records.own_methods:
            found += ((Stage.LOSS, cause) for cause in _loss_settings(ours, theirs))
            if records.is_stock_loss:
                found += ((Stage.LOSS, cause) for cause in _of_class_weights(ours, theirs))
    setup, optimizer = records.keras, records.torch
    if setup and optimizer and (optimizer.weight_decay or not records.hooked):
        found += (
            (Stage.UPDATE, cause) for cause in of_decay(setup.optimizer, optimizer, records.apart)
        )
    for stage, (slug, message, fix) in found:
        yield Finding(Scope.TRAINING, slug, None, None, message, fix, stage=stage)


def _of_penalties(records: Records) -> Explanation:
    if not records.apart:
        message = "The two losses penalise the weights otherwise."
        return Cause.L2_OR_WEIGHT_DECAY, message, "Penalise the same tensors, by the same amounts."
    if records.torch and records.torch.weight_decay:
        message = (
            "Keras's l2(x) is a weight_decay of 2x, added to the gradient, on the regularised "
            "tensors only."
        )
        fix = "Add x * w.square().sum() to the loss, or use parameter groups."
        return Cause.L2_OR_WEIGHT_DECAY, message, fix
    message = "Keras penalises weights, and PyTorch does not."
    return Cause.L2_OR_WEIGHT_DECAY, message, "Add the penalty to the loss."


def explain(differences: dict[str, Difference], records: Records) -> Iterator[Finding]:
    stages = dict.fromkeys(UPDATES, "update")
    stages["penalty"] = "update" if records.apart else "loss"
    for part in ("penalty", "loss", "gradients", *UPDATES, "statistics"):
        if part not in differences or differences.keys() & FOLLOWS_FROM.get(part, ()):
            continue
        difference, stage = differences[part], stages.get(part, part)
        causes, pair = _causes(part, records), difference.pair
        if part in ("scheduled", "later"):
            causes = causes or [_of_later_update(part, difference, records)]
        doubled = [p for p in records.reading.pairs if _has_two_biases(p)]
        if part in ("update", "weights") and doubled:
            message = (
                "PyTorch's two biases both train, so their sum moves twice as far as Keras's one."
            )
            causes, pair = (
                [*causes, (Cause.TWO_BIASES, message, "Freeze bias_hh at zero.")],
                doubled[0],
            )
        if not causes and "penalty" in differences:
            continue
        names = (pair.keras.origin.name, pair.torch.origin.name) if pair else (None, None)
        error = difference.error if math.isfinite(difference.error) else None
        for slug, message, fix in causes or [_likeliest(stage, difference, records)]:
            yield Finding(
                Scope.TRAINING,
                slug,
                names[0],
                names[1],
                message,
                fix,
                error=error,
                layer=names,
                stage=Stage(stage),
            )


def _of_later_update(part: str, difference: Difference, records: Records) -> Explanation:
    message = f"The first updates agree, and the one with {difference.about} does not."
    if part == "later":
        return Cause.OPTIMIZER, message, "Do in both optimizers what one does only in some steps."
    message += " The rates are equal there, but a scheduler may also change the momentum or decay."
    has_momentum = records.keras and records.keras.optimizer.settings.get("momentum")
    return Cause.SCHEDULE, f"{message} {MOMENTUM}" if has_momentum else message, ASK


def _has_two_biases(pair: Pair) -> bool:
    return any(link.torch and link.torch.twice for link in pair.links)


def _causes(part: str, records: Records) -> list[Explanation]:
    """Those that the records show."""
    if part == "penalty":
        return [_of_penalties(records)]
    if part == "sparse":
        return [(Cause.SPARSE_GRADIENTS, *SPARSE_GRADIENTS)]
    if part in UPDATES and records.keras and records.torch:
        return list(of_update(records.keras, records.torch, records.apart))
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


def _likeliest(stage: str, difference: Difference, records: Records) -> Explanation:
    """Where no settings differ."""
    message = f"The two differ in the {stage}"
    message += f", with {difference.about}." if difference.about else "."
    if names := " and ".join(records.own_methods):
        fix = "Do the same in PyTorch's loss or loop."
        return Cause.OWN_STEP, f"{message} The Keras model has its own {names}.", fix
    if stage == "loss" and records.masked:
        fix = "Leave the same steps out of PyTorch's loss."
        return Cause.LOSS, f"{message} Keras leaves masked steps out of its loss.", fix
    embeds = difference.pair and isinstance(difference.pair.torch.op, Embedding)
    has_padding_row = any(note.cause == Cause.PADDING_ROW for note in records.reading.graph.notes)
    if stage == "gradients" and embeds and has_padding_row:
        message = "PyTorch never updates the row of its padding_idx, and Keras does."
        return Cause.PADDING_ROW, message, "Leave out padding_idx, or mask those steps in both."
    unknown = Cause.UNKNOWN, message, "Mend any other finding first."
    if stage == "update" and records.keras and records.torch:
        return next(last_resort(records.keras, records.torch, records.rates_agree), unknown)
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
                    Scope.TRAINING,
                    Cause.INITIAL_SCALE,
                    names[0],
                    names[1],
                    message,
                    fix,
                    layer=names,
                    stage=Stage.START,
                )

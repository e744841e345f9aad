"""Why two losses on one output differ, as far as their settings show."""

from collections.abc import Iterator

import numpy as np

from ports.comparison.models.sides import Sides, differ
from ports.comparison.training.explanation import Explanation
from ports.graph.training import LossKind, Reduction, Scores, Term
from ports.report.causes import Cause

DEFAULT_IGNORED_LABEL = -100  # PyTorch's


def of_loss(keras: Term, torch: Term, heads: Sides[str | None]) -> Iterator[Explanation]:
    """For two losses that were measured to differ."""
    yield from _of_heads(keras, torch, heads)
    if torch.broadcasts:
        message = (
            "PyTorch broadcasts an output and a target of (N, 1) and (N,) to (N, N); Keras "
            "aligns them."
        )
        yield Explanation(Cause.BROADCAST, message, "Give the two one shape.")
    yield from _of_reduction(keras, torch)
    class_weights = list(of_class_weights(keras, torch))
    yield from class_weights
    yield from of_settings(
        keras,
        torch,
        # A weight may make up for another reduction.
        with_weight=keras.reduction == torch.reduction and keras.kind is not LossKind.KL,
        with_class_weight=not class_weights,
    )


def _of_heads(keras: Term, torch: Term, heads: Sides[str | None]) -> Iterator[Explanation]:
    """Whether each loss gets what it expects from its model."""
    if torch.takes is Scores.LOGITS and heads.torch in ("softmax", "sigmoid"):
        message = (
            f"PyTorch's loss expects logits, and gets the output of a {heads.torch}, so that is "
            "applied twice."
        )
        yield Explanation(Cause.SOFTMAX_BEFORE_LOSS, message, "Return logits from the model.")
    if (
        keras.takes is Scores.PROBABILITIES
        and heads.keras is None
        and keras.kind is not LossKind.KL
    ):
        message = "Keras's loss takes the model's logits for probabilities."
        yield Explanation(Cause.FROM_LOGITS, message, "Pass from_logits=True.")
    is_nll_loss = torch.takes is Scores.LOG_PROBABILITIES and torch.kind is LossKind.CROSS_ENTROPY
    if is_nll_loss and heads.torch != "log_softmax":
        message = "NLLLoss expects log-probabilities, and does not get them."
        yield Explanation(Cause.FROM_LOGITS, message, "Use CrossEntropyLoss on logits.")


def _of_reduction(keras: Term, torch: Term) -> Iterator[Explanation]:
    if keras.class_weight:
        if torch.class_weight and torch.reduction is Reduction.MEAN and torch.sparse:
            message = (
                "Keras divides a class-weighted loss by the batch size, and PyTorch by the total "
                "weight."
            )
            fix = 'Use reduction="sum", and divide by the batch size.'
            yield Explanation(Cause.CLASS_WEIGHT_DIVISOR, message, fix)
    elif keras.kind == torch.kind and (
        keras.reduction != torch.reduction or keras.kind is LossKind.KL
    ):
        in_keras = (
            "a mean over samples" if keras.reduction is Reduction.MEAN else "a sum over samples"
        )
        message = differ("The reduction", in_keras, f"a {torch.reduction} over all values")
        fix = 'Reduce alike. For KL divergence that is reduction="batchmean".'
        yield Explanation(Cause.LOSS_REDUCTION, message, fix)


def of_class_weights(keras: Term, torch: Term) -> Iterator[Explanation]:
    """The class whose weights differ most, beyond a factor that all classes share."""
    classes = len(keras.class_weight or torch.class_weight or ())
    if not classes or {keras.kind, torch.kind} != {LossKind.CROSS_ENTROPY}:
        return
    in_keras = np.array(keras.class_weight or np.ones(classes))
    in_torch = np.array(torch.class_weight or np.ones(classes))
    if len(in_keras) != len(in_torch):
        return
    counted = np.array([label not in (keras.ignored, torch.ignored) for label in range(classes)])
    # Each is scaled by the other's total, which cancels a shared factor.
    scaled_keras = in_keras * in_torch[counted].sum()
    scaled_torch = in_torch * in_keras[counted].sum()
    differs = counted & ~np.isclose(scaled_keras, scaled_torch, rtol=1e-5, atol=0)
    if differs.any():
        label = int(np.where(differs, np.abs(scaled_keras - scaled_torch), 0).argmax())
        what = f"The weight of class {label}"
        message = differ(what, f"{in_keras[label]:g}", f"{in_torch[label]:g}")
        yield Explanation(Cause.LOSS, message, "Weigh the classes alike.")


def of_settings(
    keras: Term, torch: Term, *, with_weight: bool = False, with_class_weight: bool = False
) -> Iterator[Explanation]:
    settings: dict[str, Sides[object]] = {
        "kind": Sides(keras.kind, torch.kind),
        "smoothing": Sides(keras.smoothing, torch.smoothing),
    }
    if with_weight:
        settings["weight"] = Sides(keras.weight, torch.weight)
    if with_class_weight:
        settings["class weight"] = Sides(keras.class_weight, torch.class_weight)
    if not (keras.ignored is None and torch.ignored == DEFAULT_IGNORED_LABEL):
        settings["ignored label"] = Sides(keras.ignored, torch.ignored)
    if keras.kind == torch.kind:
        settings["delta"] = Sides(keras.delta, torch.delta)
    for name, values in settings.items():
        if values.keras != values.torch:
            message = differ(f"The loss's {name}", values.keras, values.torch)
            yield Explanation(Cause.LOSS, message, "Use the same loss.")

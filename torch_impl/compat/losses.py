"""Keras's losses and class weights, where PyTorch's give other values or gradients."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


def categorical_crossentropy(
    logits: torch.Tensor, targets: torch.Tensor, label_smoothing: float = 0.0
) -> torch.Tensor:
    """For each position. TensorFlow's gradient is softmax - targets, whatever those sum to."""
    targets = targets * (1 - label_smoothing) + label_smoothing / logits.shape[1]
    normaliser = logits.logsumexp(1)
    correction = (1 - targets.sum(1)) * (normaliser - normaliser.detach())  # its value is zero
    return F.cross_entropy(logits, targets, reduction="none") + correction


def clipped_crossentropy(
    probabilities: torch.Tensor, targets: torch.Tensor, label_smoothing: float = 0.0
) -> torch.Tensor:
    """For each position, as Keras computes it where it does not find the logits."""
    targets = targets * (1 - label_smoothing) + label_smoothing / probabilities.shape[1]
    shares = probabilities / probabilities.sum(1, keepdim=True)
    return -(targets * shares.clamp(1e-7, 1 - 1e-7).log()).sum(1)


def clipped_binary_crossentropy(
    probabilities: torch.Tensor, targets: torch.Tensor, offset: float = 0.0
) -> torch.Tensor:
    """For each value, as Keras computes it where it does not find the logits."""
    p = probabilities.clamp(1e-7, 1 - 1e-7)
    rest = (1 + offset) - p  # in the order that TensorFlow's graph takes, which shows near 1
    return -(targets * (p + offset).log() + (1 - targets) * rest.log())


def sample_weights(targets: torch.Tensor, class_weight: tuple[float, ...]) -> torch.Tensor:
    """As `fit` makes them from `class_weight`. A label that is no class weighs one."""
    if targets.dim() > 1:
        targets = targets.argmax(-1) if targets.shape[-1] > 1 else targets.squeeze(-1)
    labels, classes = targets.round().long(), len(class_weight)
    weights = torch.tensor([*class_weight, 1.0], device=targets.device)
    return weights[labels.where((labels >= 0) & (labels < classes), classes)]


def weighted(losses: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    """Times the weight of each sample, or of each position in it."""
    if weights is None:
        return losses
    if weights.dim() > losses.dim():
        weights = weights.squeeze(-1)
    return losses * weights[(..., *[None] * (losses.dim() - weights.dim()))]


def weights_of_output(sample_weight: Any, key: Any) -> torch.Tensor | None:
    """One tensor holds for every output."""
    return sample_weight[key] if isinstance(sample_weight, dict | list | tuple) else sample_weight


def masked_mean(losses: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Over the positions that the mask keeps."""
    return weighted(losses, mask).mean() * mask.numel() / mask.sum().clamp(min=1)


def mean_with_sample_weight(
    losses: torch.Tensor, weights: torch.Tensor | None, mask: torch.Tensor | None = None
) -> torch.Tensor:
    """Divided by the sum of the weights, and not by their number."""
    if mask is not None:
        weights = weighted(mask.float(), weights)
    if weights is None:
        return losses.mean()
    total = weights.sum()
    return weighted(losses, weights).sum() * (total != 0) / total.where(total != 0, 1)


class AddLoss(nn.Module):
    """Keras's `add_loss`. What it is given counts inside `AddedLosses`, of training.py."""

    def __init__(self) -> None:
        super().__init__()
        self.added_losses: list[torch.Tensor] | None = None

    def forward(self, loss: torch.Tensor) -> None:
        if self.added_losses is not None:
            self.added_losses.append(loss.sum())


class AddedLosses:
    """Gives a list of the terms that the model's layers add to the loss inside the block."""

    def __init__(self, model: nn.Module) -> None:
        self.adders = [vars(part) for part in model.modules() if "added_losses" in vars(part)]

    def __enter__(self) -> list[torch.Tensor]:
        found: list[torch.Tensor] = []
        for adder in self.adders:
            adder["added_losses"] = found
        return found

    def __exit__(self, *error: object) -> None:
        for adder in self.adders:
            adder["added_losses"] = None


def with_added_losses(model: nn.Module, forward: Any, *inputs: Any) -> tuple[Any, Any]:
    """What `forward` gives, and the sum of the terms that the model's layers add meanwhile."""
    with AddedLosses(model) as added:
        return forward(*inputs), sum(added)


def parameters_of(*optimizers: torch.optim.Optimizer) -> list[torch.Tensor]:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return [p for group in groups for p in group["params"] if p.requires_grad]


def fitted(targets: torch.Tensor, *sizes: int | None, strict: bool = False) -> torch.Tensor:
    """For a loss that was ported for samples of these sizes. An axis of one may come or go."""
    shape = list(targets.shape)
    if not strict and targets.ndim == len(sizes) + 2:
        targets = targets.squeeze(-1 if shape[-1] == 1 else 1)
    elif not strict and targets.ndim == len(sizes) and 1 in sizes:
        targets = targets.unsqueeze(1 + sizes.index(1))
    pairs = zip(sizes, targets.shape[1:], strict=False)
    if targets.ndim != len(sizes) + 1 or any(a and (a == 1) != (b == 1) for a, b in pairs):
        raise ValueError(
            f"The loss was ported for targets of {['N', *sizes]}, and got {shape}. For those, "
            "convert again with an example of them as `targets=`."
        )
    return targets


def as_labels(targets: torch.Tensor) -> torch.Tensor:
    """Whole numbers become integers, and fractions stay."""
    has_fractions = targets.is_floating_point() and bool(targets.frac().any())
    return targets.float() if has_fractions else targets.long()

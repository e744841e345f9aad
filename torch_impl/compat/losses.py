"""Keras's losses and class weights, where PyTorch's give other values or gradients."""

import torch
import torch.nn.functional as F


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


def sample_weights(targets: torch.Tensor, class_weight: list[float]) -> torch.Tensor:
    """As `fit` makes them from `class_weight`. A label that is no class weighs one."""
    if targets.dim() > 1:
        targets = targets.argmax(-1) if targets.shape[-1] > 1 else targets.squeeze(-1)
    labels, classes = targets.round().long(), len(class_weight)
    weights = torch.tensor([*class_weight, 1.0], device=targets.device)
    return weights[labels.where((labels >= 0) & (labels < classes), classes)]

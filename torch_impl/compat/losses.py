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


def sample_weights(targets: torch.Tensor, class_weight: list[float]) -> torch.Tensor:
    """As `fit` makes them from `class_weight`. A label that is no class weighs one."""
    if targets.dim() > 1:
        targets = targets.argmax(-1) if targets.shape[-1] > 1 else targets.squeeze(-1)
    labels, classes = targets.round().long(), len(class_weight)
    weights = torch.tensor([*class_weight, 1.0], device=targets.device)
    return weights[labels.where((labels >= 0) & (labels < classes), classes)]

"""Keras's fixed statistics. In PyTorch, a batch norm that is frozen still uses the batch's."""

import torch
import torch.nn.functional as F
from torch import nn


class FrozenStatistics(nn.modules.batchnorm._BatchNorm):
    """Uses its stored statistics, and leaves them alone, under `.train()` too."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mean, variance = self.running_mean, self.running_var
        return F.batch_norm(x, mean, variance, self.weight, self.bias, eps=self.eps)


class FrozenBatchNorm1d(FrozenStatistics, nn.BatchNorm1d):
    pass


class FrozenBatchNorm2d(FrozenStatistics, nn.BatchNorm2d):
    pass


class FrozenBatchNorm3d(FrozenStatistics, nn.BatchNorm3d):
    pass


class Normalization(nn.Module):
    """Standardises by the statistics of the training data, which are saved with the weights."""

    mean: torch.Tensor
    variance: torch.Tensor

    def __init__(self, shape: int | tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("variance", torch.ones(shape))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (x - self.mean) / self.variance.sqrt().clamp(min=1e-7)

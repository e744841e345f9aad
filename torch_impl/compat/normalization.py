"""Keras's frozen batch normalisation. In PyTorch, `requires_grad=False` still uses the batch."""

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

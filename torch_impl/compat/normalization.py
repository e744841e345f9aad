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


class SpectralNormalization(nn.Module):
    """Keras's: each call in training overwrites the layer's weight with a normalised one.

    No gradient goes through the norm, as it does in `torch.nn.utils.spectral_norm`.
    """

    vector_u: torch.Tensor

    def __init__(self, layer: nn.Module, power_iterations: int = 1, eps: float = 1e-7) -> None:
        super().__init__()
        self.layer, self.power_iterations, self.eps = layer, power_iterations, eps
        self.register_buffer("vector_u", torch.empty(1, len(layer.get_parameter("weight"))))
        nn.init.trunc_normal_(self.vector_u, std=0.02, a=-0.04, b=0.04)

    @torch.no_grad()
    def normalize(self, weight: torch.Tensor) -> None:
        matrix, u = weight.flatten(1), self.vector_u
        for _ in range(self.power_iterations):
            v = F.normalize(u @ matrix, eps=self.eps)
            u = F.normalize(v @ matrix.T, eps=self.eps)
        sigma, is_set = (u @ matrix @ v.T).squeeze(), matrix.any()
        self.vector_u.copy_(torch.where(is_set, u, self.vector_u))
        weight /= torch.where(is_set, sigma, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return self.layer(x)
        weight = self.layer.get_parameter("weight")
        self.normalize(weight)
        # A copy, since another call may overwrite the weight before this one's backward pass.
        return torch.func.functional_call(self.layer, {"weight": weight.clone()}, x)

"""Keras's random image layers. Each draws anew for every image, and acts only in training."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


def draw(x: torch.Tensor, bounds: tuple[float, float]) -> torch.Tensor:
    """A uniform number for each image."""
    return x.new_empty(x.shape[0]).uniform_(*bounds)


class RandomFlip(nn.Module):
    """One coin decides both directions."""

    def __init__(self, horizontal: bool, vertical: bool) -> None:
        super().__init__()
        self.dims = [2] * vertical + [3] * horizontal

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return x
        return torch.where(draw(x, (0, 1)).view(-1, 1, 1, 1) < 0.5, x.flip(self.dims), x)


class RandomWarp(nn.Module):
    """Resamples each image through the affine map that a subclass draws."""

    def __init__(
        self, mode: str = "bilinear", padding_mode: str = "reflection", fill: float = 0.0
    ) -> None:
        super().__init__()
        self.mode, self.padding_mode, self.fill = mode, padding_mode, fill

    def randomize(self, theta: torch.Tensor, x: torch.Tensor) -> None:
        """Change `theta`, which maps output to input coordinates, from the identity."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return x
        theta = torch.eye(2, 3, dtype=x.dtype, device=x.device).repeat(x.shape[0], 1, 1)
        self.randomize(theta, x)
        grid = F.affine_grid(theta, list(x.shape), align_corners=False)
        return F.grid_sample(x - self.fill, grid, self.mode, self.padding_mode, False) + self.fill


class RandomRotation(RandomWarp):
    def __init__(self, turns: tuple[float, float], **sampling: Any) -> None:
        super().__init__(**sampling)
        self.turns = turns

    def randomize(self, theta: torch.Tensor, x: torch.Tensor) -> None:
        angle, aspect = 2 * math.pi * draw(x, self.turns), x.shape[2] / x.shape[3]
        theta[:, 0, 0] = theta[:, 1, 1] = angle.cos()
        theta[:, 0, 1], theta[:, 1, 0] = -angle.sin() * aspect, angle.sin() / aspect


class RandomZoom(RandomWarp):
    """A positive amount zooms out. Without `width`, the aspect ratio is kept."""

    def __init__(
        self,
        height: tuple[float, float],
        width: tuple[float, float] | None = None,
        **sampling: Any,
    ) -> None:
        super().__init__(**sampling)
        self.height, self.width = height, width

    def randomize(self, theta: torch.Tensor, x: torch.Tensor) -> None:
        theta[:, 1, 1] += draw(x, self.height)
        theta[:, 0, 0] = 1 + draw(x, self.width) if self.width else theta[:, 1, 1]


class RandomTranslation(RandomWarp):
    """Amounts are shares of the image; positive ones move it down and right."""

    def __init__(
        self, height: tuple[float, float], width: tuple[float, float], **sampling: Any
    ) -> None:
        super().__init__(**sampling)
        self.height, self.width = height, width

    def randomize(self, theta: torch.Tensor, x: torch.Tensor) -> None:
        theta[:, 0, 2], theta[:, 1, 2] = -2 * draw(x, self.width), -2 * draw(x, self.height)


class RandomContrast(nn.Module):
    """Keras 3 draws a factor for each image, and Keras 2 one for the batch."""

    def __init__(
        self,
        factor: tuple[float, float],
        value_range: tuple[float, float] = (0.0, 255.0),
        per_image: bool = True,
    ) -> None:
        super().__init__()
        self.factor, self.value_range, self.per_image = factor, value_range, per_image

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return x
        factor = draw(x if self.per_image else x[:1], self.factor).view(-1, 1, 1, 1)
        mean = x.mean((2, 3), keepdim=True)
        return ((x - mean) * factor + mean).clamp(*self.value_range)


class RandomBrightness(nn.Module):
    def __init__(
        self, factor: tuple[float, float], value_range: tuple[float, float] = (0.0, 255.0)
    ) -> None:
        super().__init__()
        self.factor, self.value_range = factor, value_range

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return x
        low, high = self.value_range
        shift = (high - low) * draw(x, self.factor).view(-1, 1, 1, 1)
        return (x + shift).clamp(low, high)

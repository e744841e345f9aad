"""Keras's random image layers that cover or mix images, or chain other such layers."""

from typing import Any

import torch

from torch_impl.compat.random_colors import (
    Equalization,
    FullContrast,
    RandomBrightness,
    RandomColorDegeneration,
    RandomContrast,
    RandomPosterization,
    RandomSharpness,
    Solarization,
)
from torch_impl.compat.random_images import (
    RandomRotation,
    RandomShear,
    RandomTransform,
    RandomTranslation,
    draw,
    draw_choice,
)


def draw_stretch(x: torch.Tensor, share: torch.Tensor, length: int) -> torch.Tensor:
    """For each image, a mask that covers its share of an axis, at a random place."""
    covered = share * length
    start = draw(x, (0, 1)) * (length - covered)
    places = torch.arange(length, device=x.device)
    return (places >= start[:, None]) & (places < (start + covered)[:, None])


def draw_box(x: torch.Tensor, width: torch.Tensor, height: torch.Tensor) -> torch.Tensor:
    """For each image, the mask of a box whose sides are these shares of its own."""
    columns, rows = draw_stretch(x, width, x.shape[3]), draw_stretch(x, height, x.shape[2])
    return rows[:, None, :, None] & columns[:, None, None, :]


def draw_share(alpha: torch.Tensor | float, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.distributions.Beta(alpha, alpha).sample(shape)


class RandomErasing(RandomTransform):
    """Without `fill`, the box gets normal noise as wide as the highest value."""

    def __init__(
        self,
        probability: tuple[float, float],
        scale: tuple[float, float],
        fill: float | tuple[float, ...] | None = None,
        value_range: tuple[float, float] = (0.0, 255.0),
    ) -> None:
        super().__init__()
        self.probability, self.scale = probability, scale
        self.fill, self.value_range = fill, value_range

    def make_params(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        width, height = x.new_empty(len(x), 2).uniform_(*self.scale).sqrt().unbind(1)
        erased = draw_box(x, width, height) & draw_choice(x, self.probability)
        if self.fill is None:
            return erased, torch.randn_like(x) * self.value_range[1]
        return erased, x.new_tensor(self.fill).view(-1, 1, 1)

    def transform(self, x: torch.Tensor, params: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        erased, fill = params
        return torch.where(erased, fill.clamp(*self.value_range), x)


class MixUp(RandomTransform):
    """Blends each image with another of its batch. It is given no labels to blend."""

    def __init__(self, alpha: float) -> None:
        super().__init__()
        self.alpha = alpha

    def make_params(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.randperm(len(x)), draw_share(self.alpha, (len(x), 1, 1, 1)).to(x)

    def transform(self, x: torch.Tensor, params: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        partners, share = params
        return share * x + (1 - share) * x[partners]


class CutMix(RandomTransform):
    """Pastes a box from another image of the batch. It is given no labels to blend."""

    def __init__(self, alpha: tuple[float, float]) -> None:
        super().__init__()
        self.alpha = alpha

    def make_params(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        alpha = draw(x[:1], self.alpha)[0] + 1e-6
        side = (1 - draw_share(alpha, (len(x),))).sqrt()
        return draw_box(x, side, side), torch.randperm(len(x))

    def transform(self, x: torch.Tensor, params: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        box, partners = params
        return torch.where(box, x[partners], x)


class Mosaic(RandomTransform):
    """Sets each image in a square with three others, and cuts a window around the middle."""

    def __init__(self, offset: tuple[float, float]) -> None:
        super().__init__()
        self.offset = offset

    def make_params(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        partners = torch.randint(len(x), (len(x), 3))
        left = (draw(x, self.offset) * x.shape[3]).round().long()
        top = (draw(x, self.offset) * x.shape[2]).round().long()
        return partners, top, left

    def transform(self, x: torch.Tensor, params: tuple[torch.Tensor, ...]) -> torch.Tensor:
        (partners, top, left), (height, width) = params, x.shape[2:]
        right, below, across = x[partners].unbind(1)
        square = torch.cat([torch.cat([x, right], 3), torch.cat([below, across], 3)], 2)
        rows = (height - top)[:, None] + torch.arange(height, device=x.device)
        columns = (width - left)[:, None] + torch.arange(width, device=x.device)
        band = square.take_along_dim(rows[:, None, :, None], 2)
        return band.take_along_dim(columns[:, None, None, :], 3)


def augmentations(
    factor: tuple[float, float], value_range: tuple[float, float], mode: str
) -> tuple[list[RandomTransform], ...]:
    """What `RandAugment` and `AugMix` choose from: warps, colour changes, and changes of tone."""
    low, high = factor
    warps: list[RandomTransform] = [
        RandomShear(factor, factor, mode=mode),
        RandomTranslation(factor, factor, mode=mode),
        RandomRotation(factor, mode=mode),
    ]
    colors: list[RandomTransform] = [
        RandomBrightness(factor, value_range),
        RandomColorDegeneration(factor, value_range),
        RandomContrast((1 - low, 1 + high), value_range),
        RandomSharpness(factor, value_range),
    ]
    tones = [
        RandomPosterization((1, max(1, int(8 * high))), value_range),
        Solarization((low, 255 * high), (low, 255 * high), value_range),
        FullContrast(value_range),
        Equalization(value_range),
    ]
    return warps, colors, tones


class RandAugment(RandomTransform):
    """The whole batch gets the same operations. One that is chosen twice repeats itself."""

    def __init__(
        self,
        num_ops: int,
        factor: tuple[float, float],
        value_range: tuple[float, float] = (0.0, 255.0),
        mode: str = "bilinear",
    ) -> None:
        super().__init__()
        warps, colors, tones = augmentations(factor, value_range, mode)
        self.num_ops, self.operations = num_ops, warps + colors + tones

    def make_params(self, x: torch.Tensor) -> list[tuple[RandomTransform, Any]]:
        chosen = torch.randint(len(self.operations), (self.num_ops,)).tolist()
        drawn = [(operation, operation.make_params(x)) for operation in self.operations]
        return [drawn[index] for index in chosen]

    def transform(self, x: torch.Tensor, chain: list[tuple[RandomTransform, Any]]) -> torch.Tensor:
        for operation, params in chain:
            x = operation.transform(x, params)
        return x


class AugMix(torch.nn.Module):
    """Blends a batch with the results of several chains of operations on it."""

    def __init__(
        self,
        num_chains: int,
        chain_depth: int,
        factor: tuple[float, float],
        alpha: float = 1.0,
        all_ops: bool = True,
        value_range: tuple[float, float] = (0.0, 255.0),
        mode: str = "bilinear",
    ) -> None:
        super().__init__()
        warps, colors, tones = augmentations(factor, value_range, mode)
        self.operations = warps + tones + colors if all_ops else warps + tones
        self.num_chains, self.chain_depth = num_chains, chain_depth
        self.alpha, self.value_range = alpha, value_range

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return x
        concentration = torch.full((self.num_chains,), self.alpha)
        weights = torch.distributions.Dirichlet(concentration).sample().tolist()
        kept = float(draw_share(self.alpha, ()))
        # The index past the last operation leaves the images as they are.
        chains = torch.randint(len(self.operations) + 1, (self.num_chains, self.chain_depth))
        mixed = kept * x
        for weight, chain in zip(weights, chains.tolist(), strict=True):
            y = x
            for index in chain:
                y = self.operations[index](y) if index < len(self.operations) else y
            mixed = mixed + (1 - kept) * weight * y
        return mixed.clamp(*self.value_range)

"""Keras's random image layers that move pixels. They act only in training."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


def draw(x: torch.Tensor, bounds: tuple[float, float]) -> torch.Tensor:
    """A uniform number for each image."""
    low, high = bounds
    return low + (high - low) * torch.rand(x.shape[0], dtype=x.dtype, device=x.device)


def draw_factor(x: torch.Tensor, bounds: tuple[float, float]) -> torch.Tensor:
    """As `draw`, in a shape that broadcasts against the images."""
    return draw(x, bounds).view(-1, 1, 1, 1)


def draw_choice(x: torch.Tensor, probability: tuple[float, float]) -> torch.Tensor:
    """Whether to change each image. Keras draws the probability too."""
    return draw_factor(x, probability) > draw_factor(x, (0, 1))


def draw_sign(x: torch.Tensor) -> torch.Tensor:
    return torch.where(draw(x, (0, 1)) > 0.5, -1.0, 1.0)


class RandomTransform(nn.Module):
    """Draws parameters for a batch of images, and transforms it by them."""

    def make_params(self, x: torch.Tensor) -> Any:
        return None

    def transform(self, x: torch.Tensor, params: Any) -> torch.Tensor:
        raise NotImplementedError

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.transform(x, self.make_params(x)) if self.training else x


class RandomFlip(RandomTransform):
    """One coin decides both directions."""

    def __init__(self, horizontal: bool, vertical: bool) -> None:
        super().__init__()
        self.dims = [2] * vertical + [3] * horizontal

    def make_params(self, x: torch.Tensor) -> torch.Tensor:
        return draw_factor(x, (0, 1)) < 0.5

    def transform(self, x: torch.Tensor, flips: torch.Tensor) -> torch.Tensor:
        return torch.where(flips, x.flip(self.dims), x)


class Resampling(RandomTransform):
    def __init__(
        self, mode: str = "bilinear", padding_mode: str = "reflection", fill: float = 0.0
    ) -> None:
        super().__init__()
        self.mode, self.padding_mode, self.fill = mode, padding_mode, fill

    def transform(self, x: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
        return F.grid_sample(x - self.fill, grid, self.mode, self.padding_mode, False) + self.fill


class RandomWarp(Resampling):
    """Resamples each image through the affine map that a subclass draws."""

    def randomize(self, theta: torch.Tensor, x: torch.Tensor) -> None:
        """Change `theta`, which maps output to input coordinates, from the identity."""

    def make_params(self, x: torch.Tensor) -> torch.Tensor:
        theta = torch.eye(2, 3, dtype=x.dtype, device=x.device).repeat(x.shape[0], 1, 1)
        self.randomize(theta, x)
        return F.affine_grid(theta, list(x.shape), align_corners=False)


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
        theta[:, 1, 2], theta[:, 0, 2] = -2 * draw(x, self.height), -2 * draw(x, self.width)


class RandomShear(RandomWarp):
    """The top left pixel stays in place."""

    def __init__(
        self, horizontal: tuple[float, float], vertical: tuple[float, float], **sampling: Any
    ) -> None:
        super().__init__(**sampling)
        self.horizontal, self.vertical = horizontal, vertical

    def randomize(self, theta: torch.Tensor, x: torch.Tensor) -> None:
        height, width = x.shape[2:]
        sign = draw_sign(x)
        down, across = sign * draw(x, self.vertical), sign * draw(x, self.horizontal)
        theta[:, 0, 1], theta[:, 0, 2] = across * height / width, across * (height - 1) / width
        theta[:, 1, 0], theta[:, 1, 2] = down * width / height, down * (width - 1) / height


def pixel_positions(x: torch.Tensor) -> torch.Tensor:
    """The column and the row of each pixel, along the last axis."""
    rows, columns = (torch.arange(n, dtype=x.dtype, device=x.device) for n in x.shape[2:])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)


def grid_of(positions: torch.Tensor) -> torch.Tensor:
    """From positions in pixels to those of `grid_sample`."""
    height, width = positions.shape[1:3]
    return (2 * positions + 1) / positions.new_tensor([width, height]) - 1


def homography(points: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """For each row of four points, the 3 by 3 matrix that takes them to their targets."""
    lifted = F.pad(points, (0, 1), value=1.0)
    blank = torch.zeros_like(lifted)
    for_x = torch.cat([lifted, blank, -targets[..., :1] * points], -1)
    for_y = torch.cat([blank, lifted, -targets[..., 1:] * points], -1)
    entries = torch.linalg.solve(torch.cat([for_x, for_y], 1), targets.mT.flatten(1))
    return F.pad(entries, (0, 1), value=1.0).view(-1, 3, 3)


class RandomPerspective(Resampling):
    """Moves each corner by up to half of `scale` times its own coordinates."""

    def __init__(self, probability: tuple[float, float], scale: float, **sampling: Any) -> None:
        super().__init__(padding_mode="zeros", **sampling)
        self.probability, self.scale = probability, scale

    def make_params(self, x: torch.Tensor) -> torch.Tensor:
        chosen, (height, width) = draw_choice(x, self.probability), x.shape[2:]
        corners = x.new_tensor([[0, 0], [width - 1, 0], [0, height - 1], [width - 1, height - 1]])
        corners = corners.expand(len(x), 4, 2)
        moved = corners + corners * self.scale * (torch.rand_like(corners) - 0.5)
        positions = pixel_positions(x)
        lifted = F.pad(positions, (0, 1), value=1.0) @ homography(moved, corners).mT[:, None]
        return grid_of(torch.where(chosen, lifted[..., :2] / lifted[..., 2:], positions))


def gaussian_blur(x: torch.Tensor, sizes: tuple[int, int], sigmas: torch.Tensor) -> torch.Tensor:
    """With zeros beyond the edges. Both arguments have the height's number first."""
    weights = []
    for size, sigma in zip(sizes, sigmas, strict=True):
        offsets = torch.arange(size, dtype=x.dtype, device=x.device) - (size - 1) / 2
        weights.append((-0.5 * (offsets / sigma) ** 2).softmax(0))
    kernel = torch.outer(*weights).expand(x.shape[1], 1, *sizes)
    return F.conv2d(x, kernel, padding="same", groups=x.shape[1])


class RandomElasticTransform(Resampling):
    """As on Keras's TensorFlow backend, each pixel moves as far down as it moves across."""

    def __init__(
        self,
        probability: tuple[float, float],
        scale: tuple[float, float],
        value_range: tuple[float, float] = (0.0, 255.0),
        **sampling: Any,
    ) -> None:
        super().__init__(**sampling)
        self.probability, self.scale, self.value_range = probability, scale, value_range

    def make_params(self, x: torch.Tensor) -> torch.Tensor:
        chosen, scale = draw_choice(x, self.probability), draw(x[:1], self.scale)
        strength, sigma = 0.1 * scale * max(x.shape[2:]), 0.05 * scale * min(x.shape[2:])
        size = 6 * int(sigma) + 1
        noise = sigma * torch.randn_like(x[:, :1])
        moves = strength * gaussian_blur(noise, (size, size), sigma.expand(2))
        return grid_of(pixel_positions(x) + torch.where(chosen, moves, 0).permute(0, 2, 3, 1))

    def transform(self, x: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
        return super().transform(x, grid).clamp(*self.value_range)


def middle_box(x: torch.Tensor, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """The top, left, height and width of the largest central box with the aspect of `size`."""
    height, width = x.shape[2:]
    box_height = max(min(height, width * size[0] // size[1]), 1)
    box_width = max(min(width, height * size[1] // size[0]), 1)
    return (height - box_height) // 2, (width - box_width) // 2, box_height, box_width


class RandomCrop(RandomTransform):
    """All images of a batch are cut at one place. As in Keras 3, inference leaves them whole."""

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self.size = size

    def make_params(self, x: torch.Tensor) -> tuple[int, int]:
        spare_rows, spare_columns = x.shape[2] - self.size[0], x.shape[3] - self.size[1]
        top, left = (int(torch.rand(()) * (spare + 1)) for spare in (spare_rows, spare_columns))
        return (top, left) if min(spare_rows, spare_columns) > 0 else middle_box(x, self.size)[:2]

    def transform(self, x: torch.Tensor, corner: tuple[int, int]) -> torch.Tensor:
        top, left = corner
        x = x[:, :, top : top + self.size[0], left : left + self.size[1]]
        return x if x.shape[2:] == self.size else F.interpolate(x, self.size, mode="bilinear")


class ResizeMiddle(nn.Module):
    """What Keras 2's `RandomCrop` does in inference, and to images that are too small."""

    def __init__(self, size: tuple[int, int]) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        top, left, height, width = middle_box(x, self.size)
        x = x[:, :, top : top + height, left : left + width]
        return F.interpolate(x, self.size, mode="bilinear")


class RandomCropOrResize(ResizeMiddle):
    """Keras 2's `RandomCrop`. All images of a batch are cut at one place."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        spare = x.shape[2] - self.size[0], x.shape[3] - self.size[1]
        if not self.training or min(spare) < 0:
            return super().forward(x)
        top, left = (int(torch.randint(count + 1, ())) for count in spare)
        return x[:, :, top : top + self.size[0], left : left + self.size[1]]

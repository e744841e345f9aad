"""TensorFlow's projective transform, which is behind `keras.ops.image.affine_transform`."""

from typing import Any

import torch
import torch.nn.functional as F


def filled_place(place: torch.Tensor, length: int, fill_mode: str) -> torch.Tensor:
    """A place along an axis, brought back inside unless the outside is constant."""
    if fill_mode == "constant":
        return place
    if fill_mode == "reflect":
        folded = place % (2 * length)
        folded = torch.where(folded < length, folded, 2 * length - 1 - folded)
        place = torch.where((place >= 0) & (place < length), place, folded)
    elif fill_mode == "wrap":  # TensorFlow counts its turns by one pixel less than the length
        turns = (place.abs() / max(length - 1, 1)).floor()
        past_the_end = torch.where(place > length - 1, place - length * turns, place)
        place = torch.where(place < 0, place + length * (turns + 1), past_the_end)
    return place.clamp(0, length - 1)


def projected(
    x: torch.Tensor,
    matrices: torch.Tensor,
    size: tuple[int, int],
    interpolation: str,
    fill_mode: str,
    fill_value: float,
) -> torch.Tensor:
    """Each matrix takes the x, y and 1 of a pixel of the result to its place in the image."""
    rows, columns = (torch.arange(length, dtype=x.dtype, device=x.device) for length in size)
    weights = matrices[..., None, None]
    points = weights[:, :, 0] * columns + weights[:, :, 1] * rows[:, None] + weights[:, :, 2]
    depth, (batch, _, height, width) = points[:, 2], x.shape
    row = filled_place(points[:, 1] / depth, height, fill_mode)
    column = filled_place(points[:, 0] / depth, width, fill_mode)
    samples = torch.arange(batch, device=x.device)[:, None, None]

    def pixel(row: torch.Tensor, column: torch.Tensor) -> torch.Tensor:
        is_inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
        row, column = (torch.where(is_inside, place, 0).long() for place in (row, column))
        return torch.where(
            is_inside[:, None], x[samples, :, row, column].movedim(-1, 1), fill_value
        )

    if interpolation == "nearest":  # halves go away from zero
        y = pixel(*(place.sign() * (place.abs() + 0.5).floor() for place in (row, column)))
    else:
        top, left = row.floor(), column.floor()
        down, right = (row - top)[:, None], (column - left)[:, None]
        upper = pixel(top, left) * (1 - right) + pixel(top, left + 1) * right
        lower = pixel(top + 1, left) * (1 - right) + pixel(top + 1, left + 1) * right
        y = upper * (1 - down) + lower * down
    return torch.where(depth[:, None] == 0, fill_value, y)


class Projection(torch.autograd.Function):
    """TensorFlow's gradient is the inverse transform of the result's. The matrices get none."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, matrices: torch.Tensor, *options: Any) -> torch.Tensor:
        ctx.save_for_backward(matrices)
        ctx.options = x.shape[2:], *options[1:3], 0.0
        return projected(x, matrices, *options)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inverses = torch.linalg.inv(ctx.saved_tensors[0])
        return projected(gradients[0], inverses / inverses[:, 2:, 2:], *ctx.options), *[None] * 5


def projective_transform(
    x: torch.Tensor,
    transforms: torch.Tensor,
    size: tuple[int, int],
    interpolation: str = "bilinear",
    fill_mode: str = "constant",
    fill_value: float = 0.0,
) -> torch.Tensor:
    """`transforms` has the first 8 entries of a 3 x 3 matrix, for each image or for all."""
    matrices = F.pad(transforms.detach(), (0, 1), value=1.0).reshape(-1, 3, 3)
    return Projection.apply(x, matrices, size, interpolation, fill_mode, fill_value)

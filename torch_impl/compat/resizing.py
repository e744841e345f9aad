"""TensorFlow's resizes that PyTorch lacks, for images of any size."""

import torch


def resampled(x: torch.Tensor, weights: list[torch.Tensor]) -> torch.Tensor:
    """Each new row and column is a mean of the old ones, with a row of these weights."""
    rows, columns = (w / w.sum(1, keepdim=True).clamp(min=1e-30) for w in weights)
    return rows @ x @ columns.T


def filter_weights(distances: torch.Tensor, kernel: str) -> torch.Tensor:
    if kernel == "triangle":
        return (1 - distances).clamp(min=0)
    if kernel == "keyscubic":
        near = (1.5 * distances - 2.5) * distances**2 + 1
        far = ((-0.5 * distances + 2.5) * distances - 4) * distances + 2
        return torch.where(distances < 1, near, torch.where(distances < 2, far, 0))
    radius = int(kernel.removeprefix("lanczos"))
    return torch.where(distances > radius, 0, distances.sinc() * (distances / radius).sinc())


def resize_bicubic(x: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    """TensorFlow's has another filter than PyTorch's, and looks it up in a table of 1024 steps."""
    weights = []
    for old, new in zip(x.shape[2:], size, strict=True):
        centers = (torch.arange(new, device=x.device) + 0.5) * (old / new) - 0.5
        centers = (centers * 1024).round() / 1024
        distances = (torch.arange(old, device=x.device) - centers[:, None]).abs()
        weights.append(filter_weights(distances, "keyscubic"))
    return resampled(x, weights)


def resize_area(x: torch.Tensor, size: tuple[int, int]) -> torch.Tensor:
    """TensorFlow's counts the part of a pixel that is covered, and PyTorch's the whole of it."""
    weights = []
    for old, new in zip(x.shape[2:], size, strict=True):
        edges = torch.arange(new + 1, device=x.device)[:, None] * (old / new)
        covered = (edges - torch.arange(old, device=x.device)).clamp(0, 1)
        weights.append(covered[1:] - covered[:-1])
    return resampled(x, weights)


def scale_and_translate(
    x: torch.Tensor,
    scale: torch.Tensor,
    translation: torch.Tensor,
    size: tuple[int, int],
    kernel: str,
    antialias: bool,
) -> torch.Tensor:
    """What `tf.image.resize` calls to antialias, and for Lanczos filters."""
    weights = []
    for old, new, factor, shift in zip(x.shape[2:], size, scale, translation, strict=True):
        step = 1 / factor.detach()
        centers = (torch.arange(new, device=x.device)[:, None] + 0.5 - shift.detach()) * step
        distances = (torch.arange(old, device=x.device) + 0.5 - centers).abs()
        shares = filter_weights(distances / step.clamp(min=1) if antialias else distances, kernel)
        weights.append(torch.where((centers < 0) | (centers > old), 0, shares))
    return resampled(x, weights)


def crop_and_resize(
    x: torch.Tensor,
    boxes: torch.Tensor,
    box_indices: torch.Tensor,
    size: tuple[int, int],
    fill: float = 0.0,
) -> torch.Tensor:
    """As `tf.image.crop_and_resize`, bilinearly. What lies outside the image is `fill`."""
    places = []
    for axis, (old, new) in enumerate(zip(x.shape[2:], size, strict=True)):
        start, stop = boxes[:, axis, None], boxes[:, axis + 2, None]
        if new > 1:
            step = (stop - start) * (old - 1) / (new - 1)
            places.append(start * (old - 1) + torch.arange(new, device=x.device) * step)
        else:
            places.append(0.5 * (start + stop) * (old - 1))
    rows, columns = places[0][:, :, None], places[1][:, None, :]
    height, width = x.shape[2:]

    def pixels(row: torch.Tensor, column: torch.Tensor) -> torch.Tensor:
        row, column = row.clamp(0, height - 1).long(), column.clamp(0, width - 1).long()
        return x[box_indices.long()[:, None, None], :, row, column]

    across, down = (columns - columns.floor())[..., None], (rows - rows.floor())[..., None]
    top, bottom = (
        torch.lerp(pixels(row, columns.floor()), pixels(row, columns.ceil()), across)
        for row in (rows.floor(), rows.ceil())
    )
    is_inside = (rows >= 0) & (rows <= height - 1) & (columns >= 0) & (columns <= width - 1)
    return torch.where(is_inside[..., None], top.lerp(bottom, down), fill).permute(0, 3, 1, 2)

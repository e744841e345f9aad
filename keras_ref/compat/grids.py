"""PyTorch's `affine_grid` and `grid_sample`, for images and volumes with the channels last."""

from typing import Any

from keras import ops


def affine_grid(theta: Any, size: tuple[Any, ...], align_corners: bool = False) -> Any:
    """For each pixel of an image of that `size`, where `theta` takes it: x first, from -1 to 1."""
    axes = []
    for length in size:
        steps = ops.cast(length, theta.dtype) - 1
        span = ops.maximum(steps, 1) if align_corners else steps + 1
        axes.append((2 * ops.cast(ops.arange(length), theta.dtype) - steps) / span)
    places = ops.meshgrid(*axes, indexing="ij")
    points = ops.stack([*places[::-1], ops.ones_like(places[0])], axis=-1)
    grid = ops.matmul(ops.reshape(points, (1, -1, len(size) + 1)), ops.swapaxes(theta, 1, 2))
    return ops.reshape(grid, (-1, *size, len(size)))


def place_inside(place: Any, last: Any, padding_mode: str, align_corners: bool) -> Any:
    """A place along an axis from 0 to `last`, brought back inside as the padding says."""
    if padding_mode == "zeros":
        return place
    if padding_mode == "reflection":
        margin = 0.0 if align_corners else 0.5
        span = ops.maximum(last + 2 * margin, 1)
        place = ops.mod(ops.abs(place + margin), 2 * span)
        place = ops.where(place < span, place, 2 * span - place) - margin
    # Unlike `clip`, this passes no gradient at the very edge.
    return ops.where(place <= 0, 0.0, ops.where(place >= last, last, place))


def cubic_weight(distance: Any) -> Any:
    a = -0.75
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return ops.where(distance <= 1, near, far)


def sampled_pixels(
    grid: Any, length: Any, mode: str, padding_mode: str, align_corners: bool
) -> list[tuple[Any, Any]]:
    """Along one axis: the index and the weight of each pixel that a result is made from."""
    last = ops.cast(length, grid.dtype) - 1
    place = (grid + 1) * (last / 2) if align_corners else (grid + 1) * ((last + 1) / 2) - 0.5
    if mode != "bicubic":
        place = place_inside(place, last, padding_mode, align_corners)
    before = ops.stop_gradient(ops.floor(place))
    share = place - before
    if mode == "nearest":
        pixels = [(ops.round(place), 1.0)]
    elif mode == "bilinear":
        pixels = [(before, 1 - share), (before + 1, share)]
    else:
        distances = {-1: 1 + share, 0: share, 1: 1 - share, 2: 2 - share}
        pixels = [
            (place_inside(before + step, last, padding_mode, align_corners), cubic_weight(distance))
            for step, distance in distances.items()
        ]
    found = []
    for index, weight in pixels:
        is_inside = ops.logical_and(index >= 0, index <= last)
        index = ops.cast(ops.where(is_inside, index, 0.0), "int32")
        found.append((index, ops.where(is_inside, weight, 0.0)))
    return found


def grid_sample(
    x: Any,
    grid: Any,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool = False,
) -> Any:
    """The values of `x` at the grid's places, which have x first and run from -1 to 1."""
    batch, *size, channels = ops.shape(x)
    # Each pixel that is sampled, as its row in a table of all pixels, with its weight.
    samples = ops.reshape(ops.arange(batch, dtype="int32"), (-1, *[1] * len(size)))
    pixels: list[tuple[Any, Any]] = [(samples, 1.0)]
    for axis, length in enumerate(size):
        along = sampled_pixels(grid[..., -1 - axis], length, mode, padding_mode, align_corners)
        pixels = [
            (row * length + index, weight * share)
            for row, weight in pixels
            for index, share in along
        ]
    table = ops.reshape(x, (-1, channels))
    return sum(ops.take(table, row, axis=0) * weight[..., None] for row, weight in pixels)

"""The stock ways to resize, each as a matrix along one axis."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import numpy as np

Span = tuple[float, float]  # where the output starts and ends, in the source's pixels
Window = tuple[Span, Span]  # rows, then columns
Kernel = Callable[[np.ndarray], np.ndarray]


def _cubic(a: float) -> Kernel:
    def kernel(x: np.ndarray) -> np.ndarray:
        near = ((a + 2) * x - a - 3) * x * x + 1
        far = a * (x - 1) * (x - 2) ** 2
        return np.select([x < 1, x < 2], [near, far], 0)

    return kernel


def _lanczos(lobes: int) -> Kernel:
    return lambda x: np.where(x < lobes, np.sinc(x) * np.sinc(x / lobes), 0)


# Each gives a pixel's weight from its distance to the sample.
KERNELS: dict[str, Kernel] = {
    "bilinear": lambda x: np.maximum(1 - x, 0),
    "bicubic": _cubic(-0.5),
    "bicubic (a = -0.75)": _cubic(-0.75),
    "lanczos3": _lanczos(3),
    "lanczos5": _lanczos(5),
    "hamming": lambda x: np.where(x < 1, np.sinc(x) * (0.54 + 0.46 * np.cos(np.pi * x)), 0),
    "box": lambda x: np.where(x <= 0.5, 1.0, 0.0),
}


class Grid(Enum):
    """Where the samples lie. The values are for messages."""

    CENTRES = ""  # of the output's pixels
    FLOORED = "without half-pixel centres"
    CORNERS = "with aligned corners"


@dataclass(frozen=True)
class Method:
    kernel: str
    antialias: bool | None = None  # None where the method has no such choice
    grid: Grid = Grid.CENTRES

    def __str__(self) -> str:
        antialias = {True: "with antialiasing", False: "without antialiasing", None: ""}
        return " ".join(filter(None, (self.kernel, self.grid.value, antialias[self.antialias])))

    def resize(self, image: np.ndarray, window: Window, shape: tuple[int, ...]) -> np.ndarray:
        rows, columns = map(self._matrix, image.shape, window, shape)
        return rows @ image @ columns.T

    def _matrix(self, source_size: int, span: Span, output_size: int) -> np.ndarray:
        """The weight of each source pixel, in a row for each output pixel."""
        start, end = span
        step = (end - start) / output_size
        samples = self._samples(span, output_size)
        pixels = np.arange(source_size)
        distances = np.abs(pixels + 0.5 - samples[:, None])
        if self.kernel == "nearest":
            weights = np.where(pixels == np.floor(samples + 1e-9)[:, None], 1.0, 0.0)
        elif self.kernel == "area":
            weights = np.clip((step + 1) / 2 - distances, 0, min(step, 1))
        else:
            widening = max(step, 1) if self.antialias or self.kernel == "box" else 1
            weights = KERNELS[self.kernel](distances / widening)
        return weights / np.maximum(weights.sum(1, keepdims=True), 1e-9)

    def _samples(self, span: Span, count: int) -> np.ndarray:
        """Where in the source each output pixel is read. The first pixel's centre is 0.5."""
        start, end = span
        step = (end - start) / count
        if self.grid is Grid.CORNERS:
            return np.linspace(start + 0.5, end - 0.5, count)
        if self.grid is Grid.FLOORED:
            edges = start + np.arange(count) * step
            return edges if self.kernel == "nearest" else edges + 0.5
        return start + (np.arange(count) + 0.5) * step


METHODS = (
    *(Method(kernel) for kernel in ("nearest", "box", "area")),
    *(Method(kernel, on) for kernel in KERNELS if kernel != "box" for on in (False, True)),
    Method("nearest", grid=Grid.FLOORED),
    Method("bilinear", antialias=False, grid=Grid.FLOORED),
    Method("bilinear", antialias=False, grid=Grid.CORNERS),
)

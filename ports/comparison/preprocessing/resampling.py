"""The stock ways to resize, each as a matrix along one axis."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

Span = tuple[float, float]  # where the output starts and ends, in the source's pixels
Window = tuple[Span, Span]  # rows, then columns
Kernel = Callable[[np.ndarray], np.ndarray]


def _cubic(a: float) -> Kernel:
    return lambda x: np.where(
        x < 1, ((a + 2) * x - a - 3) * x * x + 1, a * (x - 1) * (x - 2) ** 2 * (x < 2)
    )


def _lanczos(lobes: int) -> Kernel:
    return lambda x: np.sinc(x) * np.sinc(x / lobes) * (x < lobes)


KERNELS: dict[str, Kernel] = {
    "bilinear": lambda x: np.maximum(1 - x, 0),
    "bicubic": _cubic(-0.5),
    "bicubic (a = -0.75)": _cubic(-0.75),
    "lanczos3": _lanczos(3),
    "lanczos5": _lanczos(5),
    "hamming": lambda x: np.sinc(x) * (0.54 + 0.46 * np.cos(np.pi * x)) * (x < 1),
    "box": lambda x: 1.0 * (x <= 0.5),
}


@dataclass(frozen=True)
class Method:
    kernel: str
    antialias: bool | None = None  # None where the method has no such choice
    grid: str = ""  # by default, samples lie at the centres of the output's pixels

    def __str__(self) -> str:
        antialias = {True: "with antialiasing", False: "without antialiasing", None: ""}
        return " ".join(filter(None, (self.kernel, self.grid, antialias[self.antialias])))

    def resize(self, image: np.ndarray, window: Window, shape: tuple[int, ...]) -> np.ndarray:
        rows, columns = map(self._matrix, image.shape, window, shape)
        return rows @ image @ columns.T

    def _matrix(self, size: int, span: Span, count: int) -> np.ndarray:
        start, end = span
        step = (end - start) / count
        places = {
            "": start + (np.arange(count) + 0.5) * step,
            FLOORED: start + np.arange(count) * step + 0.5 * (self.kernel != "nearest"),
            CORNERS: np.linspace(start + 0.5, end - 0.5, count),
        }[self.grid]
        offsets = np.arange(size) + 0.5 - places[:, None]
        if self.kernel == "nearest":
            weights = 1.0 * (np.arange(size) == np.floor(places + 1e-9)[:, None])
        elif self.kernel == "area":
            weights = np.clip((step + 1) / 2 - np.abs(offsets), 0, min(step, 1))
        else:
            widening = max(step, 1) if self.antialias or self.kernel == "box" else 1
            weights = KERNELS[self.kernel](np.abs(offsets) / widening)
        return weights / np.maximum(weights.sum(1, keepdims=True), 1e-9)


FLOORED, CORNERS = "without half-pixel centres", "with aligned corners"
METHODS = (
    *(Method(kernel) for kernel in ("nearest", "box", "area")),
    *(Method(kernel, on) for kernel in KERNELS if kernel != "box" for on in (False, True)),
    Method("nearest", grid=FLOORED),
    Method("bilinear", False, FLOORED),
    Method("bilinear", False, CORNERS),
)

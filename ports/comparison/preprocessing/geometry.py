"""Which part of an image a pipeline keeps, and how it resizes that."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ports.comparison.preprocessing.probes import Probes
from ports.comparison.preprocessing.resampling import METHODS, Method, Span, Window

MAX_MISFIT = 1.0  # levels: rounding to 8 bits leaves less, and a wrong method more


@dataclass(frozen=True)
class Geometry:
    shape: tuple[int, ...]  # of the output
    window: Window  # the part of the source that is kept
    transposed: bool  # it swaps height and width
    method: Method | None  # None where no stock method gives the output
    rounds: bool  # to whole levels

    @property
    def step(self) -> float:
        """An output pixel's size, in the source's."""
        spans = zip(self.window, self.shape, strict=True)
        return max((end - start) / count for (start, end), count in spans)


def measure_geometry(levels: Callable[[Path], np.ndarray], probes: Probes) -> Geometry | None:
    """None if the pipeline mirrors, rotates or warps."""
    ramps = np.array([(levels(up) - levels(down))[..., 0] for up, down in probes.ramps])
    unpadded = np.abs(ramps).max(0) > 2  # padding is the same for every ramp
    if unpadded.sum() < 4 or not np.isfinite(ramps).all():
        return None
    steps, origin = _fit_grid(ramps, unpadded, probes.shape)
    output = levels(probes.textured)[..., 0]
    transposed = bool(abs(steps[0, 1]) > abs(steps[0, 0]))
    if transposed:
        steps, output, unpadded = steps[::-1], output.T, unpadded.T
    along_axes, across_axes = steps.diagonal(), steps[::-1].diagonal()
    if along_axes.min() <= 50 * np.abs(across_axes).max():
        return None

    end = origin + along_axes * output.shape
    measured: Window = (origin[0], end[0]), (origin[1], end[1])
    window, method = _identify(measured, output, unpadded, probes)
    rounds = bool(np.abs(output - output.round()).mean() < 0.01)
    return Geometry(output.shape, window, transposed, method, rounds)


def _fit_grid(
    ramps: np.ndarray, unpadded: np.ndarray, source_shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """`steps` and `origin`, so that an output pixel comes from `pixel @ steps + origin`."""
    # A rising ramp less a falling one runs from -255 to 255.
    in_source = (ramps[:, unpadded].T / 510 + 0.5) * source_shape
    centres = np.argwhere(unpadded) + 0.5
    fit = np.linalg.lstsq(np.c_[centres, np.ones(len(centres))], in_source)[0]
    return fit[:2], fit[2]


def _identify(
    measured: Window, output: np.ndarray, unpadded: np.ndarray, probes: Probes
) -> tuple[Window, Method | None]:
    """The exact window and the stock method that give this output of the textured probe."""
    rows, columns = map(_exact_spans, measured, probes.shape, output.shape)
    windows = dict.fromkeys(zip(rows, columns, strict=True))
    candidates = list(itertools.product(windows, METHODS))
    misfits = []
    for window, method in candidates:
        residual = output - method.resize(probes.texture, window, output.shape)
        misfits.append(_misfit(residual[unpadded]))
    return candidates[np.argmin(misfits)] if min(misfits) < MAX_MISFIT else (measured, None)


def _exact_spans(span: Span, source_size: int, output_size: int) -> tuple[Span, Span, Span]:
    """What a measured span may be: everything, a crop before resizing, or one after it."""
    start, end = span
    resized_to = max(round(source_size * output_size / (end - start)), 1)
    step = source_size / resized_to
    first = round(start / step)
    return (
        (0, source_size),
        (round(start), round(end)),
        (first * step, (first + output_size) * step),
    )


def _misfit(residuals: np.ndarray) -> float:
    """Blind to a bias, and to the few pixels at edges and ties where libraries disagree."""
    return float(np.quantile(np.abs(residuals - np.median(residuals)), 0.85))

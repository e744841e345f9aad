"""Which part of an image a pipeline keeps, and how it resizes that."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ports.comparison.preprocessing.probes import Probes
from ports.comparison.preprocessing.resampling import METHODS, Method, Span, Window

MISFIT = 1.0  # levels: rounding to 8 bits leaves less, and a wrong method more


@dataclass(frozen=True)
class Geometry:
    shape: tuple[int, ...]
    window: Window
    transposed: bool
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
    inside = np.abs(ramps).max(0) > 2  # padding is the same for every ramp
    if inside.sum() < 4 or not np.isfinite(ramps).all():
        return None
    places = (ramps[:, inside].T / 510 + 0.5) * probes.shape
    pixels = np.c_[np.argwhere(inside) + 0.5, np.ones(len(places))]
    fit = np.linalg.lstsq(pixels, places)[0]
    steps, starts, seen = fit[:2], fit[2], levels(probes.textured)[..., 0]
    if transposed := bool(abs(steps[0, 1]) > abs(steps[0, 0])):
        steps, seen = steps[::-1], seen.T
    if steps.diagonal().min() <= 50 * np.abs(steps[::-1].diagonal()).max():
        return None

    ends = starts + steps.diagonal() * seen.shape
    measured: Window = (starts[0], ends[0]), (starts[1], ends[1])
    rows, columns = map(_exact_spans, measured, probes.shape, seen.shape)
    candidates = [(w, m) for w in dict.fromkeys(zip(rows, columns, strict=True)) for m in METHODS]
    misfits = [
        _misfit((seen - method.resize(probes.texture, window, seen.shape)), inside, transposed)
        for window, method in candidates
    ]
    window, method = candidates[np.argmin(misfits)] if min(misfits) < MISFIT else (measured, None)
    rounds = bool(np.abs(seen - seen.round()).mean() < 0.01)
    return Geometry(seen.shape, window, transposed, method, rounds)


def _exact_spans(span: Span, size: int, count: int) -> tuple[Span, Span, Span]:
    """What a measured span may be: everything, a crop before resizing, or one after it."""
    start, end = span
    step = size / max(round(size * count / (end - start)), 1)
    first = round(start / step)
    return (0, size), (round(start), round(end)), (first * step, (first + count) * step)


def _misfit(residual: np.ndarray, inside: np.ndarray, transposed: bool) -> float:
    """Blind to a bias, and to the few pixels at edges and ties where libraries disagree."""
    values = residual[inside.T if transposed else inside]
    return float(np.quantile(np.abs(values - np.median(values)), 0.85))

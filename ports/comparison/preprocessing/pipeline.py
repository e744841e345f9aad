"""A user's function, called so that whatever it returns can be compared."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ports import tolerances
from ports.errors import PortsError, explained
from ports.frameworks.user_code import REFERENCE, look_up

Function = Callable[[str], Any] | str | os.PathLike[str]

# The bound for pixels is too tight once they are resampled at float32 coordinates.
TOLERANCE = tolerances.OUTPUTS
CHANNELS = (3, 1, 4, 2)  # the likeliest first, for images so small that either end could be it
REPEATS = 16  # a fair coin, such as a random flip, hides once in 32,768 times


@dataclass(frozen=True)
class Pipeline:
    name: str  # "A" or "B"
    title: str
    function: Callable[[str], Any]

    def __call__(self, path: Path) -> np.ndarray:
        """The output as height, width and channels."""
        array = self._array(path)
        return np.moveaxis(array, 0, -1) if _channels_first(array) else np.atleast_3d(array)

    def channels_first(self, path: Path) -> bool:
        return _channels_first(self._array(path))

    def error_between_calls(self, path: Path) -> float:
        first = np.nan_to_num(self(path))
        return max(error(first, np.nan_to_num(self(path))) for _ in range(REPEATS - 1))

    def _array(self, path: Path) -> np.ndarray:
        with explained(f"{self.title} failed on {path}"):
            result = self.function(str(path))  # TensorFlow takes no Path
        with explained(f"{self.title} must return one image, not this {type(result).__name__}"):
            if hasattr(result, "detach"):
                result = result.detach().cpu().double().numpy()
            array = np.asarray(result).astype(np.float64)  # a copy: a buffer may be used again
        image = array[0] if array.ndim == 4 and len(array) == 1 else array
        has_channels = image.ndim == 3 and (len(image) in CHANNELS or image.shape[-1] in CHANNELS)
        if not image.size or not (image.ndim == 2 or has_channels):
            got = "None" if result is None else f"an array of shape {array.shape}"
            raise PortsError(f"{self.title} must return one image, and gave {got} for {path}.")
        return image


def load(name: str, given: Function) -> Pipeline:
    if callable(given):
        function_name = getattr(given, "__name__", type(given).__name__)
        return Pipeline(name, f"{name} ({function_name})", given)
    if not REFERENCE.fullmatch(str(given)):
        raise PortsError(f"{given} names no function. Write file.py:name or package.module:name.")
    _, function = look_up(str(given))
    if not callable(function):
        raise PortsError(f"{given} is not a function.")
    return Pipeline(name, f"{name} ({given})", function)


def error(a: np.ndarray, b: np.ndarray) -> float:
    """As a share of the larger one's scale, so that the order does not matter."""
    return tolerances.relative_error(a, b, max(np.abs(a).max(), np.abs(b).max()))


def _channels_first(array: np.ndarray) -> bool:
    if array.ndim == 2:
        return False
    first, _, last = array.shape
    channels = next(count for count in CHANNELS if count in (first, last))
    return last != channels

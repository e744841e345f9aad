"""The forms in which a PyTorch loss may take Keras's targets."""

from collections.abc import Callable

import numpy as np

TargetAdapter = Callable[[np.ndarray], np.ndarray]


def target_adapters(target: np.ndarray, output: np.ndarray) -> list[TargetAdapter]:
    """The candidates for targets like this one and PyTorch's `output`, the likeliest first."""
    moves_channels = _wants_channels_first(target, output)
    is_column = target.shape[1:] == (1,)
    is_float = target.dtype.kind == "f"
    is_one_hot = is_float and not is_column and target.ndim == output.ndim > 1

    def as_given(array: np.ndarray) -> np.ndarray:
        return np.moveaxis(array, -1, 1) if moves_channels else array

    def as_floats(array: np.ndarray) -> np.ndarray:
        return (array[:, 0] if is_column else as_given(array)).astype(np.float32)

    def as_column(array: np.ndarray) -> np.ndarray:
        return as_floats(array)[:, None]

    def as_labels(array: np.ndarray) -> np.ndarray:
        return (array.argmax(-1) if is_one_hot else as_floats(array)).astype(np.int64)

    if is_float:
        return [as_given, as_floats, as_column, as_labels]
    return [as_labels, as_floats, as_column]


def _wants_channels_first(target: np.ndarray, output: np.ndarray) -> bool:
    if target.ndim < 3 or np.moveaxis(target, -1, 1).shape != output.shape:
        return False
    # Where either layout fits, images have their channels first, and sequences last.
    return target.ndim > 3 or target.shape != output.shape

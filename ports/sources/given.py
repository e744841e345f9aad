"""What the user says about a model's inputs."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ports.errors import PortsError, explained
from ports.files import leading_bytes
from ports.frameworks.structures import flatten, mapped
from ports.graph.core import Value

SHAPE = re.compile(r"((\??\d+|\?)([,x](\??\d+|\?))*)?(:(float32|int32|int64|uint8|bool))?")


class Given:
    """What the user says about the inputs: `--input-shape`, `--example`, both or neither."""

    def __init__(self, input_shape: Any, example: Any) -> None:
        self.arrays = _arrays(example)
        for array in flatten(self.arrays or []):
            if not (
                array.ndim
                and array.size
                and array.dtype.kind in "biuf"
                and np.isfinite(array).all()
            ):
                raise PortsError("The example must be a batch of finite numbers, and not empty.")
        self.hints: list[tuple[int | None, ...]] = []
        self.specs: Any = None
        if input_shape:
            one = isinstance(input_shape, str) or not isinstance(input_shape[0], str | list | tuple)
            self.specs = [self._parse(shape) for shape in ([input_shape] if one else input_shape)]
        elif isinstance(self.arrays, dict):
            self.specs = {name: _describe(array, name) for name, array in self.arrays.items()}
        elif self.arrays:
            self.specs = [_describe(array) for array in self.arrays]

    def moved(self, order: Callable[[int], tuple[int, ...]]) -> "Given":
        """The same in another layout, for those inputs that have a choice."""

        def axes(rank: int) -> tuple[int, ...]:
            return order(rank) if rank > 2 else tuple(range(rank))

        def shape(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
            return tuple(sizes[axis] for axis in axes(len(sizes)))

        other = Given(None, None)
        other.arrays = self.arrays and mapped(lambda x: x.transpose(axes(x.ndim)), self.arrays)
        other.specs = mapped(lambda v: Value(shape(v.shape), v.dtype, v.name), self.specs)
        other.hints = [*map(shape, self.hints)]
        return other

    def _parse(self, shape: Any) -> Value:
        text = shape if isinstance(shape, str) else ",".join(str(size or "?") for size in shape)
        if not SHAPE.fullmatch(
            text := re.sub(r"[\s()]", "", text).replace("None", "?").rstrip(",")
        ):
            raise PortsError(f"--input-shape {text} is not like 224,224,3 or ?,16:int32.")
        sizes, _, dtype = text.partition(":")
        parts = re.split("[,x]", sizes) if sizes else []
        self.hints.append((None, *(int(part.lstrip("?") or 0) or None for part in parts)))
        return Value(
            (None, *(None if "?" in part else int(part) for part in parts)), dtype or "float32"
        )


def _describe(array: np.ndarray, name: str = "") -> Value:
    dtype = "float32" if array.dtype.kind == "f" else array.dtype.name
    return Value((None, *array.shape[1:]), dtype, name)


def _arrays(example: Any) -> list[np.ndarray] | dict[str, np.ndarray] | None:
    if example is None:
        return None
    with explained("The example is not an array, an .npy file or an .npz file"):
        if isinstance(example, str | os.PathLike):
            if not leading_bytes(Path(example)).startswith((b"\x93NUMPY", b"PK")):
                raise PortsError(f"{example} is not an .npy or .npz file.")
            example = np.load(Path(example), allow_pickle=False)
            example = example if isinstance(example, np.ndarray) else dict(example)
        if isinstance(example, dict):
            return {name: np.asarray(array) for name, array in example.items()}
        return [
            np.asarray(item)
            for item in (example if isinstance(example, list | tuple) else [example])
        ]

"""What the user says about a model's inputs."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from ports.errors import PortsError, explained
from ports.files import leading_bytes
from ports.frameworks.source import InputSpecs
from ports.frameworks.structures import flatten, in_order, mapped
from ports.graph.core import Shape, Value
from ports.graph.text import TEXT, is_text, text_array

SHAPE = re.compile(r"((\??\d+|\?)([,x](\??\d+|\?))*)?(:(float32|int32|int64|uint8|bool|string))?")

OneShape = str | Sequence[int | None]  # such as "?,16:int32" or (None, 16), without the batch
InputShape = OneShape | Sequence[OneShape] | None


class Given:
    """What the user says about the inputs: `--input-shape`, `--example`, both or neither."""

    def __init__(self, input_shape: InputShape, example: Any) -> None:
        self._take(input_shape, example)

    def default_to(self, example: Any) -> None:
        """For a model that can make inputs for itself."""
        if not self.specs:
            self._take(None, example)

    def _take(self, input_shape: InputShape, example: Any) -> None:
        self.arrays = _arrays(example)
        if not all(map(_is_batch, flatten(self.arrays or []))):
            raise PortsError(
                "The example must be a batch of finite numbers or of text, and not empty."
            )
        self.hints: list[Shape] = []  # for each input, sizes that it is known to take
        self.specs: InputSpecs = None
        if input_shape:
            self.specs = [self._parse(shape) for shape in _one_for_each_input(input_shape)]
        elif isinstance(self.arrays, dict):
            self.specs = {name: _describe(array, name) for name, array in self.arrays.items()}
        elif self.arrays:
            self.specs = [_describe(array) for array in self.arrays]

    def name_shapes(self, example: dict[str, np.ndarray]) -> None:
        """Take the shapes for the first of an example's inputs, if they have their ranks."""
        specs = flatten(self.specs)
        if [spec.rank for spec in specs] == [x.ndim for x in example.values()][: len(specs)]:
            pairs = zip(example, specs, strict=False)
            self.specs = {name: Value(spec.shape, spec.dtype, name) for name, spec in pairs}

    def moved(self, order: Callable[[int], tuple[int, ...]]) -> "Given":
        """The same in another layout, for those inputs that have a choice."""

        def axes(rank: int) -> tuple[int, ...]:
            return order(rank) if rank > 2 else tuple(range(rank))

        def shape(sizes: Shape) -> Shape:
            return tuple(sizes[axis] for axis in axes(len(sizes)))

        other = Given(None, None)
        if self.arrays:
            other.arrays = mapped(lambda x: x.transpose(axes(x.ndim)), self.arrays)
        other.specs = mapped(lambda v: Value(shape(v.shape), v.dtype, v.name), self.specs)
        other.hints = [*map(shape, self.hints)]
        return other

    def resized(self, inputs: list[Value], sizes: dict[int, int]) -> "Given":
        """For a model like one that has these inputs, with new lengths for fixed axes, by the old.

        Its tables may be shorter, so the example's ids become zeros and ones.
        """

        def shape(value: Value, lengths: Shape) -> Shape:
            pairs = zip(value.shape, lengths, strict=True)
            return tuple(sizes.get(fixed or 0, length) for fixed, length in pairs)

        def array(value: Value, example: np.ndarray) -> np.ndarray:
            lengths = [length or 0 for length in shape(value, example.shape)]
            resized = np.resize(example, lengths)
            are_ids = resized.dtype.kind in "iuf" and np.array_equal(resized, resized.round())
            return np.minimum(resized, 1) if are_ids else resized

        other = Given(None, None)
        specs = [Value(shape(value, value.shape), value.dtype, value.name) for value in inputs]
        other.specs = {spec.name: spec for spec in specs} if isinstance(self.specs, dict) else specs
        other.hints = [*map(shape, inputs, self.hints)]
        if self.arrays:
            other.arrays = [*map(array, inputs, in_order(self.arrays, inputs))]
        return other

    def _parse(self, shape: OneShape) -> Value:
        """`?16` is an open axis, with 16 as its hint."""
        text = shape if isinstance(shape, str) else ",".join(str(size or "?") for size in shape)
        text = re.sub(r"[\s()]", "", text).replace("None", "?").rstrip(",")
        if not SHAPE.fullmatch(text):
            raise PortsError(f"--input-shape {text} is not like 224,224,3 or ?,16:int32.")
        sizes, _, dtype = text.partition(":")
        parts = re.split("[,x]", sizes) if sizes else []
        hints = [int(part.lstrip("?") or 0) or None for part in parts]
        fixed = [None if "?" in part else int(part) for part in parts]
        self.hints.append((None, *hints))
        return Value((None, *fixed), dtype or "float32")


def _one_for_each_input(input_shape: OneShape | Sequence[OneShape]) -> Sequence[OneShape]:
    if isinstance(input_shape, str) or not isinstance(input_shape[0], str | list | tuple):
        return [cast(OneShape, input_shape)]
    return cast(Sequence[OneShape], input_shape)


def _is_batch(array: np.ndarray) -> bool:
    if not array.ndim or not array.size:
        return False
    if is_text(array):
        return all(isinstance(item, str) for item in array.flat)
    return array.dtype.kind in "biuf" and bool(np.isfinite(array).all())


def _describe(array: np.ndarray, name: str = "") -> Value:
    dtype = "float32" if array.dtype.kind == "f" else array.dtype.name
    return Value((None, *array.shape[1:]), TEXT if is_text(array) else dtype, name)


def _arrays(example: Any) -> list[np.ndarray] | dict[str, np.ndarray] | None:
    if example is None:
        return None
    with explained("The example is not an array, an .npy file or an .npz file"):
        if isinstance(example, str | os.PathLike) and Path(example).suffix.lower() == ".txt":
            return [_lines(Path(example))]
        if isinstance(example, str | os.PathLike):
            if not leading_bytes(Path(example)).startswith((b"\x93NUMPY", b"PK")):
                raise PortsError(f"{example} is not an .npy, .npz or .txt file.")
            example = np.load(Path(example), allow_pickle=False)
            example = example if isinstance(example, np.ndarray) else dict(example)
        if isinstance(example, Mapping):  # as what a tokenizer gives is
            return {name: _array(array) for name, array in example.items()}
        items = example if isinstance(example, list | tuple) else [example]
        if items and all(isinstance(item, str | bytes) for item in items):  # one input's rows
            items = [items]
        return [_array(item) for item in items]


def _array(item: Any) -> np.ndarray:
    if str(getattr(item, "dtype", "")).endswith("bfloat16"):  # which NumPy itself lacks
        item = item.float() if hasattr(item, "float") else np.asarray(item, np.float32)
    array = np.asarray(item)
    return text_array(item) if is_text(array) else array


def _lines(path: Path) -> np.ndarray:
    return text_array(path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n"))

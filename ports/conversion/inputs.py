"""The inputs that a port is checked on: the user's, or generated ones that suit the model."""

import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ports.errors import PortsError, explained
from ports.files import leading_bytes
from ports.frameworks.structures import flatten, mapped
from ports.graph.core import Graph, Node, Value
from ports.ops.dense import Embedding
from ports.ops.elementwise import Elementwise
from ports.ops.indexing import Gather, OneHot

SHAPE = re.compile(r"((\??\d+|\?)([,x](\??\d+|\?))*)?(:(float32|int32|int64|uint8|bool))?")
MAX_INPUT_VALUES = 1 << 28
MAX_TRACED_LENGTH = 600
BATCH_SIZES = (1, 3)
# Lengths to try for open axes. Odd and unequal ones come first, since they show padding faults.
LENGTHS = [
    (7, 5),
    (12, 10),
    (16, 16),
    (21, 21),
    (32, 32),
    (64, 64),
    (128, 128),
    (256, 256),
    (512, 512),
    (1024, 1024),
]
SIDES = [
    (37, 42),
    (46, 35),
    (77, 82),
    (32, 64),
    (96, 32),
    (64, 128),
    (128, 64),
    (96, 96),
    (224, 224),
    (256, 256),
    (512, 512),
]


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


def candidates(
    graph: Graph, examples: list[np.ndarray] | None, hints: list[tuple[int | None, ...]], case: int
) -> Iterator[list[np.ndarray]]:
    """Inputs for one case, best first. The caller goes on to the next where the source fails."""
    is_open = graph.has_open_axes
    if examples and (case == 0 or not is_open):
        rows = np.arange(BATCH_SIZES[1] if case else min(len(examples[0]), 2)) + case
        yield [
            x[rows % len(x)].astype(v.dtype) for x, v in zip(examples, graph.inputs, strict=True)
        ]
        return
    consumers, random = graph.consumers(), np.random.default_rng(case)
    images = any(value.rank > 3 and None in value.shape[1:] for value in graph.inputs)
    hints = hints or [x.shape for x in examples or ()]
    choices: list[list[tuple[int, ...]]] = []
    for pair in (SIDES if images else LENGTHS) if is_open else LENGTHS[:1]:
        choices.append([_filled(value, case, (), pair) for value in graph.inputs])
    if hints and is_open:
        hinted = [
            [
                _filled(v, case, [n and n * times for n in hint], SIDES[0])
                for v, hint in zip(graph.inputs, hints, strict=True)
            ]
            for times in (1, 2)
        ]
        choices = [hinted[0], *choices] if case == 0 else [*choices, hinted[1]]
    for shapes in choices:
        _refuse_large(shapes)
        yield [
            _generate(v, shape, consumers, random)
            for v, shape in zip(graph.inputs, shapes, strict=True)
        ]


def for_tracing(values: list[Value], given: Given) -> list[Iterator[list[np.ndarray]]]:
    """Two series of inputs, best first, the second far larger along every open axis.

    A stride must not make the two alike. Their values do not matter.
    """
    hints = given.hints or [array.shape for array in flatten(given.arrays or [])]
    images = any(value.rank > 3 for value in values)

    def shapes(hinted: bool, pair: tuple[int, int]) -> list[tuple[int, ...]]:
        rows = zip(values, hints if hinted else [()] * len(values), strict=True)
        return [_filled(value, 0, hint, pair)[1:] for value, hint in rows]

    pairs = (SIDES if images else LENGTHS)[
        : None if any(None in v.shape[1:] for v in values) else 1
    ]
    first = ([shapes(True, pairs[0])] if hints else []) + [shapes(False, pair) for pair in pairs]

    def enlarged(row: list[tuple[int, ...]], times: int) -> list[tuple[int, ...]]:
        sizes = (zip(v.shape[1:], shape, strict=True) for v, shape in zip(values, row, strict=True))
        return [tuple(fixed or n * times for fixed, n in each) for each in sizes]

    def is_modest(row: list[tuple[int, ...]]) -> bool:
        sizes = (
            n
            for v, shape in zip(values, row, strict=True)
            for f, n in zip(v.shape[1:], shape, strict=True)
            if not f
        )
        return max(sizes, default=0) <= MAX_TRACED_LENGTH and max(map(math.prod, row)) <= 1 << 22

    def series(rows: list[Any], batch: int) -> Iterator[list[np.ndarray]]:
        for row in dict.fromkeys(map(tuple, rows)):
            _refuse_large(row)
            yield [np.ones((batch, *shape), v.dtype) for v, shape in zip(values, row, strict=True)]

    larger = ((enlarged(row, times), times) for row in first for times in (64, 16, 8, 4, 2))
    second = [row for row, times in larger if times == 2 or is_modest(row)]
    return [series(first, 2), series(second + first, 3)]


def _refuse_large(shapes: Any) -> None:
    if sum(np.prod(shape, dtype=float) for shape in shapes) > MAX_INPUT_VALUES:
        raise PortsError(f"Inputs of {shapes} hold over {MAX_INPUT_VALUES:,} values, the limit.")


def _filled(value: Value, case: int, hint: Any, pair: tuple[int, int]) -> tuple[int, ...]:
    shape = [BATCH_SIZES[case]]
    for axis, size in enumerate(value.shape[1:], start=1):
        hinted = hint[axis] if hint else None
        shape.append(size or hinted or pair[(axis - 1) % 2])
    return tuple(shape)


def _early_nodes(value: Value, consumers: dict[Value, list[Node]]) -> list[tuple[Node, Value]]:
    """The nodes that an input reaches before it has passed through any weights."""
    found: list[tuple[Node, Value]] = []
    pending, seen = [value], {value}
    while pending and len(found) < 200:
        value = pending.pop(0)
        for node in consumers.get(value, ()):
            found.append((node, value))
            if not any(hasattr(part, "trainable") for part in node.op.parts()):
                pending += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)
    return found


def _generate(
    value: Value,
    shape: tuple[int, ...],
    consumers: dict[Value, list[Node]],
    random: np.random.Generator,
) -> np.ndarray:
    """Valid ids for an embedding, pixels for a model that rescales, and some steps to mask."""
    limits, masked, pixels, positive = [], None, value.dtype == "uint8", False
    for node, reached in _early_nodes(value, consumers):
        op, constants = node.op, [v.constant for v in node.inputs if v.constant is not None]
        if isinstance(op, Embedding | OneHot):
            limits.append(len(op.table.array) if isinstance(op, Embedding) else op.depth)
        elif isinstance(op, Gather) and reached is node.inputs[1]:
            limits.append(node.inputs[0].shape[op.axis] or 1)
        elif isinstance(op, Elementwise):
            largest = np.abs(constants[0]).max() if constants else 1
            pixels |= (op.name == "Mul" and 0 < largest < 0.02) or (
                op.name in ("RealDiv", "Sub") and 50 < largest < 256
            )
            positive |= op.name in ("Log", "Log1p", "Sqrt", "Rsqrt", "Pow")
            masked = (
                constants[0].flat[0] if op.name in ("NotEqual", "Equal") and constants else masked
            )
    array: np.ndarray
    if limits or (not value.dtype.startswith("float") and not pixels):
        array = random.integers(0, min(limits, default=2), shape)
    elif pixels or positive:
        array = random.uniform(0.1, 255 if pixels else 1, shape)
    else:
        array = random.normal(size=shape)
    if masked is not None and len(shape) > 1:  # at the end, then at the start and in the middle too
        steps = random.random(shape[:2]) < 0.3
        steps[0], steps[1:2, 0] = np.arange(shape[1]) >= max(1, shape[1] - 2), True
        array[steps] = masked
    return array.astype(value.dtype)

"""What a model's own Python sees of an open axis while it is traced.

TensorFlow would show it `None`, where a real call shows a number, and the two may take different
branches. So it gets a symbol, which is no `None`, becomes a tensor where one is needed, and
records each comparison. Keras and TensorFlow go on seeing `None`.
"""

import math
import numbers
import operator
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partialmethod
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.framework.ops import SymbolicTensor

from ports.frameworks.raising import package_of
from ports.graph.signature import Shapes

LIBRARIES = ("keras", "tf_keras", "tensorflow", "numpy", "optree", "ports")
# They ask on behalf of their caller.
GETTERS = ("get_shape", "int_shape", "__instancecheck__")
# In code that AutoGraph has rewritten, these make each call and run each plain loop.
AUTOGRAPH = "tensorflow.python.autograph."
RELAYS = re.compile(r"converted_call|_call_unconverted|_py_\w+")
SIGNS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%"}
RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
TENSOR_COMPARISONS = {
    "eq": tf.equal, "ne": tf.not_equal,
    "lt": tf.less, "le": tf.less_equal, "gt": tf.greater, "ge": tf.greater_equal,
}  # fmt: skip


def _user_frame(getters: tuple[str, ...] = GETTERS) -> FrameType | None:
    """The frame that called into this module, if it is the model's own code."""
    frame = sys._getframe(1)
    while frame.f_back and (frame.f_globals is globals() or frame.f_code.co_name in getters):
        frame = frame.f_back
    if RELAYS.fullmatch(frame.f_code.co_name):
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(AUTOGRAPH):
            frame = frame.f_back
    return None if package_of(frame) in LIBRARIES else frame


@dataclass(frozen=True, eq=False)
class Decision:
    """A comparison of sizes, as it came out."""

    a: "OpenSize"
    relation: str
    b: "OpenSize | int"
    holds: bool
    place: str


@dataclass
class Watcher:
    shapes: Shapes  # of inputs, by which comparisons are decided
    flipped: int | None = None  # the decision that goes the other way, to see where that leads
    decisions: list[Decision] = field(default_factory=list)

    def sample(self, tensor: tf.Tensor, axis: int) -> int:
        """Any length would be sound, since the port checks the outcome. The inputs' is likely."""
        alike = (shape for shape in self.shapes if len(shape) == tensor.shape.rank)
        shape = next(alike, next(iter(self.shapes), (2,)))
        return shape[min(axis, len(shape) - 1)]

    def decide(self, a: "OpenSize", name: str, b: "OpenSize | int", frame: FrameType) -> bool:
        holds = getattr(operator, name)(a.sample, getattr(b, "sample", b))
        if self.flipped == len(self.decisions):
            holds = not holds
        place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        self.decisions.append(Decision(a, RELATIONS[name], b, holds, place))
        return holds

    @contextmanager
    def watching(self, graph: tf.Graph) -> Iterator[None]:
        """Tensors of other graphs, and so of other threads, stay as they are."""

        def shape(tensor: tf.Tensor) -> tf.TensorShape:
            plain = tf.Tensor.shape.fget(tensor)
            if not (plain.rank and None in plain._dims and _is_within(tensor, graph)):
                return plain
            if _user_frame():
                return WatchedShape(self, tensor, range(plain.rank), plain._dims)
            asks_keras = sys._getframe(1).f_code.co_name == "shape" and _user_frame(("shape",))
            return OpsShape(tensor, plain._dims) if asks_keras else plain

        SymbolicTensor.shape = property(shape)
        try:
            yield
        finally:
            del SymbolicTensor.shape


def _is_within(tensor: tf.Tensor, graph: tf.Graph) -> bool:
    owner = tensor.graph
    while owner is not None and owner is not graph:
        owner = getattr(owner, "outer_graph", None)
    return owner is graph


class SizeTensor(SymbolicTensor):
    """Passes for the `int` that `keras.ops.shape` gives in a real call."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int if _user_frame() else SymbolicTensor


class OpsShape(tf.TensorShape):
    """For `keras.ops.shape`, which would put plain tensors in place of None."""

    def __init__(self, tensor: tf.Tensor, sizes: Sequence[int | None]) -> None:
        super().__init__(sizes)
        self.tensor = tensor

    def as_list(self) -> list[Any]:
        sizes, dynamic = list(self._dims), tf.shape(self.tensor)
        for axis in (axis for axis, size in enumerate(self._dims) if size is None):
            sizes[axis] = dynamic[axis]
            sizes[axis].__class__ = SizeTensor
        return sizes


class WatchedShape(tf.TensorShape):
    def __init__(
        self, watcher: Watcher, tensor: tf.Tensor, axes: range, sizes: Sequence[int | None]
    ) -> None:
        super().__init__(sizes)
        self.watcher, self.tensor, self.axes = watcher, tensor, axes

    def as_list(self) -> list[Any]:
        if not _user_frame():
            return list(self._dims)
        return [
            OpenSize(self.watcher, self.tensor, axis) if size is None else size
            for axis, size in zip(self.axes, self._dims, strict=True)
        ]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return WatchedShape(self.watcher, self.tensor, self.axes[key], self._dims[key])
        return self.as_list()[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.as_list())

    def __eq__(self, other: object) -> bool:
        if _user_frame() and isinstance(other, tf.TensorShape | list | tuple):
            return self.as_list() == list(other)
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tf.TensorShape.__hash__

    @property
    def dims(self) -> list[Any]:
        return [n if type(n) is OpenSize else tf.compat.v1.Dimension(n) for n in self.as_list()]

    def is_fully_defined(self) -> bool:
        return bool(_user_frame()) or None not in self._dims

    def num_elements(self) -> Any:
        return math.prod(self.as_list()) if self.is_fully_defined() else None


class OpenSize:
    """`recipe` is a tensor and its axis, or the name of an operator and its two operands."""

    def __init__(self, watcher: Watcher, *recipe: Any) -> None:
        self.watcher, self.recipe = watcher, recipe
        self.tensors: list[tf.Tensor] = []  # that it has become

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` finds: a tensor, but an unknown size in `set_shape` and its like."""
        if sys._getframe(1).f_globals.get("__name__") == tf.TensorShape.__module__:
            return tf.compat.v1.Dimension
        return int if _user_frame() else SymbolicTensor

    @property
    def value(self) -> Any:
        """As a `Dimension` has."""
        return self if _user_frame() else None

    @property
    def sample(self) -> int:
        first, *rest = self.recipe
        if not isinstance(first, str):
            return self.watcher.sample(*self.recipe)
        return getattr(operator, first)(*(getattr(item, "sample", item) for item in rest))

    def as_tensor(self) -> tf.Tensor:
        first, *rest = self.recipe
        if isinstance(first, str):
            tensor = getattr(operator, first)(*map(tf.convert_to_tensor, rest))
        else:
            tensor = tf.shape(first)[rest[0]]
        self.tensors.append(tensor)
        return tensor

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "shape", "ndim", "op", "graph", "get_shape"):
            return getattr(self.as_tensor(), name)
        raise AttributeError(name)

    def compute(self, name: str, swap: bool, other: Any) -> Any:
        a, b = (other, self) if swap else (self, other)
        if name in SIGNS and _is_size(other):
            return OpenSize(self.watcher, name, a, b)
        # A number would take on the type of the other operand.
        dtype = other.dtype if tf.is_tensor(other) and not _is_size(other) else tf.float32
        return getattr(operator, name)(*(tf.cast(_plain(item), dtype) for item in (a, b)))

    def compare(self, name: str, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return name == "ne"
        if (frame := _user_frame()) and _is_size(other):
            if "ag__" in frame.f_code.co_freevars:  # AutoGraph makes a branch of it
                return TENSOR_COMPARISONS[name](self.as_tensor(), _plain(other))
            return self.watcher.decide(self, name, other, frame)
        return self.compute(name, False, other)

    def __bool__(self) -> bool:
        return self != 0 if isinstance(self.recipe[0], str) else True

    def __neg__(self) -> Any:
        return self.compute("sub", True, 0)

    def __int__(self) -> int:
        raise TypeError("it needs the size of an open axis as a plain Python number")

    __index__ = __float__ = __hash__ = __int__

    def __repr__(self) -> str:
        return "None"

    __str__ = __repr__


def _is_size(item: object) -> bool:
    return type(item) is OpenSize or issubclass(type(item), numbers.Integral)


def _plain(item: Any) -> Any:
    return item.as_tensor() if type(item) is OpenSize else item


def _converted(
    size: OpenSize, dtype: tf.DType | None = None, name: str | None = None, as_ref: bool = False
) -> tf.Tensor:
    return tf.cast(size.as_tensor(), dtype or tf.int32)


for _name in (*SIGNS, "truediv", "pow"):
    setattr(OpenSize, f"__{_name}__", partialmethod(OpenSize.compute, _name, False))
    setattr(OpenSize, f"__r{_name}__", partialmethod(OpenSize.compute, _name, True))
for _name in RELATIONS:
    setattr(OpenSize, f"__{_name}__", partialmethod(OpenSize.compare, _name))
tf.register_tensor_conversion_function(OpenSize, _converted, priority=0)

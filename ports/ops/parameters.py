"""The types that readers' parameters share.

Only a plain `int` is checked: `reads_torch` refuses an open size or a tensor in its place.
"""

from typing import TypeAlias, TypeVar

from ports.graph.core import Size, Value

T = TypeVar("T")

OneOrMany: TypeAlias = T | list[T] | tuple[T, ...]
Ints = OneOrMany[int]  # one for all axes, or one for each
Sizes = OneOrMany[Size]  # the same, where they may be open
Dims = Ints | None  # PyTorch's `dim`, where None is every axis
TensorOrNumber = Value | float

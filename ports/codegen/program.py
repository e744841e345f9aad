"""The target's code before it has names: a list of steps, and the members that they call.

In a step's code `$7` is a variable, and `@@` is the step's member.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ports.codegen.tree import Omittable
from ports.graph.core import Initializer, Origin, Weight
from ports.graph.mapping import UNCHANGED, Mapping

VARIABLE = re.compile(r"\$\d+")
MEMBER = "@@"
MAX_WRITTEN_CONSTANT = 16  # larger ones go in a file beside the code
PARAMETER, BUFFER = "parameter", "buffer"  # the kinds of member that are bare tensors


class Code(str):
    """Text that `literal` writes as it is."""


def literal(value: Any) -> str:
    """Source code for a number, a string, or a list or tuple of them."""
    if isinstance(value, Code):
        return value
    if isinstance(value, np.ndarray):
        return literal(value[()] if value.ndim == 0 else list(value))
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float | np.floating):
        if not math.isfinite(value):
            return f"float('{value}')"
        # The shortest digits that give this number: 0.1 and not 0.10000000149.
        is_largest = abs(float(value)) == float(
            np.finfo(np.float32).max
        )  # whose shortest digits overflow
        return repr(float(value if is_largest else str(value)))
    return repr(value.item() if isinstance(value, np.generic) else value)


@dataclass(frozen=True)
class Argument:
    name: str
    code: str
    positional: bool = False
    default: str | None = None
    kind: str = "int"  # its annotation, should it become a parameter

    @classmethod
    def of(cls, name: str, value: Any, positional: bool = False) -> "Argument":
        default = literal(value.default) if isinstance(value, Omittable) else None
        value = value.value if isinstance(value, Omittable) else value
        kind = type(value).__name__ if isinstance(value, int | float | str) else "Any"
        kind = (
            "tuple[int, ...]"
            if isinstance(value, tuple)
            else "Any"
            if isinstance(value, Code)
            else kind
        )
        return cls(name, literal(value), positional, default, kind)

    def written(self) -> str | None:
        if self.code == self.default:
            return None
        return self.code if self.positional else f"{self.name}={self.code}"


def keywords(**values: Any) -> list[Argument]:
    return [Argument.of(name, value) for name, value in values.items()]


def invoke(function: str, *positional: Any, **named: Any) -> str:
    """The code of a call. Positional strings are code already."""
    arguments = [item if isinstance(item, str) else literal(item) for item in positional]
    arguments += filter(None, (argument.written() for argument in keywords(**named)))
    return f"{function}({', '.join(arguments)})"


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor of the port, and the source's weights that fill it."""

    array: np.ndarray
    sources: tuple[Weight, ...] = ()  # none: it has no counterpart, and never trains
    initializers: tuple[Initializer, ...] = ()
    mapping: Mapping = UNCHANGED
    statistic: bool = False

    @classmethod
    def of(cls, weight: Weight, mapping: Mapping = UNCHANGED, statistic: bool = False) -> "Tensor":
        initializers = (weight.initializer,) if weight.initializer else ()
        return cls(mapping.to_torch(weight.array), (weight,), initializers, mapping, statistic)

    @classmethod
    def optional(cls, weight: Weight | None) -> "Tensor | None":
        return cls.of(weight) if weight else None

    @classmethod
    def filled(cls, shape: tuple[int, ...], value: float) -> "Tensor":
        return cls(np.full(shape, value, np.float32), (), (Initializer("constant", (value,)),))

    @property
    def trainable(self) -> bool:
        return any(weight.trainable for weight in self.sources)


@dataclass(eq=False)
class Member:
    """A module or tensor that is made in `__init__`. A folded block's instance is one too."""

    kind: "str | Block"
    arguments: list[Argument]
    tensors: dict[str, Tensor] = field(default_factory=dict)  # a bare tensor is under ""
    children: list["Member"] = field(default_factory=list)  # in the order of its block's members
    epilogue: tuple[str, ...] = ()  # lines that follow its making, with {0} for itself
    name: str = ""
    named: bool = True
    part: str = ""  # which of its layer's members it is
    source: str = ""  # the layer's name in the source

    @classmethod
    def module(
        cls,
        kind: str,
        positional: dict[str, Any],
        tensors: dict[str, Tensor | None] | None = None,
        **named: Any,
    ) -> "Member":
        arguments = [Argument.of(name, value, True) for name, value in positional.items()]
        present = {name: tensor for name, tensor in (tensors or {}).items() if tensor}
        return cls(kind, arguments + keywords(**named), present)

    def walk(self, path: str = "") -> Iterator[tuple[str, "Member"]]:
        """Itself and every member below it, with dotted paths."""
        yield path, self
        if isinstance(self.kind, Block):
            for attribute, child in zip(self.kind.attributes, self.children, strict=True):
                yield from child.walk(joined(path, attribute))


def joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


@dataclass(eq=False)
class Step:
    targets: str
    code: str
    origin: Origin
    member: Member | None = None
    # layer, norm, activation, noise or block; move or prelude; cheap, so repeated and not named
    role: str = ""

    @property
    def inputs(self) -> list[str]:
        return VARIABLE.findall(self.code)

    @property
    def outputs(self) -> list[str]:
        return VARIABLE.findall(self.targets)


@dataclass(eq=False)
class Block:
    """A class of the port. Its steps and members are those of its first instance."""

    name: str
    steps: list[Step]
    inputs: list[str]
    outputs: list[str]
    members: list[Member]
    attributes: list[str]
    parameters: list[str] = field(default_factory=list)
    # Each member's arguments, with a parameter's name where the instances differ.
    arguments: list[list[Argument]] = field(default_factory=list)

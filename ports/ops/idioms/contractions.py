"""A matrix product and an einsum of two tensors in one form: a letter for each axis."""

import string
from dataclasses import dataclass

from ports.graph.core import Node, Value
from ports.ops.dense import Einsum, MatMul
from ports.ops.idioms.matching import Surroundings
from ports.ops.registry import Call
from ports.ops.shape import Transpose, transposed


@dataclass(frozen=True)
class Lettered:
    value: Value
    letters: str

    def sizes(self, letters: str) -> tuple[int | None, ...]:
        return tuple(self.value.shape[axis] for axis in self.axes(letters))

    def axes(self, letters: str) -> tuple[int, ...]:
        return tuple(map(self.letters.index, letters))

    def shared_with(self, other: "Lettered") -> str:
        return "".join(letter for letter in self.letters if letter in other.letters)

    def missing_in(self, other: "Lettered") -> str:
        return "".join(letter for letter in self.letters if letter not in other.letters)

    def arranged(self, call: Call, letters: str) -> Value:
        """Its value, with the axes in this order."""
        return transposed(call, self.value, self.axes(letters))

    def untransposed(self, around: Surroundings) -> "Lettered":
        node = around.maker(self.value)
        if not (node and isinstance(node.op, Transpose)):
            return self
        letters = "".join(
            letter for _, letter in sorted(zip(node.op.axes, self.letters, strict=True))
        )
        return Lettered(node.inputs[0], letters).untransposed(around)


@dataclass(frozen=True)
class Contraction:
    left: Lettered
    right: Lettered
    result: Lettered

    def both_orders(self) -> list[tuple[Lettered, Lettered]]:
        return [(self.left, self.right), (self.right, self.left)]


def contraction(node: Node) -> Contraction | None:
    """None for another step, and for an einsum that takes a diagonal or sums by itself."""
    if isinstance(node.op, MatMul):
        equation = "...ij,...jk->...ik"
    elif isinstance(node.op, Einsum) and "->" in node.op.equation:
        equation = node.op.equation
    else:
        return None
    values = (*node.inputs, *node.outputs)
    if len(values) != 3 or any(value.dtype != "float32" for value in values):
        return None
    terms = equation.replace("->", ",").split(",")
    terms = [_spelled_out(term, value.rank) for term, value in zip(terms, values, strict=True)]
    for term, value in zip(terms, values, strict=True):
        if len(set(term)) != value.rank or len(term) != value.rank:
            return None
    if any("".join(terms).count(letter) < 2 for letter in "".join(terms)):
        return None
    return Contraction(*map(Lettered, values, terms))


def _spelled_out(term: str, rank: int) -> str:
    """Digits stand for the axes of `...`, counted from the right as in broadcasting."""
    count = max(rank - len(term.replace("...", "")), 0)
    return term.replace("...", string.digits[:count][::-1])

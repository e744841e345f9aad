"""What a rule for the sizes of a function's results works with, and how it is found."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ports.frameworks.structures import flatten
from ports.frameworks.torch.guards import Guards
from ports.graph.formulas import Formula, larger, smaller
from ports.graph.signature import Condition
from ports.ops.parameters import OneOrMany
from ports.ops.registry import SYNONYMS

Sizes = tuple[Formula, ...]
Amount = Formula | int  # a number among the arguments, which may follow an open size
Amounts = OneOrMany[Amount]
ZERO, ONE = Formula.of(0), Formula.of(1)


@dataclass(frozen=True)
class Operand:
    """A tensor, to a rule."""

    sizes: Sizes
    dtype: str

    @property
    def rank(self) -> int:
        return len(self.sizes)

    def with_axis(self, axis: int, *sizes: Amount) -> Sizes:
        axis %= self.rank
        return *self.sizes[:axis], *map(Formula.of, sizes), *self.sizes[axis + 1 :]


@dataclass
class Context:
    name: str
    guards: Guards
    shapes: list[tuple[int, ...]]  # of the results, in this run
    place: Callable[[], str]

    def smaller(self, a: Amount, b: Amount) -> Formula:
        return smaller(Formula.of(a), Formula.of(b), self.guards.least)

    def larger(self, a: Amount, b: Amount) -> Formula:
        return larger(Formula.of(a), Formula.of(b), self.guards.least)

    def sample(self, size: Amount) -> int:
        return Formula.of(size).at(self.guards.lengths)

    def require(self, a: Formula, relation: str, b: Formula | int) -> None:
        self.guards.require(Condition.that(a, relation, b, self.place()))


Rule = TypeVar("Rule", bound=Callable[..., Sequence[Amount] | Sequence[Sequence[Amount]] | None])
RULES: dict[str, tuple[Callable[..., Any], inspect.Signature, bool]] = {}


def rule(*names: str, takes_scalars: bool = False) -> Callable[[Rule], Rule]:
    """It has the function's parameters, and gives the sizes of a result or a list of them.

    Unless it `takes_scalars`, it is not asked where a tensor without axes may stand for a size.
    """

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, (function, inspect.signature(function), takes_scalars)))
        return function

    return register


def by_rule(
    context: Context, args: Sequence[object], kwargs: dict[str, object]
) -> list[Sizes] | None:
    """None where there is no rule for this form of the call."""
    if context.name not in RULES:
        return None
    function, parameters, takes_scalars = RULES[context.name]
    kwargs = {SYNONYMS.get(name, name): item for name, item in kwargs.items()}
    try:
        parameters.bind(context, *args, **kwargs)
    except TypeError:
        return None
    tensors = [item for item in flatten((args, kwargs)) if isinstance(item, Operand)]
    if not takes_scalars and any(not tensor.rank for tensor in tensors):
        return None
    found = function(context, *args, **kwargs)
    if found is None:
        return None
    return [tuple(map(Formula.of, row)) for row in (found if isinstance(found, list) else [found])]

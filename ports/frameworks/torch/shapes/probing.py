"""Which axes a function hands on to its results, found by calling it with one size changed."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch

from ports.errors import ModelError, users_code
from ports.frameworks.structures import flatten, mapped
from ports.frameworks.torch.shapes.rules import Context, Operand, Sizes
from ports.graph.formulas import Formula

MAX_TIED = 3  # formulas that a function may need to be equal
Probes = dict[
    Hashable, list[tuple[int, ...]] | None
]  # the shapes that calls gave; None if they raised


def by_probing(
    context: Context,
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: dict[str, object],
    probes: Probes,
) -> list[Sizes]:
    """An axis that follows an open size in any other way than by being it is `Unknown`."""
    numbers, axes = dict[Formula, None](), dict[Formula, None]()

    def collect(item: object) -> None:
        if isinstance(item, Formula):
            numbers[item] = None
        elif isinstance(item, Operand):
            axes.update(dict.fromkeys(size for size in item.sizes if size.constant is None))

    mapped(collect, (args, kwargs))
    results = [[Formula.of(size) for size in shape] for shape in context.shapes]
    waiting = [*(axes | numbers)]
    while waiting:
        for tied, length in _changes(context, waiting):
            shapes = _probe(context, function, (args, kwargs), dict.fromkeys(tied, length), probes)
            if shapes is not None:
                _enter(context, results, shapes, tied, length)
                break
        else:  # the function takes an axis at this length only
            tied = waiting[:1]
            if tied[0] in numbers:
                return [tuple(map(context.guards.unknown, shape)) for shape in context.shapes]
        waiting = [formula for formula in waiting if formula not in tied]
    return [tuple(sizes) for sizes in results]


def _changes(context: Context, formulas: list[Formula]) -> Iterator[tuple[list[Formula], int]]:
    """The first formula, with ever more of those that may be tied to it, and another length."""
    first, *rest = formulas
    length = context.sample(first)
    alike = [formula for formula in rest if context.sample(formula) == length]
    for other in filter(None, (2 * length + 1, length - 1)):
        for count in (*range(min(len(alike), MAX_TIED)), len(alike)):
            for others in itertools.combinations(alike, count):
                yield [first, *others], other


def _probe(
    context: Context,
    function: Callable[..., object],
    arguments: object,
    changed: dict[Formula, int],
    probes: Probes,
) -> list[tuple[int, ...]] | None:
    def length(size: Formula) -> int:
        return changed.get(size) or context.sample(size)

    def described(item: object) -> object:
        if isinstance(item, Operand):
            return [*map(length, item.sizes)], item.dtype
        return length(item) if isinstance(item, Formula) else item

    def made(item: object) -> object:
        if isinstance(item, Operand):
            return torch.zeros([*map(length, item.sizes)], dtype=getattr(torch, item.dtype))
        return described(item)

    key = function, repr(mapped(described, arguments))
    if key not in probes:
        args, kwargs = mapped(made, arguments)
        try:
            with users_code():
                returned = _called(function, args, kwargs)
        except ModelError:
            probes[key] = None
        else:
            tensors = (item for item in flatten(returned) if isinstance(item, torch.Tensor))
            probes[key] = [tuple(tensor.shape) for tensor in tensors]
    return probes[key]


def _called(
    function: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
) -> object:
    """A matrix of zeros has no inverse, so linear algebra is asked without values."""

    def without_values(item: object) -> object:
        return item.to("meta") if isinstance(item, torch.Tensor) else item

    try:
        return function(*args, **kwargs)
    except torch.linalg.LinAlgError:
        return function(*mapped(without_values, args), **mapped(without_values, kwargs))


def _enter(
    context: Context,
    results: list[list[Formula]],
    shapes: list[tuple[int, ...]],
    tied: list[Formula],
    length: int,
) -> None:
    formula, before = functools.reduce(context.larger, tied), context.sample(tied[0])
    if [*map(len, shapes)] != [*map(len, context.shapes)]:  # even the count of results follows it
        context.require(formula, "==", before)
        return
    for sizes, old, new in zip(results, context.shapes, shapes, strict=True):
        for axis in range(len(sizes)):
            if (old[axis], new[axis]) == (before, length):
                is_first = sizes[axis].constant is not None
                sizes[axis] = formula if is_first else context.larger(sizes[axis], formula)
            elif old[axis] != new[axis]:
                sizes[axis] = context.guards.unknown(old[axis])

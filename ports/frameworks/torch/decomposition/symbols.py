"""PyTorch's symbols for open sizes, and the graph's values that they stand for."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from ports.graph.core import Size, Value
from ports.graph.formulas import Formula
from ports.graph.signature import Condition
from ports.ops.lengths import combined
from ports.ops.registry import Call, RefusedError
from ports.ops.sizes import arithmetic

SIGNS = {"Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%"}
UNFOLLOWED = "its steps depend on the size of an open axis"


class Symbols:
    def __init__(self, call: Call) -> None:
        self.call, self.environment = call, ShapeEnv(duck_shape=False)
        self._by_formula: dict[Formula, Any] = {}
        self._formulas: dict[Any, Formula] = {}
        self._sizes: dict[Any, Size] = {}
        self._in_traces: tuple[dict[Any, int], ...] = {}, {}
        self._harmless: set[int] = set()  # places among the guards

    def symbol(self, formula: Formula, size: Size, lengths: tuple[int, int]) -> torch.SymInt:
        """For a size with these lengths in the two traces."""
        if formula not in self._by_formula:
            hint = lengths[0] if lengths[0] > 1 else lengths[1]
            if hint < 2:  # PyTorch makes no symbol of these
                raise RefusedError(UNFOLLOWED)
            source = ConstantSource(f"size{len(self._by_formula)}")
            symbol = self.environment.create_symbol(hint, source, DimDynamic.DYNAMIC)
            self._by_formula[formula] = self.environment.create_symintnode(symbol, hint=hint)
            self._sizes[symbol], self._formulas[symbol] = size, formula
            for known, length in zip(self._in_traces, lengths, strict=True):
                known[symbol] = length
        return self._by_formula[formula]

    def like(self, tensor: torch.Tensor) -> Value:
        """Its shape and type."""
        lengths = [_expression(size) for size in tensor.shape]
        shape = tuple(n if isinstance(n, int) else None for n in lengths)
        examples = tuple(
            tuple(n if isinstance(n, int) else int(n.subs(known)) for n in lengths)
            for known in self._in_traces
        )
        return Value(shape, str(tensor.dtype).removeprefix("torch."), examples=examples)

    def size(self, number: torch.SymInt) -> Size:
        return _evaluated(
            _expression(number), self._sizes, functools.partial(arithmetic, self.call)
        )

    @contextmanager
    def only_for_shapes(self) -> Iterator[None]:
        """What PyTorch assumes while it works out strides does not bind the op's reader."""
        start = len(self.environment.guards)
        yield
        self._harmless.update(range(start, len(self.environment.guards)))

    def conditions(self) -> list[Condition]:
        """The open sizes that it took to be equal. Any other assumption about one is refused."""
        found = []
        for place, guard in enumerate(self.environment.guards):
            sides = guard.expr.args if guard.expr.is_Equality else ()
            if sides and not any(side.is_number for side in sides):
                a, b = (_evaluated(side, self._formulas, _combined) for side in sides)
                if (a - b).is_known and all(guard.expr.subs(known) for known in self._in_traces):
                    found.append(Condition.that(a, "==", b, self.call.origin.place))
                    continue
            if place not in self._harmless:
                raise RefusedError(UNFOLLOWED)
        if any(new.is_number for new in self.environment.replacements.values()):
            raise RefusedError(UNFOLLOWED)
        return found


def _combined(sign: str, a: Formula | int, b: Formula | int) -> Formula:
    return combined(sign, Formula.of(a), Formula.of(b))


def _evaluated(expression: Any, symbols: dict[Any, Any], combine: Callable[..., Any]) -> Any:
    """A SymPy expression in other terms: `combine` takes a sign and its two operands."""
    if isinstance(expression, int) or expression.is_Integer:
        return int(expression)
    if expression in symbols:
        return symbols[expression]
    if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
        sign, operands = "*", [expression.base] * int(expression.exp)
    elif type(expression).__name__ in SIGNS:
        sign, operands = SIGNS[type(expression).__name__], list(expression.args)
    else:
        raise RefusedError(UNFOLLOWED)
    number, rest = expression.as_coeff_Add()
    if number < 0:  # `n - 1`, and not `-1 + n`
        sign, operands = "-", [rest, -number]
    parts = (_evaluated(operand, symbols, combine) for operand in operands)
    return functools.reduce(functools.partial(combine, sign), parts)


def _expression(size: int | torch.SymInt) -> Any:
    """An integer, or a SymPy expression."""
    if isinstance(size, int):
        return size
    expression = size.node.expr
    if expression.is_number:
        return int(expression)
    if size.node.hint is None:
        raise RefusedError("a shape in it depends on the values in a tensor")
    return expression

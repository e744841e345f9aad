"""PyTorch's symbols for open sizes, and the graph's values that they stand for."""

import functools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from ports.graph.core import Size, Value
from ports.ops.registry import Call, RefusedError
from ports.ops.sizes import arithmetic

SIGNS = {"Add": "+", "Mul": "*", "FloorDiv": "//", "CleanDiv": "//", "Max": "max", "Min": "min"}
SIGNS |= {"Mod": "%", "PythonMod": "%"}
UNFOLLOWED = "its steps depend on the size of an open axis"


class Symbols:
    def __init__(self, call: Call) -> None:
        self.call, self.environment = call, ShapeEnv(duck_shape=False)
        self._by_key: dict[Hashable, Any] = {}
        self._sizes: dict[Any, Size] = {}
        self._in_traces: tuple[dict[Any, int], ...] = {}, {}
        self._harmless: set[int] = set()  # places among the guards

    def symbol(self, key: Hashable, size: Size, lengths: tuple[int, int]) -> torch.SymInt:
        """For a size with these lengths in the two traces. Equal keys give one symbol."""
        if key not in self._by_key:
            hint = lengths[0] if lengths[0] > 1 else lengths[1]
            if hint < 2:  # PyTorch makes no symbol of these
                raise RefusedError(UNFOLLOWED)
            source = ConstantSource(f"size{len(self._by_key)}")
            symbol = self.environment.create_symbol(hint, source, DimDynamic.DYNAMIC)
            self._by_key[key] = self.environment.create_symintnode(symbol, hint=hint)
            self._sizes[symbol] = size
            for known, length in zip(self._in_traces, lengths, strict=True):
                known[symbol] = length
        return self._by_key[key]

    def like(self, tensor: torch.Tensor) -> Value:
        """Its shape and type."""
        formulas = [_formula(size) for size in tensor.shape]
        shape = tuple(formula if isinstance(formula, int) else None for formula in formulas)
        examples = tuple(
            tuple(n if isinstance(n, int) else int(n.subs(known)) for n in formulas)
            for known in self._in_traces
        )
        return Value(shape, str(tensor.dtype).removeprefix("torch."), examples=examples)

    def size(self, number: torch.SymInt) -> Size:
        return self._computed(_formula(number))

    def _computed(self, formula: Any) -> Size:
        if isinstance(formula, int) or formula.is_Integer:
            return int(formula)
        if formula in self._sizes:
            return self._sizes[formula]
        if formula.is_Pow and formula.exp.is_Integer and formula.exp > 0:
            sign, operands = "*", [formula.base] * int(formula.exp)
        elif type(formula).__name__ in SIGNS:
            sign, operands = SIGNS[type(formula).__name__], list(formula.args)
        else:
            raise RefusedError(UNFOLLOWED)
        if sign == "+" and formula.as_coeff_Add()[0] < 0:  # `n - 1`, and not `-1 + n`
            number, rest = formula.as_coeff_Add()
            sign, operands = "-", [rest, -number]
        combine = functools.partial(arithmetic, self.call, sign)
        return functools.reduce(combine, map(self._computed, operands))

    @contextmanager
    def only_for_shapes(self) -> Iterator[None]:
        """What PyTorch assumes while it works out strides does not bind the op's reader."""
        start = len(self.environment.guards)
        yield
        self._harmless.update(range(start, len(self.environment.guards)))

    def require_followed(self) -> None:
        """Refuse a decomposition that compared an open size, or took it as a number."""
        compared = len(self.environment.guards) > len(self._harmless)
        if compared or any(new.is_number for new in self.environment.replacements.values()):
            raise RefusedError(UNFOLLOWED)


def _formula(size: int | torch.SymInt) -> Any:
    """An integer, or a SymPy expression."""
    if isinstance(size, int):
        return size
    formula = size.node.expr
    if formula.is_number:
        return int(formula)
    if size.node.hint is None:
        raise RefusedError("a shape in it depends on the values in a tensor")
    return formula

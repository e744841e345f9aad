"""What a model's Python gets from `tensor.item()`, so that a port can follow it.

It computes as the tensor would, and a comparison is a decision like any other.
"""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partialmethod
from typing import Any, NoReturn

import torch

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
RELATIONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Item:
    __hash__ = None  # type: ignore[assignment]  # or a dict would silently miss it

    def __init__(
        self,
        tensor: torch.Tensor,
        aside: Callable[[], AbstractContextManager[None]],
        refuse: Callable[[], NoReturn],
    ) -> None:
        """Calls made `aside` are those that a real run leaves to Python."""
        self.tensor, self.aside, self.refuse = tensor, aside, refuse

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return float if self.tensor.is_floating_point() else int

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        """PyTorch then lets it through to the tracer, which passes the tensor."""
        raise TypeError("this number has outlived its trace")

    def compute(self, name: str, swap: bool, other: object) -> Any:
        if isinstance(other, torch.Tensor):
            return NotImplemented
        a, b = self.tensor, tensor_of(other)
        with self.aside():
            result = getattr(operator, name)(*((b, a) if swap else (a, b)))
            return bool(result) if name in RELATIONS else Item(result, self.aside, self.refuse)

    def __bool__(self) -> bool:
        return self.compute("ne", False, 0)

    def __neg__(self) -> Any:
        return self.compute("mul", False, -1)

    def __abs__(self) -> "Item":
        with self.aside():
            return Item(self.tensor.abs(), self.aside, self.refuse)

    def __float__(self, *_: object) -> NoReturn:
        self.refuse()

    __int__ = __index__ = __round__ = __trunc__ = __array__ = __float__

    def __format__(self, specification: str) -> str:
        return "a number"  # for a message


for _name in ARITHMETIC:
    setattr(Item, f"__{_name}__", partialmethod(Item.compute, _name, False))
    setattr(Item, f"__r{_name}__", partialmethod(Item.compute, _name, True))
for _name in RELATIONS:
    setattr(Item, f"__{_name}__", partialmethod(Item.compute, _name, False))


def tensor_of(item: Any) -> Any:
    return item.tensor if type(item) is Item else item

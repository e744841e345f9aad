"""What every listener to PyTorch's calls needs of one: its name and its tensors."""

from typing import Any

import torch

from ports.frameworks.structures import flatten, mapped
from ports.frameworks.torch.lengths import sample_of


def call_name(function: Any) -> str:
    """`add` for `torch.add`, `x.add_` and `x + y`; `shape` for `x.shape`."""
    name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
    return name.strip("_") if name.startswith("__") else name.removesuffix("_")


def call_plainly(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def plain(item: Any) -> Any:
        numbers = mapped(sample_of, item)
        return torch.Size(numbers) if isinstance(item, torch.Size) else numbers

    return function(*map(plain, args), **{name: plain(item) for name, item in kwargs.items()})


def tensors_in(structure: object) -> list[torch.Tensor]:
    return [item for item in flatten(structure) if isinstance(item, torch.Tensor)]

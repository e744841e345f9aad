"""The children of a module that trains several, as a GAN does."""

from typing import Any

from torch import nn

from ports.frameworks.structures import flatten


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


class SideBySide(nn.Module):
    """It takes the inputs of all, and gives their outputs. The weights keep their names."""

    def __init__(self, whole: nn.Module, counts: dict[str, int]) -> None:
        """`counts` has the number of inputs of each child."""
        super().__init__()
        self.counts, self.training = counts, whole.training
        for name in counts:
            self.add_module(name, whole.get_submodule(name))

    def forward(self, *inputs: Any) -> list[Any]:
        remaining, outputs = iter(inputs), []
        for name, count in self.counts.items():
            outputs += flatten(self.get_submodule(name)(*[next(remaining) for _ in range(count)]))
        return outputs

"""Arrays of two paired models, such as weights or gradients, under the links between them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ports.comparison.models.arrangement import Link
from ports.comparison.models.twins import Reading
from ports.graph import mapping
from ports.graph.core import Weight

Linked = dict[Link, np.ndarray]  # in the layout of PyTorch's graph
Tensors = dict[str, np.ndarray]  # by PyTorch's names


class LinkedWeights:
    def __init__(self, reading: Reading) -> None:
        self.pairs = {link: p for p in reading.pairs for link in p.links if p.fits and link.fits}
        self.keras = {link: link.keras for link in self.pairs if link.keras}
        self.torch = {link: link.torch for link in self.pairs if link.torch}

    def of_keras(self, arrays: dict[Weight, np.ndarray]) -> Linked:
        return {
            link: link.to_torch(weight.within(arrays[weight.root]))
            for link, weight in self.keras.items()
            if weight.root in arrays
        }

    def of_torch(self, tensors: Tensors, gather: Callable[..., Any] = mapping.gather) -> Linked:
        return {
            link: weight.within(gather(weight.root.locations, tensors))
            for link, weight in self.torch.items()
            if weight.root.locations[0].name in tensors
        }

    def into_torch(
        self, arrays: Linked, tensors: Tensors, scatter: Callable[..., Any] = mapping.scatter
    ) -> Tensors:
        """Writes into `tensors`, and gives them."""
        for link, array in arrays.items():
            weight = self.torch[link]
            locations = weight.root.locations
            scatter(locations, weight.placed(array, mapping.gather(locations, tensors)), tensors)
        return tensors

    def doubled(self) -> set[str]:
        """The biases that PyTorch holds in two parts, which both train."""
        return {
            location.name for w in self.torch.values() if w.twice for location in w.root.locations
        }

    def learning_alone(
        self, keras: dict[Weight, np.ndarray], torch: Tensors, least: float
    ) -> list[str]:
        """The weights without a partner whose gradients, of those given, exceed `least`."""
        paired: set[Any] = {weight.root for weight in self.keras.values()}
        paired |= {
            location.name for weight in self.torch.values() for location in weight.root.locations
        }
        every: list[tuple[Any, np.ndarray]] = [*keras.items(), *torch.items()]
        return [
            f"PyTorch's {key}" if isinstance(key, str) else f"Keras's {key.name}"
            for key, gradient in every
            if key not in paired and np.abs(gradient).max(initial=0) > least
        ]

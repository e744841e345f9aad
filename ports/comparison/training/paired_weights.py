"""Bringing both models' weights, or their gradients, under the same keys and into one layout."""

from collections.abc import Callable, Collection

import numpy as np

from ports.comparison.models.matching import Matching
from ports.comparison.models.pairs import LayerPair, WeightPair
from ports.graph import mapping
from ports.graph.core import Weight
from ports.graph.mapping import Location

KerasArrays = dict[Weight, np.ndarray]
TorchArrays = dict[str, np.ndarray]  # as in a state dict
PairedArrays = dict[WeightPair, np.ndarray]  # in the layout of the PyTorch model's graph

Gather = Callable[[tuple[Location, ...], TorchArrays], np.ndarray]
Scatter = Callable[[tuple[Location, ...], np.ndarray, TorchArrays], None]


class PairedWeights:
    """The weights that both models have, at the same size."""

    def __init__(self, matching: Matching) -> None:
        self.layers: dict[WeightPair, LayerPair] = {}
        self.keras: dict[WeightPair, Weight] = {}
        self.torch: dict[WeightPair, Weight] = {}
        for layers in matching.pairs:
            for pair in layers.weights:
                if layers.fits and pair.fits and pair.keras and pair.torch:
                    self.layers[pair] = layers
                    self.keras[pair] = pair.keras
                    self.torch[pair] = pair.torch

    def from_keras(self, arrays: KerasArrays) -> PairedArrays:
        return {
            pair: pair.to_torch(weight.within(arrays[weight.root]))
            for pair, weight in self.keras.items()
            if weight.root in arrays
        }

    def from_torch(self, arrays: TorchArrays) -> PairedArrays:
        return self._gathered(arrays, mapping.gather)

    def from_torch_gradients(self, gradients: TorchArrays) -> PairedArrays:
        """Two biases that add up have the same gradient, which counts once."""
        return self._gathered(gradients, mapping.gather_one)

    def to_torch(self, arrays: PairedArrays, like: TorchArrays) -> TorchArrays:
        """Writes over the paired ones among `like`, and gives all."""
        return self._scattered(arrays, like, mapping.scatter)

    def to_torch_gradients(self, gradients: PairedArrays, like: TorchArrays) -> TorchArrays:
        """Each of `like` that has no partner gets zeros."""
        zeros = {name: np.zeros_like(array) for name, array in like.items()}
        return self._scattered(gradients, zeros, mapping.scatter_all)

    def doubled_biases(self) -> set[str]:
        """The names of the biases that PyTorch holds in two parts, which both train."""
        doubled = [weight for weight in self.torch.values() if weight.twice]
        return torch_names(doubled)

    def in_torch(self, keras: Collection[Weight]) -> list[Weight]:
        """The partners of these."""
        return [self.torch[pair] for pair, weight in self.keras.items() if weight.root in keras]

    def unpaired_learners(
        self, keras: KerasArrays, torch: TorchArrays, threshold: float
    ) -> list[str]:
        """The weights without a partner whose gradients, of those given, exceed the threshold."""
        paired_in_keras = {weight.root for weight in self.keras.values()}
        paired_in_torch = torch_names(list(self.torch.values()))
        unpaired = [
            (f"Keras's {weight.name}", gradient)
            for weight, gradient in keras.items()
            if weight not in paired_in_keras
        ]
        unpaired += [
            (f"PyTorch's {name}", gradient)
            for name, gradient in torch.items()
            if name not in paired_in_torch
        ]
        return [name for name, gradient in unpaired if np.abs(gradient).max(initial=0) > threshold]

    def _gathered(self, arrays: TorchArrays, gather: Gather) -> PairedArrays:
        return {
            pair: weight.within(gather(weight.root.locations, arrays))
            for pair, weight in self.torch.items()
            if weight.root.locations[0].name in arrays
        }

    def _scattered(self, arrays: PairedArrays, into: TorchArrays, scatter: Scatter) -> TorchArrays:
        for pair, array in arrays.items():
            weight = self.torch[pair]
            locations = weight.root.locations
            whole = weight.placed(array, mapping.gather(locations, into))
            scatter(locations, whole, into)
        return into


def torch_names(weights: list[Weight]) -> set[str]:
    return {location.name for weight in weights for location in weight.root.locations}

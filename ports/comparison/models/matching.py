"""The graphs of two models, with their layers paired."""

from dataclasses import dataclass

import numpy as np

from ports.comparison.models import layer_causes
from ports.comparison.models.align import Alignment, align
from ports.comparison.models.layouts import Layouts
from ports.comparison.models.pairs import LayerPair, WeightPair
from ports.comparison.models.sides import Sides
from ports.framework import Framework
from ports.graph.core import Graph, Weight

# For each role, the value at which a weight does nothing.
NEUTRAL = {"bias": 0, "shift": 0, "scale": 1, "mean": 0, "variance": 1}


@dataclass
class Matching:
    graphs: Sides[Graph]
    layouts: Sides[Layouts]
    alignment: Alignment
    pairs: list[LayerPair]
    unread_in_training: set[int]  # Keras's layers whose dropouts the graph may lack

    @classmethod
    def of(
        cls,
        graphs: Sides[Graph],
        layouts: Sides[Layouts],
        layer_map: dict[str, str],
        unread: set[int],
    ) -> "Matching":
        alignment = align(graphs, layer_map)
        pairs = [LayerPair(anchors, layouts) for anchors in alignment.pairs]
        return cls(graphs, layouts, alignment, pairs, unread)

    @property
    def weights_differ(self) -> bool:
        return any(layer_causes.of_weights(pair) for pair in self.pairs)

    def copy_weights(self, target: Framework) -> list[Weight]:
        """Fill the target's graph from the other, and give the weights that were filled.

        The live model is left as it is.
        """
        filled = []
        for pair in self.pairs:
            for weights in pair.weights if pair.fits else ():
                if weight := _fill(weights, target):
                    filled.append(weight)
        return list(dict.fromkeys(filled))


def _fill(weights: WeightPair, target: Framework) -> Weight | None:
    if target is Framework.TORCH:
        giver, receiver, rearrange = weights.keras, weights.torch, weights.to_torch
    else:
        giver, receiver, rearrange = weights.torch, weights.keras, weights.to_keras
    if receiver is None:
        return None
    if giver is None:
        return receiver.fill(np.full_like(receiver.array, NEUTRAL[weights.role]))
    return receiver.fill(rearrange(giver.array)) if weights.fits else None

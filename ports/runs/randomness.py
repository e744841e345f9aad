"""Everything random that the twins share, made from the seed and the epoch alone.

No state passes from one epoch to the next, so a resumed run draws what an unbroken one would.
"""

import math
from enum import IntEnum

import numpy as np

from ports.framework import Framework
from ports.frameworks.trainer import Weights


class Stream(IntEnum):
    """Stored runs depend on these numbers."""

    SPLIT = 0
    WEIGHTS = 1
    ORDER = 2
    AUGMENTATION = 3
    FRAMEWORK = 4


def generator(seed: int, stream: Stream, epoch: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, stream, epoch])


def initial_weights(like: Weights, follows: Framework, seed: int) -> Weights:
    """Weights of the same shapes, drawn as the framework that the recipe `follows` would."""
    random = generator(seed, Stream.WEIGHTS)
    weights = {}
    for name in sorted(like):
        layer, kind = name.split(".")
        outputs, inputs, *window = like[f"{layer}.weight"].shape
        if follows == Framework.TORCH:
            bound = 1 / math.sqrt(inputs * math.prod(window))
        else:
            bound = 0 if kind == "bias" else math.sqrt(6 / ((inputs + outputs) * math.prod(window)))
        weights[name] = random.uniform(-bound, bound, like[name].shape).astype(np.float32)
    return weights


def batch_order(count: int, seed: int, epoch: int) -> np.ndarray:
    return generator(seed, Stream.ORDER, epoch).permutation(count)


def augmentation(count: int, ranges: tuple[float, float], seed: int, epoch: int) -> np.ndarray:
    """A row of (shear in degrees, zoom x, zoom y, flip) for each image."""
    shear, zoom = ranges
    low, high = [-shear, 1 - zoom, 1 - zoom, 0], [shear, 1 + zoom, 1 + zoom, 1]
    rows = generator(seed, Stream.AUGMENTATION, epoch).uniform(low, high, (count, 4))
    rows[:, 3] = rows[:, 3].round()
    return rows.astype(np.float32)


def framework_seed(seed: int, epoch: int) -> int:
    return int(generator(seed, Stream.FRAMEWORK, epoch).integers(2**30))

"""How the user's function or hook clips gradients, seen in what a step does to huge ones."""

import numpy as np
import torch

from ports.frameworks.torch.training.learner import Learner, as_array
from ports.graph.optimizers import Clipping, ClippingKind
from ports.graph.training import rounded

HUGE = 1e6


def clipping_of(learner: Learner, held: list[torch.Tensor]) -> tuple[Clipping | None, bool]:
    """It takes a step. Also says whether parameters that no optimizer holds count in a norm."""
    random, parameters = np.random.default_rng(0), dict(learner.model.named_parameters())
    huge = {
        name: HUGE * (2 + place) * random.choice(np.array([-1, 0.5, 1], np.float32), p.shape)
        for place, (name, p) in enumerate(parameters.items())
    }
    learner.apply(huge)
    sizes = {p: np.abs(as_array(p.grad)) for p in parameters.values() if p.grad is not None}
    after = [size for size in sizes.values() if size.size and np.linalg.norm(size) < HUGE / 10]
    if not after:
        return None, False
    norms = [float(np.linalg.norm(gradient)) for gradient in after]
    if all((gradient == after[0].max()).all() for gradient in after):
        return Clipping(ClippingKind.VALUE, rounded(float(after[0].max()))), False
    if len(norms) > 1 and np.allclose(norms, norms[0], 1e-4):
        return Clipping(ClippingKind.NORM, float(f"{norms[0]:.5g}")), False
    counts_others = len(after) > len(sizes.keys() & set(held))
    return Clipping(ClippingKind.GLOBAL_NORM, float(f"{np.linalg.norm(norms):.5g}")), counts_others

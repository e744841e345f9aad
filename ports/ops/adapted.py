"""Keras's `Normalization` layer, whose statistics were learnt from data by `adapt`."""

from dataclasses import dataclass

import numpy as np

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.program import MEMBER, Member, Role, Tensor
from ports.graph.core import Op, Value

SMALLEST_DEVIATION = 1e-7  # as in the `Normalization` that a port gets


@dataclass(frozen=True)
class Normalization(Op):
    """The statistics are constants, with an axis for each of the input's."""

    mean: Value
    variance: Value

    def to_torch(self, emitter: Emitter) -> None:
        x, order = emitter.as_held(emitter.x)
        tensors = {}
        for name, value in (("mean", self.mean), ("variance", self.variance)):
            array = np.transpose(np.asarray(value.constant), order)
            while array.ndim > 1 and len(array) == 1:
                array = array[0]
            tensors[name] = Tensor(array, statistic=True)
        shape = array.shape if array.ndim > 1 else len(array)
        module = Member.module("Normalization", {"shape": shape}, tensors)
        module = emitter.adopt(module, key=(emitter.origin.layer, order))
        emitter.give(emitter.step(tree.call(MEMBER, x), module, Role.NORM), order)

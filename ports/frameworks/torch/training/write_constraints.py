"""Keras's weight constraints, as a hook in a PyTorch port's `make_optimizer`."""

import math

import numpy as np

from ports.codegen.tree import (
    NONE,
    Evaluate,
    Expression,
    Function,
    Name,
    Parameter,
    call,
    omit_if_default,
)
from ports.frameworks import writing
from ports.graph.core import Weight
from ports.graph.training import Constraint, NonNegative

MODEL = Name("model")


def constrain(constraints: dict[Weight, Constraint], port: writing.Port) -> Function:
    body = [
        Evaluate(code)
        for weight, constraint in constraints.items()
        for code in _constraint(weight, constraint, port)
    ]
    return Function("constrain", (Parameter("*_", Name("Any")),), tuple(body), NONE)


def _constraint(weight: Weight, constraint: Constraint, port: writing.Port) -> list[Expression]:
    tensors = [MODEL.attribute(location.name) for location in port.locations[weight]]
    if isinstance(constraint, NonNegative):
        return [tensor.attribute("data").method("clamp_", min=0) for tensor in tensors]
    dims, rate = _norm_dims(weight, constraint.axes, port), omit_if_default(constraint.rate, 1.0)
    return [
        call("constrain_norm", tensor, dims, constraint.low, constraint.high, rate=rate)
        for tensor in tensors
    ]


def _norm_dims(weight: Weight, axes: tuple[int, ...], port: writing.Port) -> tuple[int, ...]:
    """The dims of the port's tensor that hold what Keras's weight has along `axes`.

    Each value is labelled with the norm that it counts towards, and the labels are ported.
    """
    shape = weight.array.shape
    kept = [1 if place in axes else size for place, size in enumerate(shape)]
    labels = np.broadcast_to(np.arange(math.prod(kept)).reshape(kept), shape)
    ported = port.locations[weight][0].mapping.to_torch(labels)
    return tuple(dim for dim in range(ported.ndim) if not np.ptp(ported, dim).any())

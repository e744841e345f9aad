"""The regularisers and constraints of a model's weights, as records."""

from typing import Any

import numpy as np

from ports.graph.core import Weight, WeightRule
from ports.graph.training import (
    BoundedNorm,
    Constraint,
    NonNegative,
    Penalty,
    UnportableError,
    rounded,
)


def _settings(rule: WeightRule, what: str) -> dict[str, Any]:
    if rule.settings is None:
        raise UnportableError(f"the {what} {rule.kind} has no port")
    return {key: rounded(value) for key, value in rule.settings.items()}


def penalties(weights: list[Weight]) -> dict[Weight, Penalty]:
    return {w: _penalty(w.regularizer) for w in weights if w.regularizer}


def _penalty(regularizer: WeightRule) -> Penalty:
    config = _settings(regularizer, "regulariser")
    return Penalty(config.get("l1", 0.0), config.get("l2", 0.0))


def constraints(weights: list[Weight]) -> dict[Weight, Constraint]:
    return {
        weight: _constraint(weight.constraint, weight.array.ndim)
        for weight in weights
        if weight.trainable and weight.constraint
    }


def _constraint(rule: WeightRule, rank: int) -> Constraint:
    config = _settings(rule, "constraint")
    if rule.kind == "NonNeg":
        return NonNegative()
    axes = tuple(range(rank))
    if config["axis"] is not None:
        axes = tuple(int(axis) for axis in np.atleast_1d(config["axis"]) % rank)
    if rule.kind == "UnitNorm":
        return BoundedNorm(1.0, 1.0, 1.0, axes)
    low, high = float(config.get("min_value", 0)), float(config["max_value"])
    return BoundedNorm(low, high, float(config.get("rate", 1)), axes)

"""What Keras's `fit` does around its steps: the metrics that it logs, and its callbacks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ports.graph.core import Graph
from ports.graph.targets import Target


class Stock(NamedTuple):
    """A helper of the port's that does what one of Keras's classes or functions does."""

    name: str
    options: dict[str, Any]  # plain data, and only what differs from the helper's defaults


@dataclass(frozen=True)
class Mean:
    """Of a function of the targets and the outputs."""

    function: Stock | Graph
    by_value: bool  # and else each sample counts once, whatever its length


@dataclass(frozen=True)
class Stateful:
    """Each graph takes the state first. An update goes on with the targets and the outputs."""

    state: list[np.ndarray]  # before any batch
    result: Graph
    update: Graph
    weighted_update: Graph | None  # takes the weights last
    names: list[str]  # where the result is a dict


@dataclass(frozen=True, eq=False)
class Metric:
    name: str  # in Keras's logs
    form: Stock | Mean | Stateful
    output: int
    target: Target
    weighted: bool  # by the sample weights
    masked: bool  # by the output's mask
    reads_logits: bool  # in Keras, where the port has only the probabilities
    minds_unit_axis: bool = False  # targets of (N,) and of (N, 1) give other values

    @property
    def logged(self) -> list[str]:
        return (self.form.names if isinstance(self.form, Stateful) else []) or [self.name]


@dataclass(frozen=True, eq=False)
class Callback:
    title: str  # in the report
    stock: Stock
    needs: list[str]  # the names that it looks up in the logs
    schedule: Callable[..., Any] | None = None  # the user's function of the epoch and the rate


@dataclass
class Fit:
    metrics: list[Metric] = field(default_factory=list)
    callbacks: list[Callback] = field(default_factory=list)
    output_losses: dict[int, str] = field(default_factory=dict)  # their names, where logged
    weighs_output_losses: bool = True  # by the size of every batch, and not only the usual size
    weighs_batches: bool = True  # by their sizes, which Keras 2 learns from a compiled loss
    evaluates: bool = True  # false where the port's `evaluate` would not give Keras's loss
    left_out: dict[str, str] = field(default_factory=dict)  # as "the metric auc", with the reason

    def leave_out(self, part: Metric | Callback, why: str) -> None:
        if isinstance(part, Metric):
            self.metrics.remove(part)
            self.left_out |= {f"the metric {name}": why for name in part.logged}
        else:
            self.callbacks.remove(part)
            self.left_out[part.title] = why

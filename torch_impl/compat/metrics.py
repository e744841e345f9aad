"""Keras's metrics that are means, and the logs of an epoch. Tensors are in Keras's layout."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_impl.compat.functions import divide_no_nan


class Metrics(dict[str, Any]):
    """Metrics by name, and the means of the losses, over the batches so far."""

    def __init__(self, *metrics: Any) -> None:
        super().__init__(*metrics)
        self.sums: dict[str, tuple[Any, int]] = {}
        self.first_size = 0

    def traced_size(self, size: int) -> int:
        """In an output's own loss, Keras 3 counts a batch of an odd size as one sample."""
        self.first_size = self.first_size or size
        return size if size == self.first_size else 1

    def average(self, logs: Any, weight: int = 1) -> None:
        """Enter a batch's loss, or a dict of such values."""
        for name, value in (logs if isinstance(logs, dict) else {"loss": logs}).items():
            total, count = self.sums.get(name, (0.0, 0))
            value = torch.as_tensor(value).detach().float()
            self.sums[name] = total + weight * value, count + weight

    def result(self) -> dict[str, Any]:
        if not self.sums:
            raise ValueError("There were no batches. An iterator lasts for only one epoch.")
        logs = {name: total / count for name, (total, count) in self.sums.items()}
        for name, metric in self.items():
            value = metric.result()
            logs |= value if isinstance(value, dict) else {name: value}
        return {name: value.tolist() for name, value in logs.items()}


def show_epoch(epoch: int, epochs: int, logs: dict[str, Any]) -> None:
    shown = (f"{name}: {x:.4g}" for name, x in logs.items() if isinstance(x, float))
    print(f"Epoch {epoch + 1}/{epochs}", *shown, sep=" - ", flush=True)


def batch_parts(batch: Any) -> Sequence[Any]:
    """The inputs, and the targets and sample weights where there are any."""
    return batch if isinstance(batch, tuple | list) else [batch]


def weight_of_each(values: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    """Sample weights are for the leading axes."""
    if weights is None:
        return torch.ones_like(values, dtype=torch.float32)
    shape = (*weights.shape[: values.dim()], *[1] * (values.dim() - weights.dim()))
    return weights.float().reshape(shape).expand_as(values)


def joint_weights(first: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
    """A mask or class weights, and the sample weights."""
    return first * weight_of_each(first, weights)


class MeanMetric:
    """The mean of `function(targets, outputs)`.

    Keras 3 counts each sample once, whatever its length, and Keras 2 each value.
    """

    def __init__(self, function: Callable[..., torch.Tensor], by_value: bool = False) -> None:
        self.function, self.by_value = function, by_value
        self.total = self.count = torch.zeros(())

    def update(self, targets: Any, outputs: Any, weights: Any = None) -> None:
        values = self.function(targets, outputs)
        weights = weight_of_each(values, weights)
        length = 1 if self.by_value else math.prod(values.shape[1:])
        self.total = self.total + (values * weights).sum() / length
        self.count = self.count + weights.sum() / length

    def result(self) -> torch.Tensor:
        return divide_no_nan(self.total, self.count)


def binary_accuracy(
    targets: torch.Tensor, outputs: torch.Tensor, threshold: float = 0.5
) -> torch.Tensor:
    return (outputs > threshold) == targets.reshape(outputs.shape)


def categorical_accuracy(targets: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
    return outputs.argmax(-1) == targets.reshape(outputs.shape).argmax(-1)


def sparse_categorical_accuracy(targets: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
    return outputs.argmax(-1) == targets.reshape(outputs.shape[:-1])


def class_accuracy(targets: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
    """The targets are class numbers, or one-hot."""
    labels = targets.argmax(-1) if targets.shape == outputs.shape else targets
    return sparse_categorical_accuracy(labels, outputs)


def sparse_top_k_accuracy(targets: torch.Tensor, outputs: torch.Tensor, k: int) -> torch.Tensor:
    """Classes that tie for the last place are all among the top."""
    labels = targets.long().reshape(outputs.shape[:-1])
    classes = labels.clamp(0, outputs.shape[-1] - 1)
    place = (outputs > outputs.gather(-1, classes[..., None])).sum(-1)
    return (place < k) & (classes == labels) & outputs.isfinite().all(-1)


def top_k_accuracy(targets: torch.Tensor, outputs: torch.Tensor, k: int) -> torch.Tensor:
    return sparse_top_k_accuracy(targets.argmax(-1), outputs, k)


def absolute_errors(targets: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
    return (outputs - targets.reshape(outputs.shape)).abs()


def squared_errors(targets: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
    return (outputs - targets.reshape(outputs.shape)).square()


class RootMeanSquaredError(MeanMetric):
    def __init__(self, by_value: bool = False) -> None:
        super().__init__(squared_errors, by_value)

    def result(self) -> torch.Tensor:
        return super().result().sqrt()


class R2Score:
    def __init__(self, class_aggregation: str | None = "uniform_average") -> None:
        self.class_aggregation, self.sums = class_aggregation, torch.zeros(())

    def update(self, targets: Any, outputs: Any, weights: Any = None) -> None:
        y = targets.float().reshape(outputs.shape)
        terms = torch.stack([torch.ones_like(y), y, y.square(), (y - outputs).square()])
        self.sums = self.sums + (terms * weight_of_each(y, weights)).sum(1)

    def result(self) -> torch.Tensor:
        count, total, squares, errors = self.sums
        spread = squares - total * (total / count)
        scores = torch.where(spread == 0, (errors == 0).float(), 1 - errors / spread)
        if self.class_aggregation == "variance_weighted_average":
            return (spread * scores).sum() / spread.sum()
        return scores.mean() if self.class_aggregation else scores


class StatefulMetric:
    """`update(*state, targets, outputs)` gives the next state, and `result(*state)` the value.

    `weighted_update` also takes weights, for `weight_rank` leading axes. With `names`, `result`
    gives a value for each.
    """

    def __init__(
        self,
        state: Sequence[torch.Tensor],
        result: Callable[..., Any],
        update: Callable[..., Any],
        weighted_update: Any = None,
        weight_rank: int = 1,
        names: Sequence[str] = (),
    ) -> None:
        self.state, self.value, self.names = state, result, names
        self.unweighted, self.weighted, self.weight_rank = update, weighted_update, weight_rank

    def update(self, targets: Any, outputs: Any, weights: Any = None) -> None:
        arguments = *(x.to(outputs.device) for x in self.state), targets, outputs
        if weights is None:
            state = self.unweighted(*arguments)
        else:
            weights = weights.float().reshape(outputs.shape[: self.weight_rank])
            state = self.weighted(*arguments, weights)
        self.state = state if isinstance(state, tuple) else [state]

    def result(self) -> Any:
        values = self.value(*self.state)
        if not self.names:
            return values
        return dict(zip(self.names, values if self.names[1:] else [values], strict=True))

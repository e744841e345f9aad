"""Keras's metrics that count right and wrong predictions. Tensors are in Keras's layout."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_impl.compat.functions import divide_no_nan
from torch_impl.compat.metrics import weight_of_each


class ConfusionCounts:
    """The true and false positives and negatives, at each threshold."""

    def __init__(
        self,
        thresholds: Sequence[float] = (0.5,),
        top_k: int | None = None,
        class_id: int | None = None,
    ) -> None:
        self.thresholds, self.top_k, self.class_id = thresholds, top_k, class_id
        self.tp = self.fp = self.tn = self.fn = torch.zeros(())

    def update(self, targets: Any, outputs: Any, weights: Any = None) -> None:
        actual = targets.reshape(outputs.shape)[..., None] != 0
        predicted = outputs[..., None] > outputs.new_tensor(self.thresholds)
        if self.top_k:
            places = outputs.argsort(dim=-1, descending=True, stable=True).argsort(-1)
            predicted &= places[..., None] < self.top_k
        if self.class_id is not None:
            actual, predicted = actual[..., self.class_id, :], predicted[..., self.class_id, :]
        weights = weight_of_each(predicted, weights)

        def count(chosen: torch.Tensor) -> torch.Tensor:
            return (chosen * weights).flatten(0, -2).sum(0).squeeze(0)

        self.tp = self.tp + count(predicted & actual)
        self.fp = self.fp + count(predicted & ~actual)
        self.tn = self.tn + count(~predicted & ~actual)
        self.fn = self.fn + count(~predicted & actual)


class Precision(ConfusionCounts):
    def result(self) -> torch.Tensor:
        return divide_no_nan(self.tp, self.tp + self.fp)


class Recall(ConfusionCounts):
    def result(self) -> torch.Tensor:
        return divide_no_nan(self.tp, self.tp + self.fn)


class TruePositives(ConfusionCounts):
    def result(self) -> torch.Tensor:
        return self.tp


class FalsePositives(ConfusionCounts):
    def result(self) -> torch.Tensor:
        return self.fp


class TrueNegatives(ConfusionCounts):
    def result(self) -> torch.Tensor:
        return self.tn


class FalseNegatives(ConfusionCounts):
    def result(self) -> torch.Tensor:
        return self.fn


class AUC:
    """Keras's estimate from evenly spaced thresholds, which is not the exact area."""

    def __init__(
        self,
        num_thresholds: int = 200,
        curve: str = "ROC",
        multi_label: bool = False,
        from_logits: bool = False,
    ) -> None:
        self.num_thresholds, self.curve = num_thresholds, curve
        self.multi_label, self.from_logits = multi_label, from_logits
        self.counts = torch.zeros(())  # of the positives and the negatives, in each bucket

    def update(self, targets: Any, outputs: Any, weights: Any = None) -> None:
        shape = -1, outputs.shape[-1] if self.multi_label else 1
        weights = weight_of_each(outputs, weights).reshape(shape)
        scores = (outputs.sigmoid() if self.from_logits else outputs.clamp(0, 1)).reshape(shape)
        last, actual = self.num_thresholds - 1, targets.reshape(shape) != 0
        buckets = ((scores * last).ceil() - 1).long().clamp(0, last)
        empty = weights.new_zeros(self.num_thresholds, shape[1])
        counts = [empty.scatter_add(0, buckets, weights * kind) for kind in (actual, ~actual)]
        self.counts = self.counts + torch.stack(counts)

    def result(self) -> torch.Tensor:
        tp, fp = self.counts.flip(1).cumsum(1).flip(1)
        if self.curve == "ROC":
            x, y = divide_no_nan(fp, fp[0]), divide_no_nan(tp, tp[0])
            return -torch.trapezoid(y, x, dim=0).mean()
        # Between two thresholds the counts are linear, and the precision is not.
        predicted = tp + fp
        slope = divide_no_nan(tp.diff(dim=0), predicted.diff(dim=0))
        intercept = tp[1:] - slope * predicted[1:]
        growth = torch.where(predicted[1:] > 0, predicted[:-1] / predicted[1:], 1)
        areas = slope * (intercept * growth.log() - tp.diff(dim=0))
        return divide_no_nan(areas.sum(0), tp[0]).mean()


class FBetaScore:
    """Without a threshold, the class with the highest score is the one predicted."""

    def __init__(
        self, average: str | None = None, beta: float = 1.0, threshold: float | None = None
    ) -> None:
        self.average, self.beta, self.threshold = average, beta, threshold
        self.counts = torch.zeros(())

    def update(self, targets: Any, outputs: Any, weights: Any = None) -> None:
        if self.threshold is None:
            predicted = (outputs >= outputs.amax(-1, keepdim=True)) & (outputs.abs() > 1e-9)
        else:
            predicted = outputs > self.threshold
        actual = targets.float().reshape(outputs.shape)
        terms = torch.stack([predicted * actual, predicted.float(), actual])
        self.counts = self.counts + (terms * weight_of_each(outputs, weights)).sum(1)

    def result(self) -> torch.Tensor:
        right, predicted, actual = self.counts.sum(1) if self.average == "micro" else self.counts
        precision, recall = right / (predicted + 1e-7), right / (actual + 1e-7)
        square = self.beta**2
        scores = (1 + square) * precision * recall / (square * precision + recall + 1e-7)
        if self.average == "weighted":
            return (scores * actual).sum() / (actual.sum() + 1e-7)
        return scores.mean() if self.average else scores


class IoU:
    """The mean intersection over union of the classes that occur.

    With `whole_weights` it drops the fractions of sample weights, as Keras 3 does by default.
    """

    def __init__(
        self,
        num_classes: int,
        target_class_ids: Sequence[int] | None = None,
        ignore_class: int | None = None,
        sparse_y_true: bool = True,
        sparse_y_pred: bool = True,
        axis: int = -1,
        threshold: float | None = None,
        whole_weights: bool = False,
    ) -> None:
        self.num_classes, self.ignore_class = num_classes, ignore_class
        self.classes = list(target_class_ids or range(num_classes))
        self.sparse_y_true, self.sparse_y_pred, self.axis = sparse_y_true, sparse_y_pred, axis
        self.threshold, self.whole_weights = threshold, whole_weights
        self.matrix = torch.zeros(())

    def update(self, targets: Any, outputs: Any, weights: Any = None) -> None:
        if self.threshold is not None:
            outputs = outputs >= self.threshold
        predicted = outputs.long() if self.sparse_y_pred else outputs.argmax(self.axis)
        actual = targets.long() if self.sparse_y_true else targets.argmax(self.axis)
        actual, size = actual.reshape(predicted.shape), self.num_classes
        weights = weight_of_each(actual, weights)
        kept = (actual.minimum(predicted) >= 0) & (actual.maximum(predicted) < size)
        if self.ignore_class is not None:
            kept &= actual != self.ignore_class
        weights = kept * (weights.trunc() if self.whole_weights else weights)
        cells = kept * (actual * size + predicted)
        counts = cells.flatten().bincount(weights.flatten(), size * size)
        self.matrix = self.matrix + counts.view(size, size)

    def result(self) -> torch.Tensor:
        overlap = self.matrix.diagonal()
        union = self.matrix.sum(0) + self.matrix.sum(1) - overlap
        overlap, union = overlap[self.classes], union[self.classes]
        return divide_no_nan(divide_no_nan(overlap, union).sum(), (union > 0).sum())

"""PyTorch's losses, where Keras has none like them."""

from typing import Any

import keras
from keras import ops


class TorchCrossEntropy(keras.losses.Loss):
    """On logits. PyTorch weighs each class's term, and on labels divides by their total weight."""

    def __init__(
        self,
        weight: Any = None,
        label_smoothing: float = 0.0,
        ignore_index: int = -100,
        mean: bool = True,
        sparse: bool = True,
        axis: int = -1,
    ) -> None:
        super().__init__(reduction="sum")
        self.weight, self.label_smoothing, self.ignore_index = weight, label_smoothing, ignore_index
        self.mean, self.sparse, self.axis = mean, sparse, axis

    def call(self, y_true: Any, y_pred: Any) -> Any:
        scores = ops.log_softmax(ops.moveaxis(y_pred, self.axis, -1))
        classes = scores.shape[-1]
        weight = ops.convert_to_tensor(self.weight or [1.0] * classes, "float32")
        if self.sparse:
            labels = ops.cast(ops.reshape(y_true, ops.shape(scores)[:-1]), "int32")
            kept = ops.cast(labels != self.ignore_index, "float32")[..., None]
            shares = ops.one_hot(labels, classes) * kept
            total = ops.sum(shares * weight)
        else:
            shares, kept = ops.moveaxis(y_true, self.axis, -1), 1.0
            total = ops.sum(ops.ones_like(scores[..., 0]))
        shares = shares * (1 - self.label_smoothing) + kept * self.label_smoothing / classes
        losses = -ops.sum(shares * weight * scores, -1)
        return ops.divide_no_nan(losses, total) if self.mean else losses

    def get_config(self) -> dict[str, Any]:
        names = "weight", "label_smoothing", "ignore_index", "mean", "sparse", "axis"
        return {name: getattr(self, name) for name in names}


class TorchBinaryCrossEntropy(keras.losses.Loss):
    """On logits, with PyTorch's `pos_weight`."""

    def __init__(self, pos_weight: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.pos_weight = pos_weight

    def call(self, y_true: Any, y_pred: Any) -> Any:
        positive = ops.convert_to_tensor(self.pos_weight, "float32") * y_true
        return ops.mean(positive * ops.softplus(-y_pred) + (1 - y_true) * ops.softplus(y_pred), -1)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"pos_weight": self.pos_weight}


class TorchBCELoss(keras.losses.Loss):
    """On probabilities. PyTorch stops each log at -100, and bounds the gradient by itself."""

    def call(self, y_true: Any, y_pred: Any) -> Any:
        p = ops.stop_gradient(y_pred)
        positive, negative = ops.maximum(ops.log(p), -100.0), ops.maximum(ops.log1p(-p), -100.0)
        losses = -(y_true * positive + (1 - y_true) * negative)
        slope = (p - y_true) / ops.maximum(p * (1 - p), 1e-12)
        return ops.mean(losses + slope * (y_pred - p), -1)  # the second term's value is zero


class TorchKLDivergence(keras.losses.Loss):
    """On log-probabilities, and with no clipping."""

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return ops.mean(y_true * (ops.log(ops.where(y_true > 0, y_true, 1.0)) - y_pred), -1)


class TorchSum(keras.losses.Loss):
    """PyTorch's sum, or batchmean, of a loss that averages the last axis, at any length."""

    def __init__(self, loss: Any, batchmean: bool = False) -> None:
        super().__init__(reduction="sum_over_batch_size" if batchmean else "sum")
        self.loss, self.batchmean = keras.losses.get(loss), batchmean

    def call(self, y_true: Any, y_pred: Any) -> Any:
        shape = ops.shape(y_pred)
        means = ops.reshape(self.loss.call(y_true, y_pred), (shape[0], -1))
        return ops.sum(means, -1) * ops.cast(shape[-1], "float32")

    def get_config(self) -> dict[str, Any]:
        return {"loss": keras.losses.serialize(self.loss), "batchmean": self.batchmean}


def cross_entropy(
    logits: Any,
    labels: Any,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    axis: int = -1,
) -> Any:
    """PyTorch's, on class numbers. Its mean is over the weights of the labels that count."""
    scores = -ops.log_softmax(ops.moveaxis(logits, axis, -1))
    kept = ops.not_equal(labels, ignore_index)
    labels = ops.where(kept, labels, 0)
    counts = ops.cast(kept, scores.dtype)
    if weight is not None:
        scores, counts = scores * weight, counts * ops.take(weight, labels)
    losses = ops.take_along_axis(scores, labels[..., None], -1)[..., 0]
    if label_smoothing:
        losses = (1 - label_smoothing) * losses + label_smoothing * ops.mean(scores, -1)
    losses = ops.where(kept, losses, 0.0)
    if reduction == "none":
        return losses
    return ops.sum(losses) / ops.sum(counts) if reduction == "mean" else ops.sum(losses)


def checked(x: Any, shape: Any, dtype: str = "float32", any_unit_axes: bool = False) -> Any:
    """A tensor for a loss that holds for one shape only, and might misread another."""
    x = ops.cast(x, dtype)
    given = tuple(x.shape)
    if any_unit_axes and len(given) == len(shape) + 1 and 1 in (given[1], given[-1]):
        x = ops.squeeze(x, -1 if given[-1] == 1 else 1)
    elif any_unit_axes and len(given) == len(shape) - 1 and 1 in shape:
        x = ops.expand_dims(x, shape.index(1))
    sizes = zip(x.shape, shape, strict=False)
    if len(x.shape) != len(shape) or any(isinstance(a, int) and b and a != b for a, b in sizes):
        raise ValueError(
            f"The loss was ported for a tensor of {shape}, and got one of {given}. For other "
            "targets, convert again with an example of them as `targets=`."
        )
    return x


class TorchLoss(keras.losses.Loss):
    """Its `call` gives one number for the whole batch, as a PyTorch loss does."""

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        if sample_weight is not None:
            raise ValueError("This loss has no value for each sample, and so takes no weights.")
        return super().__call__(y_true, y_pred)

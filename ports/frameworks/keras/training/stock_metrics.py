"""Keras's common metrics, as the helpers in `torch_impl/compat/` that give their values."""

from typing import Any

import numpy as np

from ports.frameworks.keras.layers import is_stock
from ports.graph.fit import Stock

# The helper for each function, by its name in either Keras.
FUNCTIONS = {
    "binary_accuracy": "binary_accuracy",
    "binary_matches": "binary_accuracy",
    "categorical_accuracy": "categorical_accuracy",
    "sparse_categorical_accuracy": "sparse_categorical_accuracy",
    "sparse_categorical_matches": "sparse_categorical_accuracy",
    "top_k_categorical_accuracy": "top_k_accuracy",
    "sparse_top_k_categorical_accuracy": "sparse_top_k_accuracy",
    "sparse_top_k_categorical_matches": "sparse_top_k_accuracy",
    "mean_absolute_error": "absolute_errors",
    "mean_squared_error": "squared_errors",
}
# Keras 2 gives these classes a lambda.
WRAPPERS = {
    "CategoricalAccuracy": "categorical_accuracy",
    "TopKCategoricalAccuracy": "top_k_accuracy",
}
COUNTS = (
    "Precision",
    "Recall",
    "TruePositives",
    "FalsePositives",
    "TrueNegatives",
    "FalseNegatives",
)
IOUS = ("IoU", "MeanIoU", "BinaryIoU", "OneHotIoU", "OneHotMeanIoU")
DEFAULTS = {
    "threshold": None, "thresholds": [0.5], "top_k": None, "class_id": None, "num_thresholds": 200,
    "curve": "ROC", "multi_label": False, "from_logits": False, "average": None, "beta": 1.0,
    "ignore_class": None, "sparse_y_true": True, "sparse_y_pred": True, "axis": -1,
    "target_class_ids": None, "whole_weights": False, "by_value": False,
    "class_aggregation": "uniform_average",
}  # fmt: skip


def stock_function(metric: Any) -> Stock | None:
    """For a `MeanMetricWrapper`."""
    function, options = metric._fn, dict(metric._fn_kwargs)
    if not is_stock(function) or options.pop("from_sorted_ids", False):
        return None
    name = WRAPPERS.get(type(metric).__name__) or FUNCTIONS.get(getattr(function, "__name__", ""))
    if name and "top_k" in name:
        options.setdefault("k", 5)
    if options.get("threshold") == 0.5:
        del options["threshold"]
    return Stock(name, _plain(options)) if name else None


def stock_class(metric: Any, version: int) -> Stock | None:
    """None for one that has no helper, or an option that its helper lacks."""
    name = type(metric).__name__
    if not is_stock(type(metric)):
        return None
    if name in COUNTS:
        return _stock(name, metric, "thresholds", "top_k", "class_id")
    if name == "AUC":
        return _auc(metric)
    if name in ("F1Score", "FBetaScore"):
        return _stock("FBetaScore", metric, "average", "beta", "threshold")
    if name in IOUS:
        return _iou(metric)
    if name == "RootMeanSquaredError":
        return _stock(name, metric, by_value=version == 2)
    if name == "R2Score" and not metric.num_regressors:
        return _stock(name, metric, "class_aggregation")
    return None


def _auc(metric: Any) -> Stock | None:
    curve, has_own_thresholds = metric.curve.value, metric._init_from_thresholds
    interpolates = metric.summation_method.value == "interpolation" and curve in ("ROC", "PR")
    if has_own_thresholds or not interpolates or metric.label_weights is not None:
        return None
    copied = "num_thresholds", "multi_label"
    return _stock("AUC", metric, *copied, curve=curve, from_logits=metric._from_logits)


def _iou(metric: Any) -> Stock:
    classes = list(metric.target_class_ids)
    return _stock(
        "IoU",
        metric,
        *("num_classes", "ignore_class", "sparse_y_true", "sparse_y_pred", "axis", "threshold"),
        target_class_ids=None if classes == [*range(metric.num_classes)] else classes,
        whole_weights="int" in str(metric.dtype),
    )


def _stock(name: str, metric: Any, *copied: str, **options: Any) -> Stock:
    options = _plain({key: getattr(metric, key, None) for key in copied} | options)
    return Stock(name, {k: v for k, v in options.items() if k not in DEFAULTS or v != DEFAULTS[k]})


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    return {key: np.asarray(value).tolist() for key, value in options.items()}

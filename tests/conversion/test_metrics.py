"""A PyTorch port's `evaluate` and `fit` log what Keras's do, or the report says what they lack."""

import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch

from ports.frameworks.keras.training import stock_metrics
from tests.conversion.to_torch.porting import convert, noise, randomize
from tests.setups import both_versions, state_of

ROWS, BATCH = 40, 16
RANDOM = np.random.default_rng(0)
X, WEIGHTS = 3 * noise(ROWS, 4), RANDOM.uniform(0, 3, ROWS).astype("float32")
LABELS, FLAGS = RANDOM.integers(0, 3, ROWS), RANDOM.integers(0, 2, (ROWS, 1)).astype("float32")


def classifier(k, units=3, activation="softmax", kind=None):
    layers = [k.Input((4,)), k.layers.Dense(units, activation)]
    return randomize((kind or k.Sequential)(layers))


def batches_of(*columns):
    def rows(start):
        return tf.nest.map_structure(lambda x: torch.tensor(x[start : start + BATCH]), columns)

    return [rows(start) for start in range(0, ROWS, BATCH)]


def training_of(ported):
    return runpy.run_path(ported.folder / "training.py")


def messages(ported):
    return [finding.message for finding in ported.report.findings]


def assert_same_logs(actual, expected):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert np.array(actual[name]) == pytest.approx(np.array(value), rel=1e-4, abs=1e-6), name


def assert_evaluates_alike(model, ported, x, y, weights=None):
    assert messages(ported) == []
    expected = model.evaluate(x, y, BATCH, 0, weights, return_dict=True)
    batches = batches_of(x, y) if weights is None else batches_of(x, y, weights)
    assert_same_logs(training_of(ported)["evaluate"](ported.model, batches), expected)


def overlap(y_true, y_pred):
    """One value for a whole batch."""
    return 2 * tf.reduce_sum(y_true * y_pred) / (tf.reduce_sum(y_true + y_pred) + 1)


def own_metric(k):
    class Errors(k.metrics.Metric):
        def __init__(self, name="errors", **options):
            super().__init__(name=name, **options)
            self.worst = self.add_weight(name="worst", shape=(), initializer="zeros")
            self.bias = k.metrics.Mean()

        def update_state(self, y_true, y_pred, sample_weight=None):
            self.worst.assign(tf.maximum(self.worst, tf.reduce_max(tf.abs(y_pred - y_true))))
            self.bias.update_state(y_pred - y_true, sample_weight)

        def result(self):
            return {"worst": self.worst, "bias": self.bias.result()}

    return Errors


@both_versions
def test_binary_metrics_and_the_users_own_from_a_file(k, tmp_path):
    m, model, kind = k.metrics, classifier(k, 1, "sigmoid"), own_metric(k)
    counts = [
        m.Precision([0.3, 0.6]),
        m.FalseNegatives(),
        m.BinaryIoU(),
        m.AUC(20, "PR", name="pr"),
    ]
    model.compile(
        "adam",
        "binary_crossentropy",
        metrics=["accuracy", *counts, overlap],
        weighted_metrics=["accuracy", m.AUC(name="auc"), m.Recall(), kind()],
        run_eagerly=True,
    )
    model.save(path := tmp_path / ("model.keras" if k is keras else "model.h5"))
    ported = convert(path, custom_objects={"overlap": overlap, "Errors": kind})
    assert_evaluates_alike(model, ported, X, FLAGS, WEIGHTS)
    ported.assert_lints()

    unknown = convert(path)
    assert [m.split(":")[0] for m in messages(unknown)] == [
        "training.py lacks the metric overlap",
        "training.py lacks the metric errors",
    ]
    assert "weighted_accuracy" in unknown.report.training.metrics


@both_versions
def test_several_outputs_with_their_own_metrics_and_losses(k):
    m, image = k.metrics, k.Input((4, 5, 2))
    features = k.layers.GlobalMaxPooling2D()(image)
    outputs = {
        "pixels": k.layers.Conv2D(3, 1, activation="softmax", name="pixels")(image),
        "kind": k.layers.Dense(3, "softmax", name="kind")(features),
        "size": k.layers.Dense(2, name="size")(features),
    }
    model = randomize(k.Model(image, outputs))
    losses = ["sparse_categorical_crossentropy", "categorical_crossentropy", "mse"]
    metrics = [
        ["accuracy", m.MeanIoU(3, sparse_y_pred=False), m.SparseTopKCategoricalAccuracy(2)],
        ["acc", m.TopKCategoricalAccuracy(2), m.F1Score(), m.Precision(top_k=2, class_id=1)],
        ["mae", "mape", m.RootMeanSquaredError(), m.R2Score()],
    ]
    by_name = (dict(zip(outputs, each, strict=True)) for each in (losses, [1, 2, 0.5], metrics))
    model.compile("sgd", **dict(zip(("loss", "loss_weights", "metrics"), by_name, strict=True)))
    x = noise(ROWS, 4, 5, 2)
    y = {
        "pixels": RANDOM.integers(0, 3, (ROWS, 4, 5)),
        "kind": np.eye(3, dtype="float32")[LABELS],
        "size": noise(ROWS, 2),
    }
    expected = model.evaluate(x, y, BATCH, 0, return_dict=True)
    before, ported = state_of(model), convert(model)
    assert messages(ported) == [] and state_of(model) == before
    batches = batches_of(x.transpose(0, 3, 1, 2), y)
    assert_same_logs(training_of(ported)["evaluate"](ported.model, batches), expected)


@both_versions
def test_padding_stays_out_of_the_metrics_that_keras_masks(k):
    embedding = k.layers.Embedding(9, 4, mask_zero=True)
    model = randomize(k.Sequential([k.Input((6,), dtype="int64"), embedding, k.layers.Dense(3)]))
    loss = k.losses.SparseCategoricalCrossentropy(from_logits=True)
    metrics = ["accuracy", k.metrics.MeanIoU(3, sparse_y_pred=False)]
    model.compile("sgd", loss, metrics=metrics, weighted_metrics=["acc"], run_eagerly=True)
    ids = RANDOM.integers(1, 9, (ROWS, 6)) * (np.arange(6) <= LABELS[:, None] * 2)
    weights = RANDOM.uniform(0, 2, ids.shape).astype("float32")
    assert_evaluates_alike(model, convert(model), ids, RANDOM.integers(0, 3, ids.shape), weights)


def test_fit_gives_keras_history_and_validates_without_class_weights(capsys):
    model, class_weight = classifier(keras), {0: 1.0, 1: 4.0, 2: 0.5}
    loss, options = "sparse_categorical_crossentropy", {"weighted_metrics": ["accuracy"]}
    model.compile(keras.optimizers.SGD(0.1), loss, metrics=["accuracy"], **options)
    ported, batches = convert(model, class_weight=class_weight), batches_of(X, LABELS)
    history = training_of(ported)["fit"](ported.model, batches, 2, validation=batches)
    assert "Epoch 2/2 - loss: " in capsys.readouterr().out
    options = {"validation_data": (X, LABELS), "shuffle": False, "class_weight": class_weight}
    assert_same_logs(history, model.fit(X, LABELS, BATCH, 2, 0, **options).history)
    with pytest.raises(ValueError, match="no batches"):
        training_of(ported)["fit"](ported.model, iter(batches), 2)


def test_what_is_not_carried_is_named_and_the_rest_is_kept(monkeypatch):
    def in_numpy(y_true, y_pred):
        return tf.numpy_function(np.mean, [y_pred], tf.float32)

    class Tracking(keras.Sequential):
        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            logs = super().compute_metrics(x, y, y_pred, sample_weight)
            return {**logs, "extra": 1.0, "recall": 0.123}

    def opaque(y_true, y_pred):
        return tf.ensure_shape(tf.numpy_function(np.abs, [y_pred], tf.float32), y_pred.shape)

    monkeypatch.setitem(stock_metrics.FUNCTIONS, "mean_absolute_error", "squared_errors")
    model = classifier(keras, 1, "sigmoid", Tracking)
    metrics = ["accuracy", "mae", in_numpy, keras.metrics.Recall(name="recall")]
    model.compile("sgd", opaque, metrics=metrics)
    ported = convert(model)
    lacking = {
        message.split(":")[0].removeprefix("training.py lacks the ") for message in messages(ported)
    }
    assert lacking == {"loss", "metric mae", "metric in_numpy", "metric extra", "metric recall"}
    training, batches = training_of(ported), batches_of(X, FLAGS)
    with pytest.raises(TypeError, match="loss"):
        training["fit"](ported.model, batches)
    history = training["fit"](ported.model, batches, loss=torch.nn.functional.mse_loss)
    assert history.keys() == {"loss", "accuracy"}


def test_a_cross_entropy_that_keras_takes_from_the_logits_is_named():
    model = classifier(tf_keras, 1, "sigmoid")
    model.compile("sgd", "mse", metrics=["binary_crossentropy"])
    assert "from the logits" in messages(convert(model))[0]

"""Any Keras loss, with masks, sample weights and added losses, against Keras's own steps."""

import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from keras import layers, ops

from parity.pairs import assert_close
from ports import tolerances
from ports.frameworks.torch.training import write_terms
from tests.conversion.to_torch.porting import VERSIONS, convert, noise, randomize

RANDOM = np.random.default_rng(3)


def compiled(model, loss, **options):
    randomize(model).compile("sgd", loss, **options)
    return model


def dense(k=keras, units=3, activation=None):
    steps = [k.layers.Dense(5, "tanh"), k.layers.Dense(units, activation)]
    return k.Sequential([k.Input((4,)), *steps])


def tensors(item):
    return tf.nest.map_structure(lambda x: x if x is None else torch.tensor(x), item)


def assert_trains_alike(model, x, y, sample_weight=None, **options):
    """Gives the text of training.py."""
    ported = convert(model, keep_layout=True, **options)
    assert not ported.report.findings, ported.report.findings[-1].message
    training = runpy.run_path(ported.folder / "training.py")
    optimizer, (before,) = training["make_optimizer"](ported.model), ported(x)[:1]
    loss = training["compute_loss"](ported.model.train(), *tensors((x, y, sample_weight)))
    loss.backward()
    optimizer.step()
    expected = model.train_on_batch(x, y, sample_weight, return_dict=True)["loss"]
    assert_close(loss.item(), expected, tolerances.GRADIENTS, "the loss")
    after = tf.nest.flatten(model(x))[0].numpy()
    assert_close(ported(x)[0] - before, after - before, 1e-2, "the change")
    return (ported.folder / "training.py").read_text()


def dice(y_true, y_pred):
    overlap = tf.reduce_sum(y_true * y_pred, axis=(1, 2, 3))
    return 1 - (2 * overlap + 1) / (tf.reduce_sum(y_true + y_pred, axis=(1, 2, 3)) + 1)


@pytest.mark.parametrize("k", VERSIONS.values(), ids=VERSIONS)
def test_a_function_that_adds_dice_to_a_cross_entropy_on_the_logits(k):
    def both(y_true, y_pred):
        entropy = k.losses.binary_crossentropy(y_true, y_pred)
        return dice(y_true, y_pred) + tf.reduce_mean(entropy, axis=(1, 2))

    steps = [k.Input((5, 6, 2)), k.layers.Conv2D(1, 3, padding="same", activation="sigmoid")]
    masks = (noise(7, 5, 6, 1) > 0).astype("float32")
    model, weights = compiled(k.Sequential(steps), both), np.arange(7, dtype="float32")
    code = assert_trains_alike(model, noise(7, 5, 6, 2), masks, weights)
    assert "def both(y_true" in code and "overlap" in code and "with_logits" in code


class Focal(keras.losses.Loss):
    def __init__(self, gamma, **options):
        super().__init__(**options)
        self.gamma = gamma

    def call(self, y_true, y_pred):
        chosen = ops.sum(ops.one_hot(ops.cast(y_true, "int32"), 3) * y_pred, -1)
        return -((1 - chosen) ** self.gamma) * ops.log(chosen)

    def get_config(self):
        return super().get_config() | {"gamma": self.gamma}


def test_a_class_on_class_numbers_comes_from_a_file_with_its_code(tmp_path):
    model = compiled(dense(activation="softmax"), Focal(1.5, reduction="mean_with_sample_weight"))
    model.save(tmp_path / "model.keras")
    x, y, weights = noise(6, 4), RANDOM.integers(0, 3, 6), RANDOM.random(6, "float32")
    ported = convert(tmp_path / "model.keras", custom_objects={"Focal": Focal})
    compute_loss = runpy.run_path(ported.folder / "training.py")["compute_loss"]
    actual = compute_loss(ported.model, *tensors((x, y, weights))).item()
    assert_close(actual, model.test_on_batch(x, y, weights), tolerances.GRADIENTS, "the loss")

    lacking = convert(tmp_path / "model.keras").report
    assert lacking.training.missing == ["loss"] and lacking.training.optimizer == "SGD"
    assert "--custom-objects" in lacking.findings[0].message


def test_ctc_takes_sequences_of_labels():
    model = keras.Sequential([keras.Input((7, 4)), layers.Dense(5)])
    labels = np.array([[1, 1, 2], [3, 0, 0], [4, 2, 0], [2, 3, 4]])
    assert_trains_alike(compiled(model, keras.losses.CTC()), noise(4, 7, 4), labels)


def test_an_example_gives_the_form_of_targets_that_are_unlike_the_output():
    def censored(y_true, y_pred):
        return y_true[:, 1] * ops.square(y_pred[:, 0] - y_true[:, 0])

    x, y = noise(6, 4), np.abs(noise(6, 2))
    assert_trains_alike(compiled(dense(units=1), censored), x, y, targets=y[:2])


@pytest.mark.parametrize("k", VERSIONS.values(), ids=VERSIONS)
def test_padding_ignored_labels_and_weights_for_each_step_act_together(k):
    steps = [k.layers.Embedding(9, 4, mask_zero=True), k.layers.Dense(3)]
    loss = k.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=2)
    model = compiled(k.Sequential([k.Input((None,), dtype="int64"), *steps]), loss)
    ids = RANDOM.integers(1, 9, (4, 6)) * (np.arange(6) <= np.arange(4)[:, None])
    assert_trains_alike(model, ids, RANDOM.integers(0, 3, (4, 6)), RANDOM.random((4, 6), "float32"))


class Divergence(layers.Layer):
    def call(self, x):
        self.add_loss(0.3 * ops.mean(ops.square(x) - ops.log(1 + ops.square(x))))
        return x


def test_a_shared_layer_adds_its_loss_in_each_call_beside_several_outputs():
    x, shared = keras.Input((4,)), Divergence()
    hidden = shared(layers.Dense(5, "tanh", activity_regularizer=keras.regularizers.L1(0.2))(x))
    model = keras.Model(x, [layers.Dense(3)(shared(2 * hidden)), layers.Dense(2)(hidden)])
    compiled(model, ["mse", "log_cosh"], loss_weights=[1.0, 0.4])
    weights = [RANDOM.random(6, "float32") for _ in range(2)]
    assert_trains_alike(model, noise(6, 4), [noise(6, 3), noise(6, 2)], weights)


def test_keras_2_trains_on_a_loss_that_was_added_to_the_model_alone():
    x = tf_keras.Input((4,))
    model = tf_keras.Model(x, y := tf_keras.layers.Dense(4, "tanh")(x))
    model.add_loss(tf.reduce_mean(tf.square(x - y)))
    assert_trains_alike(compiled(model, None), noise(6, 4), None)


def test_a_loss_without_a_port_is_an_argument_and_the_penalty_stays():
    def outside(y_true, y_pred):
        scale = tf.numpy_function(np.std, [y_true], tf.float32)
        return tf.reshape(scale, ()) * ops.mean(ops.square(y_true - y_pred), -1)

    steps = [keras.Input((4,)), layers.Dense(3, kernel_regularizer=keras.regularizers.L2(0.3))]
    model, x, y = compiled(keras.Sequential(steps), outside), noise(6, 4), noise(6, 3)
    ported = convert(model)
    assert ported.report.training.missing == ["loss"]
    compute_loss = runpy.run_path(ported.folder / "training.py")["compute_loss"]
    with pytest.raises(TypeError, match="loss"):
        compute_loss(ported.model, *tensors((x, y)))

    def by_hand(outputs, targets):
        return targets.std(correction=0) * (outputs - targets).square().mean(1)

    actual = compute_loss(ported.model, *tensors((x, y)), loss=by_hand).item()
    assert_close(actual, model.test_on_batch(x, y), tolerances.GRADIENTS, "the loss")


def test_a_loss_that_drops_the_sample_weights_is_caught(monkeypatch):
    write = write_terms.weighing_each_sample
    monkeypatch.setattr(write_terms, "weighing_each_sample", lambda *given: write(*given)[:1])
    report = convert(compiled(dense(), "mse")).report
    assert report.training.missing == ["loss"] and "sample weights" in report.findings[0].message


def test_a_masked_loss_and_accuracy_hold_at_any_length():
    def masked_loss(y, scores):
        each = keras.losses.SparseCategoricalCrossentropy(True, reduction="none")(y, scores)
        kept = tf.cast(y != 0, "float32")
        return tf.reduce_sum(each * kept) / tf.reduce_sum(kept)

    def masked_accuracy(y, scores):
        right = (tf.cast(y, "int64") == tf.argmax(scores, axis=2)) & (y != 0)
        return tf.reduce_sum(tf.cast(right, "float32")) / tf.reduce_sum(tf.cast(y != 0, "float32"))

    steps = [keras.Input((None,), dtype="int32"), layers.Embedding(9, 4), layers.Dense(9)]
    model = compiled(keras.Sequential(steps), masked_loss, metrics=[masked_accuracy])
    assert_trains_alike(model, *RANDOM.integers(0, 9, (2, 5, 7)))


def test_a_class_for_each_pixel_may_have_an_axis_of_one():
    steps = [keras.Input((5, 6, 2)), layers.Conv2D(3, 1, activation="softmax")]
    model = compiled(keras.Sequential(steps), "sparse_categorical_crossentropy")
    assert_trains_alike(model, noise(4, 5, 6, 2), RANDOM.integers(0, 3, (4, 5, 6, 1)))


@pytest.mark.parametrize("shape", [(8,), (8, 1)])
def test_a_metric_gets_its_targets_as_they_come(shape):
    def error(y, scores):
        return tf.abs(y - scores[:, 0])

    model, x, y = compiled(dense(units=1), "mse", metrics=[error]), noise(8, 4), noise(*shape)
    ported = convert(model)
    evaluate = runpy.run_path(ported.folder / "training.py")["evaluate"]
    expected = model.evaluate(x, y, return_dict=True, verbose=0)
    assert evaluate(ported.model, [tensors((x, y))]) == pytest.approx(expected, rel=1e-4)


def test_a_layer_that_was_frozen_after_a_fit_is_named():
    model = compiled(dense(), "mse")
    model.fit(noise(8, 4), noise(8, 3), verbose=0)
    model.layers[0].trainable = False
    assert "after `compile`" in convert(model).report.findings[-1].message

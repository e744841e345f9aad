"""A `training.py` that is kept takes the source's real steps, and any other is named."""

import functools
import runpy
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
import torch.nn.functional as F
from keras import layers
from torch import nn, optim

from parity.pairs import assert_close
from ports import tolerances
from ports.frameworks.keras.training.setup import Training
from tests.conversion.to_torch.porting import convert, noise
from tests.setups import (
    LateLoss,
    OwnLoss,
    both_versions,
    causes,
    compiled,
    state_of,
    with_own_step,
)

X = noise(6, 4)
PLAIN_SGD = functools.partial(optim.SGD, lr=0.1)
IDS = np.array([[1, 1, 2], [2, 3, 1]])


def assert_not_ported(ported, words):
    assert ported.report.findings[-1].cause == "not_ported"
    assert words in ported.report.findings[-1].message
    training = ported.report.training
    assert training.missing if training else not (ported.folder / "training.py").exists()


def assert_follows_keras(model, x, y, steps=2, source=None, **options):
    ported = convert(source or model, **options)
    assert ported.report.findings == []
    training = runpy.run_path(ported.folder / "training.py")
    optimizer, before = training["make_optimizer"](ported.model), model(x)
    for _ in range(steps):
        loss = training["train_step"](ported.model, optimizer, torch.tensor(x), torch.tensor(y))
        assert float(loss) == pytest.approx(model.train_on_batch(x, y, **options), rel=1e-4)
        model.reset_metrics()
    assert_close(ported(x)[0] - before, model(x) - before, 10 * tolerances.UPDATES)


def from_torch(module, loss, shape="4", make=PLAIN_SGD, **options):
    optimizer = make(module.parameters())
    return convert(module, input_shape=shape, optimizer=optimizer, loss=loss, **options), optimizer


def assert_follows_torch(module, loss, x, y, shape="4", **options):
    ported, optimizer = from_torch(module, loss, shape, **options)
    assert ported.report.training, ported.report.findings[-1].message
    training = runpy.run_path(ported.folder / "training.py")
    port, before = training["compile_model"](ported.model), module(torch.tensor(x)).detach()
    for _ in range(2):
        optimizer.zero_grad()
        loss(module(torch.tensor(x)), torch.tensor(y)).backward()
        options.get("clip", id)(module)
        optimizer.step()
        port.train_on_batch(x, y)
    after = module(torch.tensor(x)).detach()
    assert_close(port(x) - before.numpy(), after - before, 10 * tolerances.UPDATES)
    return ported


@pytest.mark.parametrize(
    ("k", "kind", "loss", "words"),
    [
        (keras, OwnLoss, None, "own compute_loss"),
        (keras, LateLoss, "mse", "own compute_loss"),
        (tf_keras, with_own_step(tf_keras), None, "own train_step"),
    ],
)
def test_a_models_own_method_is_named(k, kind, loss, words):
    assert_not_ported(convert(compiled(k, (4,), k.layers.Dense(2), loss=loss, kind=kind)), words)


@pytest.mark.parametrize("kind", [OwnLoss, with_own_step(keras)])
def test_an_own_method_that_calls_kerass_is_carried(kind):
    model, y = compiled(keras, (4,), layers.Dense(2), kind=kind), noise(6, 2, seed=1)
    ported, before = convert(model), model(X)
    training = runpy.run_path(ported.folder / "training.py")
    optimizer = training["make_optimizer"](ported.model)
    loss = training["train_step"](ported.model, optimizer, torch.tensor(X), torch.tensor(y))
    assert float(loss) == pytest.approx(model.fit(X, y, verbose=0).history["loss"][0], rel=1e-4)
    assert_close(ported(X)[0] - before, model(X) - before, 10 * tolerances.UPDATES)


def test_a_step_that_is_set_on_one_model_is_named():
    model = compiled(keras, (4,), layers.Dense(2))
    model.train_step = types.MethodType(lambda self, data: {}, model)
    assert_not_ported(convert(model), "own train_step")


@both_versions
def test_a_masked_loss_is_carried_from_a_file(k, tmp_path):
    model = compiled(k, (5, 2), k.layers.Masking(-7.0), k.layers.Dense(1))
    model.save(tmp_path / "model.keras")
    x = noise(3, 5, 2)
    x[0, 2:] = -7
    assert_follows_keras(model, x, noise(3, 5, 1), source=tmp_path / "model.keras")


def test_what_fit_does_otherwise_than_the_layers_say_is_named():
    model = compiled(
        tf_keras, (4,), tf_keras.layers.Dense(2, name="base"), tf_keras.layers.Dense(2)
    )
    model.get_layer("base").trainable = False
    assert_not_ported(convert(model), "base.trainable")


def test_a_namesake_of_a_stock_schedule_is_read_as_it_is():
    class ExponentialDecay(keras.optimizers.schedules.ExponentialDecay):
        def __call__(self, step):
            return super().__call__(tf.minimum(step, 1000))

    optimizer = keras.optimizers.SGD(ExponentialDecay(0.1, 100, 0.5))
    model = compiled(keras, (4,), layers.Dense(2), optimizer=optimizer)
    training = runpy.run_path(convert(model).folder / "training.py")
    assert training["learning_rate"](5000) == pytest.approx(0.1 * 0.5**10)


@both_versions
def test_a_live_model_ends_as_it_began(k):
    model = compiled(
        k, (4,), k.layers.BatchNormalization(), k.layers.Dropout(0.5), optimizer="adam"
    )
    model.compile("adam", "mse", metrics=["mae"])
    model.train_on_batch(X, X)
    before = state_of(model)
    assert convert(model).report.training.step == 1
    assert state_of(model) == before
    model.train_on_batch(X, X)
    assert int(model.optimizer.iterations.numpy()) == 2


ROWS = np.float32([[1, 0, 0], [0, 0, 0], [0, 2, 1], [0.2, 0.3, 0.5], [0, 0, 0], [0, 0, 1]])
IGNORING = functools.partial(keras.losses.SparseCategoricalCrossentropy, True, -1)


@pytest.mark.parametrize(
    ("k", "head", "loss", "y", "options"),
    [
        (keras, lambda: layers.Activation("softmax"), "categorical_crossentropy", ROWS, {}),
        (keras, layers.Softmax, "categorical_crossentropy", ROWS, {}),
        (tf_keras, tf_keras.layers.Softmax, "categorical_crossentropy", ROWS, {}),
        (keras, layers.Identity, IGNORING(), [0, -1, 2, 1, -1, 1], {"class_weight": {1: 5}}),
        (keras, layers.Identity, IGNORING(), [[0], [-1], [2], [1], [-1], [1]], {}),
        (
            keras,
            lambda: layers.Dense(1, "sigmoid"),
            "bce",
            [0, 1, -1] * 2,
            {"class_weight": {1: 5}},
        ),
    ],
)
def test_a_keras_loss_on_unusual_targets(k, head, loss, y, options):
    model = compiled(k, (4,), k.layers.Dense(3), head(), optimizer=k.optimizers.SGD(0.5), loss=loss)
    assert_follows_keras(model, X, np.array(y), **options)


def each_step(k, units, activation):
    return [k.layers.TimeDistributed(k.layers.Dense(units, activation))]


def reshaped(k, units, activation):
    return [k.layers.Dense(units, activation), k.layers.Reshape((2, units))]


LABELS = np.array([[0, 1], [2, 0], [1, 2]])


@pytest.mark.parametrize(
    ("k", "ending", "head", "loss", "y"),
    [
        (keras, each_step, "softmax", "sparse_categorical_crossentropy", LABELS),
        (keras, reshaped, "softmax", "categorical_crossentropy", ROWS.reshape(3, 2, 3)),
        (tf_keras, each_step, "sigmoid", "binary_crossentropy", np.eye(3, dtype="f4")[LABELS]),
    ],
)
def test_a_keras_loss_that_finds_no_logits_clips(k, ending, head, loss, y):
    model = compiled(k, (2, 4), *ending(k, 3, head), loss=loss)
    x = X.reshape(3, 2, 4) * np.float32([1, 1e4, -1e4])[:, None, None]
    assert_follows_keras(model, x, y, steps=1)


def test_a_loss_that_differs_only_on_confident_predictions_is_named(monkeypatch):
    monkeypatch.setattr(Training, "applied_terms", lambda self, _: self.terms())  # so it clips
    model = compiled(keras, (4,), layers.Dense(1, "sigmoid"), loss="bce")
    model.set_weights([weight / 100 for weight in model.get_weights()])
    assert_not_ported(convert(model), "confident predictions")


class Penalised(tf_keras.layers.Layer):
    def __init__(self, regularizer):
        super().__init__()
        self.regularizer = regularizer

    def build(self, shape):
        self.w = self.add_weight("w", (4, 2), regularizer=self.regularizer)

    def call(self, x):
        return x @ self.w


def test_a_tiny_penalty_in_a_keras_2_layer_is_carried():
    model = compiled(tf_keras, (4,), Penalised(tf_keras.regularizers.L2(1e-7)), optimizer="adam")
    ported = convert(model)
    assert "regularizer" not in causes(ported.report)
    penalty = runpy.run_path(ported.folder / "training.py")["penalty"](ported.model)
    assert penalty.item() == pytest.approx(float(model.losses[0]), rel=1e-5)


def test_a_tiny_penalty_that_is_no_regulariser_keeps_its_note():
    model = compiled(tf_keras, (4,), dense := tf_keras.layers.Dense(2))
    dense.bias.assign([0, 0])
    dense.add_loss(lambda: 1e-7 * tf.reduce_sum(dense.bias**2))
    ported = convert(model)
    assert "regularizer" in causes(ported.report)
    assert_not_ported(ported, "penalty")


@pytest.mark.parametrize(
    "constraint", [keras.constraints.MaxNorm(50), keras.constraints.MinMaxNorm(0.02, 1e9)]
)
def test_an_idle_constraint_along_other_axes_is_named(constraint):
    x = keras.Input((3, 4))
    model = keras.Model(x, layers.MultiHeadAttention(2, 2, kernel_constraint=constraint)(x, x))
    model.set_weights(
        [np.ones_like(weight) + noise(*weight.shape) / 9 for weight in model.get_weights()]
    )
    model.compile(keras.optimizers.SGD(1e-6), "mse")
    assert_not_ported(convert(model), "once constrained")


def test_an_idle_constraint_acts_later():
    limit = keras.constraints.MaxNorm(3, axis=None)
    model = compiled(keras, (4,), layers.Dense(3, kernel_constraint=limit))
    assert_follows_keras(model, X, 1000 * X[:, :3])


@pytest.mark.parametrize(
    ("k", "make", "expected"),
    [
        (keras, keras.optimizers.Adamax, ["sparse_gradients"]),
        (keras, lambda: keras.optimizers.SGD(clipvalue=1), []),
        (keras, lambda: keras.optimizers.SGD(momentum=0.9), []),
        (tf_keras, tf_keras.optimizers.Adam, []),
        (tf_keras, lambda: tf_keras.optimizers.legacy.SGD(momentum=0.9), ["sparse_gradients"]),
    ],
)
def test_sparse_gradients_are_named_where_they_matter(k, make, expected):
    model = compiled(k, (3,), k.layers.Embedding(900, 2), optimizer=make(), dtype="int32")
    ported = convert(model)
    assert ported.report.training
    assert causes(ported.report) == expected


@pytest.mark.parametrize(
    "options",
    [
        {"make": optim.Adadelta},
        {"clip": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1)},
    ],
)
def test_a_keras_port_takes_the_dense_step_where_ids_repeat(options):
    module = nn.Embedding(9, 2, padding_idx=0)
    ported = assert_follows_torch(module, F.mse_loss, IDS, noise(2, 3, 2), "3:int64", **options)
    assert causes(ported.report) == ["padding_row"]


def shaped(y, t):
    return 0.5 * F.cross_entropy(y.reshape(-1, y.size(-1)), t.view(-1).long())


SHARES = np.abs(noise(2, 40, 3))


@pytest.mark.parametrize(
    ("loss", "x", "y"),
    [
        (F.cross_entropy, X, np.array([0, -100, 2, -100, 1, 1])),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 4, 2])), X, np.array([0, -100, 2, -100, 1, 1])),
        (lambda y, t: F.cross_entropy(y, t.float()), X, ROWS),
        (shaped, noise(2, 3, 4), np.array([[0, 1, -100], [2, -100, -100]])),
        (nn.KLDivLoss(reduction="batchmean"), noise(2, 40, 4), SHARES),
    ],
)
def test_a_pytorch_loss_on_unusual_targets_and_sizes(loss, x, y):
    assert_follows_torch(nn.Linear(4, 3), loss, x, y, "4" if x.ndim == 2 else "?,4")


def test_bce_loss_is_followed_where_the_sigmoid_saturates():
    module = nn.Sequential(nn.Linear(1, 1), nn.Sigmoid())
    module.load_state_dict({"0.weight": torch.ones(1, 1), "0.bias": torch.zeros(1)})
    x, y = np.float32([[-200, -50, -25, 1, 30, 30], [1, 1, 1, 0, 0, 1]])[..., None]
    make = functools.partial(optim.SGD, lr=0.01)
    ported = assert_follows_torch(module, nn.BCELoss(), x, y, "1", make=make)
    expected = F.binary_cross_entropy(module(torch.tensor(x)), torch.tensor(y)).item()
    assert ported.model.test_on_batch(x, y) == pytest.approx(expected, rel=1e-4)


def test_the_written_loss_says_which_targets_it_takes():
    ported, _ = from_torch(nn.Linear(4, 3), nn.CrossEntropyLoss())
    assert "not class probabilities" in (ported.folder / "training.py").read_text()
    port = runpy.run_path(ported.folder / "training.py")["compile_model"](ported.model)
    with pytest.raises(ValueError, match="target"):
        port.train_on_batch(X, ROWS)


def with_a_rate_set_by_hand(kind, *settings):
    module = nn.Linear(4, 3)
    optimizer = PLAIN_SGD(module.parameters())
    scheduler = kind(optimizer, *settings)
    for _ in range(3):
        optimizer.step()
        scheduler.step()
    optimizer.param_groups[0]["lr"] = 0.01
    options = {"optimizer": optimizer, "loss": F.mse_loss, "scheduler": scheduler}
    return convert(module, input_shape="4", **options), scheduler


def test_a_rate_that_is_set_by_hand_is_carried_or_named():
    ported, scheduler = with_a_rate_set_by_hand(optim.lr_scheduler.StepLR, 2, 0.5)
    schedule = runpy.run_path(ported.folder / "training.py")["Schedule"]()
    for step in range(3, 12):
        assert float(schedule(step)) == pytest.approx(scheduler.optimizer.param_groups[0]["lr"])
        scheduler.step()
    ported, _ = with_a_rate_set_by_hand(optim.lr_scheduler.CosineAnnealingWarmRestarts, 9)
    assert_not_ported(ported, "set outside the scheduler")


def test_a_batch_of_ignored_labels_leaves_the_weights_alone():
    ported, _ = from_torch(nn.Linear(4, 3), nn.CrossEntropyLoss(torch.tensor([1.0, 4, 2])))
    port = runpy.run_path(ported.folder / "training.py")["compile_model"](ported.model)
    before = port(X)
    port.train_on_batch(X, np.full(6, -100))
    assert np.array_equal(port(X), before)


class Warming(nn.Module):
    calls = 0

    def forward(self, y, t):
        self.calls += 1
        return F.mse_loss(y, t) * (1 if self.calls < 1000 else 2)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda y, t: F.mse_loss(y, t) * min(1, 4096 / len(y)), "open axis"),
        (lambda y, t: F.mse_loss(y[~t.isnan()], t[~t.isnan()]), "broadcast_tensors"),
        (Warming(), "from one call to the next"),
    ],
)
def test_a_pytorch_loss_that_does_more_is_named(loss, words):
    assert_not_ported(from_torch(nn.Linear(4, 3), loss)[0], words)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, t: F.mse_loss(y, t, reduction="sum") / len(y),
        lambda y, t: F.mse_loss(y, t.nan_to_num(2.0)),
        lambda y, t: F.mse_loss(y[:4], t[:4]) + y.abs().mean(),
        lambda y, t: F.mse_loss(y, t).clamp(max=40) + F.l1_loss(y, t),
    ],
)
def test_a_pytorch_loss_that_does_more_is_carried(loss):
    targets = 30 * noise(6, 3, seed=1)
    if loss(torch.zeros(1), torch.tensor([np.nan])).isfinite():
        targets[0, 0] = np.nan
    assert_follows_torch(nn.Linear(4, 3), loss, X, targets)


def test_a_softmax_before_a_cross_entropy_is_applied_twice_in_the_port_too():
    module = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1))
    assert_follows_torch(module, F.cross_entropy, X, np.arange(6) % 3)


def test_what_runs_around_pytorchs_step_is_named():
    def bound(model):
        model.weight.data.clamp_(-5000, 5000)

    def hooked(parameters):
        optimizer = optim.SGD(parameters, 0.1)
        optimizer.register_step_post_hook(lambda *_: None)
        return optimizer

    assert_not_ported(from_torch(nn.Linear(4, 3), F.mse_loss, clip=bound)[0], "once constrained")
    assert_not_ported(from_torch(nn.Linear(4, 3), F.mse_loss, make=hooked)[0], "hook")


def test_a_loss_on_rows_that_no_trace_selects():
    def loss(y, labels):
        rare = labels == 2
        chosen = F.smooth_l1_loss(y[rare], y[rare].detach() + 3, reduction="sum")
        return F.cross_entropy(y, labels) + chosen

    assert_follows_torch(nn.Linear(4, 3), loss, X, np.arange(6) % 3)

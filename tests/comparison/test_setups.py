"""`compare_training` runs both setups' real steps, on batches that reveal how they differ."""

import copy
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
import torch.nn.functional as F
from keras import layers
from keras.optimizers import SGD, schedules
from torch import nn, optim
from torch.optim import lr_scheduler

import ports
from tests.conversion.to_keras.porting import Net
from tests.conversion.to_torch.porting import noise
from tests.setups import LateLoss, OwnLoss, both_versions, causes, compiled, state_of, with_own_step
from torch_impl.compat.optimizers import KerasAdam, KerasSGD
from torch_impl.compat.optimizers import schedule as set_by_hook

P = functools.partial


def report_on(model, port=None, loss=F.mse_loss, make=None, **options):
    port = port or nn.Linear(4, 2)
    ports.transfer_weights(model, port, logits=True)
    optimizer = (make or P(optim.SGD, lr=0.01))(port.parameters())
    before = state_of(model)
    report = ports.compare_training(model, port, optimizer=optimizer, loss=loss, **options)
    assert state_of(model) == before
    assert report.ok == (not report.findings)
    return report


def compare(*arguments, **options):
    return causes(report_on(*arguments, **options))


def dense(k=keras, layer=None, **options):
    return compiled(k, (4,), k.layers.Dense(2, **layer or {}), **options)


@both_versions
def test_a_models_own_step_is_run(k):
    model = dense(k, kind=with_own_step(k))
    assert compare(model) == ["own_step"]
    assert compare(model, loss=lambda y, t: F.mse_loss(y, -t)) == []


def test_a_models_own_loss_is_run_now_and_later():
    assert compare(dense(kind=OwnLoss), loss=lambda y, t: F.mse_loss(y, t) + y.abs().mean()) == []
    assert compare(dense(kind=LateLoss)) == ["own_step"]


def test_what_a_step_does_after_the_update_is_run():
    tracker = keras.metrics.Mean()

    class Clipping(keras.Sequential):
        @tf.function
        def train_step(self, data):
            logs = super().train_step(data)
            tracker.update_state(1.0)
            self.weights[0].assign(tf.clip_by_value(self.weights[0], -100, 100))
            return logs

    model = dense(kind=Clipping)
    assert compare(model) == ["own_step"]
    assert float(tracker.result()) == 0
    model.train_on_batch(noise(3, 4), noise(3, 2))
    assert int(model.optimizer.iterations) == 1


def test_a_second_optimizer_is_named_and_left_alone():
    class Second(keras.Sequential):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self(x) - y) ** 2)
            self.second.apply(tape.gradient(loss, self.weights), self.weights)
            return {"loss": loss}

    model = dense(kind=Second)
    model.second = keras.optimizers.Adam()
    assert "own_step" in compare(model)
    assert not model.second.built


@both_versions
def test_a_masked_loss(k):
    model = compiled(k, (6, 4), k.layers.Masking(-7.0), k.layers.Dense(2))
    port = Net(lambda m, x: m.fc(x * (x != -7).any(-1, keepdim=True)), fc=nn.Linear(4, 2))
    assert compare(model, port) == ["loss"]
    assert compare(model, port, batches=[(noise(3, 6, 4), noise(3, 6, 2))]) == ["loss"]


def test_dropout_on_many_flattened_features():
    stack = layers.Conv2D(16, 1, activation="relu"), layers.Flatten(), layers.Dropout(0.5)
    model = compiled(keras, (24, 24, 2), *stack, layers.Dense(2))
    port = nn.Sequential(nn.Conv2d(2, 16, 1), nn.ReLU(), nn.Flatten(), nn.Dropout(0.5))
    assert compare(model, port.append(nn.Linear(24 * 24 * 16, 2))) == []


def embedding(optimizer):
    return compiled(keras, (4,), layers.Embedding(3000, 2), optimizer=optimizer, dtype="int32")


def test_a_padding_row_that_is_not_the_first():
    assert compare(embedding("sgd"), nn.Embedding(3000, 2)) == []
    assert compare(embedding("sgd"), nn.Embedding(3000, 2, padding_idx=-1)) == ["padding_row"]


def test_sparse_gradients():
    found = compare(embedding("adam"), nn.Embedding(3000, 2), make=P(KerasAdam, eps=1e-7))
    assert found == ["sparse_gradients"]


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, t: F.mse_loss(y, t, reduction="sum") / (2 * min(len(y), 256)),
        lambda y, t: F.mse_loss(y[t != -999], t[t != -999]),
        lambda y, t: F.mse_loss(y, t.nan_to_num()),
        lambda y, t: F.mse_loss(y, t).clamp(max=1000),
        lambda y, t: F.mse_loss(y + torch.zeros(256, 1)[: len(y)], t),
    ],
)
def test_a_loss_that_differs_only_on_some_batches(loss):
    assert compare(dense(), loss=loss)


def test_the_users_batches_are_also_taken_at_another_size():
    batches = [(noise(8, 4), noise(8, 2))]
    assert compare(dense(), loss=lambda y, t: (y - t).square().mean(), batches=batches) == []
    assert compare(dense(), loss=lambda y, t: (y - t).square().sum() / 16, batches=batches)


def test_ignored_labels():
    model = dense(loss=keras.losses.SparseCategoricalCrossentropy(True, ignore_class=-100))
    assert compare(model, loss=F.cross_entropy) == []
    assert compare(model, loss=lambda y, t: F.cross_entropy(y, t, reduction="none").mean())


@pytest.mark.parametrize(("amount", "expected"), [(1e-8, []), (2e-8, ["l2_or_weight_decay"])])
def test_a_tiny_penalty_in_pytorchs_loss(amount, expected):
    model, port = dense(layer={"kernel_regularizer": keras.regularizers.L2(1e-8)}), nn.Linear(4, 2)

    def loss(y, t):
        return F.mse_loss(y, t) + amount * port.weight.square().sum()

    assert compare(model, port, loss) == expected


@pytest.mark.parametrize(
    ("k", "layer", "expected"),
    [
        (tf_keras, {"bias_regularizer": tf_keras.regularizers.L1(1e-8)}, "l2_or_weight_decay"),
        (keras, {"activity_regularizer": keras.regularizers.L2(1e-9)}, "activity_regularizer"),
        (keras, {"kernel_constraint": keras.constraints.MaxNorm(500)}, "constraint"),
    ],
)
def test_what_only_keras_asks_of_the_weights(k, layer, expected):
    assert compare(dense(k, layer)) == [expected]


def test_what_an_optimizers_config_lacks():
    class Scaled(SGD):
        def __init__(self, factor=1.0, **options):
            super().__init__(**options)
            self.factor = factor

        def update_step(self, gradient, variable, learning_rate):
            super().update_step(self.factor * gradient, variable, learning_rate)

    halve = [lambda pairs: [(gradient / 2, variable) for gradient, variable in pairs]]
    legacy = tf_keras.optimizers.legacy.SGD(gradient_transformers=halve)
    for model in (dense(optimizer=Scaled(0.5)), dense(tf_keras, optimizer=legacy)):
        assert compare(model)


def scheduled(schedule, scheduler, k=keras, **options):
    return compare(dense(k, optimizer=k.optimizers.SGD(schedule)), scheduler=scheduler, **options)


@pytest.mark.parametrize(("milestone", "expected"), [(1200, []), (1201, ["schedule"])])
def test_a_drop_far_past_the_usual_horizon(milestone, expected):
    schedule = schedules.PiecewiseConstantDecay([119_999], [0.01, 0.001])
    scheduler = P(lr_scheduler.MultiStepLR, milestones=[milestone])
    assert scheduled(schedule, scheduler, steps_per_epoch=100) == expected


def test_a_drop_one_step_late_when_the_rate_is_tiny():
    schedule = tf_keras.optimizers.schedules.PiecewiseConstantDecay([9, 7000], [1e-2, 1e-5, 1e-8])
    scheduler = P(lr_scheduler.MultiStepLR, milestones=[10, 7000], gamma=1e-3)
    assert scheduled(schedule, scheduler, tf_keras) == ["schedule"]


@pytest.mark.parametrize(
    ("schedule", "scheduler"),
    [
        (schedules.ExponentialDecay(0.01, 1, 0.9999), P(lr_scheduler.ExponentialLR, gamma=0.9999)),
        (
            schedules.CosineDecayRestarts(0.01, 7),
            P(lr_scheduler.CosineAnnealingWarmRestarts, T_0=7, T_mult=2),
        ),
        (
            schedules.CosineDecayRestarts(0.01, 7, 1.0),
            P(lr_scheduler.CosineAnnealingWarmRestarts, T_0=7),
        ),
        (schedules.PolynomialDecay(0.01, 900, 0), P(lr_scheduler.PolynomialLR, total_iters=900)),
    ],
)
def test_rounding_in_a_schedule_is_no_difference(schedule, scheduler):
    assert scheduled(schedule, scheduler) == []


@pytest.mark.parametrize(("drop", "expected"), [(700, []), (701, ["schedule"])])
def test_a_rate_that_a_hook_sets(drop, expected, monkeypatch):
    monkeypatch.setattr("ports.comparison.training.schedules.MIN_STEPS", 1)
    taken = 0

    def set_rate(optimizer, *_):
        nonlocal taken
        optimizer.param_groups[0]["lr"] = 0.01 if taken < drop else 0.001
        taken += 1

    def make(parameters):
        optimizer = optim.SGD(parameters, 0.01)
        optimizer.register_step_pre_hook(set_rate)
        return optimizer

    schedule = schedules.PiecewiseConstantDecay([699], [0.01, 0.001])
    assert (scheduled(schedule, None, make=make), taken) == (expected, 0)


class WarmUp(schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.01 * tf.minimum(tf.cast(step, "float32") / 20_000, 1)


@pytest.mark.parametrize(("beta", "equal"), [(0.9, True), (0.8, False)])
def test_an_optimizer_is_compared_after_its_warm_up(beta, equal):
    model = dense(optimizer=keras.optimizers.Adam(WarmUp()))
    scheduler = P(lr_scheduler.LambdaLR, lr_lambda=lambda step: min(step / 20_000, 1))
    make = P(KerasAdam, lr=0.01, betas=(beta, 0.999), eps=1e-7)
    assert (compare(model, make=make, scheduler=scheduler) == []) == equal


def test_the_rate_of_every_group():
    def make(parameters):
        return optim.SGD([{"params": [p]} for p in parameters], 0.01)

    scheduler = P(lr_scheduler.LambdaLR, lr_lambda=[lambda _: 1, lambda step: float(step != 333)])
    assert scheduled(0.01, scheduler, make=make) == ["schedule"]


def test_a_live_optimizer_ends_as_it_began():
    model, port = dense(optimizer=SGD(schedules.PolynomialDecay(0.005, 5, 0.01))), nn.Linear(4, 2)
    ports.transfer_weights(model, port)
    optimizer = optim.SGD(port.parameters(), 0.01)
    before, weight = copy.deepcopy(optimizer.state_dict()), port.weight.clone()
    scheduler = P(lr_scheduler.LinearLR, start_factor=0.5)
    setup = {"optimizer": optimizer, "loss": F.mse_loss, "scheduler": scheduler}
    for _ in range(2):
        assert ports.compare_training(model, port, **setup).findings == []
        assert optimizer.state_dict() == before
    assert torch.equal(port.weight, weight)


@pytest.fixture
def short_horizon(monkeypatch):
    monkeypatch.setattr("ports.comparison.training.schedules.MIN_STEPS", 1)


@pytest.mark.usefixtures("short_horizon")
@pytest.mark.parametrize(("kind", "expected"), [(KerasSGD, []), (optim.SGD, ["schedule"])])
@pytest.mark.parametrize("by_hook", [False, True])
def test_momentum_when_the_rate_drops_later(kind, expected, by_hook):
    def make(parameters):
        optimizer = kind(parameters, lr=0.1, momentum=0.9)
        if by_hook:
            set_by_hook(optimizer, lambda step: 0.1 if step < 140 else 0.01)
        return optimizer

    model = dense(optimizer=SGD(schedules.PiecewiseConstantDecay([139], [0.1, 0.01]), 0.9))
    scheduler = None if by_hook else P(lr_scheduler.MultiStepLR, milestones=[20])
    assert compare(model, make=make, scheduler=scheduler, steps_per_epoch=7) == expected


@pytest.mark.usefixtures("short_horizon")
def test_a_scheduler_that_later_changes_the_momentum():
    class Slowing(lr_scheduler.LRScheduler):
        def get_lr(self):
            self.optimizer.param_groups[0]["momentum"] = 0.9 if self.last_epoch < 300 else 0.8
            return self.base_lrs

    model, make = dense(optimizer=SGD(0.01, 0.9)), P(optim.SGD, lr=0.01, momentum=0.9)
    assert compare(model, make=make, scheduler=Slowing) == ["schedule"]


@pytest.mark.parametrize(("every", "expected"), [(10, ["optimizer"]), (65, [])])
def test_an_optimizer_that_acts_now_and_then(every, expected):
    class Skipping(optim.SGD):
        taken = 0

        def step(self):
            self.taken += 1
            if self.taken % every:
                super().step()

    report = report_on(dense(), make=P(Skipping, lr=0.01))
    assert causes(report) == expected
    assert any("after 64 updates" in line for line in report.not_compared)


def test_an_average_that_only_keras_keeps():
    assert compare(dense(optimizer=SGD(use_ema=True))) == ["optimizer"]


CLASSES = 300
ONE_HEAVY = torch.ones(CLASSES).index_fill(0, torch.tensor(137), 5)


@pytest.mark.parametrize(
    ("in_keras", "loss", "expected"),
    [
        (None, nn.CrossEntropyLoss(ONE_HEAVY), ["loss"]),
        ({137: 5}, nn.CrossEntropyLoss(ONE_HEAVY), ["class_weight_divisor"]),
        ({137: 5}, lambda y, t: F.cross_entropy(y, t, ONE_HEAVY, reduction="none").mean(), []),
        (None, lambda y, t: F.cross_entropy(y, t, ONE_HEAVY, reduction="none").mean(), ["unknown"]),
    ],
)
def test_the_weight_of_a_rare_class(in_keras, loss, expected):
    keras_loss = keras.losses.SparseCategoricalCrossentropy(True)
    model = compiled(keras, (4,), layers.Dense(CLASSES), loss=keras_loss)
    batches = [(noise(3, 4), np.arange(3))]
    found = compare(model, nn.Linear(4, CLASSES), loss, class_weight=in_keras, batches=batches)
    assert found == expected


@pytest.mark.parametrize(("positive", "is_named"), [(torch.relu, False), (torch.abs, True)])
def test_targets_on_which_unknown_losses_part_are_named(positive, is_named):
    model = dense(loss=lambda t, y: tf.reduce_mean((y - tf.nn.relu(t)) ** 2))
    batches = [(noise(3, 4), abs(noise(3, 2)))]
    report = report_on(model, loss=lambda y, t: F.mse_loss(y, positive(t)), batches=batches)
    (line,) = (line for line in report.not_compared if "hand-written" in line)
    assert (report.ok, "negative targets" in line) == (True, is_named)


@pytest.mark.usefixtures("short_horizon")
def test_a_warm_up_from_a_rate_of_zero():
    def make(parameters):
        optimizer = KerasSGD(parameters, lr=0.1, momentum=0.9)
        set_by_hook(optimizer, lambda step: 0.1 * min(step, 20) / 20)
        return optimizer

    model = dense()
    rate = keras.optimizers.schedules.PolynomialDecay(0.0, 20, 0.1)
    model.set_weights([model.get_weights()[0], np.zeros(2, "float32")])  # so that any move shows
    model.compile(keras.optimizers.SGD(rate, 0.9), "mse")
    assert compare(model, make=make) == []

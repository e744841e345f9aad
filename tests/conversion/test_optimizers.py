"""Keras's optimizers and schedules go on in PyTorch, and the result can be changed."""

import copy
import io
import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from keras import layers, ops, optimizers
from torch import nn

from ports import tolerances
from ports.frameworks.torch.training import write_schedules
from tests.conversion.to_torch.porting import convert, noise, randomize

BATCHES = [(noise(8, 4, seed=seed), noise(8, 3, seed=50 + seed)) for seed in range(12)]
PROBE = noise(9, 4)


def mlp(optimizer, k=keras, steps=3):
    parts = k.layers.Dense(6, "tanh", name="backbone"), k.layers.Dense(3, name="head")
    model = randomize(k.Sequential([k.Input((4,)), *parts]))
    model.compile(optimizer, "mse", run_eagerly=True)
    for batch in BATCHES[:steps]:
        model.train_on_batch(*batch)
    return model


class Run:
    """A port with its `training.py`."""

    def __init__(self, source, **options):
        self.ported = convert(source, **options)
        self.model, self.report = self.ported.model, self.ported.report
        self.code = runpy.run_path(self.ported.folder / "training.py")

    def optimizer(self, model=None, **options):
        return self.code["make_optimizer"](model or self.model, **options)

    def train(self, optimizer, batches, model=None):
        for batch in batches:
            self.code["train_step"](model or self.model, optimizer, *map(torch.tensor, batch))

    def assert_follows(self, source, optimizer, batches=BATCHES[3:], probe=PROBE):
        for batch in batches:
            source.train_on_batch(*batch)
            self.train(optimizer, [batch])
            self.assert_same(source, probe)

    def assert_same(self, source, probe=PROBE):
        error = tolerances.relative_error(self.ported(probe)[0], np.array(source(probe)))
        assert error <= tolerances.OUTPUTS


class WarmUp(optimizers.schedules.LearningRateSchedule):
    def __init__(self, width, steps):
        self.width, self.steps = width, steps

    def __call__(self, step):
        step = ops.cast(step, "float32")
        return ops.minimum(ops.rsqrt(step), step * self.steps**-1.5) / self.width

    def get_config(self):
        return {"width": self.width, "steps": self.steps}


class Branching(tf_keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        if step < 5:
            return 0.01 * tf.cast(step + 1, tf.float32)
        return tf_keras.optimizers.schedules.CosineDecay(0.05, 9000)(step - 5)


def reading_its_optimizer():
    optimizer = optimizers.SGD(lambda: 0.2 / (1 + ops.cast(optimizer.iterations, "float32")), 0.5)
    return optimizer


EMA = {"use_ema": True, "ema_momentum": 0.7}
K2 = tf_keras.optimizers
CARRIED = {
    "lion": lambda: optimizers.Lion(0.01, weight_decay=0.1),
    "ftrl": lambda: optimizers.Ftrl(0.1, -0.4, 0.2, 0.01, 0.02, 0.03, 0.5),
    "accumulation": lambda: optimizers.AdamW(
        WarmUp(20, 6), gradient_accumulation_steps=2, ema_overwrite_frequency=2, clipnorm=0.5, **EMA
    ),
    "first period": lambda: optimizers.SGD(0.1, gradient_accumulation_steps=4, **EMA),
    "callable": reading_its_optimizer,
    "keras 2 average": lambda: K2.Lion(Branching(), ema_overwrite_frequency=500, **EMA),
    "keras 2 adafactor": lambda: K2.Adafactor(0.05),
    "legacy ftrl": lambda: K2.legacy.Ftrl(0.1, l1_regularization_strength=0.01),
}


@pytest.mark.parametrize("name", CARRIED)
def test_an_optimizer_goes_on_from_its_state(name, tmp_path):
    optimizer = CARRIED[name]()
    model = mlp(optimizer, keras if isinstance(optimizer, optimizers.Optimizer) else tf_keras)
    if name in ("ftrl", "accumulation"):
        model.save(tmp_path / "model.keras")
        run = Run(tmp_path / "model.keras", custom_objects={"WarmUp": WarmUp})
    else:
        run = Run(model)
    assert run.report.findings == []
    made = run.optimizer()
    run.assert_follows(model, made, BATCHES[3:7])

    saved = io.BytesIO()
    torch.save(made.state_dict(), saved)
    made = run.optimizer(resume=False)
    made.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    run.assert_follows(model, made, BATCHES[7:])
    if getattr(optimizer, "use_ema", False):
        model.fit(*BATCHES[0], shuffle=False, verbose=0)
        run.code["fit"](run.model, [tuple(map(torch.tensor, BATCHES[0]))], optimizer=made)
        run.assert_same(model)


@pytest.mark.parametrize("kind", [optimizers.Lamb, optimizers.Adafactor, optimizers.Muon])
def test_a_layerwise_optimizer_sees_the_weights_as_keras_does(kind):
    x = keras.Input((5, 3))
    y = layers.DepthwiseConv1D(2)(layers.Conv1D(6, 2, activation="tanh")(x))
    y = layers.MultiHeadAttention(2, 3, use_bias=False)(y, y)
    model = randomize(keras.Model(x, layers.Dense(3)(layers.Flatten()(y))))
    optimizer = kind(0.01, weight_decay=0.1)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.compile(optimizer, "mse", run_eagerly=True)
    batches = [(noise(8, 5, 3, seed=seed), y) for seed, (_, y) in enumerate(BATCHES[:5])]
    model.train_on_batch(*batches[0])
    run = Run(model, keep_layout=True)
    assert run.report.findings == [] and "nn.MultiheadAttention" in run.ported.code
    run.assert_follows(model, run.optimizer(), batches[1:], noise(9, 5, 3))


def test_a_changed_model_gets_only_the_state_of_what_is_unchanged():
    run = Run(mlp(optimizers.Adam(optimizers.schedules.ExponentialDecay(0.01, 1, 0.5))))
    for model, options in (run.ported.fresh(), {}), (run.model, {"resume": False}):
        fresh = run.optimizer(model, **options)
        assert not fresh.state and fresh.param_groups[0]["lr"] == 0.01
    assert len(run.optimizer(nn.Sequential(run.model)).state) == 4

    for size in 3, 5:
        model = copy.deepcopy(run.model)
        model.head = nn.Linear(6, size)
        model.backbone.bias.requires_grad_(False)
        made = run.optimizer(model, lr=0.3)
        run.train(made, [(PROBE, noise(9, size))], model)
        steps = [int(made.state[p]["step"]) for p in model.parameters()]
        assert steps == [4, 3, 1, 1] and made.param_groups[0]["lr"] == 0.3


def test_a_new_rate_leaves_the_velocity_as_in_keras():
    model = mlp(optimizers.SGD(0.1, 0.9))
    run = Run(model)
    model.optimizer.learning_rate = 0.01
    run.assert_follows(model, run.optimizer(lr=0.01))


def test_a_lost_schedule_is_an_argument_and_the_moments_are_kept(tmp_path):
    model = mlp(optimizers.Adam(WarmUp(20, 6)))
    model.save(tmp_path / "model.keras")
    run = Run(tmp_path / "model.keras")
    assert run.report.training.missing == ["schedule"]
    with pytest.raises(TypeError, match="lr"):
        run.optimizer()
    run.assert_follows(model, run.optimizer(lr=lambda step: float(WarmUp(20, 6)(step))))


def test_an_optimizer_without_a_port_is_named_and_the_loss_is_kept(tmp_path):
    mlp(optimizers.ScheduleFreeAdamW()).save(tmp_path / "model.keras")
    recurrent = keras.Sequential([keras.Input((2, 4)), layers.GRU(3)])
    recurrent.compile("lamb", "mse")
    for source, words in (tmp_path / "model.keras", "ScheduleFreeAdamW"), (recurrent, "splits one"):
        run = Run(source)
        assert words in run.report.findings[-1].message
        assert "compute_loss" in run.code and "make_optimizer" not in run.code


def test_a_schedule_that_reads_a_variable_is_not_taken_for_a_constant():
    rate = keras.Variable(0.1, trainable=False)
    assert Run(mlp(optimizers.SGD(lambda: 2 * rate))).report.training.missing == ["schedule"]


def test_a_schedule_that_goes_wrong_late_is_caught(monkeypatch):
    monkeypatch.setattr(write_schedules, "_as_float", wrong_late(write_schedules._as_float))
    report = Run(mlp(optimizers.Adam(WarmUp(20, 6)), steps=0)).report
    assert report.training.missing == ["schedule"] and "at step 7" in report.findings[0].message


def wrong_late(as_float):
    def change(code):
        if right := as_float(code):
            return type(right)(right.value * (1 + write_schedules.STEP // 70_000))

    return change


def test_an_average_that_overwrites_late_is_checked_there(monkeypatch):
    model = mlp(optimizers.Adam(ema_overwrite_frequency=300, **EMA), steps=0)
    monkeypatch.setattr(
        "ports.frameworks.torch.training.write_optimizer.omit_if_default",
        lambda value, _: 301 if value == 300 else value,
    )
    assert convert(model).report.training.missing == ["optimizer"]


IDS = [(np.random.default_rng(seed).integers(0, 7, (8, 4)), BATCHES[seed][1]) for seed in range(5)]
BY_ROWS = {
    "adam": lambda: optimizers.Adam(0.02, amsgrad=True, weight_decay=0.1, clipnorm=0.05),
    "nadam": lambda: optimizers.Nadam(0.02),
    "rmsprop": lambda: optimizers.RMSprop(0.01, momentum=0.5),
    "global norm": lambda: optimizers.Adam(0.02, global_clipnorm=0.1),
    "adagrad": lambda: optimizers.Adagrad(0.1, 1e-4, clipvalue=0.01),
    "adadelta": lambda: optimizers.Adadelta(1.0, epsilon=1e-4),
    "ftrl": lambda: optimizers.Ftrl(0.1, initial_accumulator_value=1e-3),
    "adafactor": lambda: optimizers.Adafactor(0.05),
    "scaled": lambda: optimizers.LossScaleOptimizer(optimizers.Muon(0.02)),
    "keras 2": lambda: K2.Adam(0.02, global_clipnorm=0.1, jit_compile=False),
}


@pytest.mark.parametrize("name", BY_ROWS)
def test_a_shared_embedding_is_updated_as_keras_does_where_ids_repeat(name):
    k = tf_keras if name == "keras 2" else keras
    x, table = k.Input((4,), dtype="int64"), k.layers.Embedding(9, 3)
    y = table(x) * k.layers.Dense(3, "tanh")(table(x[:, :1]))
    if name == "adam":  # whose weights are split or stacked in the port, and clipped by themselves
        y = layers.GRU(3, return_sequences=True)(
            layers.MultiHeadAttention(1, 3, use_bias=False)(y, y)
        )
    model = randomize(k.Model(x, k.layers.GlobalAveragePooling1D()(y)))
    model.compile(BY_ROWS[name](), "mse", run_eagerly=True)
    model.train_on_batch(*IDS[0])
    run = Run(model)
    assert run.report.findings == []
    run.assert_follows(model, run.optimizer(), IDS[1:], IDS[0][0])


def test_a_gradient_that_the_user_adds_to_an_embedding_makes_it_dense():
    def make(penalty):
        table = layers.Embedding(9, 3, embeddings_regularizer=penalty)
        parts = keras.Input((4,), dtype="int64"), table, layers.GlobalAveragePooling1D()
        model = randomize(keras.Sequential(list(parts)))
        model.compile(optimizers.Adam(0.02), "mse", run_eagerly=True)
        return model

    run, penalised = Run(make(None)), make(keras.regularizers.L2(0.1))
    made, (table,) = run.optimizer(), run.model.parameters()
    for batch in IDS:
        penalised.train_on_batch(*batch)
        made.zero_grad()
        loss = run.code["compute_loss"](run.model, *map(torch.tensor, batch))
        (loss + 0.1 * table.square().sum()).backward()
        made.step()
    run.assert_same(penalised, IDS[0][0])
    assert Run(penalised).report.findings == []


@pytest.mark.parametrize(
    ("k", "dtype", "suffix"),
    [
        (keras, "float16", ""),
        (keras, "float16", "keras"),
        (keras, "bfloat16", "h5"),
        (tf_keras, "float16", ""),
        (tf_keras, "float16", "h5"),
    ],
)
def test_mixed_precision_is_autocast_with_the_optimizers_state(k, dtype, suffix, tmp_path):
    k.mixed_precision.set_global_policy(f"mixed_{dtype}")
    try:
        source = model = mlp(k.optimizers.Adam(0.01), k, steps=6)
        if suffix:
            model.save(source := tmp_path / f"model.{suffix}")
        run = Run(source)
    finally:
        k.mixed_precision.set_global_policy("float32")
    assert run.report.findings == []
    assert run.report.training.step == int(model.optimizer.iterations.numpy()) > 0
    made, seen = run.optimizer(), []
    run.model.head.register_forward_hook(lambda *call: seen.append(call[2].dtype))
    before = model.get_weights()[0]
    run.train(made, BATCHES[6:])
    for batch in BATCHES[6:]:
        model.train_on_batch(*batch)
    expected, actual = model.get_weights()[0], run.model.backbone.weight.detach().numpy().T
    assert set(seen) == {getattr(torch, dtype)}
    assert np.linalg.norm(actual - expected) < 0.02 * np.linalg.norm(expected - before)


def test_an_overflow_skips_the_step_and_halves_the_scale():
    scaled = optimizers.LossScaleOptimizer(optimizers.Adam(0.01), dynamic_growth_steps=2)
    model = mlp(scaled)
    run = Run(model)
    overflowing = BATCHES[0][0], np.float32(1e36) * BATCHES[0][1]
    made = run.optimizer(resume=False)
    made.load_state_dict(run.optimizer().state_dict())
    for batch in BATCHES[3], overflowing, *BATCHES[4:7]:
        run.assert_follows(model, made, [batch])
        assert made.scaler.get_scale() == float(scaled.dynamic_scale)

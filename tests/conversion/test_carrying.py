"""A written `training.py` takes the steps of the setup that it came from, in both directions."""

import functools
import runpy

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler

from parity.pairs import assert_close
from ports import tolerances
from tests.conversion.to_keras import porting
from tests.conversion.to_torch.porting import convert, noise, randomize

STEPS = 20
X, LABELS = noise(6, 4), np.array([0, 1, 2, 2, 1, 2])
SOFT = np.exp(noise(6, 3, seed=1)) / np.exp(noise(6, 3, seed=1)).sum(1, keepdims=True)


def keras_model(k, optimizer, loss="mse", head=None, **options):
    model = k.Sequential([k.Input((4,)), k.layers.Dense(3, head, name="dense", **options)])
    randomize(model).compile(optimizer, loss=loss)
    return model


def training_of(ported):
    assert ported.report.training, ported.report.findings[-1].message
    ported.assert_lints()
    return runpy.run_path(ported.folder / "training.py")


def gradients(size):
    """In Keras's layout."""
    return [[size * noise(*shape, seed=step) for shape in ((4, 3), (3,))] for step in range(STEPS)]


def keras_updates(model, size):
    start = model.get_weights()
    for step in gradients(size):
        model.optimizer.apply_gradients(
            zip(map(tf.constant, step), model.trainable_weights, strict=True)
        )
    return dict(enumerate(start)), dict(enumerate(model.get_weights()))


def torch_updates(model, optimizer, size, scheduler=None):
    for step in gradients(size):
        for parameter, gradient in zip(model.parameters(), step, strict=True):
            parameter.grad = torch.tensor(gradient.T.copy())
        optimizer.step()
        if scheduler:
            scheduler.step()
    return dict(enumerate(p.detach().numpy().T for p in model.parameters()))


def optimizers(k):
    o, s = k.optimizers, k.optimizers.schedules
    spares = o.AdamW(0.01, 0.1)
    spares.exclude_from_weight_decay(var_names=["bias"])
    return [
        o.SGD(0.1, clipnorm=0.5), o.SGD(0.1, 0.9, weight_decay=0.1), o.SGD(0.1, 0.9, True, clipvalue=0.3),
        o.Adam(0.01, global_clipnorm=1.0), o.Adam(0.01, 0.8, 0.9, amsgrad=True), spares,
        o.RMSprop(0.01), o.RMSprop(0.01, momentum=0.5, centered=True), o.Adagrad(0.1),
        o.Adagrad(0.1, 0.0), o.Adadelta(1.0), o.Adamax(0.01), o.Nadam(0.01, weight_decay=0.1),
        o.SGD(s.ExponentialDecay(0.1, 5, 0.5, staircase=True), 0.9),
        o.SGD(s.PiecewiseConstantDecay([4, 9], [0.1, 0.05, 0.2]), 0.9, True),
        o.RMSprop(s.PolynomialDecay(0.1, 7, 0.01, 2.0, cycle=True), momentum=0.5),
        o.Adam(s.InverseTimeDecay(0.1, 3, 0.5)), o.Adam(s.CosineDecayRestarts(0.1, 3, 2.0, 0.7, 0.1)),
        o.SGD(s.CosineDecay(0.0, 10, 0.1, warmup_target=0.1, warmup_steps=6), 0.5),
    ]  # fmt: skip


def legacy_optimizers(k):
    o = k.optimizers.legacy
    return [
        o.SGD(0.1, 0.9, decay=0.1), o.Adam(0.01, amsgrad=True), o.RMSprop(0.01, centered=True),
        o.RMSprop(0.01, momentum=0.5), o.Adagrad(0.1), o.Adadelta(1.0), o.Adamax(0.01), o.Nadam(0.01),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("k", "make", "place", "suffix"),
    [
        *((keras, optimizers, place, ["keras", "h5", ""][place % 3]) for place in range(19)),
        *(
            (tf_keras, optimizers, place, ["keras", "h5", ""][place % 3])
            for place in (3, 5, 7, 11, 13)
        ),
        *((tf_keras, legacy_optimizers, place, ["h5", ""][place % 2]) for place in range(8)),
    ],
)
def test_keras_optimizers_go_on_in_pytorch(k, make, place, suffix, tmp_path):
    first = 1e-6 if place % 2 else 1.0
    model = keras_model(k, make(k)[place])
    for step in gradients(first)[:3]:
        model.optimizer.apply_gradients(
            zip(map(tf.constant, step), model.trainable_weights, strict=True)
        )
    if suffix:
        model.save(tmp_path / f"model.{suffix}")
    ported = convert(tmp_path / f"model.{suffix}" if suffix else model)
    optimizer = training_of(ported)["make_optimizer"](ported.model)
    assert (ported.report.training.step, ported.report.findings) == (3, [])
    for size in (first, 1e-6 / first):
        before, expected = keras_updates(model, size)
        actual = torch_updates(ported.model, optimizer, size)
        assert tolerances.update_error(actual, expected, before, STEPS) <= tolerances.UPDATES
        ported.model.load_state_dict(
            {"dense.weight": torch.tensor(expected[0].T), "dense.bias": torch.tensor(expected[1])}
        )


def groups(parameters):
    weight, bias = parameters
    return [{"params": [weight]}, {"params": [bias], "weight_decay": 0}]


P = functools.partial
TORCH_SETUPS = [
    (P(optim.SGD, lr=0.1, momentum=0.9), None),
    (P(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1), None),
    (P(optim.Adam, lr=0.01), None),
    (P(optim.Adam, lr=0.01, betas=(0.8, 0.9), amsgrad=True, weight_decay=0.1), None),
    (lambda p: optim.AdamW(groups(p), 0.01, weight_decay=0.1), None),
    (optim.RMSprop, None),
    (P(optim.RMSprop, momentum=0.5, centered=True), None),
    (P(optim.Adagrad, lr=0.1, lr_decay=0.1, initial_accumulator_value=1e-12), None),
    (optim.Adadelta, None),
    (P(optim.Adadelta, weight_decay=0.1), None),
    (optim.Adamax, None),
    (P(optim.NAdam, momentum_decay=0), None),  # a zero that is not the default
    (optim.NAdam, None),
    (P(optim.SGD, lr=0.1, momentum=0.9), P(lr_scheduler.StepLR, step_size=5, gamma=0.5)),
    (optim.Adam, P(lr_scheduler.MultiStepLR, milestones=[4, 9], gamma=0.5)),
    (optim.Adam, P(lr_scheduler.ExponentialLR, gamma=0.95)),
    (optim.Adam, P(lr_scheduler.CosineAnnealingLR, T_max=15, eta_min=1e-4)),
    (optim.Adam, P(lr_scheduler.CosineAnnealingWarmRestarts, T_0=4)),
    (optim.Adam, P(lr_scheduler.CosineAnnealingWarmRestarts, T_0=3, T_mult=2)),
    (optim.Adam, P(lr_scheduler.LinearLR, total_iters=9)),
    (optim.Adam, P(lr_scheduler.PolynomialLR, total_iters=60, power=2)),
]


@pytest.mark.parametrize(("make", "schedule"), TORCH_SETUPS)
def test_pytorch_optimizers_go_on_in_keras(make, schedule):
    model = porting.randomize(nn.Linear(4, 3))
    optimizer = make(model.parameters())
    scheduler = schedule and schedule(optimizer)
    torch_updates(model, optimizer, 1e-6, scheduler)
    ported = convert(
        model, input_shape="4", optimizer=optimizer, scheduler=scheduler, loss=F.mse_loss
    )
    port = training_of(ported)["compile_model"](ported.model)
    for size in (1e-6, 1.0):
        before, actual = keras_updates(port, size)
        expected = torch_updates(model, optimizer, size, scheduler)
        assert tolerances.update_error(actual, expected, before, STEPS) <= tolerances.UPDATES
        port.set_weights(list(expected.values()))


L = keras.losses


@pytest.mark.parametrize(
    ("loss", "head", "targets", "options"),
    [
        ("sparse_categorical_crossentropy", "softmax", LABELS[:, None], {}),
        (L.SparseCategoricalCrossentropy(True, ignore_class=1), None, LABELS, {}),
        (L.SparseCategoricalCrossentropy(True), None, LABELS, {"class_weight": {0: 3, 1: 1, 2: 0.5}}),
        (L.CategoricalCrossentropy(label_smoothing=0.1), "softmax", SOFT, {"class_weight": {0: 3, 1: 1, 2: 2}}),
        ("categorical_crossentropy", "softplus", SOFT, {}),
        (L.BinaryCrossentropy(label_smoothing=0.2), "sigmoid", SOFT.round(), {}),
        (L.BinaryCrossentropy(reduction="sum"), "hard_sigmoid", SOFT.round(), {}),
        ("mse", "softmax", SOFT, {}),
        (L.MeanAbsoluteError("sum"), None, SOFT, {}),
        (L.Huber(0.3), None, SOFT, {}),
        (L.kl_divergence, "softmax", SOFT, {}),
    ],
)  # fmt: skip
def test_keras_losses(loss, head, targets, options):
    penalty, limit = keras.regularizers.L1L2(0.01, 0.02), keras.constraints.MaxNorm(0.7)
    model = keras_model(
        keras,
        keras.optimizers.SGD(0.5),
        loss,
        head,
        kernel_regularizer=penalty,
        kernel_constraint=limit,
        bias_constraint="non_neg",
    )
    ported = convert(model, **options)
    training = training_of(ported)
    optimizer = training["make_optimizer"](ported.model)
    actual = training["train_step"](ported.model, optimizer, torch.tensor(X), torch.tensor(targets))
    model.run_eagerly = True
    assert_close(actual, model.train_on_batch(X, targets, **options), tolerances.OUTPUTS)
    assert_close(ported(X)[0], model(X), tolerances.OUTPUTS)
    assert ported.report.findings == []


WEIGHT = torch.tensor([3.0, 1.0, 0.5])


@pytest.mark.parametrize(
    ("loss", "head", "targets"),
    [
        (nn.CrossEntropyLoss(ignore_index=1), nn.Identity(), LABELS),
        (nn.CrossEntropyLoss(WEIGHT, label_smoothing=0.1), nn.Identity(), LABELS),
        (nn.CrossEntropyLoss(reduction="sum"), nn.Identity(), LABELS),
        (lambda y, t: F.cross_entropy(y, t.float(), label_smoothing=0.1), nn.Identity(), SOFT),
        (F.nll_loss, nn.LogSoftmax(1), LABELS),
        (nn.BCEWithLogitsLoss(), nn.Identity(), SOFT.round()),
        (nn.BCEWithLogitsLoss(pos_weight=WEIGHT), nn.Identity(), SOFT.round()),
        (nn.BCELoss, nn.Sigmoid(), SOFT.round()),
        (nn.MSELoss(reduction="sum"), nn.Identity(), SOFT),
        (nn.L1Loss(), nn.Identity(), SOFT),
        (nn.HuberLoss(delta=0.3), nn.Identity(), SOFT),
        (nn.SmoothL1Loss(beta=0.3), nn.Identity(), SOFT),
        (nn.KLDivLoss(reduction="batchmean"), nn.LogSoftmax(1), SOFT),
    ],
)
def test_pytorch_losses(loss, head, targets):
    model = porting.randomize(nn.Sequential(nn.Linear(4, 3), head))
    optimizer = optim.SGD(model.parameters(), 0.5)

    def clip(model):
        nn.utils.clip_grad_norm_(model.parameters(), 0.4)

    ported = convert(model, input_shape="4", optimizer=optimizer, loss=loss, clip=clip)
    port = training_of(ported)["compile_model"](ported.model, run_eagerly=True)
    expected = (loss() if loss is nn.BCELoss else loss)(
        model(torch.tensor(X)), torch.tensor(targets)
    )
    expected.backward()
    clip(model)
    optimizer.step()
    assert_close(port.train_on_batch(X, targets), expected.detach(), tolerances.OUTPUTS)
    assert_close(port(X), model(torch.tensor(X)).detach(), tolerances.OUTPUTS)


def test_several_outputs_with_every_kind_of_weight_both_ways():
    layers, ids, image = keras.layers, keras.Input((5,), dtype="int32"), keras.Input((6, 6, 2))
    x = layers.GRU(4, return_sequences=True)(layers.Embedding(7, 4)(ids))
    x = layers.LSTM(3)(layers.MultiHeadAttention(2, 2, dropout=0.2)(x, x))
    y = layers.BatchNormalization()(layers.Conv2D(3, 3, kernel_constraint="unit_norm")(image))
    x = x + layers.Dense(3)(layers.Dropout(0.3)(layers.Flatten()(y)))
    outputs = {"class": layers.Dense(3, "softmax")(x), "map": layers.Conv2D(2, 1)(y)}
    model = randomize(keras.Model([ids, image], outputs))
    losses = {"class": "sparse_categorical_crossentropy", "map": "mae"}
    model.compile("adam", losses, {"class": 1.0, "map": 0.3}, run_eagerly=True)
    inputs = [np.arange(30).reshape(6, 5) % 7, noise(6, 6, 6, 2)]
    model.train_on_batch(inputs, {"class": LABELS, "map": noise(6, 4, 4, 2)})
    ported = convert(model)
    training = training_of(ported)
    batch = ported.inputs(inputs), {"class": torch.tensor(LABELS), "map": torch.zeros(6, 2, 4, 4)}
    torch.manual_seed(0)  # dropout makes an epoch's loss vary by more than a few steps gain
    first, *_, last = training["fit"](ported.model, [batch] * 8, epochs=8)["loss"]
    assert last < first

    def loss(outputs, targets):
        return F.cross_entropy(outputs[0], targets[0]) + 0.3 * F.l1_loss(outputs[1], targets[1])

    def forward(net, ids):
        steps = net.lstm(net.gru(net.embed(ids))[0])[0]
        return net.head(steps[:, -1]), steps

    parts = {
        "embed": nn.Embedding(7, 4),
        "gru": nn.GRU(4, 4, batch_first=True),
        "head": nn.Linear(3, 3),
    }
    net = porting.Net(forward, lstm=nn.LSTM(4, 3, batch_first=True), **parts)
    ported = convert(
        net, input_shape="5:int64", optimizer=lambda m: optim.AdamW(m.parameters(), 0.05), loss=loss
    )
    port = training_of(ported)["compile_model"](ported.model)
    history = port.fit(inputs[0], [LABELS, np.zeros((6, 5, 3))], epochs=5, verbose=0).history
    assert history["loss"][-1] < history["loss"][0]
    port.save(ported.folder / "trained.keras")
    assert int(keras.saving.load_model(ported.folder / "trained.keras").optimizer.iterations) == 5

"""Hand-written training setups with one planted fault each, and correct ones."""

import functools

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from keras import layers, optimizers
from torch import nn, optim

import ports
from tests.conversion.to_keras.porting import Net
from tests.conversion.to_torch.porting import noise, randomize
from torch_impl.compat.optimizers import KerasAdam

P = functools.partial
SPARSE = "sparse_categorical_crossentropy"
CLASS_WEIGHT = torch.tensor([1.0, 5.0, 2.0])


def cnn(outputs=3, head="softmax", l2=None):
    model = keras.Sequential([
        keras.Input((6, 6, 2)), layers.Conv2D(4, 3, use_bias=False), layers.BatchNormalization(),
        layers.ReLU(), layers.SpatialDropout2D(0.2), layers.Flatten(), layers.Dropout(0.3),
        layers.Dense(outputs, head, kernel_regularizer=l2 and keras.regularizers.L2(l2)),
    ])  # fmt: skip
    port = nn.Sequential(
        nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4, 1e-3, 0.01), nn.Dropout2d(0.2), nn.ReLU(),
        nn.Flatten(), nn.Dropout(0.3), nn.Linear(64, outputs),
    )  # fmt: skip
    return model, port


def with_softmax():
    model, port = cnn()
    return model, port.append(nn.Softmax(1))


def lstm(frozen=False):
    port = Net(
        lambda n, x: n.fc(n.rnn(x)[0][:, -1]),
        rnn=nn.LSTM(2, 4, batch_first=True),
        fc=nn.Linear(4, 3),
    )
    port.rnn.bias_hh_l0.requires_grad_(not frozen)
    return keras.Sequential([keras.Input((5, 2)), layers.LSTM(4), layers.Dense(3, "softmax")]), port


def decayed_kernel(parameters, amount):
    *rest, kernel, bias = parameters
    return optim.SGD(
        [{"params": [*rest, bias]}, {"params": [kernel], "weight_decay": amount}], 0.01
    )


def clip(model):
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)


def compare(
    models=cnn,
    keras_optimizer=optimizers.SGD,
    keras_loss=SPARSE,
    optimizer=None,
    loss=F.cross_entropy,
    **options,
):
    model, port = models()
    randomize(model).compile(keras_optimizer(), keras_loss)
    ports.transfer_weights(model, port, logits=True)
    made = (optimizer or P(optim.SGD, lr=0.01))(port.parameters())
    before = model.get_weights(), [tensor.clone() for tensor in port.state_dict().values()]
    report = ports.compare_training(model, port, optimizer=made, loss=loss, **options)
    assert all(map(np.array_equal, before[0], model.get_weights()))
    assert all(map(torch.equal, before[1], port.state_dict().values()))
    return report


REGRESSION = {"models": P(cnn, 1, None), "keras_loss": "mse"}
FAULTS = [
    ("softmax_before_loss", {"models": with_softmax}),
    ("from_logits", {"models": P(cnn, head=None)}),
    ("from_logits", {"loss": F.nll_loss}),
    ("learning_rate", {"optimizer": optim.SGD}),
    ("optimizer", {"keras_optimizer": P(optimizers.SGD, momentum=0.9)}),
    ("optimizer", {"optimizer": P(optim.Adam, lr=0.01)}),
    ("optimizer_epsilon", {"keras_optimizer": optimizers.Adam, "optimizer": P(optim.Adam, eps=1e-7)}),
    ("optimizer_epsilon", {"keras_optimizer": optimizers.RMSprop, "optimizer": P(optim.RMSprop, lr=1e-3, alpha=0.9)}),
    ("l2_or_weight_decay", {"models": P(cnn, l2=0.1), "optimizer": P(decayed_kernel, amount=0.1)}),
    ("l2_or_weight_decay", {"models": P(cnn, l2=0.1)}),
    ("weight_decay", {"keras_optimizer": P(optimizers.Adam, weight_decay=0.1), "optimizer": P(optim.Adam, weight_decay=0.1)}),
    ("class_weight_divisor", {"class_weight": CLASS_WEIGHT.tolist(), "loss": nn.CrossEntropyLoss(CLASS_WEIGHT)}),
    ("broadcast", {**REGRESSION, "loss": F.mse_loss, "batches": [(noise(4, 6, 6, 2), noise(4))]}),
    ("loss", {**REGRESSION, "loss": F.l1_loss}),
    ("loss", {"loss": nn.CrossEntropyLoss(label_smoothing=0.1)}),
    ("loss_reduction", {"loss": nn.CrossEntropyLoss(reduction="sum")}),
    ("clipping", {"keras_optimizer": P(optimizers.SGD, clipnorm=0.5), "clip": clip}),
    ("schedule", {"scheduler": P(optim.lr_scheduler.StepLR, step_size=2)}),
    ("schedule", {"scheduler": P(optim.lr_scheduler.StepLR, step_size=1000)}),
    ("schedule", {"keras_optimizer": P(optimizers.SGD, optimizers.schedules.CosineDecay(0.01, 10_000))}),
    ("loss", {"loss": nn.CrossEntropyLoss(ignore_index=255)}),
    ("weight_decay", {"optimizer": P(optim.SGD, lr=0.01, weight_decay=1e-6)}),
    ("two_biases", {"models": lstm}),
]  # fmt: skip
CORRECT = [
    {},
    {"keras_optimizer": optimizers.Adam, "optimizer": P(KerasAdam, eps=1e-7)},
    {"keras_optimizer": P(optimizers.SGD, momentum=0.9), "optimizer": P(optim.SGD, lr=0.01, momentum=0.9)},
    {"models": P(cnn, l2=0.1), "optimizer": P(decayed_kernel, amount=0.2)},
    {"keras_optimizer": P(optimizers.SGD, global_clipnorm=0.5), "clip": clip},
    {"class_weight": CLASS_WEIGHT.tolist(), "loss": lambda y, t: F.cross_entropy(y, t, CLASS_WEIGHT, reduction="sum") / len(y)},
    {**REGRESSION, "loss": F.mse_loss},
    {"keras_optimizer": P(optimizers.SGD, optimizers.schedules.ExponentialDecay(0.01, 3, 0.9, True)), "scheduler": P(optim.lr_scheduler.StepLR, step_size=3, gamma=0.9)},
    {"models": P(lstm, frozen=True)},
]  # fmt: skip


@pytest.mark.parametrize(("cause", "setup"), FAULTS)
def test_a_planted_fault(cause, setup):
    report = compare(**setup)
    assert (report.ok, [finding.cause for finding in report.findings]) == (False, [cause])


@pytest.mark.parametrize("setup", CORRECT)
def test_a_correct_setup(setup):
    report = compare(**setup)
    assert (report.ok, report.findings) == (True, [])


def test_another_initial_scale():
    model = keras.Sequential([keras.Input((40,)), layers.Dense(30)])
    model.compile("sgd", "mse")
    port, setup = (
        nn.Linear(40, 30),
        {"optimizer": lambda m: optim.SGD(m.parameters(), 0.01), "loss": F.mse_loss},
    )
    assert [f.cause for f in ports.compare_training(model, port, **setup).findings] == [
        "initial_scale"
    ]
    nn.init.xavier_uniform_(port.weight)
    nn.init.zeros_(port.bias)
    assert ports.compare_training(model, port, **setup).ok

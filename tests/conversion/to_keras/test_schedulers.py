"""PyTorch's parameter groups and schedulers go on in Keras, beside the real ones."""

import copy
import functools
import math
import os
import runpy
import subprocess
import sys

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler as L

from parity.pairs import assert_close
from ports import tolerances
from ports.frameworks.keras.training import write_schedules
from tests.conversion.to_keras.porting import Net, randomize
from tests.conversion.to_torch.porting import convert, noise

P = functools.partial
X, Y = noise(6, 4), noise(6, 3, seed=1)


def mlp():
    def forward(net, x):
        return net.head(net.body(x).tanh())

    return randomize(Net(forward, body=nn.Linear(4, 5), head=nn.Linear(5, 3)))


def train(model, optimizers, schedulers=(), steps=4, clip=id):
    for _ in range(steps):
        model.zero_grad()
        F.mse_loss(model(torch.tensor(X)), torch.tensor(Y)).backward()
        clip(model)
        for each in (*optimizers, *schedulers):
            each.step()


def carried(model, missing=(), **setup):
    ported = convert(model, input_shape="4", **{"loss": F.mse_loss} | setup)
    assert ported.report.training, ported.report.findings
    assert ported.report.training.missing == list(missing), ported.report.findings
    return ported, runpy.run_path(ported.folder / "training.py")["compile_model"]


def assert_follows(port, model, optimizers, schedulers=(), steps=4, **options):
    before = model(torch.tensor(X)).detach().numpy()
    train(model, optimizers, schedulers, steps, **options)
    for _ in range(steps):
        port.train_on_batch(X, Y)
    moved = model(torch.tensor(X)).detach().numpy() - before
    assert_close(port(X) - before, moved, 10 * tolerances.UPDATES)


def transformers_schedule(name, *arguments):
    def make(optimizer):
        return getattr(pytest.importorskip("transformers.optimization"), name)(
            optimizer, *arguments
        )

    return make


class Noam(L.LRScheduler):
    def get_lr(self):
        return [rate * self.factor(self.last_epoch + 1) for rate in self.base_lrs]

    def factor(self, step):
        return min(1 / math.sqrt(step), step * 30**-1.5)


def staged(step):
    factor = float(np.interp(step, [0, 5, 40], [0.1, 1.0, 0.5]))
    for milestone in (50, 70):
        if step / 100 >= milestone / 100:
            factor *= 0.5
    return factor * 0.9 ** int(step / 41) * [1, 0.7, 0.3][min(step // 30, 2)]


SCHEDULERS = {
    "one cycle": P(L.OneCycleLR, max_lr=0.3, total_steps=90),
    "three phases": P(
        L.OneCycleLR, max_lr=0.3, total_steps=90, three_phase=True, anneal_strategy="linear"
    ),
    "cyclic": P(
        L.CyclicLR, base_lr=0.01, max_lr=0.2, step_size_up=7, step_size_down=4, mode="triangular2"
    ),
    "shrinking": P(
        L.CyclicLR, base_lr=0.01, max_lr=0.2, step_size_up=7, mode="exp_range", gamma=0.99
    ),
    "lambda": P(L.LambdaLR, lr_lambda=staged),
    "product": P(L.MultiplicativeLR, lr_lambda=lambda step: 0.5 if step % 25 == 0 else 0.9999),
    "steady product": P(L.MultiplicativeLR, lr_lambda=lambda step: 0.95),
    "sequence": lambda o: L.SequentialLR(
        o, [L.LinearLR(o, 0.1, total_iters=9), L.CosineAnnealingLR(o, 50, 1e-3)], [9]
    ),
    "chain": lambda o: L.ChainedScheduler([L.ConstantLR(o, 0.3, 8), L.ExponentialLR(o, 0.99)]),
    "subclass": Noam,
    "linear": transformers_schedule("get_linear_schedule_with_warmup", 10, 100),
    "cosine": transformers_schedule("get_cosine_schedule_with_warmup", 10, 100),
    "restarts": transformers_schedule(
        "get_cosine_with_hard_restarts_schedule_with_warmup", 10, 100, 3
    ),
    "polynomial": transformers_schedule(
        "get_polynomial_decay_schedule_with_warmup", 10, 100, 1e-4, 2.0
    ),
    "root": transformers_schedule("get_inverse_sqrt_schedule", 10),
}


@pytest.fixture(scope="module")
def every_scheduler():
    """One model, with an optimizer and a scheduler for each of its parameters."""
    layers = [nn.Linear(4, 4) for _ in range(len(SCHEDULERS) // 2)] + [nn.Linear(4, 3)]
    model = randomize(nn.Sequential(*layers))
    kinds = P(optim.SGD, momentum=0.9), optim.AdamW
    pairs = enumerate(zip(SCHEDULERS, model.parameters(), strict=False))
    optimizers = {name: kinds[place % 2]([p], 0.02) for place, (name, p) in pairs}
    schedulers = [SCHEDULERS[name](optimizer) for name, optimizer in optimizers.items()]
    train(model, optimizers.values(), schedulers)
    ported, _ = carried(model, optimizer=optimizers, scheduler=schedulers)
    ported.assert_lints()
    train(model, optimizers.values(), schedulers, 8)
    rates = []
    for _ in range(75):
        rates.append([each.param_groups[0]["lr"] for each in optimizers.values()])
        for scheduler in schedulers:
            scheduler.step()
    moved = model(torch.tensor(X)).detach().numpy()
    np.savez(ported.folder / "expected.npz", x=X, y=Y, moved=moved, rates=rates)
    return ported.folder


SCRIPT = """
import runpy, sys
import keras, numpy as np

folder = sys.argv[1]
x, y, moved, rates = np.load(f"{folder}/expected.npz").values()
model = runpy.run_path(f"{folder}/model.py")["load"]()
before = model.predict_on_batch(x)
runpy.run_path(f"{folder}/training.py")["compile_model"](model)
model.fit(x, y, epochs=4, verbose=0)
model.save(f"{folder}/{keras.backend.backend()}.keras")
model = keras.saving.load_model(f"{folder}/{keras.backend.backend()}.keras")
model.fit(x, y, epochs=4, verbose=0)
np.testing.assert_allclose(model.predict_on_batch(x), moved, atol=1e-3 * abs(moved - before).max())
for group, expected in zip(model.optimizer.groups, rates.T, strict=True):
    actual = group._learning_rate(keras.ops.arange(12, 87, dtype="int32"))
    np.testing.assert_allclose(keras.ops.convert_to_numpy(actual), expected, 1e-4, 1e-7)
"""


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_schedulers_resume_on_each_backend_and_after_saving(every_scheduler, backend, monkeypatch):
    if backend == keras.backend.backend():
        monkeypatch.setattr(sys, "argv", ["", str(every_scheduler)])
        exec(SCRIPT, {})
        return
    command = [sys.executable, "-c", SCRIPT, every_scheduler]
    environment = {**os.environ, "KERAS_BACKEND": backend}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_groups_keep_their_settings_and_other_parameters_stay(tmp_path):
    def make(model):
        groups = [
            {"params": [model.body.weight], "lr": 0.004, "betas": (0.5, 0.9)},
            {"params": [model.head.weight], "weight_decay": 0.5},
            {"params": [model.head.bias], "weight_decay": 0},
        ]
        return optim.AdamW(groups, 0.04)

    def schedule(optimizer):
        cosine = L.CosineAnnealingLR(optimizer, 9, 0.002)
        return L.SequentialLR(optimizer, [L.ConstantLR(optimizer, 0.5, 2), cosine], [2])

    def clip(model):
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)

    model = mlp()
    optimizer = make(model)
    scheduler = schedule(optimizer)
    train(model, [optimizer], [scheduler], clip=clip)
    torch.save({"a": optimizer.state_dict(), "b": scheduler.state_dict()}, tmp_path / "last.pt")
    setup = {"optimizer": make, "scheduler": schedule, "optimizer_state": tmp_path / "last.pt"}
    ported, compile_model = carried(model, clip=clip, **setup)
    assert "pile up" in ported.report.findings[-1].message
    assert_follows(compile_model(ported.model), model, [optimizer], [scheduler], clip=clip)
    groups = compile_model(ported.model, resume=False, lr=0.1).optimizer.groups
    assert [float(group.learning_rate) for group in groups] == pytest.approx([0.01, 0.1])


def test_only_unchanged_weights_resume():
    model = mlp()
    optimizer = optim.Adam(model.parameters(), 0.03)
    train(model, [optimizer], steps=30)
    ported, compile_model = carried(model, optimizer=optimizer)
    code = runpy.run_path(ported.folder / "model.py")
    for fresh in (compile_model(code["build"]()), compile_model(code["load"](), resume=False)):
        assert not any(variable.numpy().any() for variable in fresh.optimizer.variables[2:])
        assert int(fresh.optimizer.iterations) == 0

    frozen, (twin, own) = code["load"](), copy.deepcopy((model, optimizer))
    frozen.get_layer("body").trainable = False
    twin.body.requires_grad_(False)
    own.param_groups[0]["lr"] = 0.01
    assert_follows(compile_model(frozen, lr=0.01, run_eagerly=True), twin, [own])

    body = keras.Model(ported.model.input, ported.model.get_layer("head").input)
    headed = keras.Sequential([body, head := keras.layers.Dense(3, name="head")])
    model.head = nn.Linear(5, 3)
    head.set_weights([parameter.detach().numpy().T for parameter in model.head.parameters()])
    optimizer.add_param_group({"params": model.head.parameters()})
    assert_follows(compile_model(headed, run_eagerly=True), model, [optimizer])


def test_stock_sgd_resumes_at_a_new_rate_with_dict_inputs():
    class Pair(nn.Linear):
        def forward(self, user, item):
            return super().forward(user * item)

    model = randomize(Pair(4, 3))
    optimizer, given = optim.SGD(model.parameters(), 0.1, 0.9), {"user": X, "item": X[::-1].copy()}

    def step():
        optimizer.zero_grad()
        outputs = model(**{name: torch.tensor(x) for name, x in given.items()})
        F.mse_loss(outputs, torch.tensor(Y)).backward()
        optimizer.step()
        return outputs.detach()

    step()
    ported = convert(model, example=given, optimizer=optimizer, loss=F.mse_loss)
    port = runpy.run_path(ported.folder / "training.py")["compile_model"](ported.model, lr=0.3)
    optimizer.param_groups[0]["lr"] = 0.3
    step()
    port.fit(given, Y, verbose=0)
    assert_close(port(given), step(), tolerances.OUTPUTS)


def test_fit_reduces_on_a_plateau_from_where_pytorch_was():
    model = mlp()
    groups = [{"params": model.body.parameters(), "lr": 0.05}, {"params": model.head.parameters()}]
    optimizer = optim.SGD(groups, 0.2, 0.9)
    settings = {"patience": 1, "threshold": 0.3, "cooldown": 1, "min_lr": [0.02, 0]}
    scheduler = L.ReduceLROnPlateau(optimizer, factor=0.5, **settings)

    def epochs(count):
        for _ in range(count):
            train(model, [optimizer], steps=1)
            scheduler.step(F.mse_loss(model(torch.tensor(X)), torch.tensor(Y)).item())

    epochs(2)
    ported, compile_model = carried(model, optimizer=optimizer, scheduler=scheduler)
    port = compile_model(ported.model, run_eagerly=True)
    port.fit(X, Y, epochs=12, validation_data=(X, Y), verbose=0)
    epochs(12)
    rates = [group["lr"] for group in optimizer.param_groups]
    assert rates[0] == 0.02
    assert [float(group.learning_rate) for group in port.optimizer.groups] == pytest.approx(rates)
    assert_close(port(X), model(torch.tensor(X)).detach(), tolerances.OUTPUTS)


def counting():
    calls = 0

    def factor(step):
        nonlocal calls
        calls += 1
        return 1.0 if calls < 10**6 else 0.1

    return factor


PROGRESS = {"epoch": 0}


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (counting(), "keeps state"),
        (lambda step: {10**6: 0.1}.get(step, 1.0), "dict or a set"),
        (lambda step: 0.5 ** PROGRESS["epoch"], "ignores the step"),
    ],
)
def test_an_unknown_schedule_is_required_and_the_moments_stay(function, words):
    model = mlp()
    groups = [{"params": model.body.parameters(), "lr": 0.01}, {"params": model.head.parameters()}]
    optimizer = optim.Adam(groups, 0.04)
    scheduler = L.LambdaLR(optimizer, function)
    train(model, [optimizer], [scheduler])
    ported, compile_model = carried(model, ["schedule"], optimizer=optimizer, scheduler=scheduler)
    assert words in ported.report.findings[-1].message
    with pytest.raises(TypeError, match="'lr'"):
        compile_model(ported.model)
    steady = keras.optimizers.schedules.PiecewiseConstantDecay([3], [1.0, 0.04])
    assert_follows(compile_model(ported.model, lr=steady, run_eagerly=True), model, [optimizer])


def test_a_schedule_that_is_written_wrongly_is_caught_far_ahead(monkeypatch):
    monkeypatch.setattr(write_schedules, "_whole", lambda x: write_schedules.WHOLE_STEP - 1)
    function = lambda step: 1.0 if step < 20_000 else 0.1  # noqa: E731
    setup = {"optimizer": lambda model: optim.Adam(model.parameters())}
    ported, _ = carried(mlp(), ["schedule"], scheduler=P(L.LambdaLR, lr_lambda=function), **setup)
    assert "at its step 20,000" in ported.report.findings[-1].message


def test_a_part_that_is_not_given_is_required():
    model = mlp()
    optimizer = optim.Adam(model.parameters(), 0.03)
    train(model, [optimizer])
    ported, compile_model = carried(model, ["loss"], optimizer=optimizer, loss=None)
    with pytest.raises(TypeError, match="'loss'"):
        compile_model(ported.model)
    assert_follows(compile_model(ported.model, loss="mse", run_eagerly=True), model, [optimizer])

    ported, compile_model = carried(model, ["optimizer"])
    with pytest.raises(TypeError, match="'optimizer'"):
        compile_model(ported.model)
    port = compile_model(ported.model, optimizer=keras.optimizers.SGD(), lr=0.1, run_eagerly=True)
    assert_follows(port, model, [optim.SGD(model.parameters(), 0.1)])


def test_a_run_that_skipped_a_step_resumes_at_the_start_of_an_epoch():
    model = mlp()
    optimizer = optim.Adam(model.parameters(), 0.05)
    scheduler = L.ExponentialLR(optimizer, 0.5)
    for steps in (3, 4):
        train(model, [optimizer], steps=steps)
        scheduler.step()
    ported, compile_model = carried(
        model, optimizer=optimizer, scheduler=scheduler, steps_per_epoch=4
    )
    assert any("where in an epoch" in line for line in ported.report.not_compared)
    assert_follows(compile_model(ported.model), model, [optimizer], steps=4)

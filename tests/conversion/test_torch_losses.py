"""Any PyTorch loss, auxiliary heads and Lightning's steps, against PyTorch's own training."""

import os
import runpy
import subprocess
import sys
from collections import namedtuple

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from parity.pairs import assert_close
from ports import tolerances
from ports.frameworks.keras.training import write_losses
from ports.frameworks.structures import mapped
from tests.conversion.to_keras.porting import Net, assert_agrees, keras_inputs, randomize
from tests.conversion.to_torch.porting import convert, noise

X, VALUES, LABELS = noise(9, 4), noise(9, 3, seed=1), np.array([0, 1, 2, 2, 1, 2, 0, 0, 1])
IMAGES, MAPS = noise(5, 2, 4, 6), np.arange(120).reshape(5, 4, 6) % 7 % 3


def sgd(model):
    return optim.SGD(model.parameters(), 0.1, momentum=0.9)


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, outputs))


def ported_with(model, x, **setup):
    return convert(randomize(model), example=x[:2], **setup)


def training_of(ported):
    assert ported.report.training and not ported.report.training.missing, ported.report.findings
    return runpy.run_path(ported.folder / "training.py")


def code_of(ported):
    return (ported.folder / "training.py").read_text()


def assert_trains_alike(model, loss, x, y, ported_y=None, **options):
    """Two steps, at a batch size that the conversion has not seen."""
    ported = ported_with(model, x, optimizer=sgd, loss=loss, **options)
    trainer = training_of(ported)["compile_model"](ported.model, run_eagerly=True)
    optimizer, inputs = sgd(model.train()), keras_inputs(ported, [x])
    for _ in range(2):
        optimizer.zero_grad()
        expected = loss(model(torch.tensor(x)), mapped(torch.tensor, y))
        expected.backward()
        optimizer.step()
        trainer.reset_metrics()
        actual = trainer.train_on_batch(inputs, y if ported_y is None else ported_y)
        assert_close(actual, expected.detach(), tolerances.OUTPUTS)
    assert_agrees(model, ported, x)
    return ported, trainer


def why_missing(ported):
    assert ported.report.training.optimizer, "the optimizer is carried all the same"
    return " ".join(finding.message for finding in ported.report.findings)


class FocalLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("alpha", torch.tensor([0.2, 1.5, 0.7]))

    def forward(self, logits, labels):
        entropy = F.cross_entropy(logits, labels, self.alpha, reduction="none", label_smoothing=0.1)
        return ((1 - torch.exp(-entropy)) ** 2 * entropy).sum() / len(logits)


def test_a_focal_loss_takes_class_numbers_and_refuses_the_other_forms():
    labels = np.where(np.arange(9) == 4, -100, LABELS)
    ported, trainer = assert_trains_alike(mlp(), FocalLoss(), X, labels)
    ported.assert_lints()
    assert "def focal_loss(logits, labels)" in code_of(ported) and trainer is ported.model
    with pytest.raises(ValueError, match="targets="):
        trainer.train_on_batch(X[:3], np.eye(3))
    with pytest.raises(ValueError, match="no weights"):
        trainer.train_on_batch(X, LABELS, sample_weight=np.ones(9))


def test_an_example_chooses_among_the_forms_of_target():
    shares = np.abs(VALUES)
    assert_trains_alike(mlp(), FocalLoss(), X, shares, targets=shares[:2])
    ported, _ = assert_trains_alike(mlp(), F.cross_entropy, X, shares, targets=shares[:2])
    assert "TorchCrossEntropy(sparse=False)" in code_of(ported)


def test_a_form_that_only_broadcasts_is_neither_chosen_nor_accepted():
    def loss(outputs, targets):
        return (outputs.squeeze(1) - targets).abs().pow(1.5).mean()

    _, trainer = assert_trains_alike(mlp(1), loss, X, VALUES[:, 0])
    with pytest.raises(ValueError, match="targets="):
        trainer.train_on_batch(X, VALUES[:, :1])


def dice_loss(logits, labels):
    shares, hot = logits.softmax(1), F.one_hot(labels, 3).permute(0, 3, 1, 2)
    overlap = (shares * hot).sum((2, 3))
    dice = (2 * overlap + 1) / ((shares + hot).sum((2, 3)) + 1)
    return 1 - dice.mean() + F.cross_entropy(logits, labels)


def test_a_dice_loss_holds_for_images_of_any_size():
    model = nn.Conv2d(2, 3, 3, padding=1)
    assert_trains_alike(model, dice_loss, IMAGES, MAPS, input_shape="2,?,?")


def masked_loss(outputs, targets):
    known = ~targets.isnan()
    if not known.any():
        return outputs.sum() * 0
    errors = (outputs[known] - targets[known]).abs()
    return errors.mean() + errors.max() + errors.sqrt().sum() / len(errors)


def padded_loss(logits, labels):
    return F.cross_entropy(logits[labels >= 0], labels[labels >= 0]) ** 2


def sorted_loss(outputs, targets):
    return outputs[targets > 0.5].cumsum(0).square().sum() / 100


Estimate = namedtuple("Estimate", "mean log_variance")


def estimator():
    def forward(net, x):
        return Estimate(net.mean(x), net.spread(x))

    return Net(forward, mean=mlp(), spread=nn.Linear(4, 3))


def gaussian_loss(outputs, targets):
    squares = (outputs.mean - targets) ** 2
    return (squares * torch.exp(-outputs.log_variance) + outputs.log_variance).mean()


def test_dict_outputs_take_targets_by_the_examples_keys():
    def forward(net, x):
        return {"size": net.size(x), "kind": net.kind(x)}

    def loss(outputs, targets):
        errors = (outputs["size"] - targets["size"]).square().mean(1)
        return (
            errors * outputs["kind"].softmax(1).gather(1, targets["label"][:, None])[:, 0]
        ).mean()

    model, targets = (
        Net(forward, size=mlp(), kind=nn.Linear(4, 3)),
        {"label": LABELS, "size": VALUES},
    )
    assert_trains_alike(model, loss, X, targets, targets=targets)


def test_what_is_no_stock_loss_after_all_is_traced():
    def in_logs(outputs, targets):
        return F.mse_loss(outputs.log(), targets.log())

    for loss, y in ((in_logs, np.abs(VALUES)), (F.cross_entropy, LABELS)):
        assert_trains_alike(nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)), loss, X, y)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3))

    def forward(self, outputs, targets):
        self.centre += 1e-6 * outputs.detach().mean(0)
        return F.mse_loss(outputs - self.centre, targets)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (Averaging(), "from one call to the next"),
        (lambda y, t: F.mse_loss(y + torch.randn_like(y), t), "random numbers"),
        (lambda y, t: F.mse_loss(y, t["values"]), "`targets=`"),
        (lambda y, t: F.mse_loss(y, t) * float(np.median(t.numpy())), "cannot be read"),
    ],
)
def test_a_loss_that_has_no_port_is_named(loss, words):
    assert words in why_missing(ported_with(nn.Linear(4, 3), X, optimizer=sgd, loss=loss))
    assert not getattr(loss, "centre", torch.zeros(1)).any()


class Inception(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU())
        self.body, self.head = nn.Conv2d(3, 4, 1), nn.Linear(4, 3)
        self.aux = nn.Sequential(
            nn.Conv2d(3, 2, 1, bias=False), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(16, 3)
        )

    def forward(self, x):
        x = self.stem(x)
        aux = self.aux(x) if self.training else None
        logits = self.head(self.body(x).mean((2, 3)))
        return (logits, aux) if self.training else logits


def with_the_head(outputs, labels):
    logits, aux = outputs
    return F.cross_entropy(logits, labels) + 0.3 * F.cross_entropy(aux, labels)


def test_an_auxiliary_head_trains_with_the_model(tmp_path):
    model = Inception()
    ported = ported_with(model, IMAGES, optimizer=sgd, loss=with_the_head)
    ported.assert_lints()
    assert not {"training_branch", "unused_weights"} & {f.cause for f in ported.report.findings}
    compile_model, x = training_of(ported)["compile_model"], keras_inputs(ported, [IMAGES])
    trainer = compile_model(ported.model, metrics=["accuracy"], run_eagerly=True)
    optimizer = sgd(model.train())
    for _ in range(3):
        optimizer.zero_grad()
        with_the_head(model(torch.tensor(IMAGES)), torch.tensor(LABELS[:5])).backward()
        optimizer.step()
    trainer.fit(x, LABELS[:5], epochs=3, verbose=0)
    for ours, theirs in (
        ("stem_1", model.stem[1]),
        ("aux_1", model.aux[1]),
    ):  # each ran once a step
        assert_close(trainer.get_layer(ours).moving_mean, theirs.running_mean, tolerances.OUTPUTS)
    assert_close(trainer.get_layer("head").kernel, model.head.weight.detach().T, tolerances.OUTPUTS)
    assert_close(trainer.predict_on_batch(x), ported.model(x), tolerances.OUTPUTS)
    figures = trainer.evaluate(x, LABELS[:5], return_dict=True, verbose=0)
    assert set(figures) == {"loss", "accuracy"}
    trainer.save(tmp_path / "trainer.keras")
    loaded = keras.saving.load_model(tmp_path / "trainer.keras")
    assert loaded.evaluate(x, LABELS[:5], return_dict=True, verbose=0) == pytest.approx(figures)


def test_a_fault_in_the_written_loss_is_caught_and_the_optimizer_stays(monkeypatch):
    def planted(objective, port, folder):
        objective.graph.outputs = [objective.graph.outputs[0].node.inputs[1]]
        return real(objective, port, folder)

    real = write_losses.write_trainer
    monkeypatch.setattr(write_losses, "write_trainer", planted)
    ported = ported_with(Inception(), IMAGES, optimizer=sgd, loss=with_the_head)
    assert "losses differ" in why_missing(ported)
    assert "training_branch" in {finding.cause for finding in ported.report.findings}


def test_a_penalty_on_the_weights_of_the_model_that_the_loss_refers_to():
    model = nn.Sequential(nn.Conv2d(2, 2, 3), nn.Flatten(), nn.Linear(16, 3))

    def loss(logits, labels):
        penalty = sum(weight.abs().sum() for weight in model.parameters())
        return F.cross_entropy(logits, labels) + 0.01 * penalty + model[0].weight[:, 0].sum()

    assert_trains_alike(model, loss, IMAGES, LABELS[:5])


SCRIPT = """
import runpy, sys
import numpy as np

for folder in sys.argv[1:]:
    model = runpy.run_path(f"{folder}/model.py")["load"]()
    trainer = runpy.run_path(f"{folder}/training.py")["compile_model"](model)
    x, y, losses = np.load(f"{folder}/case.npz").values()
    history = trainer.fit(x, y, epochs=2, validation_data=(x, y), shuffle=False, verbose=0).history
    np.testing.assert_allclose(history["loss"], losses, rtol=1e-4, err_msg=folder)
"""


@pytest.fixture(scope="module")
def folders():
    gaps = np.where(VALUES > 0.7, np.nan, VALUES)
    found = []
    for model, loss, x, y in (
        (mlp(), masked_loss, X, gaps),
        (mlp(), padded_loss, X, LABELS - 1),
        (mlp(), sorted_loss, X, VALUES),
        (estimator(), gaussian_loss, X, VALUES),
        (Inception(), with_the_head, IMAGES, LABELS[:5]),
    ):
        ported = ported_with(model, x, optimizer=sgd, loss=loss)
        training_of(ported)
        assert ("supports_jit" in code_of(ported)) == (loss is sorted_loss)
        optimizer, losses = sgd(model.train()), []
        for _ in range(2):
            optimizer.zero_grad()
            losses.append(loss(model(torch.tensor(x)), torch.tensor(y)))
            losses[-1].backward()
            optimizer.step()
        expected = [each.item() for each in losses]
        np.savez(ported.folder / "case.npz", keras_inputs(ported, [x]), y, expected)
        found.append(ported.folder)
    return found


def test_masked_and_coupled_losses_and_heads_fit_on_tensorflow(folders, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", *folders])
    exec(SCRIPT, {})


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_they_fit_on_the_other_backends(folders, backend):
    environment = {**os.environ, "KERAS_BACKEND": backend}
    command = [sys.executable, "-c", SCRIPT, *folders]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

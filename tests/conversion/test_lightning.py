"""A LightningModule's own step and optimizer, against Lightning's own trainer."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler

from ports.frameworks.structures import mapped
from ports.frameworks.torch.training import lightning as reading
from ports.graph.training import Parts, SetupPart
from tests.conversion.test_torch_losses import (
    LABELS,
    X,
    code_of,
    mlp,
    ported_with,
    sgd,
    training_of,
    why_missing,
)
from tests.conversion.to_keras.porting import assert_agrees

lightning = pytest.importorskip("lightning")
pytestmark = pytest.mark.filterwarnings("ignore")


class Base(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.cross_entropy(self(x), y)

    def configure_optimizers(self):
        return sgd(self)


def fit(module, batch, epochs, **options):
    """On two copies of the batch in each epoch."""
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=epochs, enable_model_summary=False, **quiet, **options
    )
    batches = torch.utils.data.DataLoader([mapped(torch.tensor, batch)] * 2, batch_size=None)
    trainer.fit(module.train(), batches)


def assert_fits_alike(module, batch, y, epochs=2, **setup):
    ported = ported_with(module, X, **setup)
    trainer = training_of(ported)["compile_model"](ported.model, run_eagerly=True)
    fit(module, batch, epochs)
    twice = mapped(lambda array: None if array is None else np.concatenate([array] * 2), (X, y))
    trainer.fit(*twice, batch_size=len(X), epochs=epochs, shuffle=False, verbose=0)
    assert_agrees(module, ported, X)
    return ported


class Classifier(Base):
    def __init__(self):
        super().__init__()
        self.accuracy = pytest.importorskip("torchmetrics").Accuracy("multiclass", num_classes=3)
        self.seen = []

    def training_step(self, batch, batch_idx):
        logits = self.net(batch["features"])
        loss = F.cross_entropy(logits, batch["label"])
        self.log("accuracy", self.accuracy(logits, batch["label"]))
        if batch_idx % 10 == 0:
            self.log("errors", (logits.argmax(1) != batch["label"]).float().mean())
            self.log("rate", self.optimizers().param_groups[0]["lr"])
        self.seen.append(loss.detach())
        return {"loss": loss}

    def on_train_epoch_end(self):
        self.log("mean", torch.stack(self.seen).mean())
        self.seen.clear()

    def configure_optimizers(self):
        optimizer = sgd(self)
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.5)]


@pytest.mark.parametrize("setup", [{}, {"steps_per_epoch": 2}])
def test_a_step_that_logs_is_a_stock_loss_and_its_scheduler_follows_epochs(setup):
    ported = assert_fits_alike(Classifier(), {"features": X, "label": LABELS}, LABELS, 3, **setup)
    assert "SparseCategoricalCrossentropy" in code_of(ported)


class Autoencoder(Base):
    def __init__(self):
        super().__init__()
        self.decoder = nn.Sequential(
            nn.Linear(3, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 4)
        )
        self.log_scale = nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        code = self(batch)
        error = F.mse_loss(self.decoder(code), batch)
        penalty = sum(weight.pow(2).sum() for weight in self.net.parameters())
        return error * self.log_scale.exp() - self.log_scale + 0.01 * penalty


def test_a_step_may_use_the_inputs_and_the_weights_and_further_layers():
    assert_fits_alike(Autoencoder(), X, None).assert_lints()


class Consistent(Base):
    """It calls its layers twice, and wants the logits that `forward` does not give."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.BatchNorm1d(4, momentum=1e-9), mlp())

    def forward(self, x):
        return self.net(x).softmax(-1)

    def training_step(self, batch, batch_idx):
        x, y = batch
        logits, mirrored = self.net(x), self.net(x.flip(1))
        return F.cross_entropy(logits, y) + (logits - mirrored).square().mean()


def test_a_step_may_call_the_layers_in_its_own_way():
    assert_fits_alike(Consistent(), (X, LABELS), LABELS)


def test_after_a_fit_the_trainers_optimizer_and_clipping_go_on():
    module = Base()
    fit(module, (X, LABELS), 1, gradient_clip_val=0.25)
    ported = ported_with(module, X)
    assert "global_clipnorm=0.25" in code_of(ported) and (ported.folder / "optimizer.npz").exists()


def scheduled(optimizer):
    return {"scheduler": lr_scheduler.StepLR(optimizer, 1), "interval": "step"}


@pytest.mark.parametrize(
    ("form", "has_scheduler"),
    [
        (lambda o: [o], False),
        (lambda o: {"optimizer": o}, False),
        (lambda o: ([o], []), False),
        (lambda o: ([o], [scheduled(o)]), True),
        (lambda o: ({"optimizer": o, "lr_scheduler": scheduled(o)},), True),
    ],
)
def test_each_form_of_configure_optimizers(form, has_scheduler):
    module = type("Module", (Base,), {"configure_optimizers": lambda self: form(sgd(self))})()
    found = reading.configuration(module, Parts())
    assert isinstance(found.parts.optimizer, optim.SGD) and not found.missing
    assert bool(found.parts.scheduler) == has_scheduler


def annealed(self, batch, batch_idx):
    return Base.training_step(self, batch, 0) * min(1.0, self.current_epoch / 10)


def thawed(self, batch, batch_idx):
    logits = self(batch[0])
    hidden = logits if self.global_step > 1000 else 0.5 * (logits + logits.detach())
    return F.cross_entropy(hidden, batch[1])


def counted(self, batch, batch_idx):
    self.calls = getattr(self, "calls", 0) + 1
    return Base.training_step(self, batch, 0) * (1 if self.calls < 1000 else 2)


def renewed(self):
    self.net = mlp()


def bounded(self, *arguments):
    self.net[0].weight.data.clamp_(-100, 100)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"training_step": annealed}, "self.current_epoch"),
        ({"training_step": thawed}, "self.global_step"),
        ({"training_step": counted}, "from one call to the next"),
        ({"on_train_batch_end": bounded}, "on_train_batch_end"),
        (
            {"on_validation_epoch_end": lambda self: self.scheduler.step()},
            "on_validation_epoch_end",
        ),
        ({"on_validation_end": lambda self: self.renew(), "renew": renewed}, "on_validation_end"),
        ({"automatic_optimization": False}, "manually"),
    ],
)
def test_what_else_changes_the_update_is_named(changes, words):
    assert words in why_missing(ported_with(type("Module", (Base,), changes)(), X))


def test_an_optimizer_that_needs_a_trainer_is_named_and_the_loss_is_carried():
    def configure_optimizers(self):
        return optim.SGD(self.parameters(), 1 / self.trainer.estimated_stepping_batches)

    module = type("Module", (Base,), {"configure_optimizers": configure_optimizers})()
    assert ported_with(module, X).report.training.missing == [SetupPart.OPTIMIZER]


def test_what_else_a_trainer_does_is_named():
    class Validating(Base):
        def on_validation_epoch_end(self):
            self.best = sorted(self.scores)[-1]

    class Halving(lightning.Callback):
        pass

    class Scaling(lightning.LightningDataModule):
        def on_after_batch_transfer(self, batch, index):
            return batch

    module = Validating()
    later = lightning.pytorch.callbacks.GradientAccumulationScheduler({5: 4})
    fit(module, (X, LABELS), 1, callbacks=[Halving(), later])
    found = reading.configuration(module, Parts())
    assert [*found.missing] == [SetupPart.OPTIMIZER] and "Halving" in found.left_out[0]
    module.trainer.datamodule = Scaling()
    assert "data module" in reading.configuration(module, Parts()).missing[SetupPart.STEP]


def test_a_checkpoint_brings_the_state_of_the_modules_own_optimizer(tmp_path):
    module = Base()
    fit(module, (X, LABELS), 1)
    module.trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    ported = ported_with(Base.load_from_checkpoint(path), X, optimizer_state=path)
    assert (ported.folder / "optimizer.npz").exists()

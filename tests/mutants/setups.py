"""Random training setups, each written in both frameworks, and one change to a setup."""

import dataclasses
from dataclasses import dataclass

import keras
import numpy as np
import torch
import torch.nn.functional as F
from keras import layers
from torch import nn

CHOICES = {
    "rate": (0.1, 0.102, 0.03),
    "momentum": (0.0, 0.5, 0.9),
    "loss": ("mse", "mae", "huber", "labels"),
    "delta": (0.3, 1.0, 20.0),
    "ignored": (None, 0, 255),
    "clip": (None, 0.5, 30.0),
    "penalty": (0.0, 1e-5, 1e-2),
    "drop_at": (None, 300, 7000, 7100),
}


@dataclass(frozen=True)
class Setup:
    rate: float
    momentum: float
    loss: str
    delta: float
    ignored: int | None
    clip: float | None
    penalty: float
    drop_at: int | None  # the step from which the rate is a tenth

    @classmethod
    def drawn(cls, random):
        setup = cls(**{name: each[random.integers(len(each))] for name, each in CHOICES.items()})
        # The two frameworks' momentum is not the same under a schedule.
        return dataclasses.replace(setup, momentum=0.0) if setup.drop_at else setup

    def mutated(self, random):
        name = str(random.choice([*CHOICES]))
        each = CHOICES[name]
        changed = dataclasses.replace(self, **{name: each[random.integers(len(each))]})
        same_targets = (changed.loss == "labels") == (self.loss == "labels")
        return changed if same_targets else self

    def in_keras(self):
        penalty = keras.regularizers.L2(self.penalty) if self.penalty else None
        model = keras.Sequential([keras.Input((4,)), layers.Dense(3, kernel_regularizer=penalty)])
        model.set_weights(_weights())
        rate = self.rate
        if self.drop_at:
            rates = [self.rate, self.rate / 10]
            rate = keras.optimizers.schedules.PiecewiseConstantDecay([self.drop_at - 1], rates)
        loss = {
            "huber": keras.losses.Huber(self.delta),
            "labels": keras.losses.SparseCategoricalCrossentropy(True, self.ignored),
        }.get(self.loss, self.loss)
        model.compile(keras.optimizers.SGD(rate, self.momentum, clipvalue=self.clip), loss)
        return model

    def in_torch(self):
        """The model, and the keywords of its setup."""
        model = nn.Linear(4, 3)
        model.weight.data, model.bias.data = (torch.tensor(w.T.copy()) for w in _weights())
        optimizer = torch.optim.SGD(model.parameters(), self.rate, self.momentum)
        stock = {
            "mse": F.mse_loss,
            "mae": F.l1_loss,
            "huber": nn.HuberLoss(delta=self.delta),
            "labels": nn.CrossEntropyLoss(
                ignore_index=-100 if self.ignored is None else self.ignored
            ),
        }[self.loss]

        def loss(y, targets):
            return stock(y, targets) + self.penalty * model.weight.square().sum()

        parts = {"optimizer": optimizer, "loss": loss if self.penalty else stock}
        if self.clip:
            parts["clip"] = lambda model: nn.utils.clip_grad_value_(model.parameters(), self.clip)
        if self.drop_at:
            parts["scheduler"] = torch.optim.lr_scheduler.MultiStepLR(optimizer, [self.drop_at])
        return model, parts

    def updates(self):
        """How three steps move the weights, on batches that were chosen without the product."""
        for scale in (0, 1, 100):
            model, parts = self.in_torch()
            before, random = model.weight.detach().clone(), torch.Generator().manual_seed(0)
            x, y = (scale * torch.randn(9, size, generator=random) for size in (4, 3))
            for _ in range(3):
                model.zero_grad()
                parts["loss"](
                    model(x), torch.arange(9) % 3 if self.loss == "labels" else y
                ).backward()
                parts.get("clip", id)(model)
                parts["optimizer"].step()
            yield (model.weight.detach() - before).numpy()


def _weights():
    random = np.random.default_rng(0)
    return [random.normal(size=shape).astype("float32") for shape in ((4, 3), (3,))]


def really_differ(setup, mutant):
    if setup.drop_at != mutant.drop_at:
        return True
    pairs = zip(setup.updates(), mutant.updates(), strict=True)
    return any(np.abs(a - b).max() > 0.01 * np.abs(a).max() + 1e-7 for a, b in pairs)

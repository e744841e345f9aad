"""`compare_training` takes setups that have no port, sample weights, Lightning and real data."""

import json

import numpy as np
import pytest
import torch.nn.functional as F
from keras import ops
from torch import nn, optim

import ports
from ports.errors import PortsError
from tests.comparison.test_setups import compare, dense
from tests.conversion.to_torch.porting import noise
from tests.setups import causes


def ranked(labels, scores):
    """It takes class numbers only, and its sort is one that no stock loss has."""
    own = ops.take_along_axis(scores, ops.cast(labels, "int32")[:, None], 1)[:, 0]
    return ops.sort(scores)[:, -1] - 0.5 * own


def test_targets_are_made_up_for_a_loss_of_the_users_own():
    def loss(scores, labels, share=0.5):
        return (scores.amax(1) - share * scores.gather(1, labels[:, None])[:, 0]).mean()

    assert compare(dense(loss=ranked), loss=loss) == []
    assert compare(dense(loss=ranked), loss=lambda y, t: loss(y, t, 0.6)) == ["unknown"]


def test_sample_weights_reach_both_losses():
    batches = [(noise(6, 4), noise(6, 2, seed=1), np.arange(6.0))]

    def weighted(y, t, weight):
        return ((y - t).square().mean(1) * weight).mean()

    def normalised(y, t, weight):
        return weighted(y, t, weight) / weight.mean()

    assert compare(dense(), loss=weighted, batches=batches) == []
    assert compare(dense(), loss=normalised, batches=batches) == ["unknown"]
    with pytest.raises(PortsError, match=r"loss\(outputs, targets, sample_weight\)"):
        compare(dense(), loss=lambda y, t: F.mse_loss(y, t), batches=batches)


def test_a_lightning_module_brings_its_setup():
    class Regressor(pytest.importorskip("lightning").LightningModule):
        def __init__(self, loss, rate):
            super().__init__()
            self.net, self.loss, self.rate = nn.Linear(4, 2), loss, rate

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, batch_idx):
            loss = self.loss(self, self.net(batch["features"]), batch["target"])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return optim.SGD(self.parameters(), self.rate)

    def found(loss=lambda module, y, t: F.mse_loss(y, t), rate=0.01):
        return causes(ports.compare_training(dense(), Regressor(loss, rate)))

    def decaying(module, y, t):
        return F.mse_loss(y, t) + 1e-7 * module.net.weight.square().sum()

    assert found() == []
    assert found(rate=0.02) == ["learning_rate"]
    assert found(decaying) == ["l2_or_weight_decay"]
    with pytest.raises(PortsError, match="current_epoch"):
        found(lambda module, y, t: F.mse_loss(y, t) * (2 if module.current_epoch > 3 else 1))


SETUP = """
import torch

def Net():
    return torch.nn.Linear(4, 2)

def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.01)

def loss(y, t):
    return torch.nn.functional.mse_loss(y, t)
"""


def test_the_command_trains_on_the_users_data(ports, tmp_path):
    model = dense()
    model.save(tmp_path / "model.keras")
    (tmp_path / "net.py").write_text(SETUP)
    command = "compare model.keras net.py:Net --optimizer net.py:sgd --loss net.py:loss --data"
    x, y = noise(70, 4), noise(70, 2, seed=1)
    np.savez(tmp_path / "data.npz", x_train=x, y_train=y)
    np.savez(tmp_path / "short.npz", x=x, y=y[:9])
    assert ports(*command.split(), "data.npz", "--json", "report.json").status == 0
    losses = json.loads((tmp_path / "report.json").read_text())["losses"]["torch"]
    assert len(losses) == 3
    assert losses[0] == pytest.approx(model.test_on_batch(x[:32], y[:32]), rel=1e-5)
    outcome = ports(*command.split(), "short.npz")
    assert outcome.status == 2
    assert "[70, 9] rows" in outcome.err

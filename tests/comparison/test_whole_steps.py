"""A hand-written PyTorch step is compared with Keras's, whatever either does in it."""

import functools

import keras
import pytest
import torch
import torch.nn.functional as F
from keras.optimizers import SGD
from torch import nn, optim

import ports
from ports.errors import PortsError
from tests.comparison.test_setups import dense
from tests.conversion.own_steps import DCGAN, VAE
from tests.conversion.to_torch.porting import noise, randomize
from tests.setups import causes, compiled, state_of

P = functools.partial
IMAGES = [1 / (1 + 2 ** noise(5, 6, 6, 1, seed=seed)) for seed in range(2)]


def plain_step(model, optimizer, x, y, clears=True, limit=None, bound=None):
    if clears:
        optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    if limit:
        nn.utils.clip_grad_norm_(model.parameters(), limit)
    optimizer.step()
    if bound:
        model.weight.data.clamp_(-bound, bound)


def plain(model, **changes):
    port = nn.Linear(4, 2)
    optimizer, step = optim.SGD(port.parameters(), 0.01), P(plain_step, **changes)
    ports.transfer_weights(model, port)
    return causes(ports.compare_training(model, port, optimizer=optimizer, step=step))


def test_a_loops_body_is_compared_with_fit():
    assert plain(dense()) == []
    assert plain(dense(), clears=False) == ["unknown"]
    assert plain(dense(), bound=50) == ["own_step"]


def test_clipping_and_constraints_in_the_step_stand_for_kerass():
    def clipping():
        bounded = {"kernel_constraint": lambda w: keras.ops.clip(w, -50, 50)}
        return dense(layer=bounded, optimizer=SGD(0.01, global_clipnorm=300.0))

    assert plain(clipping(), limit=300, bound=50) == []
    assert plain(clipping(), limit=400, bound=50) == ["clipping"]


def test_a_step_may_use_only_what_was_given():
    port = nn.Linear(4, 2)
    given, other = (optim.SGD(port.parameters(), 0.01) for _ in range(2))
    scheduler = optim.lr_scheduler.ExponentialLR(given, 0.9)

    def scheduled(*arguments):
        plain_step(*arguments)
        scheduler.step()

    with pytest.raises(PortsError, match="an optimizer that was not given"):
        ports.compare_training(
            dense(), port, optimizer=given, step=lambda m, _, x, y: plain_step(m, other, x, y)
        )
    with pytest.raises(PortsError, match="sets a learning rate"):
        ports.compare_training(dense(), port, optimizer=given, step=scheduled)
    assert given.param_groups[0]["lr"] == 0.01


class TorchGAN(nn.Module):
    def __init__(self, slope=0.2):
        super().__init__()
        self.generator = nn.Sequential(
            nn.Linear(4, 18, bias=False),
            nn.BatchNorm1d(18, eps=1e-3, momentum=0.01),
            nn.Unflatten(1, (3, 3, 2)),
            ChannelsFirst(),
            nn.ConvTranspose2d(2, 1, 4, 2, 1),
            nn.Tanh(),
        )
        self.discriminator = nn.Sequential(
            nn.ZeroPad2d((0, 1, 0, 1)),
            nn.Conv2d(1, 3, 3, 2),
            nn.LeakyReLU(slope),
            nn.Flatten(),
            nn.Dropout(0.2),
            nn.Linear(27, 1),
            nn.Sigmoid(),
        )


class ChannelsFirst(nn.Module):
    def forward(self, x):
        return x.permute(0, 3, 1, 2)


def gan_step(model, optimizers, real, _, draws_again=True, in_turn=True):
    rows, z = len(real), torch.randn(len(real), 4)
    images = torch.cat([model.generator.eval()(z).detach(), real])
    labels = torch.cat([torch.ones(rows, 1), torch.zeros(rows, 1)]) + 0.05 * torch.rand(2 * rows, 1)
    optimizers["d"].zero_grad()
    logits = model.discriminator[:-1]
    F.binary_cross_entropy_with_logits(logits(images), labels).backward()
    if in_turn:
        optimizers["d"].step()
    z = torch.randn(rows, 4) if draws_again else z
    optimizers["g"].zero_grad()
    g_loss = F.softplus(logits(model.generator.train()(z))).mean()
    g_loss.backward(inputs=list(model.generator.parameters()))
    optimizers["g"].step()
    if not in_turn:
        optimizers["d"].step()


@pytest.mark.parametrize(
    ("slope", "rate", "changes", "expected"),
    [
        (0.2, 0.03, {}, []),
        (0.2, 0.01, {}, ["learning_rate"]),
        (0.1, 0.03, {}, ["different_activation"]),
        (0.2, 0.03, {"draws_again": False}, ["own_step"]),
        (0.2, 0.03, {"in_turn": False}, ["own_step"]),
    ],
    ids=["right", "rate", "layer", "noise", "order"],
)
def test_a_gan_is_compared_part_by_part(slope, rate, changes, expected):
    model, port = DCGAN(), TorchGAN(slope)
    model.compile(SGD(0.01), SGD(0.03), keras.losses.BinaryCrossentropy())
    randomize(model.generator), randomize(model.discriminator)
    optimizers = {
        "d": optim.SGD(port.discriminator.parameters(), 0.01),
        "g": optim.SGD(port.generator.parameters(), rate),
    }
    before = state_of(model)
    step = P(gan_step, **changes)
    report = ports.compare_training(model, port, optimizer=optimizers, step=step, batches=IMAGES)
    found = [cause for cause in causes(report) if cause != "initial_scale"]
    assert found[:1] == expected, report.findings
    assert state_of(model) == before
    assert not model.g_optimizer.built


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.mean, self.spread = (
            nn.Conv2d(1, 3, 3, 2),
            nn.Linear(27, 2),
            nn.Linear(27, 2),
        )

    def forward(self, x):
        hidden = self.conv(F.pad(x, (0, 1, 0, 1))).relu().flatten(1)
        mean, log_variance = self.mean(hidden), self.spread(hidden)
        return mean, log_variance, mean + (0.5 * log_variance).exp() * torch.randn_like(mean)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.up = nn.Linear(2, 18), nn.ConvTranspose2d(2, 1, 3, 2)

    def forward(self, z):
        hidden = self.dense(z).relu().view(-1, 3, 3, 2).permute(0, 3, 1, 2)
        return self.up(hidden)[:, :, :-1, :-1].sigmoid()


@pytest.mark.parametrize(("beta", "expected"), [(1.0, []), (0.9, ["own_step"])])
def test_a_vae_is_compared_on_the_same_noise(beta, expected):
    def step(model, optimizer, images, _):
        mean, log_variance, z = model["encoder"](images)
        entropy = F.binary_cross_entropy(model["decoder"](z), images, reduction="sum")
        kl = -0.5 * (1 + log_variance - mean.square() - log_variance.exp()).sum()
        optimizer.zero_grad()
        ((entropy + beta * kl) / len(images)).backward()
        optimizer.step()

    model, port = VAE(), nn.ModuleDict({"encoder": Encoder(), "decoder": Decoder()})
    model.compile(SGD(0.01))
    optimizer = optim.SGD(port.parameters(), 0.01)
    report = ports.compare_training(model, port, optimizer=optimizer, step=step, batches=IMAGES)
    assert sorted(set(causes(report)) - {"initial_scale"}) == expected, report.findings


@pytest.mark.parametrize(("calls", "expected"), [(1, []), (2, ["schedule"])])
def test_a_scheduler_steps_once_after_each_update(calls, expected):
    rate = keras.optimizers.schedules.ExponentialDecay(0.01, 3, 0.5, staircase=True)
    model, port = dense(optimizer=SGD(rate)), nn.Linear(4, 2)
    ports.transfer_weights(model, port)
    optimizer = optim.SGD(port.parameters(), 0.01)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 3, 0.5)

    def step(*arguments):
        plain_step(*arguments)
        for _ in range(calls):
            scheduler.step()

    setup = {"optimizer": optimizer, "scheduler": scheduler, "step": step}
    assert causes(ports.compare_training(model, port, **setup)) == expected


def test_a_step_finds_the_mode_that_the_last_one_left():
    def forgetful(model, *arguments):
        plain_step(model, *arguments)
        model.eval()

    model = compiled(keras, (4,), keras.layers.Dropout(0.3), keras.layers.Dense(2))
    port = nn.Sequential(nn.Dropout(0.3), nn.Linear(4, 2)).eval()
    optimizer = optim.SGD(port.parameters(), 0.01)
    for step, ok in ((plain_step, True), (forgetful, False)):
        assert ports.compare_training(model, port, optimizer=optimizer, step=step).ok == ok

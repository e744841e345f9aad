"""Ports of control flow and of the rarer ops run and train on Keras's other backends."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.conversion.test_own_gradients import Quantize
from tests.conversion.to_keras.porting import randomize
from tests.conversion.to_torch.porting import convert, noise

SCRIPT = """
import runpy, sys
import numpy as np

for folder in sys.argv[1:]:
    model = runpy.run_path(f"{folder}/model.py")["load"]()
    cases = list(np.load(f"{folder}/cases.npz").values())
    for x, y in zip(cases[::2], cases[1::2]):
        np.testing.assert_allclose(model.predict_on_batch(x), y, atol=1e-4 * abs(y).max())
    before = model.get_weights()
    model.compile("sgd", "mse")
    for x, y in zip(cases[::2], cases[1::2]):
        assert np.isfinite(model.train_on_batch(x, y + 1))
    for weight, old, new in zip(model.weights, before, model.get_weights()):
        assert (old != new).any() or not (weight.trainable or "moving" in weight.name), weight.path
"""


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.loud = nn.Sequential(
            nn.Conv1d(2, 3, 1, bias=False), nn.BatchNorm1d(3), nn.Dropout(0.1), nn.Tanh()
        )
        self.quiet = nn.Conv1d(2, 3, 3, padding=1)

    def forward(self, x):
        if x.shape[2] > 8:
            x = F.avg_pool1d(x, 2)
        return self.loud(x) if x.abs().mean() > 2 else self.quiet(x)


class PackedAndRounded(nn.Module):
    """Its recurrent layer trains only if the gradient passes straight through the rounding."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 2, batch_first=True, bidirectional=True)
        self.step = nn.Parameter(torch.ones(1, 4, 1))

    def forward(self, x):
        lengths = 1 + (x[:, 1:, 0] > 0).sum(1)
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        y, _ = nn.utils.rnn.pad_packed_sequence(self.gru(packed)[0], True, total_length=4)
        return Quantize.apply(y, self.step / 4)


class StepByStep(nn.Module):
    """Its first loop updates variables, and its second has no turn at a length of one."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(2, 3), nn.Linear(3, 3)
        self.drop = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.1))

    def forward(self, x):
        h, outputs = x.new_zeros(len(x), 3), []
        for x_t in x.unbind(1):
            h = self.cell(x_t, h)
            outputs.append(self.drop(h))
        x, outputs = torch.stack(outputs, 1), [h]
        for t in range(1, x.shape[1]):
            outputs.append(self.head(outputs[-1]) / t + x[:, t])
        return torch.stack(outputs, 1)


class Indexing(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 4)

    def forward(self, x):
        x, rows = self.linear(x), torch.arange(x.shape[0])
        largest, places = x.topk(2)
        x = x.scatter_reduce(2, places // 2, largest.sin(), "mean")
        x[rows, places[:, 0, 0]] = x[rows, 0].cos()
        x = x.index_add(0, rows // 2, x).masked_scatter(x > 0, x.sin())
        grid = F.affine_grid(x[:, :2, :3], [x.shape[0], 1, 2, 3], align_corners=False)
        return F.grid_sample(x[:, None], grid, align_corners=False)


class Denoiser(nn.Module):
    """With a complex weight, and a convolution that has a group for each example."""

    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(8))
        self.gain = nn.Parameter(torch.ones(5, 1, dtype=torch.cfloat))

    def forward(self, x):
        z = torch.stft(x, 8, 2, window=self.window, return_complex=True)
        y = torch.istft(z * self.gain, 8, 2, window=self.window)
        return F.conv1d(y[None], x[:, None, :3], groups=x.shape[0])[0]


class Decomposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 3)

    def forward(self, x):
        y = self.linear(x)
        spread = torch.linalg.inv(y.mT @ y + torch.eye(3)).diagonal(0, 1, 2)
        return y.cummax(1).values.median(1).values + (spread + 1).digamma()


class OpenLengths(nn.Module):
    """Keras cannot build these steps on the lengths that it makes up."""

    def __init__(self):
        super().__init__()
        self.gate, self.modes = nn.Linear(2, 2), nn.Parameter(torch.ones(3, 2))
        self.spread = nn.ConvTranspose1d(2, 4, 3, 2, groups=2)

    def forward(self, x):
        y = self.gate(x.reshape(-1, 2)).view_as(x)
        y = F.pad(y.mT, (0, -x.shape[1] % 4), mode="reflect")
        y = self.spread(y).mT[..., :2] * torch.linspace(-1, 1, y.shape[2] * 2 + 1)[:, None]
        return y[:, :3] * self.modes


def spectrally_normalised():
    return nn.utils.parametrizations.spectral_norm(nn.Linear(3, 2))


MODELS = [
    (spectrally_normalised, "3", [noise(4, 3)]),
    (OpenLengths, "?6,2", [noise(3, 8, 2), noise(2, 5, 2)]),
    (Decomposed, "?6,2", [noise(3, 5, 2)]),
    (Denoiser, "?16", [noise(3, 21)]),
    (Indexing, "4,3", [noise(5, 4, 3)]),
    (StepByStep, "?6,2", [noise(3, 1, 2), noise(2, 4, 2)]),
    (PackedAndRounded, "4,3", [noise(5, 4, 3)]),
    (Branching, "2,?6", [noise(3, 2, 5), 9 * noise(2, 2, 13)]),
]


@pytest.fixture(scope="module")
def folders():
    found = []
    for make, input_shape, inputs in MODELS:
        model = randomize(make()).eval()
        found.append(convert(model, input_shape=input_shape, keep_layout=True).folder)
        pairs = [(x, model(torch.tensor(x)).detach().numpy()) for x in inputs]
        np.savez(found[-1] / "cases.npz", *(array for pair in pairs for array in pair))
    return found


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_ports_agree_and_train(folders, backend):
    environment = {**os.environ, "KERAS_BACKEND": backend}
    command = [sys.executable, "-c", SCRIPT, *folders]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

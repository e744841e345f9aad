"""Models that are not in float32."""

import runpy
import zipfile

import h5py
import numpy as np
import pytest
import tensorflow as tf
import torch

import ports
from ports import tolerances
from tests.conversion.test_backward import both_versions, differences
from tests.conversion.to_keras import porting as to_keras
from tests.conversion.to_torch.porting import convert, noise, randomize


def model_in(k, dtype, input_dtype="float32"):
    class Scale(k.layers.Layer):
        def build(self, shape):
            self.scale = self.add_weight(name="scale", shape=shape[-1:])

        def call(self, x):
            return 0.1 * x * self.scale + tf.ones_like(x)

    steps = [
        k.layers.Conv1D(3, 2, activation="tanh", dtype=dtype),
        k.layers.BatchNormalization(dtype=dtype),
        Scale(dtype=dtype),
        k.layers.LSTM(3, dtype=dtype),
        k.layers.Dense(2, dtype=dtype),
    ]
    return randomize(k.Sequential([k.Input((5, 2), dtype=input_dtype), *steps]))


@both_versions
def test_float64_stays_float64(k):
    model, x = model_in(k, "float64", "float64"), noise(4, 5, 2).astype(np.float64)
    ported = convert(model)
    assert {parameter.dtype for parameter in ported.model.parameters()} == {torch.float64}
    np.testing.assert_allclose(ported(x)[0], model(x), rtol=1e-10)


@both_versions
def test_a_live_model_of_mixed_precision_is_ported_in_float32_and_stays_as_it_was(k):
    model, x = model_in(k, "mixed_float16"), noise(4, 5, 2)
    ported = convert(model)
    assert any("mixed precision" in line for line in ported.report.not_compared)
    assert model(x).dtype == tf.float16
    np.testing.assert_allclose(ported(x)[0], model(x), atol=0.01)


@both_versions
def test_half_precision_is_refused(k):
    model = k.Sequential([k.Input((3,)), k.layers.Dense(2, dtype="float16")])
    with pytest.raises(ports.PortsError, match="float16, which rounds too coarsely"):
        convert(model)


def test_a_modules_steps_in_float64_and_its_rounding_to_half_go_to_keras():
    def forward(m, x):
        large = m.fc(x).double() + 1e6  # which would leave little of it in float32
        return (large - large.mean(1, keepdim=True)).softmax(1).float(), x.half().float()

    ported = to_keras.check(to_keras.Net(forward, fc=torch.nn.Linear(3, 4)), (3,))
    assert not differences(ported)


class Waves(torch.nn.Module):
    """Its angles are in float32, and pass through a module's border before they are rounded."""

    def forward(self, x, angles):
        return x * (3 * angles).sin().to(x.dtype)


class Positioned(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.waves = torch.nn.Linear(4, 4), Waves()

    def forward(self, x):
        positions = torch.arange(x.shape[1])
        angles = positions[:, None] * torch.tensor([1, 0.7, 0.3, 0.11])
        y = self.waves(self.fc(x), angles)
        hidden = (positions % 2 == 0).to(y.dtype)[:, None]
        return y + (y[:, :, :1] + hidden * torch.finfo(y.dtype).min).softmax(1)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_kept_on_disk_and_positions_stay_in_float32(dtype):
    kind = getattr(torch, dtype)
    model = to_keras.randomize(torch.nn.Sequential(Positioned())).to(kind).eval()
    x = torch.randn(2, 3000, 4).to(kind)
    ported = convert(model, input_shape="?9,4", example=x[:, :9])
    with zipfile.ZipFile(ported.folder / "model.keras") as archive:
        stored = h5py.File(archive.open("model.weights.h5"))["layers/positioned/fc/vars/0"]
        assert stored.dtype.itemsize == 2
    precision = 4 * torch.finfo(kind).eps
    assert ported.report.half_precision.dtype == dtype
    assert 1e-5 < ported.report.half_precision.error < precision
    load, expected = runpy.run_path(ported.folder / "model.py")["load"], model(x).detach().float()
    for policy, computed_in in (("float32", "float32"), (dtype, dtype), (f"mixed_{dtype}", dtype)):
        output = load(policy)(x.float().numpy())
        assert output.dtype == computed_in
        assert tolerances.relative_error(tf.cast(output, "float32"), expected) < precision

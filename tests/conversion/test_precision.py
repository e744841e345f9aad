"""Models that are not in float32."""

import numpy as np
import pytest
import tensorflow as tf
import torch

import ports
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

"""A `tf.Module` or a SavedModel without Keras layers, and a module that runs at one size."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn

import ports
from parity.pairs import assert_close
from ports import tolerances
from tests.conversion.to_keras.porting import Net, assert_agrees
from tests.conversion.to_torch.porting import convert, noise, randomize


class Plain(tf.Module):
    def __init__(self):
        super().__init__()
        self.first, self.bias = tf.Variable(noise(4, 6)), tf.Variable(noise(6), trainable=False)
        self.heads = [tf.Variable(noise(6, 3, seed=seed)) for seed in (1, 2)]

    @tf.function
    def hidden(self, x):
        return tf.tanh(x @ self.first + self.bias)

    @tf.function(input_signature=[tf.TensorSpec((None, 4)), tf.TensorSpec((None, 1))])
    def __call__(self, x, gate):
        h = self.hidden(x)
        y = tf.cond(tf.reduce_mean(x) > 0, lambda: h @ self.heads[0], lambda: h @ self.heads[1])
        return {"gated": gate * y, "features": h}


@pytest.mark.parametrize("saved", [False, True], ids=["live", "saved"])
def test_a_modules_variables_become_parameters(saved, tmp_path):
    module = Plain()
    tf.saved_model.save(module, tmp_path)
    ported = convert(tmp_path if saved else module)
    for x in (np.abs(noise(5, 4)), -np.abs(noise(5, 4))):
        outputs = ported.model(x=torch.tensor(x), gate=torch.tensor(noise(5, 1)))
        for key, expected in module(x, noise(5, 1)).items():
            assert_close(outputs[key].detach(), expected, tolerances.OUTPUTS, key)
    assert ported.report.trainable_parameters == 24 + 2 * 18


def test_an_exported_keras_model_converts_at_the_batch_size_that_it_declares(tmp_path):
    layers = keras.layers.Dense(5, "relu"), keras.layers.BatchNormalization(), keras.layers.Dense(2)
    model = randomize(keras.Sequential([keras.Input((4,)), *layers]))
    model.export(tmp_path, input_signature=[tf.TensorSpec((3, 4))], verbose=False)
    ported = convert(tmp_path)
    assert_close(ported(noise(3, 4))[0], model(noise(3, 4)), tolerances.OUTPUTS, "the output")
    assert any("dropout" in line for line in ported.report.not_compared)
    with pytest.raises(ValueError, match="== 3"):
        ported(noise(2, 4))


def test_a_graph_that_writes_a_file_is_refused_unrun(tmp_path):
    @tf.function
    def write():
        tf.io.write_file(str(tmp_path / "written"), "text")

    @tf.function(input_signature=[tf.TensorSpec((None, 4))])
    def forward(x):
        tf.cond(x[0, 0] < 100, write, lambda: None)
        return 2 * x

    module = tf.Module()
    module.serve = forward
    tf.saved_model.save(module, tmp_path / "saved")
    with pytest.raises(ports.PortsError, match=r"(?s)WriteFile.*--trust"):
        convert(tmp_path / "saved")
    assert not (tmp_path / "written").exists()


def test_a_module_with_its_steps_first_converts_at_the_length_of_its_example():
    def forward(m, x):
        return m.head(m.rnn(x)[0].transpose(0, 1).flatten(1))

    model = Net(forward, rnn=nn.GRU(3, 4), head=nn.Linear(7 * 4, 2))
    ported = convert(model, example=noise(7, 5, 3))
    assert_agrees(model, ported, noise(7, 5, 3, seed=1))
    assert any("first axis than 7" in line for line in ported.report.not_compared)


def test_a_module_for_one_sample_needs_no_example():
    model = Net(lambda m, x: m.fc(x.view(1, -1)), fc=nn.Linear(6, 2))
    ported = convert(model, input_shape="2,3")
    assert_agrees(model, ported, noise(1, 2, 3))
    with pytest.raises(ValueError, match="== 1"):
        ported.model(noise(2, 2, 3))

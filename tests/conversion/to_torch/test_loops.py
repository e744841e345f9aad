"""Keras's loops and recurrent cells become Python loops."""

import keras
import pytest
import tensorflow as tf
import tf_keras
import torch
from keras import layers, ops

import ports
from parity.pairs import assert_close
from ports import tolerances
from ports.frameworks.keras import branches
from ports.ops.loop_ranges import Walk
from tests.conversion.to_torch.porting import assert_agrees, check, convert, noise, randomize


class Looping(layers.Layer):
    def __init__(self, function, **options):
        super().__init__(**options)
        self.function = function

    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], shape[-1]))

    def call(self, x):
        return self.function(x, self.kernel)


class GatedCell(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.state_size, self.output_size, self.mix = [2, 2], 2, layers.Dense(2, "tanh")

    def build(self, shape):
        self.mix.build((None, shape[-1] + 2))

    def call(self, x, states):
        h = self.mix(ops.concatenate([x, states[0]], -1))
        return h * states[1], [h, states[1] / 2 + h]


def model_of(function, shape=(None, 3)):
    x = keras.Input(shape)
    return randomize(keras.Model(x, function(x)))


def steps_first(x):
    return tf.transpose(x, (1, 0, 2))


def counted(x, kernel):
    def step(h, x_t):
        return tf.tanh(h @ kernel + x_t)

    def write(t, array):
        return t + 1, array.write(t, x[:, t] * tf.reduce_sum(tf.ones([t + 1])))

    length, steps = tf.shape(x)[1], steps_first(x)
    _, padded = tf.while_loop(
        lambda t, _: t < length, write, (0, tf.TensorArray("float32", length + 1))
    )
    last, before = ops.scan(lambda h, x_t: (step(h, x_t), h), x[:, 0], steps, reverse=True)
    return [
        last,
        *map(steps_first, (before, padded.stack(), tf.scan(step, steps, reverse=True))),
        ops.map(lambda row: row @ kernel, x),
        ops.fori_loop(1, 4, lambda i, h: h @ kernel * ops.cast(i, "float32"), x),
    ]


def test_counted_loops():
    model = model_of(Looping(counted))
    ported = convert(model)
    ported.assert_lints()
    assert "while" not in ported.code and "for x_t in" in ported.code
    assert ported.report.gradient_error is not None
    assert {finding.cause for finding in ported.report.findings} <= {"initializer"}
    for length in (1, 11):
        assert_agrees(model, ported, noise(2, length, 3))


class PythonFor(Looping):
    def call(self, x):
        h, outputs = x[:, 0], tf.TensorArray("float32", 0, dynamic_size=True)
        for t in tf.range(tf.shape(x)[1]):
            h = tf.tanh(h @ self.kernel + x[:, t])
            outputs = outputs.write(t, h)
        return steps_first(outputs.stack())

    def compute_output_shape(self, shape):
        return shape


def test_a_for_over_a_range_of_tensorflow():
    assert "for x_t in x.unbind(1):" in check(keras, PythonFor(None), (None, 3)).code


def until_large(x, kernel):
    """It never ends on zeros, and the usual inputs do not enter its second loop."""
    (x,) = tf.while_loop(lambda h: tf.reduce_max(tf.abs(h)) < 4, lambda h: (h * 2,), (x,))
    return ops.while_loop(lambda h: ops.max(h) > 20, lambda h: h @ kernel / 2, x, 5)


def test_a_loop_with_a_condition_is_verified_where_it_runs(monkeypatch):
    monkeypatch.setattr(branches, "MAX_TURNS", 200)
    model = model_of(Looping(until_large), (3,))
    ported = convert(model)
    assert not ported.report.not_compared
    for scale in (0.01, 1, 1e3):
        assert_agrees(model, ported, scale * noise(4, 3))


def test_a_loop_that_is_read_wrongly_fails_the_check(monkeypatch):
    def integrate(x, kernel):
        return tf.foldr(lambda h, x_t: tf.tanh(h @ kernel + x_t), steps_first(x), x[:, 0])

    monkeypatch.setattr(Walk, "margins", lambda walk, length: (1, 0))
    with pytest.raises(ports.MismatchError):
        convert(model_of(Looping(integrate)))


def never_runs(x, kernel):
    return ops.while_loop(lambda h: ops.max(ops.tanh(h)) > 2, lambda h: h @ kernel, x)


def out_of_order(x, kernel):
    def write(t, array):
        return t + 1, array.write(2 * t % 3, x * tf.cast(t, "float32"))

    _, array = tf.while_loop(lambda t, _: t < 3, write, (0, tf.TensorArray("float32", 3)))
    return steps_first(array.stack())


@pytest.mark.parametrize(
    ("function", "words"),
    [(never_runs, "No input was found on which these loops run"), (out_of_order, "in order")],
)
def test_refusals(function, words):
    with pytest.raises(ports.PortsError, match=words) as caught:
        convert(model_of(Looping(function, name="mine"), (3,)))
    assert "mine" in str(caught.value) and "TensorList" not in str(caught.value)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_cells_become_modules():
    def layers_of(x):
        x = layers.Masking()(x)
        y, *states = layers.RNN(GatedCell(), return_state=True, go_backwards=True)(x)
        stacked = layers.RNN([layers.LSTMCell(2)], return_sequences=True)
        return [y, stacked(x, initial_state=[states]), layers.RNN(layers.GRUCell(2))(x)]

    model = model_of(layers_of, (4, 3))
    ported = convert(model)
    assert "class GatedCell(" in ported.code and "nn.GRU(" in ported.code
    assert not ported.report.findings
    x = noise(3, 4, 3)
    x[0, :2] = x[1, 1] = x[2, 3:] = 0
    assert_agrees(model, ported, x)
    biases = [bias for name, bias in ported.fresh().named_parameters() if name.endswith(".bias")]
    assert any(torch.equal(bias, torch.tensor([0.0, 0, 1, 1, 0, 0, 0, 0])) for bias in biases)


def test_a_stateful_cell_remembers():
    rnn = layers.RNN(GatedCell(), stateful=True)
    model = randomize(keras.Sequential([keras.Input(batch_shape=(2, 2, 3)), rnn]))
    ported = convert(model)
    for seed in range(3):
        x = noise(2, 2, 3, seed=seed)
        assert_close(ported(x)[0], model(x), tolerances.OUTPUTS, "an output")


def test_conv_lstm():
    options = {"strides": 2, "padding": "same", "dropout": 0.2, "recurrent_dropout": 0.1}
    ported = check(
        keras, layers.ConvLSTM2D(3, (2, 3), return_sequences=True, **options), (2, 5, 6, 2)
    )
    assert not ported.report.findings and ported.report.gradient_error is not None


def test_keras_2():
    def layers_of(x):
        y, *states = tf_keras.layers.ConvLSTM1D(2, 2, return_state=True, go_backwards=True)(x)
        return [tf_keras.layers.RNN([tf_keras.layers.SimpleRNNCell(2)])(y), *states]

    check(tf_keras, layers_of, (2, 3, 2))

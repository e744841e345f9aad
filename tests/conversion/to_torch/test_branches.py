"""`cond` on a tensor's value becomes an `if`, and each side is verified."""

import dataclasses
import re
import runpy
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from keras import layers, ops

import ports
from ports.codegen import regions
from ports.errors import MismatchError
from tests.conversion.to_torch.porting import assert_agrees, convert, noise, randomize


def switch(k, limit=2.0, **options):
    class Switch(k.layers.Layer):
        def build(self, shape):
            self.loud = self.add_weight(name="loud", shape=(shape[-1], 4))
            self.quiet = self.add_weight(name="quiet", shape=(shape[-1], 4))

        def call(self, x):
            is_loud = tf.reduce_mean(tf.abs(x)) > limit
            return tf.cond(is_loud, lambda: x @ self.loud * 3, lambda: tf.tanh(x @ self.quiet))

    return Switch(**options)


def sequential(k, shape, *parts):
    return randomize(k.Sequential([k.Input(shape), *parts]))


def test_two_instances_share_a_class_with_an_if(k):
    model = sequential(k, (5,), switch(k, 2.0), switch(k, 0.5), k.layers.Dense(2))
    ported = convert(model)
    assert ported.code.count("if is_loud:") == ported.code.count("        else:") == 1
    assert not ported.report.findings and not ported.report.not_compared
    for scale in (0.1, 1.5, 10):
        assert_agrees(model, ported, scale * noise(3, 5))
    ported.assert_lints()


class Nested(layers.Layer):
    """Its sides hold an image in different orders, and `x` and `conv` are used after them."""

    def __init__(self):
        super().__init__()
        self.conv = layers.Conv2D(3, 3, padding="same", activation="relu")
        self.norm, self.dropout = layers.BatchNormalization(), layers.Dropout(0.2)

    def call(self, x):
        def positive():
            y = self.norm(self.conv(x))
            flat = ops.reshape(y, (ops.shape(y)[0], ops.shape(y)[1], -1))
            y = ops.cond(ops.max(x) > 8, lambda: y, lambda: self.dropout(y) * y)
            return y, ops.mean(flat) / ops.cast(ops.shape(y)[1], "float32")

        y, shift = ops.cond(ops.mean(x) > 0.3, positive, lambda: (x, ops.min(x)))
        return self.conv(x + y) + shift


def test_layers_and_another_branch_on_a_side():
    model = sequential(keras, (None, 5, 3), Nested())
    ported = convert(model)
    for x in (noise(2, 7, 5, 3), 1 + noise(3, 4, 5, 3), 9 + noise(2, 6, 5, 3)):
        assert_agrees(model, ported, x)


class Thinning(layers.Layer):
    def call(self, x):
        return tf.cond(tf.shape(x)[1] > 40, lambda: x[:, ::2], lambda: 2 * x)


def test_a_branch_on_a_size():
    model = sequential(keras, (None, 3), Thinning(), layers.Dense(2))
    ported = convert(model)
    assert "if x.shape[1] > 40:" in ported.code and not ported.report.not_compared
    for length in (1, 40, 41):
        assert_agrees(model, ported, noise(2, length, 3))


def test_pythons_own_if_and_while_are_followed(k):
    class Plain(k.layers.Layer):
        def __init__(self):
            super().__init__()
            self.dense = k.layers.Dense(3)

        def call(self, x):
            y = self.dense(x)
            if x.shape[1] is not None and x.shape[1] > 12:
                y = y[:, ::2]
            if tf.reduce_mean(x) > 0.5:
                return -y
            while tf.reduce_max(tf.abs(y)) > 1:
                y = y / 2
            return y

    layer = Plain()
    layer(noise(2, 3, 3)), layer.dense(noise(2, 3, 3))
    layer.compute_output_shape = lambda shape: shape
    model = sequential(k, (None, 3), layer)
    ported = convert(model)
    for x in (noise(2, 12, 3), 5 * noise(2, 13, 3) - 2, 1 + noise(1, 1, 3), 1 + noise(1, 20, 3)):
        assert_agrees(model, ported, x)


class Experts(keras.Model):
    def __init__(self, width=6):
        super().__init__()
        self.width = width
        self.up, self.down = layers.Dense(width), layers.Dense(width, activation="tanh")

    def call(self, x):
        return ops.cond(ops.mean(x) > 0, lambda: self.up(x) / self.width, lambda: self.down(x))


def test_a_hyperparameter_reaches_both_sides():
    model = Experts()
    model(1 + noise(2, 3)), model(noise(2, 3) - 1)
    model.compile("adam", "mse")
    ported = convert(randomize(model), input_shape=(3,))
    wide = runpy.run_path(ported.folder / "model.py")["build"](width=11)
    assert wide(torch.ones(2, 3)).shape == wide(-torch.ones(2, 3)).shape == (2, 11)
    assert "has a branch" in ported.report.findings[0].message
    assert ported.report.training.missing == ["training step"]


def with_a_fault(change):
    """In the first side of each branch, which ordinary inputs do not take."""
    lowered = regions.lowered

    def faulty(outside, region, orders=None):
        suite, held = lowered(outside, region, orders)
        return suite if orders else dataclasses.replace(suite, result=change(suite.result)), held

    return mock.patch.object(regions, "lowered", faulty)


def test_a_fault_in_one_side_is_caught():
    # No batch of mixed rows is that loud.
    model = sequential(keras, (5,), switch(keras, 500.0, name="gate"))
    with with_a_fault(lambda y: y * 1.01), pytest.raises(MismatchError, match=r"\(gate\) differs"):
        convert(model)
    with with_a_fault(lambda y: y.method("detach")):
        (finding,) = convert(model).report.findings
    assert "gradient differs" in finding.message


class Picky(layers.Layer):
    def call(self, x):
        return ops.cond(
            ops.all(ops.abs(x - np.arange(3.0, dtype="f")) < 0.01), lambda: -x, lambda: x
        )


def test_a_side_that_no_input_takes_raises_in_the_port_until_the_example_does():
    model = sequential(keras, (3,), layers.Identity(), Picky(name="picky"), layers.Dense(2))
    rows, ported = np.concatenate([noise(7, 3), np.float32([[0, 1, 2]])]), convert(model)
    assert re.match(r"picky, where .* is true.* raises there", ported.report.not_compared[0])
    assert_agrees(model, ported, rows)
    with pytest.raises(ValueError, match="not verified"):
        ported(rows[-1:])
    assert_agrees(model, convert(model, example=rows), rows[-1:])


class Either(layers.Layer):
    def __init__(self, side):
        super().__init__(name="either")
        self.side = side

    def call(self, x):
        return tf.cond(tf.reduce_mean(x) > 0, lambda: self.side(x), lambda: x)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Either(tf.math.special.fresnel_cos), "FresnelCos"),
        (lambda: Either(lambda x: x[:, :2]), "the sides of its branch give"),
        (lambda: Either(layers.Masking()), "gives a mask"),
        (lambda: layers.TimeDistributed(Either(tf.tanh)), "anew for each step"),
    ],
)
def test_what_has_no_exact_port_is_refused_by_name(make, reason):
    with pytest.raises(ports.PortsError, match=rf"\(Either\): .*{reason}"):
        convert(sequential(keras, (4, 3), make()))

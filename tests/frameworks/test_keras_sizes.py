"""A Keras layer sees numbers where its trace would see None, and the port must not lose that."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import ports
from tests.conversion.to_torch.porting import VERSIONS, assert_agrees, convert, noise, randomize

both_versions = pytest.mark.parametrize("k", VERSIONS.values(), ids=VERSIONS)


def model_of(k, function, *before, shape=(None, 4)):
    class Own(k.layers.Layer):
        def call(self, x):
            return function(x)

    return randomize(k.Sequential([k.Input(shape), k.layers.Dense(4), *before, Own()]))


def idioms(x):
    """Ways to ask for a size that may be open."""
    dynamic = tf.shape(x)
    batch, length, width = (dynamic[a] if n is None else n for a, n in enumerate(x.shape.as_list()))
    if x.shape[1] is not None and x.shape[1] > 5000:
        raise ValueError("too long")
    y = tf.reshape(x, [batch, length * 2, width // 2])
    y.set_shape([x.shape[0], None, 2])
    assert y.shape[0] == x.shape[0]
    y = tf.reshape(y, (-1, x.shape[1] or dynamic[1], 4))
    y = tf.ensure_shape(y, x.shape)
    return y[:, : length - length // 2] + tf.zeros([batch, 1, 1]) / tf.cast(length, "float32")


@both_versions
def test_usual_ways_to_take_a_size_need_no_check(k):
    model = model_of(k, idioms)
    ported = convert(model)
    assert "raise" not in ported.code
    assert_agrees(model, ported, noise(1, 301, 4))


def asserting(x):
    tf.debugging.assert_less_equal(tf.shape(x)[1], 50)
    return x


@pytest.mark.parametrize(
    ("version", "function", "inside", "outside"),
    [
        ("keras3", lambda x: x[:, :100] if (x.shape[1] or 0) > 100 else x, (2, 201), (2, 203)),
        (
            "keras2",
            lambda x: -x if x.shape[0] is not None and x.shape[0] > 8 else x,
            (8, 9),
            (9, 9),
        ),
        ("keras3", lambda x: -x if tuple(x.shape[1:]) == (77, 4) else x, (2, 154), (2, 155)),
        (
            "keras3",
            lambda x: -x if (tf.tile(x, [1, 2, 1]).shape[1] or 0) > 100 else x,
            (2, 102),
            (2, 103),
        ),
        ("keras2", asserting, (2, 102), (2, 103)),
    ],
)
def test_a_branch_on_a_size_is_checked_by_the_port(version, function, inside, outside):
    k = VERSIONS[version]
    model = model_of(k, function, k.layers.Conv1D(4, 3, 2))
    ported = convert(model)
    ported.assert_lints()
    assert_agrees(model, ported, noise(*inside, 4))
    with pytest.raises(ValueError, match=r"This port needs .*x.shape\["):
        ported(noise(*outside, 4))


@both_versions
def test_a_saved_lambda_is_the_models_own_code(k, tmp_path):
    negates = k.layers.Lambda(lambda x: -x if x.shape[1] == 7 else x, output_shape=(None, 4))
    k.Sequential([k.Input((None, 4)), negates]).save(tmp_path / "m.keras")
    ported = convert(tmp_path / "m.keras", trust=True)
    with pytest.raises(ValueError, match=r"x.shape\[1\] != 7"):
        ported(noise(2, 7, 4))


@both_versions
def test_the_branch_for_a_known_size_is_the_one_that_is_ported(k):
    model = model_of(k, lambda x: x if x.shape[0] is None else 2 * x)
    assert_agrees(model, convert(model), noise(4, 9, 4))


@both_versions
def test_a_centre_crop_raises_on_an_image_that_keras_would_enlarge(k):
    model = k.Sequential([k.Input((None, None, 3)), k.layers.CenterCrop(8, 10)])
    ported = convert(model)
    assert_agrees(model, ported, noise(2, 8, 13, 3))
    with pytest.raises(ValueError, match=r"x.shape\[3\] >= 10"):
        ported(noise(2, 8, 9, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * np.log(float(x.shape[1] or 1)),
        lambda x: sum(x[:, step] for step in range(x.shape[1] or 1)),
    ],
)
def test_what_has_no_condition_is_refused(function):
    with pytest.raises(ports.PortsError, match="open axis"):
        convert(model_of(VERSIONS["keras3"], function))


def length_by_ops(x):
    return keras.ops.shape(x)[1]


def length_from_a_list(x):
    return x.shape.as_list()[1]


def length_from_a_loop(x):
    length = None
    for axis, size in enumerate(x.shape):
        if axis == 1:
            length = size
    return length


@pytest.mark.parametrize("length_of", [length_by_ops, length_from_a_list, length_from_a_loop])
def test_a_branch_that_only_a_known_size_reaches_is_kept_under_autograph(length_of):
    class Negates(keras.Layer):
        def call(self, x):
            if tf.reduce_mean(x) > 0:
                x = 2 * x
            length = length_of(x)
            return -x if isinstance(length, int) and length > 9000 else x

        def compute_output_shape(self, shape):
            return shape

    model = keras.Sequential([keras.Input((None, 4)), Negates()])
    ported = convert(model)
    assert_agrees(model, ported, noise(2, 7, 4))
    assert_agrees(model, ported, noise(2, 9001, 4))


def test_an_assertion_on_values_is_named():
    def check(x):
        tf.debugging.assert_less(x, 1e30)
        return x

    findings = convert(model_of(VERSIONS["keras3"], check)).report.findings
    assert [finding.cause for finding in findings] == ["assertion"]


@both_versions
def test_a_layer_that_assigns_in_a_branch_is_refused(k):
    class Remembers(k.layers.Layer):
        def build(self, shape):
            self.peak = self.add_weight(name="peak", shape=(), initializer="ones", trainable=False)

        def call(self, x):
            def remember():
                self.peak.assign(tf.reduce_max(x))
                return 0

            y = x / self.peak
            tf.cond(tf.reduce_max(x) > 1e9, remember, lambda: 0)
            return y

    with pytest.raises(ports.PortsError, match="assigns to a variable"):
        convert(k.Sequential([k.Input((4,)), Remembers()]))


@both_versions
def test_a_variable_that_is_only_written_is_no_obstacle(k):
    class Counts(k.layers.Layer):
        def build(self, shape):
            self.calls = self.add_weight(name="n", shape=(), initializer="zeros", trainable=False)

        def call(self, x):
            self.calls.assign(self.calls + 1)
            return 2 * x

    assert convert(k.Sequential([k.Input((4,)), Counts()])).report.ok


@both_versions
def test_batch_statistics_for_each_step_are_named_where_keras_keeps_them_apart(k):
    norm = k.layers.TimeDistributed(k.layers.BatchNormalization())
    model, x = k.Sequential([k.Input((5, 3)), norm]), noise(32, 5, 3) + np.arange(5)[:, None]
    causes = [finding.cause for finding in convert(model).report.findings]
    apart = np.abs(np.mean(model(x, training=True), axis=(0, 2))).max() < 0.01
    assert ("training_branch" in causes) == apart


def test_a_branch_that_only_inference_takes_is_not_lost():
    k = VERSIONS["keras3"]

    class Own(k.layers.Layer):
        def call(self, x, training=False):
            return -x if not training and (x.shape[1] or 0) > 5000 else x

    ported = convert(k.Sequential([k.Input((None, 4)), k.layers.Dense(4), Own()]))
    assert "This port needs" in ported.code
    assert "training_branch" in [finding.cause for finding in ported.report.findings]

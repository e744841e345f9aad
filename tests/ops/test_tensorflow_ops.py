"""TensorFlow's ops inside a custom layer, against Keras's outputs and gradients.

`python -m benchmarks.coverage keras_ops` covers those that `keras.ops` is made of.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks import keras_layers, keras_ops
from benchmarks.coverage import Outcome, Status
from benchmarks.keras_lists import Calling, outcome_for
from benchmarks.keras_ops import positive, square, symmetric, unit, whole
from ports.errors import MismatchError, PortsError
from ports.ops import matrices
from tests.conversion.to_torch.porting import check, convert, noise

CONVERTED = Outcome(Status.CONVERTED)
RUNNING = (tf.math.cumsum, tf.math.cumprod, tf.math.cumulative_logsumexp)


def slopes(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        steep = tf.sqrt(positive(x)) + tf.math.rsqrt(positive(x)) + tf.math.reciprocal(positive(x))
        bent = tf.nn.relu(x) + tf.nn.leaky_relu(x) + tf.nn.elu(x) + tf.nn.softplus(x)
        y = tf.reduce_mean(tf.sigmoid(x) * bent + steep * tf.reduce_sum(x, 1, keepdims=True), 1)
    return tape.gradient(y, x)


def sizes(x):
    shape = tf.shape(x)
    return [
        x[..., :2] / tf.cast(shape[:2], "float32"),
        x * tf.range(tf.cast(shape[1], "float32"))[:, None],
        shape,
        tf.fill(shape, x[0, 0, 0]),
        tf.reshape(x, tf.reverse(tf.pad(shape, [[1, 0]], constant_values=1), [0]))[..., 0],
        tf.sequence_mask(1 + whole(x[:, 0, 0])),
        *tf.split(x, [shape[1] // 2, 0, -1], 1)[::2],
    ]


ROWS = {
    "special": lambda x, y: [
        tf.math.digamma(positive(x)),
        tf.math.ndtri(0.5 + unit(x) / 2),
        tf.math.bessel_i0e(x) + tf.math.bessel_i1e(x) + tf.math.bessel_i1(unit(x)),
        tf.math.igammac(positive(x), positive(y)) + tf.math.igamma(2.0, positive(y)),
        tf.math.zeta(2.5, positive(x)),
    ],
    "zeros": lambda x, y: [
        tf.math.xlogy(tf.nn.relu(x), tf.nn.relu(x) * positive(y)),
        tf.math.xlog1py(x - tf.stop_gradient(x - tf.round(x)), positive(y)),
        tf.math.xdivy(tf.round(x), tf.round(x) * positive(y)),
        tf.math.multiply_no_nan(x, tf.round(y)),
        tf.compat.v1.where(x[:, 0, 0] > 0, x, y),
    ],
    "integers": lambda x, y: [
        tf.bitwise.right_shift(whole(x, 99) - 50, whole(y, 50) - 5),
        tf.truncatediv(whole(x, 9) - 4, 3),
    ],
    "running": lambda x: [
        function(unit(x), 1, exclusive, reverse)[:, 1:-1]
        for function in RUNNING
        for exclusive, reverse in ((True, False), (False, True), (True, True))
    ],
    "matrices": lambda x, y: [
        tf.linalg.inv(square(x), adjoint=True),
        tf.linalg.solve(square(x), y[:, :4], adjoint=True),
        tf.linalg.triangular_solve(square(x), y[:, :4], lower=False, adjoint=True),
        tf.linalg.eigvalsh(square(x)),
        tf.linalg.svd(square(x)[:, :3], compute_uv=False),
        tf.linalg.set_diag(x, y[:, 0, :4], k=-1),
        tf.linalg.diag(x[:, 0], k=2),
        tf.math.reduce_euclidean_norm(positive(x), [1, 2]) + tf.nn.l2_loss(y),
    ],
    "networks": lambda x, image: [
        tf.nn.softmax_cross_entropy_with_logits(positive(x[:, ::-1]), x),
        tf.nn.local_response_normalization(image, 1, 1.5, 0.3, 0.75),
        tf.nn.bias_add(image, np.arange(7, dtype="float32"), "NCHW"),
        tf.compat.v1.nn.fused_batch_norm(image, x[0, 0, :3], x[0, 1, :3])[0],
        tf.quantization.fake_quant_with_min_max_args(x, -0.7, 1.3, 4),
        tf.reverse_sequence(x, whole(x[:, 0, 0], 6), 1),
        x * tf.cast(tf.unique_with_counts(whole(x[:, 0, 0]))[1], "float32")[:, None, None],
    ],
    "colours": lambda image: [
        tf.image.adjust_hue(image, 0.3),
        tf.image.adjust_saturation(tf.abs(image), 1.4),
        tf.image.adjust_contrast(image, 0.6),
    ],
    "slopes": slopes,
    "ctc": lambda x, y: tf.nn.ctc_loss(
        whole(y[:, 0, :2]),
        unit(x),
        1 + whole(y[:, 1, 0], 2),
        3 + whole(y[:, 2, 0], 3),
        False,
        blank_index=-1,
    ),
    "switch": lambda x: tf.switch_case(
        whole(x[0, 0, 0]) - 1, {1: lambda: -x, 0: lambda: x * x}, lambda: x + 1
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_ops(name):
    outcome = outcome_for(lambda: keras_ops.model_of(ROWS[name]), read_only=False)
    assert outcome == CONVERTED, outcome.reason


def test_an_associative_scan_runs_at_any_length():
    def recurrence(x):
        def join(earlier, later):
            return earlier[0] * later[0], earlier[1] * later[0] + later[1]

        return keras.ops.associative_scan(join, (unit(x), x), reverse=True, axis=1)[1]

    check(keras, lambda x: Calling(recurrence)(x), (None, 3))


def test_fake_quantisation_breaks_ties_as_tensorflow_does():
    def quantise(x):
        ranges = (-0.7, 1.3, 4), (0, 6, 8), (-1, 1, 8, True), (0.2, 0.9, 3)
        return [tf.quantization.fake_quant_with_min_max_args(x, *given) for given in ranges]

    grid = np.arange(-300, 900, dtype="float32").reshape(4, 300) / 150
    check(keras, lambda x: Calling(quantise)(x), (300,), arrays=[grid])


def test_open_sizes_serve_as_tensors():
    check(keras, lambda x: Calling(sizes)(x), (None, 3))


@pytest.mark.parametrize("name", ["svd", "gammainc", "vdot", "in_top_k", "image.hsv_to_rgb"])
def test_keras_functions(name):
    assert keras_ops.run(name, read_only=False) == [CONVERTED]


def test_grouped_query_attention_is_a_layer():
    def attend(x):
        x = keras.layers.Masking()(x)
        return keras.layers.GroupQueryAttention(3, 4, 2, 0.25)(x, x, use_causal_mask=True)

    padded = noise(4, 6, 5) * (np.arange(6) < 4)[:, None].astype("float32")
    assert (
        "GroupedQueryAttention(5, 4, 2, 3, "
        in check(keras, attend, (None, 5), arrays=[padded]).code
    )


def test_only_the_adapters_of_a_lora_layer_train():
    def adapted(x):
        return keras.layers.Dense(3, lora_rank=2)(keras.layers.Conv2D(4, 2, lora_rank=2)(x))

    assert not check(keras, adapted, (5, 6, 3)).report.findings


def test_every_name_in_the_lists_has_a_sample():
    assert all(map(keras_ops.sample_of, keras_ops.names()))
    sampled = {name for alike in keras_layers.SAMPLES for name in alike.split()}
    assert sampled >= {*keras_layers.names()}


def test_a_band_of_diagonals_is_refused():
    with pytest.raises(PortsError, match="several diagonals"):
        convert(keras_ops.model_of(lambda x: tf.linalg.diag_part(x, k=(0, 1))))


def test_a_wrong_function_fails_its_verification(monkeypatch):
    monkeypatch.setitem(matrices.FUNCTIONS, "tf.Cholesky", "torch.tril")
    with pytest.raises(MismatchError):
        convert(keras_ops.model_of(lambda x: tf.linalg.cholesky(symmetric(x))))

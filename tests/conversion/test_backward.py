"""A port trains as its source does, or a finding names the layer where it does not."""

import dataclasses
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.ops import StochasticDepth

from ports.conversion import trials
from ports.ops.elementwise import Elementwise, Guarded
from ports.ops.noise import Noise
from ports.ops.norm import BatchNorm
from tests.conversion.to_keras.porting import Net
from tests.conversion.to_torch.porting import VERSIONS, convert, noise, randomize

both_versions = pytest.mark.parametrize("k", VERSIONS.values(), ids=VERSIONS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def differences(ported):
    """Each finding on gradients or on training mode, as its cause and the source's layer."""
    return {
        (f.cause, f.keras if ported.report.source == "Keras" else f.torch)
        for f in ported.report.findings
        if f.cause in ("custom_gradient", "training_branch")
    }


def assert_trains_alike(ported):
    assert not differences(ported), ported.report.findings
    assert not [line for line in ported.report.not_compared if "train" in line or "grad" in line]


def function(forward, backward):
    """A module that applies an `autograd.Function`; `backward` takes the input and the gradient.

    That goes through NumPy, where no port can follow it.
    """

    class Own(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(context, gradient):
            return backward(*context.saved_tensors, torch.tensor(gradient.numpy()))

    return Net(lambda m, x: Own.apply(x))


def reversal():
    return function(lambda x: x.view_as(x), lambda x, gradient: -gradient)


def true_square():
    return function(lambda x: x * x, lambda x, gradient: 2 * x * gradient)


def clipping_hook():
    def forward(m, x):
        y = x.tanh()
        if y.requires_grad:
            y.register_hook(lambda gradient: torch.tensor(gradient.numpy().clip(-50, 50)))
        return y

    return Net(forward)


def with_backward_hook():
    module = nn.Tanh()
    module.register_full_backward_hook(lambda m, given, _: (0.99 * given[0],))
    return module


def hooked_linear(register):
    module = nn.Linear(6, 6)
    register(module.bias)
    return module


def halve(parameter):
    parameter.grad.mul_(0.5)


def rounded_in_place(m, x):
    y = 4 * x
    with torch.no_grad():
        y.round_()
    return y


OWN_GRADIENTS = {
    "reversal": reversal,
    "straight_through": lambda: function(torch.sign, lambda x, gradient: gradient),
    "only_far_out": lambda: function(lambda x: x.clamp(-30, 30), lambda x, gradient: gradient),
    "tensor_hook": clipping_hook,
    "module_hook": with_backward_hook,
    "weight_hook": lambda: hooked_linear(lambda p: p.register_hook(lambda g: g.clamp(-9, 9))),
    "late_hook": lambda: hooked_linear(lambda p: p.register_post_accumulate_grad_hook(halve)),
    "in_place": lambda: Net(rounded_in_place),
}


@pytest.mark.parametrize("make", OWN_GRADIENTS.values(), ids=OWN_GRADIENTS)
def test_a_gradient_of_a_modules_own_is_named_at_that_module(make):
    model = nn.Sequential(nn.Linear(4, 6), true_square(), make(), nn.Linear(6, 3))
    assert differences(convert(model, input_shape="4")) == {("custom_gradient", "2")}


def test_a_reversal_at_the_input_is_named():
    model = nn.Sequential(reversal(), nn.Linear(4, 3))
    assert differences(convert(model, input_shape="4")) == {("custom_gradient", "0")}


def test_a_backbone_under_no_grad_stays_so_and_gets_a_training_file():
    def forward(m, x):
        with torch.no_grad():
            features = m.backbone(x)
        return m.head(features)

    backbone = Net(lambda m, x: m.b(m.a(x).tanh()), a=nn.Linear(4, 5), b=nn.Linear(5, 5))
    model = Net(forward, backbone=backbone, head=nn.Linear(5, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ported = convert(model, input_shape="4", optimizer=optimizer, loss=nn.MSELoss())
    assert not differences(ported)
    assert (ported.folder / "training.py").exists()


def test_a_large_gradient_does_not_hide_a_fault_in_a_small_one():
    parts = {"a": nn.Linear(4, 3), "b": nn.Linear(4, 3), "flip": reversal()}
    model = Net(lambda m, x: m.a(x) + 1e-5 * m.flip(m.b(x)), **parts)
    assert differences(convert(model, input_shape="4")) == {("custom_gradient", "flip")}


def test_a_saturated_activation_is_no_difference():
    model = nn.Sequential(nn.Linear(1, 1), nn.Tanh(), nn.Linear(1, 2))
    model[0].weight.data.fill_(0.7)
    assert not differences(convert(model, example=10.5 + noise(8, 1) / 9))


def tied():
    words, head = nn.Embedding(9, 4, padding_idx=0), nn.Linear(4, 9)
    head.weight = words.weight
    return nn.Sequential(words, nn.Tanh(), head)


def frozen():
    return nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, 2))


def checkpointed():
    block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Tanh())
    return Net(lambda m, x: checkpoint(m.block, x, use_reentrant=False), block=block)


def pooled():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout2d(0.2)
    return nn.Sequential(*layers, StochasticDepth(0.3, "row"), nn.Flatten(), nn.Linear(16, 2))


def translator():
    net = nn.Transformer(8, 2, 1, 1, 8, dropout=0.2, batch_first=True)
    return Net(lambda m, x: m.net(x, x.flip(1)), net=net)


RIGHT_MODULES = {
    "tied": (tied, "5:int64"),
    "frozen": (frozen, "4"),
    "checkpointed": (checkpointed, "4"),
    "pooled": (pooled, "2,6,6"),
    "batch_norm": (lambda: nn.Sequential(nn.Linear(4, 1), nn.BatchNorm1d(1)), "4"),
    "translator": (translator, "3,8"),
    "lstm": (lambda: nn.LSTM(3, 4, 2, True, True, 0.4, True), "3,3"),
}


@pytest.mark.parametrize(("make", "shape"), RIGHT_MODULES.values(), ids=RIGHT_MODULES)
def test_a_right_port_of_a_module_has_no_finding(make, shape):
    assert_trains_alike(convert(make(), input_shape=shape))


@both_versions
def test_a_right_port_of_a_keras_model_has_no_finding(k):
    ids, layers = k.Input((4,), dtype="int32"), k.layers
    x = layers.SpatialDropout1D(0.1)(layers.Embedding(9, 4, mask_zero=True)(ids))
    x = layers.GaussianNoise(0.1)(layers.MultiHeadAttention(2, 2, dropout=0.2)(x, x))
    x = layers.GRU(4, dropout=0.2, recurrent_dropout=0.3)(x)
    x = layers.BatchNormalization()(layers.Dense(3, trainable=False)(x))
    model = randomize(k.Model(ids, layers.Dense(2, "softmax")(layers.Dropout(0.5)(x))))
    kept = [*model.weights, *model.layers[-2].variables]  # with the dropout's seed
    before = [variable.numpy() for variable in kept]
    assert_trains_alike(convert(model))
    np.testing.assert_equal([variable.numpy() for variable in kept], before)


@both_versions
@pytest.mark.parametrize("masked", [False, True])
def test_attention_trains_alike_at_padded_steps_and_in_its_weights(k, masked):
    ids = k.Input((5,), dtype="int32")
    x = k.layers.Embedding(9, 4, mask_zero=masked)(ids)
    outputs = k.layers.MultiHeadAttention(2, 2, dropout=0.2)(x, x, return_attention_scores=True)
    plain = k.layers.Attention(dropout=0.2)([x, x], use_causal_mask=True)
    assert_trains_alike(convert(randomize(k.Model(ids, [*outputs, plain]))))


def test_the_mask_that_attention_takes_off_its_input_is_no_difference():
    ids = keras.Input((5,), dtype="int32")
    x = keras.layers.Embedding(9, 4, mask_zero=True)(ids)
    joined = keras.layers.Concatenate()([keras.layers.MultiHeadAttention(2, 2)(x, x), x])
    assert_trains_alike(convert(keras.Model(ids, keras.layers.GlobalAveragePooling1D()(joined))))


def test_a_dropout_that_is_written_with_another_rate_is_named():
    def slip(self, site, write=Noise.to_keras):
        write(dataclasses.replace(self, amount=0.11 if self.amount == 0.1 else self.amount), site)

    model = nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 2))
    with mock.patch.object(Noise, "to_keras", slip):
        assert differences(convert(model, input_shape="4")) == {("training_branch", "2")}


def test_statistics_that_are_written_to_update_otherwise_are_named():
    def slip(self, site, write=BatchNorm.to_keras):
        write(dataclasses.replace(self, momentum=0.91), site)

    model = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3))
    with mock.patch.object(BatchNorm, "to_keras", slip):
        assert differences(convert(model, input_shape="2,9")) == {("training_branch", "1")}


def test_a_gradient_that_is_not_finite_for_a_row_of_zeros_is_named():
    model = Net(lambda m, x: m.fc(x).norm(dim=1), fc=nn.Linear(4, 3, bias=False))
    with mock.patch.object(Guarded, "to_keras", Elementwise.to_keras):
        assert differences(convert(model, input_shape="4")) == {("custom_gradient", "fc")}


def test_statistics_for_each_step_are_named():
    steps = keras.layers.TimeDistributed(keras.layers.BatchNormalization(), name="steps")
    model = keras.Sequential([keras.Input((5, 3)), keras.layers.Dense(3), steps])
    assert differences(convert(model)) == {("training_branch", "steps")}


def test_a_source_that_cannot_run_in_training_is_not_called_checked():
    def forward(m, x):
        assert not m.training, "it needs targets"
        return m.fc(x)

    report = convert(Net(forward, fc=nn.Linear(4, 2)), input_shape="4").report
    assert any("training mode" in line and "needs targets" in line for line in report.not_compared)


NORMS = {
    "norm": lambda x: x.norm(dim=1, keepdim=True) + x,
    "normalize": F.normalize,
    "cosine": lambda x: F.cosine_similarity(x, x + 1)[:, None] + x,
    "distance": lambda x: F.pairwise_distance(x, 2 * x, eps=0)[:, None] + x,
    "std": lambda x: x.std(1, keepdim=True) + x,
}


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_a_norm_at_zero_has_pytorchs_gradient(norm):
    ported = convert(Net(lambda m, x: norm(x)), input_shape="4")
    x, weights = np.float32([[0], [1]]) * noise(2, 4), noise(2, 4, seed=1)
    leaf, given = torch.tensor(x, requires_grad=True), tf.constant(x)
    norm(leaf).backward(torch.tensor(weights))
    with tf.GradientTape() as tape:
        tape.watch(given)
        y = ported.model(given) * weights
    np.testing.assert_allclose(tape.gradient(y, given), leaf.grad, rtol=1e-4, atol=1e-6)
    assert_trains_alike(ported)


@both_versions
def test_a_root_at_zero_has_tensorflows_gradient(k):
    def scaled(x):
        squares = tf.reduce_sum(x * x, 1, keepdims=True)
        unit = x / tf.maximum(tf.sqrt(squares), 0.1) + x * tf.minimum(tf.math.rsqrt(squares), 9.0)
        return unit + tf.where(x > 0, tf.math.reciprocal(x), 0.0)

    ported = convert(k.Sequential([k.Input((4,)), k.layers.Lambda(scaled)]))
    x = np.float32([[0], [1]]) * noise(2, 4)
    leaf, given = torch.tensor(x, requires_grad=True), tf.constant(x)
    ported.model(leaf).sum().backward()
    with tf.GradientTape() as tape:
        tape.watch(given)
        y = scaled(given)
    np.testing.assert_allclose(leaf.grad, tape.gradient(y, given), rtol=1e-4, equal_nan=False)


def attending(m, x, blocked):
    return m.attention(x, x, x, key_padding_mask=blocked[:, 0] < -9, need_weights=False)[0]


@pytest.mark.parametrize(
    "forward",
    [lambda m, x, bias: F.scaled_dot_product_attention(x, x, x, bias), attending],
    ids=["float_mask", "padding_mask"],
)
def test_a_query_that_may_attend_to_nothing_gets_zeros(forward):
    model = Net(forward, attention=nn.MultiheadAttention(4, 2, batch_first=True))
    ported = convert(model, input_shape=["3,4", "3,3"])
    x, bias = noise(2, 3, 4), noise(2, 3, 3)
    bias[0, 0] = bias[1, :, 1] = -np.inf
    leaf, given = torch.tensor(x, requires_grad=True), tf.constant(x)
    expected = model(leaf, torch.tensor(bias))
    expected.sum().backward()
    with tf.GradientTape() as tape:
        tape.watch(given)
        y = ported.model([given, tf.constant(bias)])
    np.testing.assert_allclose(y, expected.detach(), atol=1e-5, equal_nan=False)
    np.testing.assert_allclose(tape.gradient(y, given), leaf.grad, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize(("normalises_vectors", "rows"), [(False, 2), (True, 3)])
def test_a_costly_model_is_trained_on_the_fewest_rows_that_show_a_fault(
    normalises_vectors, rows, monkeypatch
):
    monkeypatch.setattr(trials, "LARGE_MODEL", 0)
    monkeypatch.setattr(trials, "BATCH_COST", 0)
    last = nn.BatchNorm1d(4) if normalises_vectors else nn.Identity()
    parts = [nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), reversal(), nn.Flatten(), nn.Linear(9, 4), last]
    with mock.patch.object(trials, "ordinary", wraps=trials.ordinary) as ordinary:
        ported = convert(nn.Sequential(*parts), input_shape=(2, 5))
    (batch,) = ordinary.call_args.args[0]
    assert len(batch.arrays[0]) == rows
    assert differences(ported) == {("custom_gradient", "2")}

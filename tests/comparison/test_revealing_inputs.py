"""Differences that a few ordinary rows hide, and right ports that must stay equal."""

import runpy

import keras
import numpy as np
import pytest
import tf_keras
import torch
from keras import layers, ops
from torch import nn

import ports
from ports.report.comparison import verdict
from tests.conversion.to_keras.porting import Net
from tests.conversion.to_torch.porting import noise, randomize


def dense(k=keras, shape=(4,), *after):
    return randomize(k.Sequential([k.Input(shape), k.layers.Dense(3), *after]))


def filled(function, model, **parts):
    """A port whose `fc` has the Keras model's first kernel and bias, copied by hand."""
    kernel, bias = model.get_weights()[:2]
    port = Net(function, fc=nn.Linear(*kernel.shape), **parts).eval()
    port.fc.weight.data, port.fc.bias.data = torch.tensor(kernel.T.copy()), torch.tensor(bias)
    return port


@pytest.mark.parametrize("k", [keras, tf_keras])
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda n, x: n.fc(x).clamp(-40, 40), "times the usual size"),
        (lambda n, x: n.fc(x.clamp(max=65504)), "1e+06 times the usual size"),
        (lambda n, x: n.fc(torch.where(x == -9999, 0, x)), "that hold -9999"),
        (lambda n, x: n.fc(torch.where(x.abs() < 1e-5, 1, x)), "the usual size"),
        (lambda n, x: n.fc(x) * (1 + (len(x) > 300)), "in a batch of"),
        (lambda n, x: n.fc(x if x.abs().max() < 500 else x / 2), "the usual size"),
    ],
)
def test_what_only_the_port_does_past_a_threshold(k, function, words):
    model = dense(k)
    report = ports.compare(model, filled(function, model))
    assert not report.ok
    assert words in report.findings[0].message.replace("padded with", "that hold")


@pytest.mark.parametrize(
    "cut",
    [lambda x: x[:, :3000], lambda x: x[:, -200:], lambda x: x if x.size(1) <= 2048 else x[:, ::2]],
)
def test_a_port_that_shortens_long_inputs(cut):
    model = dense(keras, (None, 4), layers.GlobalAveragePooling1D())
    assert ports.compare(model, filled(lambda n, x: n.fc(x).mean(1), model)).ok
    assert not ports.compare(model, filled(lambda n, x: n.fc(cut(x)).mean(1), model)).ok


def test_a_port_that_raises_on_long_inputs_says_so():
    def forward(net, x):
        return (net.fc(x) + net.places[: x.size(1)]).mean(1)

    model = dense(keras, (None, 4), layers.GlobalAveragePooling1D())
    report = ports.compare(model, filled(forward, model, places=torch.zeros(512, 3)))
    assert report.ok and "of length 641, which only one of the two takes" in report.not_compared[0]


def test_a_class_is_right_or_wrong():
    model = keras.Sequential(
        [keras.Input((4,)), layers.Lambda(lambda x: ops.argmax(x, 1) + 90_000)]
    )
    assert ports.compare(model, Net(lambda n, x: x.argmax(1) + 90_000)).ok
    assert not ports.compare(model, Net(lambda n, x: x.argmax(1) + 90_001)).ok


@pytest.mark.parametrize("size", [1e-3, 1e-9])
def test_a_tiny_channel_is_judged_on_its_own_scale(size):
    model = dense(keras, (4,), layers.Rescaling([1, 1, size]))
    scales = torch.tensor([1, 1, size])
    assert ports.compare(model, filled(lambda n, x: n.fc(x) * scales, model)).ok
    wrong = scales * torch.tensor([1, 1, 1.01])
    assert not ports.compare(model, filled(lambda n, x: n.fc(x) * wrong, model)).ok


@pytest.mark.parametrize("option", ["data", "example"])
def test_the_last_of_many_rows_decides(option):
    model, x = dense(), noise(700, 4)
    x[699] = 1, 2, 3, 4
    port = filled(lambda n, x: n.fc(x) + (x.diff() - 1).abs().sum(1, True).mul(-1e3).exp(), model)
    assert ports.compare(model, port).ok
    report = ports.compare(model, port, **{option: (x, np.zeros(700)) if option == "data" else x})
    assert not report.ok and "in row 699" in report.findings[0].message


def test_an_example_shows_where_padding_may_stand():
    def forward(net, ids):
        return net.words(ids)[torch.arange(len(ids)), (ids != 0).sum(1) - 1]

    class LastStep(layers.Layer):
        def call(self, x, ids):
            last = ops.argmax(ops.cast(ids != 0, "int32") * ops.arange(1, 7), 1)
            return ops.einsum("btf,bt->bf", x, ops.one_hot(last, 6))

    ids = keras.Input((6,), dtype="int32")
    model = randomize(keras.Model(ids, LastStep()(layers.Embedding(9, 3)(ids), ids)))
    port = Net(forward, words=nn.Embedding.from_pretrained(torch.tensor(model.get_weights()[0])))
    assert ports.compare(model, port, example=np.array([[3, 8, 1, 0, 0, 0], [2, 2, 5, 7, 4, 0]])).ok
    assert not ports.compare(model, port).ok


def test_what_a_model_draws_at_random_is_not_taken_for_its_rounding():
    noisy = Net(lambda n, x: x + 1e-3 * torch.randn_like(x))
    assert not ports.compare(noisy, nn.Identity(), input_shape="4").ok


def test_nothing_is_equal_to_a_model_that_rounding_scrambles():
    def scrambled(x, turns):
        for _ in range(turns):
            x = (1000 * x).sin()
        return x

    a, b = Net(lambda n, x: scrambled(x, 5)), Net(lambda n, x: scrambled(x, 6))
    with pytest.raises(ports.PortsError, match="nothing can be checked"):
        ports.compare(a, b, input_shape="4")


def two_heads(names):
    x = keras.Input((4,))
    y = layers.Dense(3)(x)
    return randomize(keras.Model(x, names(y, ops.exp(y / 100))))


@pytest.mark.parametrize(
    ("names", "swapped"),
    [
        (lambda a, b: {"p": a, "q": b}, lambda a, b: {"q": b, "p": a}),
        (lambda a, b: {"p": {"r": a}, "q": [b]}, lambda a, b: {"q": [b], "p": {"r": a}}),
    ],
)
def test_outputs_pair_by_name(names, swapped):
    model = two_heads(names)
    right = filled(lambda n, x: swapped(n.fc(x), (n.fc(x) / 100).exp()), model)
    wrong = filled(lambda n, x: swapped((n.fc(x) / 100).exp(), n.fc(x)), model)
    assert (ports.compare(model, right).ok, ports.compare(model, wrong).ok) == (True, False)
    assert ports.compare(model, two_heads(swapped)).ok
    assert not ports.compare(model, two_heads(lambda a, b: swapped(b, a))).ok


def test_inputs_pair_by_name():
    class Port(nn.Module):
        def __init__(self, sign):
            super().__init__()
            self.sign = sign

        def forward(self, b, a):
            return self.sign * (a - b)

    a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b")
    model = keras.Model({"a": a, "b": b}, a - b)
    assert (ports.compare(model, Port(1)).ok, ports.compare(model, Port(-1)).ok) == (True, False)


def test_a_half_precision_model_is_told_what_was_compared(tmp_path):
    model = dense()
    port = filled(lambda n, x: n.fc(x), model).bfloat16()
    x = noise(50, 4)
    real = np.abs(port(torch.tensor(x).bfloat16()).float().detach().numpy() - model(x)).max()
    exported = ports.export_onnx(port, tmp_path / "m.onnx", input_shape="4")
    for report in (ports.compare(model, port, carry=True), exported):
        (line,) = report.not_compared
        assert "bfloat16" in line and real / 30 < float(line.split()[-1]) < real * 30


def test_the_verdict_covers_the_weights_unless_asked(tmp_path):
    model, port = dense(keras, (4,), layers.ReLU()), nn.Sequential(nn.Linear(4, 3), nn.ReLU())
    assert "the code is equal, the weights are not" in verdict(ports.compare(model, port))
    assert verdict(ports.compare(model, port, carry=True)).startswith("The code is equal")
    report = ports.compare(model, nn.Sequential(nn.Linear(4, 3), nn.Tanh()))
    assert [finding.cause for finding in report.findings] == ["weights", "different_activation"]
    assert not report.only_weights_differ

    code = "from torch import nn\nnet = nn.Sequential(nn.Linear(4, 3), nn.ReLU()).eval()\n"
    (tmp_path / "net.py").write_text(code)
    name = f"{tmp_path}/net.py:net"
    assert (ports.compare(model, name).ok, ports.compare(model, name, carry=False).ok) == (
        True,
        False,
    )
    ports.assert_parity(model, name, carry=True)
    with pytest.raises(AssertionError, match="carry=True"):
        ports.assert_parity(model, name)


@pytest.mark.parametrize("epsilon", [1e-3, 1e-1])
def test_a_batch_norm_that_is_folded_into_a_convolution(epsilon):
    steps = [layers.Conv2D(3, 3, use_bias=False), layers.BatchNormalization(), layers.ReLU()]
    model = randomize(keras.Sequential([keras.Input((6, 5, 2)), *steps, layers.Conv2D(2, 1)]))
    kernel, scale, shift, mean, variance, *last = map(torch.tensor, model.get_weights())
    factor, right = scale / (variance + epsilon).sqrt(), epsilon == 1e-3

    port = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Conv2d(3, 2, 1))
    weights = [(kernel * factor).permute(3, 2, 0, 1), shift - mean * factor]
    weights += [last[0].permute(3, 2, 0, 1), last[1]]
    port.load_state_dict(dict(zip(port.state_dict(), weights, strict=True)))
    assert ports.compare(model, port).ok == right
    assert not ports.compare(model, port, training=True).ok


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda n, x: n.fc(x), None),
        (lambda n, x: n.fc(x + 0.1 * n.training), "training_branch"),
        (lambda n, x: n.fc(x) * (not n.training or torch.rand([]) > 1e-3), "training_branch"),
        (lambda n, x: 0.5 * (y := n.fc(x)) + 0.5 * y.detach(), "custom_gradient"),
    ],
)
def test_what_differs_only_in_training_mode(function, cause):
    port = filled(function, model := dense())
    report = ports.compare(model, port, training=True)
    assert [finding.cause for finding in report.findings] == ([cause] if cause else [])
    assert report.ok == (cause is None)
    assert ports.compare(model, port).ok


def test_state_between_calls_is_not_equal_to_none(tmp_path):
    def forward(net, x):
        y, net.last = net.fc(x) + net.last, x.detach().mean()
        return y

    port = filled(forward, model := dense(), last=0.0)
    for check in (
        ports.compare,
        lambda _, port: ports.export_onnx(port, tmp_path / "m.onnx", input_shape="4"),
    ):
        with pytest.raises(ports.PortsError, match="depend on earlier calls"):
            check(model, port)


def test_a_port_that_was_left_in_training_mode_is_still_judged_on_its_outputs():
    model = dense(keras, (4,), layers.Dropout(0.5))
    model.compile("sgd", "mse")
    port = filled(lambda n, x: n.drop(n.fc(x.clamp(max=500))), model, drop=nn.Dropout()).train()
    optimizer = torch.optim.SGD(port.parameters(), 0.01)
    assert not ports.compare_training(model, port, optimizer=optimizer, loss=nn.MSELoss()).ok


def on_features(function):
    x = keras.Input((4,))
    return randomize(keras.Model(x, layers.Dense(3)(function(x))))


EDGES = torch.tensor([18.0, 35.0, 65.0])


@pytest.mark.parametrize(
    ("source", "right", "wrong"),
    [
        (
            lambda x: ops.where(ops.isnan(x), -1.0, x),
            lambda x: x.nan_to_num(-1),
            lambda x: x.nan_to_num(),
        ),
        (
            lambda x: ops.where(ops.isfinite(x), x, 0.0),
            lambda x: x.nan_to_num(0, 0, 0),
            lambda x: x.nan_to_num(),
        ),
        (ops.nan_to_num, torch.nan_to_num, lambda x: x),
        (
            lambda x: ops.cast(layers.Discretization(EDGES.tolist())(x), "float32"),
            lambda x: torch.bucketize(x, EDGES, right=True).float(),
            lambda x: torch.bucketize(x, EDGES).float(),
        ),
    ],
)
def test_missing_values_and_the_edges_of_buckets(source, right, wrong):
    model = on_features(source)
    assert ports.compare(model, filled(lambda n, x: n.fc(right(x)), model)).ok
    assert not ports.compare(model, filled(lambda n, x: n.fc(wrong(x)), model)).ok


def test_ids_that_are_hashed():
    ids = keras.Input((3,), dtype="int64")
    model = keras.Model(ids, layers.Embedding(97, 2)(ops.mod(ids, 97)))

    def compared(hashed):
        table = nn.Embedding.from_pretrained(torch.tensor(model.get_weights()[0]), freeze=False)
        return ports.compare(model, Net(lambda n, x: n.table(hashed(x)), table=table).eval())

    assert compared(lambda x: x % 97).ok
    assert not compared(lambda x: x.clamp(max=96)).ok
    assert not compared(lambda x: x.abs() % 97).ok
    assert not compared(lambda x: (x.float() % 97).long()).ok


def test_a_length_that_is_taken_from_the_other_input():
    inputs = [keras.Input((None, 4)), keras.Input((None, 4))]
    pooled = layers.GlobalAveragePooling1D()(layers.Concatenate(1)(inputs))
    model = randomize(keras.Model(inputs, layers.Dense(3)(pooled)))
    right = filled(lambda n, a, b: n.fc(torch.cat([a, b], 1).mean(1)), model)
    wrong = filled(lambda n, a, b: n.fc((a.mean(1) + b.mean(1)) / 2), model)
    assert ports.compare(model, right).ok
    assert not ports.compare(model, wrong).ok


@pytest.mark.parametrize("antialias", [False, True])
def test_a_resize_is_tried_on_a_larger_image(antialias):
    def forward(net, x):
        resized = nn.functional.interpolate(x, (64, 64), mode="bilinear", antialias=antialias)
        return net.fc(resized.permute(0, 2, 3, 1))

    model = keras.Sequential([keras.Input((None, None, 3)), layers.Resizing(64, 64)])
    model.add(layers.Dense(2))
    assert ports.compare(model, filled(forward, model)).ok != antialias


def test_a_dropout_on_the_other_side_of_a_pooling():
    model = dense(keras, (5, 4), layers.Dropout(0.3), layers.GlobalAveragePooling1D())
    right = filled(lambda n, x: n.drop(n.fc(x)).mean(1), model, drop=nn.Dropout(0.3))
    wrong = filled(lambda n, x: n.drop(n.fc(x).mean(1)), model, drop=nn.Dropout(0.3))
    assert ports.compare(model, right, training=True).ok
    assert ports.compare(model, wrong, training=True).findings[0].cause == "dropout"


def test_a_step_after_the_softmax_that_changes_nothing():
    model = dense(keras, (4,), layers.Softmax())
    assert not ports.compare(
        model, filled(lambda n, x: n.fc(x).softmax(1).clamp(0, 1), model)
    ).findings


def test_data_without_labels_decides_the_verdict(tmp_path):
    x = noise(9, 4)
    np.savez(tmp_path / "data.npz", x=x)
    odd = torch.tensor(x[7])
    port = filled(
        lambda n, x: n.fc(x) + torch.exp(-1e6 * (x - odd).square().sum(1, True)), model := dense()
    )
    report = ports.compare(model, port, data=tmp_path / "data.npz")
    assert report.accuracy is None
    assert "in row 7" in report.findings[0].message


class Merging(nn.Linear):
    """As LoRA's layers do, it adds its update to its weight for inference."""

    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("update", torch.randn(3, 4))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -self.update if mode else self.update
        return super().train(mode)


def test_a_layer_that_changes_its_weights_with_its_mode(tmp_path):
    source, x = nn.Sequential(Merging()).eval(), noise(5, 4)
    ports.convert(source, to="keras", input_shape="4", out=tmp_path)
    port = runpy.run_path(tmp_path / "model.py")["load"]()
    np.testing.assert_allclose(port(x), source(torch.tensor(x)).detach(), atol=1e-5)

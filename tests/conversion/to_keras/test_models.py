"""Whole modules as people write them: their code, their training, and what is refused."""

import math

import keras
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

import ports
from parity.pairs import assert_close, twins
from ports import tolerances
from tests.conversion.to_keras.porting import Net, check, keras_inputs
from tests.conversion.to_torch.porting import convert, noise


def test_each_reference_model_becomes_its_twin(model):
    keras_side, torch_side = twins(model)
    height, width, channels = keras_side.setup.preprocessing.shape
    port = convert(torch_side.model, input_shape=(channels, height, width)).model
    x = noise(5, height, width, channels)
    assert_close(port(x), keras_side.model(x), tolerances.PAIR_OUTPUTS)
    for layer in (layer for layer in port.layers if layer.weights):
        assert_close(layer.kernel, keras_side.model.get_layer(layer.name).kernel, 0)


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn, self.act = nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
        self.extra = (outputs - inputs) // 2

    def forward(self, x):
        out = self.bn(self.conv(x))
        out += F.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.extra, self.extra)) if self.extra else x
        return self.act(out)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3, padding=1)
        self.blocks = nn.ModuleList([Block(4, 4), Block(4, 4), Block(4, 4), Block(4, 8, 2)])
        self.head = nn.Linear(8 * 4 * 4, 5)

    def forward(self, images):
        assert images.size(0) > 0
        x = self.stem(images.unsqueeze(1) if images.dim() == 3 else images)
        for block in self.blocks:
            x = block(x)
        return {"scores": self.head(x.view(x.size(0), -1)), "features": x}


def test_a_residual_net_is_stock_keras_with_the_source_names():
    ported = check(Residual(), (3, 8, 8))
    ported.assert_lints()
    assert "transpose" not in ported.code and "Lambda" not in ported.code
    assert 'x = block(x, name=f"blocks_{i}")' in ported.code
    assert ported.model.get_layer("blocks_3_bn").momentum == 0.9
    assert ported.model.output["features"].shape == (None, 4, 4, 8)
    assert "class " not in ported.code  # so the file opens without model.py


def test_keep_layout():
    ported = check(Residual(), (3, 8, 8), keep_layout=True)
    assert (ported.model.input_shape, ported.model.output["features"].shape[1]) == (
        (None, 3, 8, 8),
        8,
    )


def test_the_callers_model_is_left_alone():
    model = Residual().half()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    convert(nn.DataParallel(model), example=torch.ones(1, 3, 8, 8))
    assert model.training and not model.stem._forward_hooks
    assert all(tensor.equal(before[name]) for name, tensor in model.state_dict().items())


def test_reused_modules_tied_weights_parameters_and_buffers():
    def run(net, ids):
        x = torch.cat([net.start.expand(ids.size(0), -1, -1), net.embed(ids)], 1)
        x = x + net.places[: x.size(1)]
        return net.decode(net.block(net.block(x)))

    parts = {"embed": nn.Embedding(9, 4), "decode": nn.Linear(4, 9), "places": torch.randn(64, 4)}
    parts["decode"].weight = parts["embed"].weight
    block = Net(lambda net, x: x + net.f(x).tanh(), f=nn.Linear(4, 4))
    model = Net(run, start=nn.Parameter(torch.ones(1, 1, 4)), block=block, **parts)
    ported = check(model, (None,), arrays=[np.array([[1, 8, 3], [0, 2, 2]])])
    ported.assert_lints()
    ids = np.ones((2, 4), int)
    ported.model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True))
    losses = ported.model.fit(ids, np.ones((2, 5)), epochs=3, verbose=0).history["loss"]
    assert losses[2] < losses[0]


class DropPath(nn.Module):
    def forward(self, x):
        if not self.training:
            return x
        return x / 0.75 * (0.75 + torch.rand(len(x), 1, 1, 1)).floor()


@pytest.mark.parametrize(
    ("module", "rate", "shared"),
    [
        (nn.Dropout(0.3), 0.3, ()),
        (nn.Dropout2d(0.4), 0.4, (1, 2)),
        (Net(lambda net, x: F.dropout(x, 0.2, net.training)), 0.2, ()),
        (torchvision.ops.StochasticDepth(0.2, "row"), 0.2, (1, 2, 3)),
        (DropPath(), 0.25, (1, 2, 3)),
    ],
)
def test_dropout(module, rate, shared):
    ported = check(Net(lambda net, x: x + net.drop(x), drop=module), (3, 2, 4))
    y = np.asarray(ported.model(np.ones((2000, 2, 4, 3)), training=True)) - 1
    assert_close(y.max(), 1 / (1 - rate), tolerances.OUTPUTS)
    assert abs((y == 0).mean() - rate) < 0.03
    assert tuple(axis for axis in range(4) if not np.ptp(y, axis).any()) == shared
    assert ported.report.findings == []


class FrozenStatistics(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


def test_a_training_step_moves_what_pytorch_moves():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, momentum=0.3), nn.Conv2d(4, 4, 1))
    model.extend([FrozenStatistics(4), nn.Conv2d(4, 2, 1), FrozenStatistics(2)])
    for frozen in (model[0], model[2].bias, model[5]):
        frozen.requires_grad_(False)
    ported, x = check(model, (3, 9, 9)), noise(40, 3, 9, 9)
    ported.model.compile(keras.optimizers.SGD(0.1), "mse")
    ported.model.train_on_batch(keras_inputs(ported, [x]), np.ones((40, 7, 7, 2)))
    F.mse_loss(model.train()(torch.tensor(x)), torch.ones(40, 2, 7, 7)).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    ported.model.get_layer("layer_1").moving_variance.assign(model[1].running_var.numpy())
    expected = model.eval()(torch.tensor(x)).detach().permute(0, 2, 3, 1)
    assert_close(ported.model(keras_inputs(ported, [x])), expected, tolerances.OUTPUTS)


def test_what_differs_in_training_is_reported():
    def run(net, x):
        y = net.norm(net.rnn(x)[0])
        return (y, net.aux(y)) if net.training else y

    parts = {"aux": nn.Linear(3, 2), "norm": nn.BatchNorm1d(5).requires_grad_(False)}
    report = check(Net(run, rnn=nn.LSTM(4, 3, batch_first=True), **parts), (5, 4)).report
    assert {(finding.torch, finding.cause) for finding in report.findings} == {
        ("rnn", "merged_biases"),
        ("norm", "frozen_statistics"),
        ("aux", "training_branch"),
        ("aux", "unused_weights"),
    }


def test_odd_names_stay_text():
    names = ["class", "a/b", 'say "$1"', "line\nbreak", "{name}", "x", "inputs"]
    layers = nn.ModuleDict({name: nn.Linear(3, 3) for name in names})
    run = lambda net, x: {name: layer(layer(x)) for name, layer in net.layers.items()}  # noqa: E731
    check(Net(run, layers=layers), (3,)).assert_lints()


def stale_view(x):
    y = x * 2
    z = y.view(-1, 2, 2)
    y += 1
    return z


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x * x.max().tolist(), r"test_models.py:\d+: .* depends on the values"),
        (lambda x: x if len(x) in {1, 8} else -x, r"test_models.py:\d+ needs the batch size"),
        (lambda x: torch.stack(x.unbind()), r"test_models.py:\d+ .* on the batch size"),
        (lambda x: torch.special.airy_ai(x).igamma(x), r"(?s)uses special_airy_ai.*uses igamma"),
        (lambda x: torch.poisson(x.exp()), "uses poisson"),
        (lambda x: F.alpha_dropout(x, 0.5, True), "under .eval"),
        (lambda x: x / x.size(0) ** 0.5, r"test_models.py:\d+ .* plain Python number"),
        (lambda x: x.half().tanh(), "float16"),
        (stale_view, "changed in place"),
        (torch.inference_mode()(lambda x: 2 * x), "inference_mode"),
    ],
)
def test_refusals(function, words):
    with pytest.raises(ports.PortsError, match=words) as caught:
        convert(Net(lambda net, x: function(x)), input_shape="4")
    assert caught.value.exit_status == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: sum(x[:, start : start + 64].mean(1) for start in range(0, x.size(1), 64)),
        lambda x: x * math.ceil(math.sqrt(x.size(1)) / 64),
    ],
)
def test_python_numbers_from_an_open_length_are_refused(function):
    with pytest.raises(ports.PortsError, match=r"test_models.py:\d+"):
        convert(Net(lambda net, x: function(x)), input_shape="?6,4")


def test_an_input_of_one_number_for_each_sample():
    model = Net(lambda net, x, label: x + net.embed(label), embed=nn.Embedding(5, 3))
    check(model, (3,), (), arrays=[noise(2, 3), np.array([4, 0])])

"""The `compare` and `transfer` commands, and models that cannot be read in full."""

import json
import runpy

import keras
import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from keras import layers
from torch import nn

import ports as library
from parity.pairs import assert_close
from ports import tolerances
from tests.conversion.to_keras.porting import Net
from tests.conversion.to_torch.porting import noise, randomize

NETS = """
import torch.nn.functional as F
from torch import nn

class Naive(nn.Module):
    def __init__(self, classes=4):
        super().__init__()
        self.fc3, self.fc2, self.fc1 = nn.Linear(8, classes), nn.Linear(12, 8), nn.Linear(24, 12)
        self.c2, self.c1 = nn.Conv2d(4, 6, 3), nn.Conv2d(3, 4, 3)

    def act(self, x):
        return x

    def forward(self, x):
        x = F.max_pool2d(self.act(self.c1(x)), 2)
        x = F.max_pool2d(self.act(self.c2(x)), 2)
        x = self.act(self.fc1(x.view(-1, 24)))
        return self.fc3(self.act(self.fc2(x)))

class Right(Naive):
    def act(self, x):
        return x.tanh()
"""


@pytest.fixture
def lenet(tmp_path):
    (tmp_path / "nets.py").write_text(NETS)
    model = keras.Sequential([
        keras.Input((14, 14, 3)), layers.Conv2D(4, 3, activation="tanh", name="<b>x<b>"),
        layers.MaxPooling2D(), layers.Conv2D(6, 3, activation="tanh"), layers.MaxPooling2D(),
        layers.Flatten(), layers.Dense(12, "tanh"), layers.Dense(8, "tanh"),
        layers.Dense(4, "softmax"),
    ])  # fmt: skip
    randomize(model).save(tmp_path / "lenet.keras")
    return model


def test_a_naive_lenet(ports, lenet, tmp_path):
    views = "--json", "r.json", "--html", "r.html"
    outcome = ports("compare", "lenet.keras", "nets.py:Naive", *views)
    assert (outcome.status, outcome.err) == (1, "")
    assert "convention, not a mistake" in outcome.out and "was lent Keras's" in outcome.out
    findings = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert [(f["cause"], f["torch"], f["line"]) for f in findings] == [
        ("missing_activation", "c1", "nets.py:15"),
        ("missing_activation", "c2", "nets.py:16"),
        ("missing_activation", "fc1", "nets.py:17"),
        ("missing_activation", "fc2", "nets.py:18"),
        ("logits", "fc3", "nets.py:18"),
    ]
    page = (tmp_path / "r.html").read_text()
    assert "&lt;b&gt;x" in page and "<b>" not in page and "Where the error lies" in page
    assert "--force" in ports("compare", "lenet.keras", "nets.py:Naive", *views).err


def test_transfer_then_compare_on_data_and_against_onnx(ports, lenet, tmp_path):
    outcome = ports(
        "transfer", "lenet.keras", "nets.py:Right", "--out", "w.safetensors", "--logits"
    )
    assert (outcome.status, outcome.err) == (0, "")
    port, x = runpy.run_path(tmp_path / "nets.py")["Right"](), noise(70, 14, 14, 3)
    port.load_state_dict(safetensors.torch.load_file(tmp_path / "w.safetensors"))
    scores = port(torch.tensor(x).movedim(3, 1).contiguous()).softmax(1).detach()
    assert_close(scores, lenet(x), tolerances.OUTPUTS)

    labels = np.where(np.arange(70) < 35, scores.argmax(1), scores.argmin(1))
    np.savez(tmp_path / "data.npz", x=x, y=labels)
    flags = "--torch-weights", "w.safetensors", "--logits", "--data", "data.npz"
    outcome = ports("compare", "lenet.keras", "nets.py:Right", *flags)
    assert outcome.status == 0 and "lent" not in outcome.out
    assert "50.0% (Keras) and 50.0% (PyTorch); 100.0% of predictions agree" in outcome.out

    assert ports("export", "lenet.keras", "--out", "m.onnx").status == 0
    assert ports("compare", "m.onnx", "nets.py:Right", *flags).status == 0
    assert "logits" in ports("compare", "nets.py:Right", "m.onnx", *flags[:2]).out
    assert ports("compare", "m.onnx", "nets.py:Naive", *flags).status == 1

    back = "--torch-weights", "w.safetensors", "--input-shape", "3,14,14", "--logits"
    assert ports("transfer", "nets.py:Right", "lenet.keras", "--out", "b.keras", *back).status == 0
    assert_close(keras.saving.load_model(tmp_path / "b.keras")(x), scores, tolerances.OUTPUTS)


def test_nothing_is_left_unfilled_silently(ports, lenet, tmp_path):
    flags = "--torch-args", '{"classes": 5}', "--out", "w.pt"
    outcome = ports("transfer", "lenet.keras", "nets.py:Right", *flags)
    assert outcome.status == 2 and "fc3.weight" in outcome.err
    assert not (tmp_path / "w.pt").exists()


def test_two_runs(ports, finished_runs, torch_run):
    outcome = ports("compare", finished_runs / "torch", torch_run)
    assert outcome.status == 0 and "Not compared: the layers" in outcome.out
    proto = onnx.load(torch_run / "model.onnx")
    bias = next(tensor for tensor in proto.graph.initializer if tensor.dims == [10])
    bias.raw_data = np.arange(10, dtype=np.float32).tobytes()
    onnx.save(proto, torch_run / "model.onnx")
    outcome = ports("compare", finished_runs / "keras", torch_run)
    assert outcome.status == 1 and "Output logits differs by" in outcome.out


def test_an_ambiguous_alignment_is_said_and_a_map_settles_it():
    x = keras.Input((4,))
    model = randomize(keras.Model(x, layers.Dense(3, name="p")(x) + layers.Dense(3, name="q")(x)))
    port = Net(lambda net, x: net.a(x) + net.b(x), a=nn.Linear(4, 3), b=nn.Linear(4, 3))
    assert "which of a, b is p" in library.compare(model, port, carry=True).not_compared[0]
    assert library.transfer_weights(model, port, mapping={"p": "b"}).not_compared == []
    assert np.array_equal(port.b.bias.detach(), model.get_layer("p").bias)
    with pytest.raises(library.PortsError, match="names c,"):
        library.compare(model, port, mapping={"p": "c"})
    normed = Net(lambda net, x: net.norm(net.a(x)), a=nn.Linear(4, 3), norm=nn.LayerNorm(3))
    with pytest.raises(library.PortsError, match=r"p \(Dense\) with norm \(LayerNorm\)"):
        library.compare(model, normed, mapping={"p": "norm"})


class Branching(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.second = layers.Dense(5), layers.LayerNormalization()

    def call(self, x):
        x = self.first(x)
        return self.second(x if float(keras.ops.max(x)) < 1e6 else -x)


@pytest.mark.parametrize(
    ("function", "traceable"),
    [
        (lambda x: x if x.isfinite().all() else -x, True),
        (lambda x: torch.special.airy_ai(x).clamp(0, 0) + x, True),
        (lambda x: x, False),
    ],
)
@pytest.mark.parametrize("epsilon", [1e-3, 0.5])
def test_unreadable_models_are_compared_at_weights_and_outputs(function, traceable, epsilon):
    model = Branching()
    model(noise(2, 4))
    randomize(model)
    model = keras.Sequential([keras.Input((4,)), model.first, model.second]) if traceable else model
    port = Net(lambda n, x: n.b(function(n.a(x))), a=nn.Linear(4, 5), b=nn.LayerNorm(5, epsilon))
    report = library.compare(model, port, input_shape="4", carry=True)
    assert [finding.cause for finding in report.findings] == ["epsilon"] * (epsilon == 0.5)
    assert len(report.layers) == 2 and "the steps" in report.not_compared[0]


def test_a_difference_in_steps_that_were_not_read_still_fails():
    model = randomize(keras.Sequential([keras.Input((4,)), layers.Dense(5)]))
    port = Net(lambda n, x: torch.special.airy_ai(n.a(x)), a=nn.Linear(4, 5))
    report = library.compare(model, port, carry=True)
    assert (report.ok, report.findings[0].cause) == (False, "unknown")


def test_a_briefly_trained_model_is_not_lent_weights():
    model, port = randomize(keras.Sequential([keras.Input((4,)), layers.Dense(2)])), nn.Linear(4, 2)
    port(torch.ones(1, 4)).sum().backward()
    torch.optim.SGD(port.parameters(), 1e-4).step()
    report = library.compare(model, port)
    assert (report.ok, report.carried) == (False, None)


def test_a_cell_in_a_loop_is_compared_at_its_weights_and_the_outputs():
    def loop(net, x):
        state = None
        for step in x.unbind(1):
            state = net.cell(step, state)
        return state[0]

    model = randomize(keras.Sequential([keras.Input((3, 4)), layers.LSTM(2)]))
    report = library.compare(model, Net(loop, cell=nn.LSTMCell(4, 2)), carry=True)
    assert report.ok and "cell in a loop" in report.not_compared[0]

"""ONNX files of any model: the known traps are mended, and nothing wrong is kept."""

import keras
import numpy as np
import onnx
import pytest
import tf_keras
import torch
from torch import nn

import ports
from parity.pairs import assert_close
from ports import tolerances
from ports.frameworks.onnx import open_session
from tests.conversion.to_keras.porting import Net
from tests.conversion.to_torch.porting import noise, randomize


def run(path, x):
    session = open_session(path)
    return session.run(None, {session.get_inputs()[0].name: x})


@pytest.mark.parametrize("k", [keras, tf_keras])
def test_a_sequential_file_with_gelu_groups_and_open_axes(k, tmp_path):
    layers = [k.layers.Conv1D(4, 3, groups=2, activation="gelu"), k.layers.Dropout(0.5)]
    model = randomize(k.Sequential([k.Input((None, 4)), *layers, k.layers.LSTM(3)]))
    model.save(tmp_path / "m.h5")
    ports.export_onnx(tmp_path / "m.h5", tmp_path / "m.onnx", opset=17)
    x = noise(5, 19, 4)
    assert_close(run(tmp_path / "m.onnx", x)[0], model(x), tolerances.OUTPUTS)
    assert onnx.load(tmp_path / "m.onnx").opset_import[0].version == 17
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.h5", "m.onnx"]


@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: {"z": net.rnn(net.drop(x))[0], "a": x.mean(1)},
        lambda net, x: {"z": net.drop(x), "a": x if x.shape[2] == 4 else 0},  # needs dynamo
    ],
)
def test_a_module_in_training_mode_with_open_axes(function, tmp_path):
    model = Net(function, drop=nn.Dropout(), rnn=nn.LSTM(4, 3, batch_first=True))
    report = ports.export_onnx(model, tmp_path / "m.onnx", input_shape="?,4")
    assert report.ok and model.training
    x = noise(5, 19, 4)
    expected = model.eval()(torch.tensor(x)).values()
    for ours, theirs in zip(run(tmp_path / "m.onnx", x), expected, strict=True):
        assert_close(ours, theirs.detach(), tolerances.OUTPUTS)
    assert "Dropout" not in {node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node}


def test_what_would_be_wrong_is_not_written(tmp_path):
    branching = Net(lambda net, x: x if x.abs().max() < 100 else -x)
    resizing = keras.Sequential(
        [keras.Input((9, 9, 3)), keras.layers.Resizing(4, 4, antialias=True)]
    )
    counting = Net(lambda net, x: x.reshape(len(x), 2, -1))
    for model in (branching, counting):
        with pytest.raises(ports.PortsError, match=r"test_export.py:\d+"):
            ports.export_onnx(model, tmp_path / "m.onnx", input_shape="4")
    with pytest.raises(
        ports.PortsError, match="ScaleAndTranslate, which the exporter cannot write"
    ):
        ports.export_onnx(resizing, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_a_file_is_replaced_only_if_asked(tmp_path):
    (tmp_path / "m.onnx").write_text("mine")
    with pytest.raises(ports.PortsError, match="--force"):
        ports.export_onnx(nn.Linear(2, 2), tmp_path / "m.onnx", example=np.ones((1, 2)))
    assert ports.export_onnx(nn.Linear(2, 2), tmp_path / "m.onnx", input_shape="2", force=True).ok


@pytest.mark.parametrize("k", [keras, tf_keras])
def test_large_weights_go_past_the_converter(k, tmp_path):
    layers = [k.layers.Conv2D(300, 5), k.layers.Flatten(), k.layers.Dense(220)]
    model, x = randomize(k.Sequential([k.Input((5, 5, 9)), *layers])), noise(2, 5, 5, 9)
    ports.export_onnx(model, tmp_path / "m.onnx")
    assert_close(run(tmp_path / "m.onnx", x)[0], model(x), tolerances.OUTPUTS)
    graph = onnx.load(tmp_path / "m.onnx").graph
    assert len(graph.input) == 1
    assert sum(tensor.name.startswith("large_weight") for tensor in graph.initializer) == 2


class Calls(keras.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


def test_ops_that_tf2onnx_lacks_are_written_in_other_steps(tmp_path):
    ops, x = keras.ops, keras.Input((6,))
    normalization = keras.layers.Normalization()
    normalization.adapt(3 * noise(9, 6) + 1)
    steps = [
        lambda x: ops.log1p(x * x),
        ops.expm1,
        lambda x: ops.cast(ops.signbit(x), "float32"),
        lambda x: ops.cast(ops.argmax(x, -1, keepdims=True), "float32"),
        lambda x: ops.linspace(x[:, 0], x[:, 1], 3, axis=1),
    ]
    model = keras.Model(x, [normalization(x), *(Calls(step)(x) for step in steps)])
    ports.export_onnx(model, tmp_path / "m.onnx")
    x = np.array(
        [[-0.0, 0.0, -1e-9, -3.0, -1e-5, -40.0], [1e-9, 1e-5, 0.3, -0.9, 30, 2]], "float32"
    )
    for ours, theirs in zip(run(tmp_path / "m.onnx", x), model(x), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_an_op_that_the_exporter_lacks_is_refused_with_its_line(tmp_path):
    model = keras.Sequential([keras.Input((3, 3)), Calls(lambda x: keras.ops.erfinv(x / 1e3))])
    with pytest.raises(ports.PortsError, match=r"test_export.py:\d+\), it uses .*Erfinv"):
        ports.export_onnx(model, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())

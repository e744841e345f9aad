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
    with pytest.raises(ports.PortsError, match="onnxruntime cannot load"):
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

"""ONNX files of any model: the known traps are mended, and nothing wrong is kept."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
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


@pytest.mark.parametrize(
    "function",
    [
        lambda net, x: x[:, torch.linspace(0, x.shape[1] - 1, 16).long()],
        lambda net, x: x.roll(-3, 1),
        lambda net, x: torch.atan2(x.relu(), x - 1),
    ],
)
def test_functions_that_pytorchs_exporters_get_wrong_at_some_sizes(function, tmp_path):
    ports.export_onnx(Net(function), tmp_path / "m.onnx", input_shape="?32")
    for length in (2, 64, 127):
        x = noise(2, length)
        expected = function(None, torch.tensor(x))
        assert_close(run(tmp_path / "m.onnx", x)[0], expected, tolerances.OUTPUTS)


def test_values_that_go_to_one_place_are_summed(tmp_path):
    model = Net(lambda net, x, places: x.index_add(1, places[0], x[:, :3]))
    ports.export_onnx(model, tmp_path / "m.onnx", input_shape=["600", "3:int64"])
    session, inputs = open_session(tmp_path / "m.onnx"), [noise(2, 600), np.ones((2, 3), "int64")]
    feed = {entry.name: x for entry, x in zip(session.get_inputs(), inputs, strict=True)}
    assert_close(session.run(None, feed)[0], model(*map(torch.tensor, inputs)), tolerances.OUTPUTS)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.transpose(
            tf.scatter_nd([[1], [0], [1]], tf.transpose(x), tf.shape(tf.transpose(x)))
        ),
        lambda x: tf.transpose(tf.math.unsorted_segment_sum(tf.transpose(x), [1, -1, 1], 2)),
        lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(tf.argmin(x, 1), 200 * x),
    ],
)
def test_ops_that_tf2onnx_gets_wrong_on_some_values(function, tmp_path):
    model = keras.Sequential([keras.Input((3,)), Calls(function)])
    ports.export_onnx(model, tmp_path / "m.onnx")
    x = noise(5, 3)
    assert_close(run(tmp_path / "m.onnx", x)[0], model(x), tolerances.OUTPUTS)


def test_a_crop_that_may_have_the_size_of_its_image_is_refused(tmp_path):
    def crop(x):
        return tf.image.crop_and_resize(x, [[0.1, 0.2, 0.6, 0.7]], [0], (7, 7))

    model = keras.Sequential([keras.Input((None, None, 2)), Calls(crop)])
    with pytest.raises(ports.PortsError, match="CropAndResize"):
        ports.export_onnx(model, tmp_path / "m.onnx")

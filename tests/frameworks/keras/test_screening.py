"""Without `trust`, a file may name only what computes. The files here are harmless throughout."""

import io
import json
import re
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras.src.layers import TFOpLambda

from ports import PortsError
from ports.frameworks.keras import load
from ports.frameworks.keras.saved import SavedModel
from ports.frameworks.keras.screening import screen
from tests.conversion.to_torch.porting import VERSIONS, noise, randomize

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
OP_LAYERS = "keras.src.layers.core.tf_op_layer"


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=VERSIONS)
def k(request):
    return VERSIONS[request.param]


class OwnOp(TFOpLambda):
    pass


class OwnLambda(tf_keras.layers.Lambda):
    pass


def entry(kind, module=None, alias=None, **config):
    place = {"module": module, "registered_name": alias} if module else {}
    return {"class_name": kind, "config": config, **place}


def function(module, name):
    return {"class_name": "function", "config": name, "module": module, "registered_name": name}


def screened(k, layer, trust=False):
    custom = {"OwnOp": OwnOp, "OwnLambda": OwnLambda, "Alias": TFOpLambda}
    config = entry("Sequential", layers=[layer])
    return screen(SavedModel(Path("m.json"), "json", config, k.__version__), k, custom, trust)


def dense(k, *more):
    return randomize(k.Sequential([k.Input((4,)), k.layers.Dense(3), *more]))


def assert_opens(path, model, x, custom=None):
    loaded = load.load_file(Path(path), custom, trust=False).model
    assert np.array_equal(loaded(x), model(x))


@pytest.mark.parametrize(
    ("k", "layer"),
    [
        (tf_keras, entry("SlicingOpLambda", function="timestamp")),
        (tf_keras, entry("SlicingOpLambda", OP_LAYERS, function="timestamp")),
        (tf_keras, entry("OwnOp", function="timestamp")),
        (tf_keras, entry("Alias", function="timestamp")),
        (tf_keras, entry("Dense", "elsewhere", "OwnOp", function="timestamp")),
        (tf_keras, entry("TFOpLambda", "elsewhere", "OwnLambda", function="timestamp")),
        (tf_keras, entry("OwnLambda", function=["", None, None])),
        (tf_keras, entry("InstanceMethod", attr_name="__repr__")),
        (tf_keras, entry("InstanceProperty", attr_name="graph")),
        (tf_keras, entry("ClassMethod", cls_symbol="TensorShape", method_name="as_list")),
        (tf_keras, entry("StringLookup", vocabulary="words.txt")),
        (tf_keras, entry("TextVectorization", vocabulary=entry("__bytes__", value="words.txt"))),
        (tf_keras, entry("FeatureSpace", "keras.utils")),
        (keras, entry("IntegerLookup", "keras.layers", vocabulary="words.txt")),
        (keras, entry("TFSMLayer", "keras.layers", filepath="saved")),
        (keras, entry("TorchModuleWrapper")),
        (keras, entry("model_from_json", json_string="{}")),
        (keras, entry("Activation", activation=function("keras.utils", "clear_session"))),
    ],
)
def test_what_does_more_than_compute_needs_trust(k, layer):
    with pytest.raises(PortsError, match="--trust"):
        screened(k, layer)
    assert screened(k, layer, trust=True)


@pytest.mark.parametrize(
    "layer",
    [
        entry("tf_op_layer.TFOpLambda", "keras.src.layers.core", function="timestamp"),
        entry("Unheard", OP_LAYERS, "TFOpLambda", function="timestamp"),
        entry("Dense", "fractions"),
        entry("Dense", kernel_initializer=entry("Fraction", "fractions")),
        entry("Dense", activation=function("builtins", "abs")),
        entry(
            "Dense", activation=function("keras.src.layers.core.lambda_layer", "textwrap.dedent")
        ),
        entry("Dense", activation=function("math", "sqrt")),
        entry("Dense", spec=entry("__typespec__", "fractions")),
    ],
)
def test_nothing_is_imported_for_a_file(k, layer):
    with pytest.raises(PortsError, match="needs custom objects"):
        screened(k, layer)


def test_what_a_custom_file_imports_from_python_is_not_offered():
    Path("custom.py").write_text("from fractions import Fraction\ndef own(x):\n    return x\n")
    assert [*load.read_custom_objects("custom.py")] == ["own"]


def link_outside(file, kind):
    with h5py.File("other.h5", "w") as other:
        other["x"] = np.zeros(3)
    group = file.require_group("optimizer/vars")
    if kind == "storage":
        group.create_dataset("9", (3,), "u1", external=[("other.h5", 0, 3)])
    else:
        group["9"] = h5py.ExternalLink("other.h5", "x") if kind == "link" else h5py.SoftLink("/x")


def repack(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.mark.parametrize("kind", ["link", "soft link", "storage"])
def test_no_state_comes_from_another_file(k, kind):
    def change(members):
        with h5py.File(buffer := io.BytesIO(members["model.weights.h5"]), "r+") as file:
            link_outside(file, kind)
        members["model.weights.h5"] = buffer.getvalue()
        Path("m.weights.h5").write_bytes(buffer.getvalue())

    (model := dense(k)).save("m.keras")
    repack("m.keras", change)
    with pytest.raises(PortsError, match="from another file"):
        load.load_file(Path("m.keras"), None, trust=False)
    for name in ("m.keras", "m.weights.h5"):
        with pytest.raises(PortsError, match="from another file"):
            load.load_weights(model, Path(name))


def test_assets_stay_in_their_folder(k):
    dense(k).save("m.keras")
    repack("m.keras", lambda members: members.update({"assets/../note.txt": b""}))
    with pytest.raises(PortsError, match="outside its folder"):
        load.load_file(Path("m.keras"), None, trust=False)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_a_compiled_model_within_another_opens(k, suffix):
    def own_loss(targets, outputs):
        return outputs - targets

    base = dense(k)
    base.compile("adam", own_loss, metrics=[k.metrics.MeanAbsoluteError()])
    base.optimizer.build(base.trainable_variables)
    model = k.Sequential([k.Input((4,)), base, k.layers.Dense(2)])
    model.save(f"m.{suffix}")
    assert_opens(f"m.{suffix}", model, noise(2, 4))


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_ordinary_parts_open(k, suffix):
    layers, ids = k.layers, k.Input((5,), dtype="int64")
    x = layers.Embedding(
        4,
        6,
        embeddings_initializer=k.initializers.Constant(np.eye(4, 6).tolist()),
        embeddings_regularizer=k.regularizers.L1L2(0.1, 0.1),
        embeddings_constraint=k.constraints.MaxNorm(),
    )(layers.IntegerLookup(vocabulary=[7, 8, 9])(ids))
    x = layers.RNN([layers.GRUCell(3), layers.LSTMCell(3)], return_sequences=True)(x)
    x = layers.TimeDistributed(layers.Dense(4, k.activations.gelu))(x)
    x = layers.Dense(2, layers.LeakyReLU())(x) if suffix == "keras" else x
    if k is tf_keras:
        x = tf.reduce_mean(x[:, 1:] * 2, 1)
    elif suffix == "keras":
        x = keras.ops.mean(x[:, 1:, ...] * 2, 1)
    (model := k.Model(ids, x)).save(f"m.{suffix}")
    assert_opens(f"m.{suffix}", model, np.array([[7, 8, 9, 1, 7]]))


def test_json_that_was_saved_as_a_string_opens(k):
    Path("m.json").write_text(json.dumps(dense(k).to_json()))
    assert load.load_file(Path("m.json"), None, trust=False).model.output_shape == (None, 3)


def test_each_lambda_is_asked_for_under_a_name_of_its_own(k):
    names = ["lambda", "a-b", "a_b"]
    model = dense(k, *(k.layers.Lambda(lambda x, n=n: x * n + 1, name=names[n]) for n in range(3)))
    model.save("m.keras")
    with pytest.raises(PortsError) as refusal:
        load.load_file(Path("m.keras"), None, trust=False)
    asked = re.findall(r"function (\w+)\(x\)", str(refusal.value))
    code = (f"def {name}(x):\n    return x * {n} + 1\n" for n, name in enumerate(asked))
    Path("custom.py").write_text("".join(code))
    assert_opens("m.keras", model, noise(2, 4), "custom.py")

"""The user's files are run, and the caller's process stays as it was."""

import inspect
import os
import pickle
import sys
import warnings
from pathlib import Path

import keras
import pytest
import tensorflow as tf
import tf_keras
import torch

import ports
from ports.frameworks import user_code
from ports.frameworks.host import borrowed
from ports.ops.custom import REGISTERED
from tests.conversion.to_torch.porting import assert_agrees, convert, noise

MEDDLING = """
import os, sys, warnings
import keras, ports, tf_keras, torch
from blocks import twice

os.environ["MEDDLED"] = "1"
os.chdir("/")
sys.path.insert(0, "/nowhere")
warnings.simplefilter("error")
torch.set_grad_enabled(False)
torch.set_default_dtype(torch.float64)
tf_keras.utils.get_custom_objects()["twice"] = twice

@keras.saving.register_keras_serializable("meddling")
class Twice(keras.layers.Layer):
    def call(self, x):
        return 2 * x

ports.register(Twice)(twice)
"""


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def value(reference):
    return user_code.look_up(reference)[1]


def process_state():
    own = [name for name in sys.modules if name.startswith(("ports_user", "blocks"))]
    python = dict(os.environ), Path.cwd(), [*sys.path], [*sys.meta_path], [*warnings.filters], own
    registries = REGISTERED, keras.saving.get_custom_objects(), tf_keras.utils.get_custom_objects()
    return python, [*map(dict, registries)], torch.is_grad_enabled(), torch.get_default_dtype()


def test_a_file_of_custom_objects_leaves_nothing_behind():
    class Twice(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    write("own/custom.py", MEDDLING)
    write("own/blocks.py", "def twice(x):\n    return x + x\n")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), Twice()])
    before = process_state()
    ported = convert(model, custom_objects="own/custom.py")
    assert process_state() == before
    assert "def twice(x)" in ported.code
    assert sorted(os.listdir("own")) == ["blocks.py", "custom.py"]  # noqa: PTH208


@pytest.mark.parametrize(
    ("sibling", "statement"),
    [
        ("blocks.py", "from blocks import N"),
        ("blocks/__init__.py", "from blocks import N"),
        ("blocks/deep.py", "from blocks.deep import N"),
        ("lib/blocks.py", "import sys; sys.path.insert(0, '{}/lib'); from blocks import N"),
    ],
)
def test_each_folder_has_its_own_siblings(sibling, statement):
    for number in "12":
        write(f"{number}/{sibling}", f"N = {number}")
        write(f"{number}/net.py", statement.format(number))
    with borrowed():
        assert [value(f"{number}/net.py:N") for number in "121"] == [1, 2, 1]


def test_a_sibling_is_read_anew_and_the_callers_namesake_stays(monkeypatch):
    monkeypatch.setitem(sys.modules, "blocks", warnings)
    write("net.py", "from blocks import N")
    for number in (1, 2):
        write("blocks.py", f"N = {number}")
        assert value("net.py:N") == value("net:N") == number
    assert sys.modules["blocks"] is warnings
    assert "net" not in sys.modules


def test_an_import_inside_a_function_is_right_or_refused():
    for number in "12":
        write(f"{number}/blocks.py", f"N = {number}")
        write(f"{number}/net.py", "def late():\n    from blocks import N\n    return N")
    with borrowed():
        first = value("1/net.py:late")
        assert first() == 1
        second = value("2/net.py:late")
        assert user_code.call("2/net.py:late", second, {}, "--args") == 2
        with pytest.raises(ports.PortsError, match="is in both"):
            first()


def test_the_users_classes_can_be_pickled_and_read():
    write("blocks.py", "class Block:\n    pass\n")
    write("net.py", "from blocks import Block\nclass Net:\n    part = Block\n")
    with borrowed():
        net = value("net.py:Net")
        for kind in (net, net.part):
            assert type(pickle.loads(pickle.dumps(kind()))) is kind
            assert inspect.getsource(kind).startswith(f"class {kind.__name__}")


@pytest.mark.parametrize(
    "code",
    [
        "raise SystemExit",
        "def Net():\n    exit(0)",
        "import argparse\nparser = argparse.ArgumentParser()\n"
        "parser.add_argument('--depth', required=True)\nparser.parse_args()",
    ],
)
def test_a_file_that_exits_is_an_error(code):
    write("net.py", code)
    with pytest.raises(ports.PortsError, match=r"sys\.exit"):
        ports.export_onnx("net.py:Net", "net.onnx", input_shape="4")


def test_tf_keras_is_keras_2_only_for_a_keras_2_file():
    write(
        "custom.py",
        "import tensorflow as tf\nfrom tensorflow.keras.layers import Layer\n"
        "class Gate(Layer):\n"
        "    def call(self, x):\n        return tf.keras.activations.hard_sigmoid(x)\n",
    )

    class Gate(tf_keras.layers.Layer):
        def call(self, x):
            return tf_keras.activations.hard_sigmoid(x)

    model = tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.layers.Dense(3), Gate()])
    model.save("m.keras")
    assert_agrees(model, convert("m.keras", custom_objects="custom.py"), noise(5, 4))
    from tensorflow.keras.layers import Dense

    assert Dense is tf.keras.layers.Dense is keras.layers.Dense


def test_the_callers_torch_settings_are_neither_used_nor_lost():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    module = torch.nn.Linear(4, 3).eval()
    ports.transfer_weights(model, module)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), torch.autocast("cpu"), warnings.catch_warnings(action="error"):
            assert ports.compare(model, module).ok
            assert (torch.ones(1).device.type, torch.ones(1).dtype) == ("meta", torch.float64)
            assert torch.is_autocast_enabled("cpu")
    finally:
        torch.set_default_dtype(torch.float32)

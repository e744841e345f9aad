"""What `force` may replace in a converted folder."""

import json
import os
import shutil
from pathlib import Path

import keras
import pytest

import ports
from ports.checking import worker
from ports.conversion import folder
from ports.report.result import Report
from tests.conversion.to_torch.porting import this_process


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(worker, "process", this_process)


def publish(*names, text="new", force=True, sources=(), source="Keras"):
    with folder.claimed(Path("port"), force, sources) as destination:
        for name in ("model.py", *names):
            (destination.draft / name).write_text(text)
        destination.publish(Report(True, source=source))


def contents(place="port"):
    return {path.name: path.read_bytes() for path in Path(place).iterdir()}


def test_an_earlier_port_goes_whole():
    publish("model.keras", "training.py", "optimizer.npz", text="old", source="PyTorch")
    publish("weights.safetensors")
    assert contents().keys() == {"model.py", "weights.safetensors", "report.json"}


@pytest.mark.parametrize("name", ["model.py", "training.py", "weights.safetensors", "report.json"])
@pytest.mark.parametrize("edited", [False, True])
def test_the_users_file_is_named_and_kept(name, edited):
    Path("port").mkdir()
    if edited:
        publish("training.py", "weights.safetensors")
    Path("port", name).write_text("mine")
    before = contents()
    culprit = "model.py" if edited and name == "report.json" else name
    with pytest.raises(ports.PortsError, match=culprit):
        publish("training.py", "weights.safetensors")
    assert contents() == before


def test_a_file_that_is_not_in_the_way_stays():
    publish()
    Path("port/training.py").write_text("mine")
    publish()
    assert contents()["training.py"] == b"mine"


def test_a_folder_without_hashes_is_replaced_unless_it_was_edited():
    publish("weights.safetensors", text="old")
    report = json.loads(Path("port/report.json").read_text())
    del report["files"]
    Path("port/report.json").write_text(json.dumps(report))
    Path("port/training.py").write_text("mine")
    shutil.copytree("port", "unedited")
    os.utime("port/report.json", (0, 0))
    with pytest.raises(ports.PortsError, match=r"model\.py was edited"):
        publish()
    shutil.rmtree("port")
    Path("unedited").rename("port")
    publish()
    assert contents().keys() == {"model.py", "report.json", "training.py"}


@pytest.mark.parametrize("step", range(3))
def test_a_kill_while_publishing_does_not_block_the_next_command(step, monkeypatch):
    rename, done = Path.rename, []

    def watched(path, target):
        if len(done) == step:
            shutil.copytree("port", "killed")
        done.append(rename(path, target))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", watched)
        publish("model.keras", text="old")
    shutil.rmtree("port")
    Path("killed").rename("port")
    publish(force=False)
    assert contents().keys() == {"model.py", "report.json"}


def test_a_second_writer_is_refused():
    with folder.claimed(Path("port"), True, []), pytest.raises(ports.PortsError, match="Another"):
        publish()


@pytest.mark.parametrize("model", ["port", "port/model.py:load", "wrapper.py:load"])
def test_a_port_is_not_converted_over_itself(model):
    dense = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    ports.convert(dense, to="torch", out="port")
    Path("wrapper.py").write_text("from port.model import load\n")
    before = contents()
    with pytest.raises(ports.PortsError, match="is read by this command"):
        ports.convert(model, to="keras", out="port", input_shape="4", force=True)
    assert contents() == before

"""Writing one file: never over a source, never by two writers, and never half of it."""

import contextlib
import resource
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.numpy
import torch

from ports import PortsError
from ports.codegen.source_file import write_source
from ports.files import PARTIAL, WriteError, new_file


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, sources=(), force=True):
    with new_file(Path(name), force, sources) as draft:
        draft.write_text("new")


def make(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("mine")


@contextlib.contextmanager
def size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("spelling", ["m.h5", "sub/../m.h5", "soft.h5", "hard.h5", "here/m.h5"])
def test_a_source_is_known_under_any_name(spelling):
    make("m.h5", "sub/other")
    Path("soft.h5").symlink_to("m.h5")
    Path("hard.h5").hardlink_to("m.h5")
    Path("here").symlink_to(".")
    for out, source in [(spelling, "m.h5"), ("m.h5", spelling)]:
        with pytest.raises(PortsError, match="is read by this command"):
            write(out, [source])
    assert Path(spelling).read_text() == "mine"


@pytest.mark.parametrize(
    ("source", "out"),
    [
        ("run", "run/checkpoints/epoch-001.pt"),
        ("run", "run/config.yaml"),
        ("port", "port/report.json"),
        ("big.onnx", "big.onnx.data"),
        ("ckpt", "ckpt.index"),
        ("net.py:Net", "blocks.py"),
        ("images", "images/1.png"),
    ],
)
def test_what_is_read_along_with_a_source_is_spared(source, out):
    make("run/config.yaml", "port/model.py", out)
    with pytest.raises(PortsError, match="is not replaced"):
        write(out, [source])
    assert Path(out).read_text() == "mine"


def test_an_earlier_result_in_a_source_folder_is_replaced():
    make("run/config.yaml", "run/page.html")
    write("run/page.html", ["run", None, 3, '{"0": 1}', "x" * 5000])
    assert Path("run/page.html").read_text() == "new"


@pytest.mark.parametrize("force", [False, True])
def test_a_second_writer_is_refused(force):
    with new_file(Path("a/out.json"), force, []) as draft:
        with pytest.raises(PortsError, match="Another process"):
            write("a/out.json")
        draft.write_text("first")
    assert [(path.name, path.read_text()) for path in Path("a").iterdir()] == [
        ("out.json", "first")
    ]


def test_a_file_that_appears_meanwhile_is_kept():
    with pytest.raises(PortsError, match="exists"), new_file(Path("out"), False, []) as draft:
        draft.write_text("new")
        make("out")
    assert Path("out").read_text() == "mine"


def test_what_a_killed_command_left_is_cleared():
    make(f"{PARTIAL}out.json.lock", f"{PARTIAL}out.json/out.json", f"{PARTIAL}out.json/more")
    write("out.json", force=False)
    assert [path.name for path in Path().iterdir()] == ["out.json"]


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file["x"] = np.ones(10**6)


@pytest.mark.parametrize(
    "save",
    [
        lambda path: torch.save(torch.ones(10**6), path),
        lambda path: safetensors.numpy.save_file({"x": np.ones(10**6)}, path),
        lambda path: np.save(path, np.ones(10**6)),
        write_hdf5,
        lambda path: write_source(path.with_suffix(".py"), "x=[" + "1," * 450_000 + "]"),
    ],
    ids=["torch", "safetensors", "numpy", "h5py", "ruff"],
)
def test_a_size_limit_is_named_however_it_is_reported(save):
    expected = pytest.raises(WriteError, match="File too large")
    with size_limit(1_000_000), expected, new_file(Path("new/out.npy"), False, []) as draft:
        save(draft)
    assert not list(Path().iterdir())


def test_another_failure_is_not_blamed_on_the_disk():
    with pytest.raises(subprocess.CalledProcessError), new_file(Path("out"), False, []):
        subprocess.run(["false"], check=True)


@pytest.mark.parametrize("name", ["start.safetensors", "start.pt", "model.onnx.data"])
def test_only_weights_replace_weights(name):
    make(name)
    with pytest.raises(PortsError, match="holds weights"):
        write(name)
    assert Path(name).read_text() == "mine"
    with new_file(Path(name), True, (), of_weights=True) as draft:
        draft.write_text("new")
    assert Path(name).read_text() == "new"

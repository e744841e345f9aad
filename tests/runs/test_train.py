import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
import torch
import yaml

from ports.runs.folder import RunFolder

OTHER = {"torch": {"keras", "tensorflow"}, "keras": {"torch"}}


def metrics(run):
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key != "train_seconds"} for line in lines]


def assert_same_training(first, second, epochs):
    assert metrics(first) == metrics(second)
    ours, theirs = (RunFolder(run).load_trainer(epochs).weights() for run in (first, second))
    assert all(np.array_equal(ours[name], theirs[name]) for name in ours)


def test_run_folder(run, framework):
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert (config["format"], config["batch_size"], config["lr"]) == (1, 64, 0.001)
    assert config["class_names"] == list("0123456789")
    assert framework in config["versions"]
    assert [line["epoch"] for line in metrics(run)] == [1, 2]
    assert 0.85 < metrics(run)[-1]["val_accuracy"] <= 1
    assert sorted(path.stem for path in (run / "checkpoints").iterdir()) == [
        "epoch-001",
        "epoch-002",
    ]

    exported = onnx.load(run / "model.onnx")
    shape = [d.dim_value or None for d in exported.graph.input[0].type.tensor_type.shape.dim]
    assert shape == ([None, 1, 28, 28] if framework == "torch" else [None, 28, 28, 1])
    stored = {entry.key: json.loads(entry.value) for entry in exported.metadata_props}
    assert stored["class_names"] == config["class_names"]
    assert (stored["preprocessing"]["mean"], stored["preprocessing"]["std"]) == (0.5, 0.5)
    assert b"site-packages" not in (run / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("framework", "stop"), [("torch", signal.SIGINT), ("keras", signal.SIGKILL)]
)
def test_a_stopped_process_resumes_to_the_same_weights(ports, framework, stop, tmp_path):
    flags = ["--framework", framework, "--epochs", "4", "--device", "cpu"]
    command = [sys.executable, "-m", "ports.train", *flags, "--out", "broken"]
    # A shell starts background jobs with SIGINT ignored, and children inherit that.
    process = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while process.poll() is None and not list(tmp_path.glob("broken/checkpoints/epoch-*")):
        time.sleep(0.01)
    process.send_signal(stop)
    said = process.communicate()[0]
    assert not (tmp_path / "broken/model.onnx").exists()
    if stop == signal.SIGINT:
        assert process.returncode == 130
        assert "--resume --out broken" in said

    resumed = ports("train", "--resume", "--out", "broken")
    assert resumed.status == 0
    assert "epoch 1/4" not in resumed.out
    ports("train", *flags, "--out", "unbroken")
    assert_same_training(tmp_path / "broken", tmp_path / "unbroken", 4)


@pytest.mark.parametrize("loader", ["cached", "stock"])
def test_resume_passes_over_a_damaged_checkpoint(ports, framework, loader, digit_folder, tmp_path):
    flags = "--model", "lenet", "--data", digit_folder, "--loader", loader, "--device", "cpu"
    ports("train", "--framework", framework, *flags, "--epochs", 3, "--out", "whole")
    damaged = shutil.copytree(tmp_path / "whole", tmp_path / "damaged")
    (last,) = damaged.glob("checkpoints/epoch-003.*")
    last.write_bytes(last.read_bytes()[:1000])
    assert "Resuming after epoch 2" in ports("train", "--resume", "--out", damaged).out
    assert_same_training(tmp_path / "whole", damaged, 3)


def test_a_run_is_quiet_and_imports_one_framework(framework, small_npz, tmp_path):
    script = (
        "import atexit, runpy, sys; atexit.register(lambda: print(*sys.modules));"
        "runpy.run_module('ports.train', run_name='__main__')"
    )
    (tmp_path / "even.yaml").write_text("model: simple_cnn\nkernel_size_1: 4\nlog_interval: 2\n")
    flags = "--framework", framework, "--data", small_npz, "--epochs", "1", "--config", "even.yaml"
    done = subprocess.run(
        [sys.executable, "-c", script, *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "batch 2/7" in done.stdout
    modules = set(done.stdout.splitlines()[-1].split())
    assert framework in modules
    assert not modules & OTHER[framework]
    assert len(list(tmp_path.glob(f"runs/*-{framework}-simple_cnn/model.onnx"))) == 1


def test_resume_without_out_extends_the_newest_run(ports, small_npz, tmp_path):
    (tmp_path / "c.yaml").write_text("checkpoint_interval: 2\nepochs: 9\n")
    ports("train", "--framework", "torch", "--data", small_npz, "--config", "c.yaml", "--epochs", 1)
    assert ports("train", "--framework", "keras", "--resume").status == 2
    assert ports("train", "--resume", "--epochs", 5).status == 0
    (run,) = (tmp_path / "runs").iterdir()
    assert [epoch for epoch, _ in RunFolder(run).checkpoints()] == [1, 2, 4, 5]
    assert len(metrics(run)) == 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--framework", "torch"], "is not empty"),
        (["--resume", "--lr", "0.1"], "lr was 0.001, and is now 0.1"),
        (["--resume", "--framework", "keras"], "framework was torch"),
        (["--resume", "--epochs", "1"], "has done 2 epochs"),
        (["--resume", "--data", "{small}"], "not the data that this run began on"),
        (["--force", "--framework", "torch", "--data", "nowhere"], "nowhere does not exist"),
    ],
)
def test_a_refusal_leaves_the_run_as_it_was(ports, torch_run, small_npz, flags, message):
    def contents():
        return {path: path.read_bytes() for path in torch_run.rglob("*") if path.is_file()}

    before = contents()
    outcome = ports("train", "--out", torch_run, *(flag.format(small=small_npz) for flag in flags))
    assert outcome.status == 2
    assert message in outcome.err
    assert contents() == before


def test_force_replaces_the_run_and_nothing_else(ports, run, small_npz):
    (run / "checkpoints/notes.txt").write_text("mine")
    flags = "--framework", "torch", "--data", small_npz, "--epochs", 1
    assert ports("train", *flags, "--out", run, "--force").status == 0
    assert sorted(p.name for p in (run / "checkpoints").iterdir()) == ["epoch-001.pt", "notes.txt"]
    assert len(metrics(run)) == 1


def test_a_runs_config_repeats_it(ports, torch_run, tmp_path):
    outcome = ports("train", "--config", torch_run / "config.yaml", "--out", "again")
    assert "sample of 5,000" in outcome.out
    assert_same_training(torch_run, tmp_path / "again", 2)


def test_one_process_at_a_time(ports, torch_run):
    with RunFolder(torch_run).locked():
        assert "Another process" in ports("train", "--resume", "--out", torch_run).err


def test_divergence_is_not_called_done(ports, small_npz, tmp_path):
    outcome = ports(
        "train", "--framework", "torch", "--data", small_npz, "--lr", 1e30, "--out", "r"
    )
    assert outcome.status == 2
    assert "diverged" in outcome.err
    assert not (tmp_path / "r/model.onnx").exists()


def test_a_missing_gpu_is_named(ports, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no GPU" in ports("train", "--framework", "torch", "--device", "cuda").err
    assert not list(tmp_path.iterdir())


def test_an_unreadable_image_is_named_before_training(ports, digit_folder, tmp_path):
    folder = shutil.copytree(digit_folder, tmp_path / "digits")
    for name in ("one/3.png", "zero/4.png", "seven/5.png"):
        (folder / name).write_bytes((folder / name).read_bytes()[:90])
    for loader in ("cached", "stock"):
        outcome = ports("train", "--framework", "torch", "--data", folder, "--loader", loader)
        assert outcome.status == 2
        assert all(name in outcome.err for name in ("3.png", "4.png", "5.png"))
    assert not (tmp_path / "runs").exists()

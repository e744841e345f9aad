import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from ports.runs import training
from ports.runs.folder import METRICS, RunFolder
from ports.runs.tracking import tensorboard


@pytest.fixture
def train(ports, small_npz, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    monkeypatch.setattr(training, "write_onnx", lambda *_: 0)  # slow, and tested elsewhere

    def train(*flags, framework="torch"):
        return ports("train", "--framework", framework, "--data", small_npz, "--out", "r", *flags)

    return train


def read_wandb(*arguments):
    command = [sys.executable, "-m", "wandb", "leet", *arguments, "r/wandb"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_both_clients_hold_what_the_folder_holds(train, framework):
    flags = "--track", "wandb", "--track", "tensorboard", "--epochs", 2
    outcome = train(*flags, framework=framework)
    assert (outcome.status, "failed" in outcome.out) == (0, False)
    history = RunFolder(Path("r")).read_metrics()

    run = read_wandb("summary")
    assert (run["config"]["framework"], run["config"]["lr"]) == (framework, 0.001)
    assert (run["state"], run["console"]) == ("finished", [])
    rows = read_wandb("history", "--keys", ",".join(history[0]))["rows"]
    assert [{key: row[key] for key in history[0]} for row in rows] == history
    captions = run["summary"]["predictions"]["captions"]
    assert len(captions) == 8

    events = EventAccumulator("r/tensorboard").Reload()
    for name in METRICS:
        logged = {event.step: event.value for event in events.Scalars(name)}
        assert logged == pytest.approx({line["epoch"]: line[name] for line in history})
    (content,) = events.PluginTagToContent("hparams").values()
    settings = metadata.parse_session_start_info_plugin_data(content).hparams
    assert set(settings) == set(run["config"])
    assert settings["framework"].string_value == framework
    image = events.Images("predictions/7")[-1].encoded_image_string
    assert Image.open(io.BytesIO(image)).size == (28, 28)
    caption = events.Tensors("predictions/7/caption")[-1].tensor_proto.string_val[0]
    assert caption.decode().strip() == captions[7]


def test_a_resumed_run_has_each_epoch_once(train):
    assert train("--epochs", 1).status == 0
    assert not list(Path("r").glob("*[bd]"))
    Path("c.yaml").write_text("track: tensorboard")
    for epochs in (2, 3):
        train("--resume", "--epochs", epochs, "--config", "c.yaml")
    events = EventAccumulator("r/tensorboard").Reload()
    assert [event.step for event in events.Scalars("val_loss")] == [1, 2, 3]


@pytest.mark.parametrize("method", ["__init__", "log", "close"])
def test_a_failing_tracker_does_not_cost_the_run(train, monkeypatch, method):
    def fail(*_, **__):
        raise ConnectionError("the line is down")

    monkeypatch.setattr(tensorboard.Client, method, fail)
    outcome = train("--track", "tensorboard", "--epochs", 2)
    assert outcome.status == 0
    assert outcome.out.count("without tensorboard, which failed: the line is down") == 1
    assert RunFolder(Path("r")).last_epoch() == 2


def test_a_missing_tracker_is_named_before_training(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install '.[wandb]'" in train("--track", "wandb").err
    assert "track = mlflow" in train("--track", "mlflow").err
    assert not Path("r").exists()

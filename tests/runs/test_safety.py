"""Runs and sweeps replace only their own files, and blame a trial only for its settings."""

import shutil
import zipfile
from pathlib import Path

import optuna
import pytest
import torch
import yaml

from ports.frameworks.torch.train import Trainer
from ports.runs import training
from ports.runs.folder import RunFolder
from ports.runs.sweeps import storage
from ports.runs.sweeps.folder import SweepFolder
from ports.runs.sweeps.plan import read_plan
from ports.runs.sweeps.study import Study
from tests.runs.test_sweep import pytestmark, sweep, trials  # noqa: F401


def edit_config(run, **changes):
    config = run / "config.yaml"
    config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | changes))


@pytest.mark.parametrize(
    "name", ["config.yaml", "model.onnx", "metrics.jsonl", "checkpoints/epoch-007.pt"]
)
def test_force_spares_a_file_that_no_run_wrote(ports, name):
    Path("own/checkpoints").mkdir(parents=True)
    Path("own", name).write_text("format: 1")
    outcome = ports("train", "--framework", "torch", "--out", "own", "--force")
    assert (outcome.status, name in outcome.err) == (2, True)
    assert Path("own", name).read_text() == "format: 1"


@pytest.mark.parametrize(
    "change",
    [
        {"lr": 0.5},
        {"seed": 3},
        {"batch_size": 7},
        {"loader": "stock"},
        {"learning_rate": 0.5},
        {"class_names": [*"abcdefghij"]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_setting_that_was_edited_is_refused(ports, run, change):
    edit_config(run, **change)
    outcome = ports("train", "--resume", "--epochs", 3, "--out", run)
    assert (outcome.status, next(iter(change)) in outcome.err) == (2, True)


def test_an_edited_rate_is_used_where_the_checkpoint_notes_no_settings(run, framework):
    with zipfile.ZipFile(RunFolder(run).checkpoint(2, framework), "a") as archive:
        archive.comment = b""
    edit_config(run, lr=0.5)
    trainer = RunFolder(run).load_trainer(2)
    if framework == "torch":
        assert trainer.optimizer.param_groups[0]["lr"] == 0.5
    else:
        assert float(trainer.model.optimizer.learning_rate) == 0.5


def test_a_run_that_was_killed_as_it_began_resumes(ports, small_npz, monkeypatch):
    def killed(*_):
        raise KeyboardInterrupt

    flags = "--framework", "torch", "--data", small_npz, "--epochs", 1, "--out", "r", "--resume"
    monkeypatch.setattr(training, "write_onnx", lambda *_: 0)
    for step in ("write_config", "write_metrics"):
        with monkeypatch.context() as patch:
            patch.setattr(RunFolder, step, killed)
            assert ports("train", *flags).status == 130
    assert ports("train", *flags).status == 0


@pytest.mark.parametrize(
    "arguments",
    [
        ["export", "run", "--out", "run/checkpoints/epoch-002.pt"],
        ["report", "run", "--out", "run/metrics.jsonl"],
        ["predict", "run", "x.png", "--json", "run/model.onnx"],
    ],
)
def test_no_command_writes_over_the_run_that_it_reads(ports, torch_run, arguments):
    assert "is read by this command" in ports(*arguments, "--force").err


@pytest.mark.parametrize(
    "name", ["report.html", "study.db", "trials.json", "trial-001/config.yaml"]
)
def test_a_forced_sweep_spares_a_file_that_no_sweep_wrote(sweep, name):  # noqa: F811
    Path("s/trial-001" if "/" in name else "s").mkdir(parents=True)
    Path("s", name).write_text("mine")
    assert "is not a sweep's" in sweep("seed: [1]", "--force").err
    assert Path("s", name).read_text() == "mine"


def test_a_sweep_is_not_replaced_under_its_worker(sweep):  # noqa: F811
    sweep("seed: [1]")
    with SweepFolder(Path("s")).working():
        assert "Another process" in sweep("seed: [2]", "--force").err
        shutil.copytree("s", "killed")
    assert RunFolder(Path("s/trial-001")).last_epoch() == 1
    SweepFolder(Path("killed")).clear(None)
    assert not list(Path("killed").iterdir())


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (RuntimeError("write failed: No space left on device"), "cannot be written"),
        (KeyError("x"), "a fault of ports"),
    ],
)
def test_a_fault_of_the_disk_or_of_ports_fails_no_trial(sweep, monkeypatch, error, words):  # noqa: F811
    def fail(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "save", fail)
        outcome = sweep("seed: [1]")
    assert (outcome.status, words in outcome.err) == (2, True)
    assert sweep("seed: [1]").status == 0
    assert [each.state for each in trials()] == ["complete"]


def test_settings_that_take_too_much_memory_fail_their_trial(sweep, monkeypatch):  # noqa: F811
    monkeypatch.setattr(Trainer, "train_epoch", lambda *_: torch.empty(2**60))
    assert "No trial completed" in sweep("seed: [1]").err


def test_only_deaths_count_against_a_trial(tmp_path):
    (tmp_path / "s.yaml").write_text("method: grid\nparameters: {framework: torch, seed: [1]}")
    with storage.open_storage(storage.parse_url(None, tmp_path / "study.db")) as database:
        study = Study(database, "sweep", read_plan(tmp_path / "s.yaml", {}, print))
        study.join({}, "")
        for _ in range(storage.RETRIES + 1):
            with pytest.raises(OSError, match="full"), study.attempt():
                raise OSError("full")
        states = []
        for _ in range(storage.RETRIES + 1):  # each is failed, and its copy is never written
            study.end(study.optuna.ask(), optuna.trial.TrialState.FAIL)
            study.join({}, "")
            states += [each.state for each in study.trials()]
    assert states == ["waiting"] * storage.RETRIES + ["failed"]

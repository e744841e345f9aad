import gc
import json
import socket
import subprocess
import sys
import time
import weakref
from pathlib import Path

import optuna
import pytest
import torch

from ports.runs import training
from ports.runs.folder import RunFolder
from ports.runs.sweeps import feeds, storage, trial, worker
from ports.runs.sweeps.folder import SweepFolder
from ports.runs.sweeps.plan import read_plan
from ports.runs.sweeps.study import Study

pytestmark = pytest.mark.filterwarnings("ignore:.*is experimental", "ignore:Heartbeat of storage")


@pytest.fixture
def sweep(ports, small_npz, monkeypatch):
    """Write a sweep file and run it into `s`, without the slow export unless it is asked for."""

    def sweep(parameters, *flags, top="method: grid", framework="torch", epochs=1, export=False):
        fixed = f"framework: {framework}, epochs: {epochs}, data: '{small_npz}'"
        Path("s.yaml").write_text(f"{top}\nparameters: {{{fixed}, {parameters}}}")
        with monkeypatch.context() as patch:
            if not export:
                patch.setattr(worker, "export_run", lambda *_: None)
            return ports("sweep", "s.yaml", "--out", "s", *flags)

    return sweep


def trials(folder="s"):
    return SweepFolder(Path(folder)).read().trials


def test_a_grid_over_both_frameworks(sweep, ports, small_npz, monkeypatch):
    opened, models, open_feed, make_trainer = [], [], feeds.open_feed, trial.make_trainer

    def watched(*arguments):
        trainer = make_trainer(*arguments)
        models.append(weakref.ref(trainer.model))
        return trainer

    monkeypatch.setattr(feeds, "open_feed", lambda *a: opened.append(a) or open_feed(*a))
    monkeypatch.setattr(trial, "make_trainer", watched)
    outcome = sweep("kernel_size_2: [3, 13]", framework="[keras, torch]", export=True)
    assert (outcome.status, outcome.err) == (0, "")
    assert [each.state for each in trials()] == ["complete", "failed"] * 2
    assert "kernel_size_2 = 13 is too large" in trials()[1].error
    assert len(opened) == 1
    gc.collect()
    assert [model() for model in models] == [None, None]

    (exported,) = Path("s").glob("*/model.onnx")
    best = min(trials()[::2], key=lambda each: each.value)
    assert exported.parent.name == f"trial-00{best.number}"
    assert "is too large" in Path("s/report.html").read_text()


def test_a_trial_is_the_run_that_train_makes(sweep, ports, monkeypatch):
    sweep("lr: [1e-2, 1e-3]")
    monkeypatch.setattr(training, "write_onnx", lambda *_: 0)
    ports("train", "--config", "s/trial-002/config.yaml", "--out", "alone")
    assert RunFolder(Path("alone")).read_metrics()[0]["val_loss"] == trials()[1].value


def test_pruning_and_the_report(sweep):
    top = "method: grid\nearly_terminate: {type: hyperband, min_iter: 1, eta: 2}"
    sweep("lr: [1e-7, 1e-6, 1e-4, 1e-3, 1e-9]", top=top, epochs=2)
    assert [(each.state, len(each.curve)) for each in trials()] == [
        *[("complete", 2)] * 4,
        ("pruned", 1),
    ]
    page = Path("s/report.html").read_text()
    assert all(words in page for words in ("Parallel coordinates", "PED-ANOVA", "1 pruned"))


@pytest.mark.parametrize("method", ["random", "bayes"])
def test_raising_the_cap_adds_new_trials(sweep, method):
    rate = "lr: {min: 1e-4, max: 1e-2, distribution: log_uniform_values}"
    sweep(rate, top=f"method: {method}\nrun_cap: 1")
    (first,) = trials()
    assert "Trial 1/" not in sweep(rate, top=f"method: {method}\nrun_cap: 2").out
    assert trials()[0] == first
    assert len({each.settings["lr"] for each in trials()}) == 2


def test_a_target_ends_the_sweep(sweep):
    outcome = sweep("seed: [1, 2]", top="method: grid\nmetric: {name: val_loss, target: 9}")
    assert "target of 9 is reached" in outcome.out
    assert len(trials()) == 1


def test_a_killed_workers_trial_goes_on_from_its_checkpoint(sweep, ports, monkeypatch):
    assert sweep("seed: [1, 2]", epochs=6, top="method: grid\nrun_cap: 1").status == 0
    (finished,) = trials()
    Path("s.yaml").write_text(Path("s.yaml").read_text().replace("run_cap: 1", ""))
    command = [sys.executable, "-m", "ports", "sweep", "s.yaml", "--out", "s"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(Path("s").glob("trial-002/[!.]*/epoch-*")):
            time.sleep(0.005)
        process.kill()
    monkeypatch.setattr(storage, "GRACE_SECONDS", 1)
    assert "Resuming after epoch" in sweep("seed: [1, 2]", epochs=6).out
    first, second = trials()
    assert first == finished
    assert (second.state, second.attempts, len(second.curve)) == ("complete", 2, 6)


def test_a_worker_that_was_given_up_goes_on(sweep, monkeypatch):
    fit = trial.fit

    def given_up_once(*arguments):
        monkeypatch.setattr(trial, "fit", fit)
        other = optuna.load_study(study_name="sweep", storage="sqlite:///s/study.db")
        other.tell(0, state=optuna.trial.TrialState.FAIL)
        optuna.storages.RetryHeartbeatStaleTrialCallback()(other, other.trials[0])
        return fit(*arguments)

    monkeypatch.setattr(trial, "fit", given_up_once)
    assert "silent for too long" in sweep("seed: [1]").out
    assert [(each.state, each.attempts) for each in trials()] == [("complete", 2)]


def test_a_worker_without_the_device_leaves_the_trial_to_others(sweep, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no GPU" in sweep("seed: [1]", "--device", "cuda").err
    assert sweep("seed: [1]").status == 0
    assert [each.state for each in trials()] == ["complete"]


def test_a_race_for_the_last_trial_skips_no_grid_point(sweep):
    capped = "method: grid\nrun_cap: 1"
    sweep("seed: [1, 2]", top=capped)
    with storage.open_storage(storage.parse_url(None, Path("s/study.db"))) as database:
        late = Study(database, "sweep", read_plan(Path("s.yaml"), {}, print))
        with late.attempt() as attempt:
            assert late.claim(attempt) is None
        assert len(late.trials()) == 1
    sweep("seed: [1, 2]")
    assert [(each.settings["seed"], each.state) for each in trials()] == [
        (1, "complete"),
        (2, "complete"),
    ]


def test_another_sweep_needs_force_which_spares_other_files(sweep):
    sweep("seed: [1, 2]")
    Path("s/trial-002/notes.txt").write_text("mine")
    before = trials()
    assert "These differ:\n  seed" in sweep("seed: [1, 3]").err
    assert "holds another study" in sweep("seed: [1, 2]", "--storage", "sqlite:///b.db").err
    assert trials() == before
    assert sweep("seed: [5]", "--force").status == 0
    assert len(trials()) == 1
    assert [path.name for path in Path("s/trial-002").iterdir()] == ["notes.txt"]


def test_a_folder_of_other_files_is_refused(sweep):
    Path("s").mkdir()
    Path("s/report.html").write_text("mine")
    assert "is not empty" in sweep("seed: [1, 2]").err
    assert Path("s/report.html").read_text() == "mine"


def test_a_sweep_of_failures_is_not_called_done(sweep):
    outcome = sweep("lr: [1e30]", top="method: grid", epochs=2)
    assert outcome.status == 2
    assert "diverged" in outcome.err


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("postgresql://me:hunter2@127.0.0.1:{port}/db", "Cannot open postgresql://me:***@"),
        ("postgres://me@127.0.0.1:{port}/db?password=hunter2", "Cannot open"),
        ("postgresql://me:a@hunter2@127.0.0.1:{port}/db", "%40"),
        ("nosuch://me:hunter2@127.0.0.1:{port}/db", "Cannot open"),
        ("me:hunter2", "takes a URL"),
    ],
)
def test_a_password_is_never_shown(sweep, monkeypatch, url, message):
    monkeypatch.setattr(storage, "CONNECTIONS", 1)
    with socket.socket() as closed:  # bound, and not listening
        closed.bind(("127.0.0.1", 0))
        outcome = sweep("seed: [1]", "--storage", url.format(port=closed.getsockname()[1]))
    assert (outcome.status, message in outcome.err) == (2, True)
    stored = [json.loads(path.read_text()) for path in Path().glob("s/*.json")]
    assert "hunter2" not in f"{outcome}{stored}"

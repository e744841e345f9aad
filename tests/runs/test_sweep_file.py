import math
from pathlib import Path

import optuna
import pytest

from ports import PortsError
from ports.runs.sweeps.parameters import Choice, Range
from ports.runs.sweeps.plan import read_plan

FROM_WANDB = """\
program: train.py
project: mine
name: as typed
method: bayes
run_cap: 7
metric: {name: val_accuracy, target: .99}
early_terminate: {type: hyperband, max_iter: 27, s: 2}
command: ["${env}", python, "${program}", "${args}"]
parameters:
  framework: {distribution: categorical, values: [keras, "torch"]}
  lr: {distribution: uniform, min: 0, max: 1e-1}
  batch-size: {distribution: q_log_uniform_values, q: 8, min: 32, max: 256}
  filters_1: {min: 4, max: 16}
  epochs: {value: '3'}
  seed: 010
"""


@pytest.fixture
def read(tmp_path):
    def read(text, said=None, encoding="utf-8", **flags):
        (tmp_path / "s.yaml").write_text(text, encoding)
        return read_plan(tmp_path / "s.yaml", flags, ([] if said is None else said).append)

    return read


def sweep(parameters, top="method: random"):
    return f"{top}\nparameters: {{framework: {{value: torch}}, {parameters}}}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_written_for_wandb(read, encoding):
    said = []
    plan = read(FROM_WANDB, said, encoding)
    assert "program, command, project" in said[0]
    assert (plan.name, plan.trials, plan.fixed) == ("as typed", 7, {"epochs": 3, "seed": 10})
    assert (plan.file.metric.direction, plan.file.early_terminate.first_epoch) == ("maximize", 3)
    assert plan.swept == {
        "framework": Choice(("keras", "torch")),
        "lr": Range(0, 0.1, whole=False, log=False, q=None),
        "batch_size": Range(32, 256, whole=True, log=True, q=8),
        "filters_1": Range(4, 16, whole=True, log=False, q=None),
    }
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    sizes = {plan.swept["batch_size"].suggest(study.ask(), "size") for _ in range(40)}
    assert len(sizes) > 10
    assert sizes <= set(range(32, 257, 8))


def test_log_uniform_takes_exponents(read):
    rate = read(sweep("lr: {distribution: log_uniform, min: -9, max: -2}")).swept["lr"]
    assert (rate.low, rate.high, rate.log) == (math.exp(-9), math.exp(-2), True)


def test_a_grid_lists_ranges_and_drops_repeats(read):
    parameters = "lr: {min: .1, max: .3, q: .1}, seed: {min: 0, max: 1}, epochs: [2, 2.0]"
    plan = read(sweep(parameters, "method: grid"))
    points = [plan.grid_point(index) for index in range(plan.trials)]
    assert points == [{"lr": lr, "seed": seed} for lr in (0.1, 0.2, 0.3) for seed in (0, 1)]


def test_the_example_with_other_data():
    plan = read_plan(Path(__file__).parents[2] / "examples/sweep.yaml", {"data": "a.npz"}, print)
    assert list(plan.swept) == ["framework", "kernel_size_1", "kernel_size_2"]
    assert (plan.trials, plan.fixed["data"]) == (18, "a.npz")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "method: Field required"),
        ("method: grid\nparameters: {lr: [1, 2]}", "add `framework"),
        (sweep("learning_rate: [1, 2]"), r"learning_rate \(did you mean lr"),
        (sweep("dropout: [.1, .2]"), "dropout: not a run setting"),
        (sweep("lr: {distribution: normal, mu: 1}"), "distribution = normal"),
        (sweep("lr: {values: [1, 2], probabilities: [.5, .5]}"), "probabilities: this key is not"),
        (sweep("lr: {values: [1], min: 1, max: 2}"), "give one of"),
        (sweep("lr: {min: 1}"), "give one of"),
        (sweep("lr: {values: []}"), "at least 1 item"),
        (sweep("lr: {min: 2, max: 1}"), "is above max"),
        (sweep("lr: {min: 1e-4, max: .1, distribution: log_uniform}"), "write log_uniform_values"),
        (sweep("lr: {min: 0, max: 1, distribution: log_uniform_values}"), "min above 0"),
        (sweep("lr: {min: .1, max: 1}", "method: grid"), "a grid needs `values`"),
        (sweep("epochs: {min: 1.5, max: 3}"), "1.5: Input should be a valid integer"),
        (sweep("epochs: [0, 1]"), "0: Input should be greater"),
        (sweep("model: [vgg, lenet]"), "vgg is not one of"),
        (sweep("model: {min: 1, max: 2}"), "list `values`"),
        (sweep("lr: 1"), "all trials would be alike"),
        (sweep("lr: [1, 2]", "method: grid\nepochs: 3"), "goes under `parameters`"),
        (sweep("lr: [1, 2]", "method: grid\ncontroller: {type: local}"), "controller: this key"),
        (sweep("lr: [1, 2]", "method: grid\nmetric: {name: loss}"), "records only train_loss"),
        (sweep("lr: [1, 2]", "method: grid\nmetric: val_loss"), "indented"),
        (sweep("lr: [1, 2]", "method: grid\nearly_terminate: {type: hyperband}"), "`min_iter`"),
        (sweep("seed: {min: 0, max: 4000000000}", "method: grid"), "up to 1,000 values"),
        (sweep("seed: {min: 1, max: 999}, epochs: {min: 1, max: 99}", "method: grid"), "10,000"),
    ],
)
def test_mistakes_are_named(read, text, message):
    with pytest.raises(PortsError, match=message):
        read(text)

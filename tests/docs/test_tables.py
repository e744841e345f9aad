"""What the look-up tables and the playbook say is true of the installed libraries."""

import ast
import inspect
import re

import numpy as np
import pytest
import torch
import typer

import ports
from keras_ref.compat import optimizers as keras_optimizers
from parity.guide.pages import GUIDE, PYTHON
from ports import tolerances
from ports.cli import models, preprocessing, runs
from torch_impl.compat import optimizers as torch_optimizers

TEXT = (GUIDE / "tables.md").read_text()
SECTIONS = dict(section.split("\n", 1) for section in TEXT.split("\n## ")[1:])
NAMES = {}
exec(PYTHON.search(TEXT)[1], NAMES)


def rows(section):
    """Of each cell, the pieces of code in it."""
    lines = [line for line in SECTIONS[section].splitlines() if line.startswith("|")][2:]
    assert lines
    return [[re.findall(r"`(.+?)`", cell) for cell in line.split("|")[1:-1]] for line in lines]


def from_libraries(cells):
    return [code for cell in cells for code in cell if code.split(".")[0] in NAMES]


def parameters(code):
    return inspect.signature(eval(code.partition("(")[0], NAMES)).parameters


def exists(code):
    """The name, and each argument that is a keyword or a bare word."""
    node = ast.parse(code, mode="eval").body
    try:
        eval(code.partition("(")[0], NAMES)
    except AttributeError:
        return False
    if not isinstance(node, ast.Call):
        return True
    named = {word.id for word in node.args if isinstance(word, ast.Name)}
    return named | {keyword.arg for keyword in node.keywords} <= parameters(code).keys()


@pytest.mark.parametrize("section", sorted(SECTIONS.keys() - {"Weight layouts", "Schedules"}))
def test_names_and_arguments_exist(section):
    first = section == "Removed APIs"
    codes = [code for row in rows(section) for code in from_libraries(row[first:])]
    assert codes
    assert [code for code in codes if not exists(code)] == []


def test_removed_apis_are_gone():
    assert [code for gone, _ in rows("Removed APIs") for code in gone if exists(code)] == []


def test_exact_optimizers_exist():
    named = {name for row in rows("Optimizers") for name in row[-1]}
    assert named and named <= {*dir(keras_optimizers), *dir(torch_optimizers)}


def test_defaults():
    for code in (code for row in rows("Defaults that differ") for code in from_libraries(row)):
        shown = eval(f"dict({code.partition('(')[2]}", NAMES)
        assert {name: parameters(code)[name].default for name in shown} == shown, code


@pytest.mark.parametrize("row", rows("Weight layouts"), ids=lambda row: row[0][0])
def test_a_weight_layout(row):
    layer, shapes, module = (eval(f"[{cell[0]}]", NAMES) for cell in row[:3])
    (layer,), (module,), random = layer, module, np.random.default_rng(0)
    kind = type(module).__name__
    rank = 4 if "2d" in kind else 2 if kind in ("Linear", "BatchNorm1d") else 3
    x = random.normal(size=(2, *[5] * (rank - 2), 4)).astype("float32")
    inputs = [x] * (3 if "Attention" in kind else 1)
    layer(*inputs)
    assert [weight.shape for weight in layer.get_weights()] == shapes

    w = [random.uniform(0.1, 0.6, shape).astype("float32") for shape in shapes]
    layer.set_weights(w)
    arrays = map(torch.tensor, eval(row[3][0], NAMES | {"w": w}))
    module.eval().load_state_dict(dict(zip(module.state_dict(), arrays, strict=True)))
    channels = 1 if "Conv" in kind else -1
    result = module(*(torch.tensor(x).movedim(-1, channels) for x in inputs))
    result = (result[0] if isinstance(result, tuple) else result).movedim(channels, -1)
    error = tolerances.relative_error(result.detach().numpy(), layer(*inputs).numpy())
    assert error <= tolerances.OUTPUTS


@pytest.mark.parametrize("row", rows("Schedules"), ids=lambda row: row[0][0])
def test_a_schedule(row):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    schedule, scheduler = (eval(cell[0], NAMES | {"o": optimizer}) for cell in row)
    rates = []
    for _ in range(12):
        rates += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    expected = [float(schedule(step)) for step in range(12)]
    assert tolerances.relative_error(rates, expected) <= tolerances.OUTPUTS


def test_the_playbooks_commands_and_options_exist():
    app = typer.Typer()
    for command in (*models.COMMANDS, *preprocessing.COMMANDS, *runs.COMMANDS):
        app.command()(command)
    commands = typer.main.get_command(app).commands
    lines = re.findall(r"^ports (\S+) (.*)", (GUIDE / "playbook.md").read_text(), re.MULTILINE)
    assert lines
    for name, arguments in lines:
        known = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert set(re.findall(r"--[\w-]+", arguments)) <= known


def test_the_playbooks_test_passes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keras, names = NAMES["keras"], {}
    keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)]).save("model.keras")
    (tmp_path / "net.py").write_text("from torch import nn\nNet = lambda: nn.Linear(4, 3)\n")
    assert ports.transfer_weights("model.keras", "net.py:Net", out="net.safetensors").ok
    exec(PYTHON.search((GUIDE / "playbook.md").read_text())[1], names)
    names["test_the_port_matches"]()

import base64
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from ports.report import page
from ports.runs.curves import overfitting_start
from ports.runs.evaluation import evaluate
from ports.runs.folder import RunFolder
from ports.runs.views.runs import RunsView


def test_two_frameworks_on_one_page(ports, finished_runs):
    arguments = "report", finished_runs / "torch", finished_runs / "keras", "--out", "r.html"
    assert ports(*arguments).status == 0
    html = Path("r.html").read_text()
    assert (html.count('class="plot"'), html.count('class="picture"')) == (2, 24)
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', html))
    differing = html.partition("Settings that differ")[2].partition("</thead>")[0]
    assert re.findall("<th>(.*?)</th>", differing) == ["run", "framework"]
    assert "--force" in ports(*arguments).err


def test_the_matrix_and_the_mistakes_match_the_run(torch_run, sample):
    result = evaluate(torch_run, None, None, None, print)
    counts = np.array([row for _, row, _ in RunsView.confusion(result)[1]])
    accuracy = RunFolder(torch_run).read_metrics()[-1]["val_accuracy"]
    assert counts.trace() / counts.sum() == pytest.approx(accuracy, abs=2e-3)
    assert counts.sum(1).tolist() == np.bincount(sample["y_test"]).tolist()
    for mistake in result.worst:
        index = int(mistake.source.split()[-1])
        assert mistake.label == str(sample["y_test"][index]) != mistake.prediction
        assert np.array_equal(mistake.pixels[..., 0], sample["x_test"][index])


def test_a_run_without_its_data_keeps_its_curves(ports, torch_run):
    run = shutil.move(torch_run, torch_run.with_name("<b>x&y"))
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("data: sample", "data: /gone/<i>.npz"))
    assert ports("report", run, "--out", "r.html").status == 0
    html = Path("r.html").read_text()
    assert html.count('class="plot"') == 2
    assert "&lt;i&gt;.npz does not exist" in html
    assert "&lt;b&gt;x&amp;y" in html
    assert "<b>x" not in html


@pytest.mark.filterwarnings("ignore:Glyph")
def test_a_name_in_a_plot_is_text():
    name = r"$\nosuch$ <b>猫</b>"
    figure, axes = page.new_plot()
    axes.set_xticks([0], [name])
    drawing = base64.b64decode(re.search('base64,(.*)"', page.inline_figure(figure, "plot"))[1])
    assert name in ElementTree.fromstring(drawing).itertext()


@pytest.mark.parametrize(
    ("held_out", "start"),
    [
        ([1, 0.5, 0.6, 0.7], 3),
        ([1, 0.5, 0.4, 0.3], None),
        ([1, 0.6, 0.5, 0.7], None),
        ([1, 0.5, 0.7, 0.505], None),
    ],
)
def test_where_overfitting_starts(held_out, start):
    lines = [{"epoch": n, "train_loss": 1 / n, "val_loss": v} for n, v in enumerate(held_out, 1)]
    assert overfitting_start(lines) == start


@pytest.mark.parametrize(
    ("metrics", "message"), [("", "no epoch yet"), ('{"epoch": 1}', "lacks some of epochs")]
)
def test_damaged_metrics_are_named(ports, torch_run, metrics, message):
    (torch_run / "metrics.jsonl").write_text(metrics)
    assert message in ports("report", torch_run, "--out", "r.html").err
    assert not Path("r.html").exists()


def test_too_many_runs(ports):
    assert "up to 20 runs" in ports("report", *range(21), "--out", "r.html").err

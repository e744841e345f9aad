"""A comparison's report, as a page."""

from pathlib import Path

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.ticker import FormatStrFormatter, MaxNLocator, NullFormatter

from ports.report import comparison
from ports.report.page import FRAMEWORK_COLOURS, INK, TEMPLATES, inline_figure, new_plot, write_page
from ports.report.result import Report

FLOOR = 1e-9  # where an error of zero is drawn
BAD = "#cf222e"  # as --bad in base.html


def write_comparison(report: Report, path: Path) -> None:
    write_page(
        path,
        TEMPLATES / "comparison.html",
        report=report,
        verdict=comparison.verdict(report),
        caveats=list(comparison.caveats(report)),
        groups=comparison.grouped(report.findings),
        place_of=comparison.place_of,
        causes=comparison.causes_by_layer(report),
        heat=_heat,
        depth=_depth(report) if report.layers else None,
        losses=_losses(report) if report.losses else None,
        colours=FRAMEWORK_COLOURS,
    )


def _depth(report: Report) -> Markup:
    figure, axes = new_plot(11, 2.8)
    errors = [np.nan if layer.error is None else max(layer.error, FLOOR) for layer in report.layers]
    axes.plot(range(1, len(errors) + 1), errors, "o-", color=INK, ms=4, lw=1, label="the layer")
    places = {(layer.keras, layer.torch): place for place, layer in enumerate(report.layers, 1)}
    marks = [
        (places[finding.layer], max(finding.error, FLOOR))
        for finding in report.findings
        if finding.error and finding.layer in places
    ]
    if marks:
        axes.plot(*zip(*marks, strict=True), "D", color=BAD, ms=6, label="a finding at or after it")
    axes.axhline(report.tolerance or 0, color=BAD, linestyle="--", lw=1, label="the tolerance")
    axes.set(yscale="log", xlabel="layer, in data-flow order", ylabel="error / scale")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(FormatStrFormatter("%.0e"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    return inline_figure(figure, "The error along the depth of the model")


def _losses(report: Report) -> Markup:
    figure, axes = new_plot(11, 2.8)
    for (side, losses), style in zip(report.losses.items(), ("o-", "x--"), strict=True):
        steps = range(1, len(losses) + 1)
        axes.plot(steps, losses, style, color=FRAMEWORK_COLOURS[side], label=side.label)
    axes.set(xlabel="step", ylabel="loss")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(frameon=False, fontsize=9)
    return inline_figure(figure, "Both models' losses, step by step")


def _heat(errors: np.ndarray) -> np.ndarray:
    shares = np.nan_to_num(errors / errors.max())
    return matplotlib.colormaps["Reds"](shares, bytes=True)[..., :3]

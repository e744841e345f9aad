"""The last touches to a comparison's report."""

import os

from ports.report.result import Report


def conclude(report: Report, first: object, second: object, *, training: bool) -> None:
    """Name the two models, and give the verdict. Findings in training count only if asked for."""
    report.models = [_title_of(first), _title_of(second)]
    report.not_compared = list(dict.fromkeys(report.not_compared))
    report.ok = not report.findings if training else report.agrees


def _title_of(model: object) -> str:
    return str(model) if isinstance(model, str | os.PathLike) else type(model).__name__

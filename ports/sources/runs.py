"""A run folder as a model. `runs/` is slow to import, so that waits until there is one."""

import os
from pathlib import Path

from ports import tolerances
from ports.frameworks.opened import Opened
from ports.graph.training import Parts
from ports.report.result import Report


def is_run(model: object) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model, "config.yaml").is_file()


def open_run(path: Path) -> Opened:
    from ports.runs.folder import RunFolder

    folder = RunFolder(path)
    config, _ = folder.read_config()
    height, width, channels = config.preprocessing.shape
    trainer = folder.load_trainer(folder.saved_epoch(None))
    opened = Opened(trainer.model, input_shapes=[f"{channels},{height},{width}"])
    if optimizer := getattr(trainer, "optimizer", None):
        opened.parts = Parts(optimizer, "torch.nn.functional:cross_entropy")
    return opened


def export_run(run: Path, out: Path, opset: int, force: bool) -> Report:
    """A run exports itself, since its file also holds its classes and its preprocessing."""
    from ports.runs import export

    error = export.export_run(run, out, opset, force)
    return Report(ok=True, error=error, tolerance=tolerances.OUTPUTS)

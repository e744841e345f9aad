"""Weights & Biases. Its own variables, such as `WANDB_MODE`, say where the data goes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ports.runs.folder import Metrics
from ports.runs.tracking import PREDICTIONS, Sample

# Unless this is set before the import, the client reports its errors and usage to its makers.
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

import wandb


class Client:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "ports"),
            name=os.environ.get("WANDB_NAME", "/".join(folder.resolve().parts[-2:])),
            dir=folder.resolve(),
            config=settings,
            # By default it also sends the output, the command line (which may hold a database's
            # password), the git state, the package list and readings of the machine.
            settings=wandb.Settings(
                console="off",
                disable_git=True,
                save_code=False,
                quiet=True,
                reinit="create_new",
                x_disable_machine_info=True,
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
            ),
        )

    def log(self, epoch: int, metrics: Metrics, samples: Sequence[Sample]) -> None:
        images = [wandb.Image(sample.pixels, caption=sample.caption) for sample in samples]
        shown = {PREDICTIONS: images} if images else {}
        self._run.log({"epoch": epoch, **metrics, **shown}, step=epoch, commit=True)

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))

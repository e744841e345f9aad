"""Exporting a run to ONNX. The file takes its name only once it has been run and checked."""

from pathlib import Path

import numpy as np
import onnx

from ports import tolerances
from ports.errors import MismatchError
from ports.files import atomic, new_file
from ports.frameworks.host import borrowed
from ports.frameworks.onnx import OPSET, exported
from ports.frameworks.process import silenced
from ports.frameworks.trainer import Preprocessing, Trainer
from ports.runs.classifier import Classifier, metadata
from ports.runs.folder import RunFolder

CHECKED_BATCH_SIZES = (1, 3, 16)


def export_run(run: Path, out: Path, opset: int = OPSET, force: bool = False) -> float:
    """Export a run's last checkpoint, and give the measured error."""
    folder = RunFolder(run)
    config, record = folder.read_config()
    read = [folder.config_file, folder.metrics_file, *(path for _, path in folder.checkpoints())]
    with new_file(out, force, read) as draft, borrowed():
        trainer = folder.load_trainer(folder.saved_epoch(None))
        return write_onnx(trainer, record.class_names, config.preprocessing, draft, opset)


def write_onnx(
    trainer: Trainer,
    class_names: list[str],
    preprocessing: Preprocessing,
    out: Path,
    opset: int = OPSET,
) -> float:
    with silenced():
        proto = exported(lambda: trainer.to_onnx(opset), opset)
    onnx.helper.set_model_props(proto, metadata(class_names, preprocessing, trainer.channels_first))
    with atomic(out) as draft:
        draft.write_bytes(proto.SerializeToString())
        error = _largest_error(Classifier(draft), trainer)
        if error > tolerances.OUTPUTS:
            raise MismatchError(
                f"The ONNX export differs from the model by {error:.1e} of the output's scale, "
                f"and the limit is {tolerances.OUTPUTS:.0e}. {out.name} was not written."
            )
    return error


def _largest_error(file: Classifier, trainer: Trainer) -> float:
    steps, random = file.preprocessing, np.random.default_rng(0)
    batches = (
        steps.scale(random.integers(0, 256, (size, *steps.shape))) for size in CHECKED_BATCH_SIZES
    )
    return max(tolerances.relative_error(file.logits(x), trainer.logits(x)) for x in batches)

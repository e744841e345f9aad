"""Converting a model: read, plan, write, verify. Only a verified port reaches its folder."""

import os
import tempfile
from pathlib import Path
from typing import Any

from ports import sources
from ports.checking import worker
from ports.conversion import training
from ports.conversion.stages import WRITERS, write_verified
from ports.errors import PortsError
from ports.files import PARTIAL
from ports.frameworks.host import borrowed
from ports.graph.training import Parts
from ports.report.result import Report
from ports.sources.given import Given

# The report comes last, and says that the rest is whole.
FILES = (
    "weights.safetensors",
    "constants.safetensors",
    "model.keras",
    "constants.npz",
    *training.FILES,
    "model.py",
    "report.json",
)
PathLike = str | os.PathLike[str]


def convert(
    model: Any,
    *,
    to: str,
    out: PathLike,
    example: Any = None,
    input_shape: Any = None,
    weights: PathLike | None = None,
    args: dict[str, Any] | None = None,
    custom_objects: PathLike | dict[str, Any] | None = None,
    keep_layout: bool = False,
    trust: bool = False,
    force: bool = False,
    **setup: Any,
) -> Report:
    """Write a model as source of the other framework, and prove that the two agree.

    `setup` is what a file does not hold of training: `optimizer`, `loss`, `optimizer_state`,
    `scheduler`, `steps_per_epoch` and `clip` for PyTorch, and `class_weight` for Keras.

    Raises `PortsError` for what cannot be ported, and `MismatchError` if the check fails.
    """
    if to not in WRITERS:
        raise PortsError(f"Cannot convert to {to}: choose torch or keras.")
    folder = Path(out).absolute()
    if folder.exists() and not folder.is_dir():
        raise PortsError(f"{out} is a file; name a folder to write.")
    if folder.exists() and any(folder.iterdir()) and not force:
        raise PortsError(
            f"{out} is not empty. Choose another --out, or pass --force to write into it."
        )
    given, parts = Given(input_shape, example), Parts(**setup)

    with worker.process(to) as runner, borrowed():
        opened = sources.open_model(model, sources.Options(weights, args, custom_objects, trust))
        nearest = next(place for place in (folder, *folder.parents) if place.exists())
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=nearest) as scratch:
            draft = Path(scratch, "port")
            draft.mkdir()
            report = write_verified(opened, given, parts, to, keep_layout, draft, runner)
            (draft / "report.json").write_text(report.to_json(), encoding="utf-8")
            _publish(draft, folder)
    return report


def _publish(draft: Path, folder: Path) -> None:
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft.rename(folder)
        return
    for name in reversed(FILES):
        (folder / name).unlink(missing_ok=True)
    for name in FILES:
        if (draft / name).exists():
            (draft / name).rename(folder / name)

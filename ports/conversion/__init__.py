"""Converting a model: read, plan, write, verify. Only a verified port reaches its folder."""

import os
import tempfile
from pathlib import Path
from typing import Any

from ports.conversion import inputs, sources
from ports.conversion.verify import verify
from ports.errors import PortsError
from ports.files import PARTIAL
from ports.frameworks import fresh
from ports.frameworks.keras.load import deep_recursion
from ports.frameworks.torch.write import write
from ports.report.result import Report

# The report comes last, and says that the rest is whole.
FILES = ("weights.safetensors", "constants.safetensors", "model.py", "report.json")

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
) -> Report:
    """Write a Keras model as PyTorch source with its weights, and prove that the two agree.

    Raises `PortsError` for what cannot be ported, and `MismatchError` if the check fails.
    """
    if to != "torch":
        raise PortsError(
            f"Cannot convert to {to}: only Keras to PyTorch (--to torch) is supported."
        )
    folder = Path(out).absolute()
    if folder.exists() and not folder.is_dir():
        raise PortsError(f"{out} is a file; name a folder to write.")
    if folder.exists() and any(folder.iterdir()) and not force:
        raise PortsError(
            f"{out} is not empty. Choose another --out, or pass --force to write into it."
        )
    given = inputs.Given(input_shape, example)

    with fresh.process(to) as runner, deep_recursion():
        source, graph, not_compared = sources.read_keras(
            model, given, Path(weights) if weights else None, args or {}, custom_objects, trust
        )
        nearest = next(place for place in (folder, *folder.parents) if place.exists())
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=nearest) as scratch:
            draft = Path(scratch, "port")
            draft.mkdir()
            port = write(graph, draft, keep_layout)
            runner.send(draft)
            report = verify(source, port, given, runner)
            report.not_compared += not_compared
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

"""Converting a model: read, plan, write, verify. Only a verified port reaches its folder."""

import os
import tempfile
from pathlib import Path
from typing import Any

from ports.conversion import inputs, sources, training
from ports.conversion.cases import Cases
from ports.conversion.verify import verify
from ports.errors import PortsError, listed
from ports.files import PARTIAL
from ports.frameworks import fresh
from ports.frameworks.keras import write as keras_writer
from ports.frameworks.keras.load import deep_recursion
from ports.frameworks.torch import write as torch_writer
from ports.graph.core import Graph, Unsupported
from ports.graph.training import Parts
from ports.report.result import Report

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
WRITERS = {"keras": keras_writer.write, "torch": torch_writer.write}
WAYS_OUT = {
    "torch": "Port each with ports.register in a --custom-objects file, or change the model.",
    "keras": "Write these with other functions: docs/support.md lists those that are read.",
}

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
    given, parts = inputs.Given(input_shape, example), Parts(**setup)

    with fresh.process(to) as runner, deep_recursion():
        opened = sources.open_model(model, sources.Options(weights, args, custom_objects, trust))
        if opened.framework == to:
            raise PortsError(f"That is a {sources.TITLES[to]} model already.")
        parts = opened.parts if opened.parts and parts == Parts() else parts
        training.check_parts(opened, parts)
        source = sources.source_of(opened, given)
        graph = sources.graph_of(source, given)
        _refuse_unsupported(graph, WAYS_OUT[to])
        nearest = next(place for place in (folder, *folder.parents) if place.exists())
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=nearest) as scratch:
            draft = Path(scratch, "port")
            draft.mkdir()
            port = WRITERS[to](graph, draft, keep_layout)
            runner.send(draft)
            cases = Cases(source, port.plan, given)
            report = verify(source, port, cases, runner)
            training.carry(opened, source, port, parts, cases[1], runner, draft, report)
            report.not_compared += opened.not_compared
            (draft / "report.json").write_text(report.to_json(), encoding="utf-8")
            _publish(draft, folder)
    return report


def _refuse_unsupported(graph: Graph, way_out: str) -> None:
    problems: dict[tuple[str, str], None] = {}
    for node in graph.nodes:
        if isinstance(node.op, Unsupported):
            name, kind, place = node.origin.name, node.origin.kind, node.origin.place
            problems[f"{name} ({', '.join(filter(None, (kind, place)))})", node.op.reason] = None
    if problems:
        lines = [f"{layer}: {why}" for layer, why in problems]
        raise PortsError("These layers cannot be ported exactly:", *listed(lines, 100), way_out)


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

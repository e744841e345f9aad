"""Converting a model: read, plan, write, verify. Only a verified port reaches its folder."""

import os
from pathlib import Path
from typing import Any

from ports import sources
from ports.checking import worker
from ports.conversion import folder
from ports.conversion.stages import Target, write_verified
from ports.errors import PortsError
from ports.framework import KERAS_AND_TORCH, Framework
from ports.frameworks.host import borrowed
from ports.frameworks.opened import CustomObjects
from ports.frameworks.projects import imported_files
from ports.graph.training import Parts
from ports.report.result import Report
from ports.sources.given import Given, InputShape

PathLike = str | os.PathLike[str]


def convert(
    model: Any,
    *,
    to: str,
    out: PathLike,
    example: Any = None,
    input_shape: InputShape = None,
    weights: PathLike | None = None,
    args: dict[str, Any] | None = None,
    custom_objects: CustomObjects = None,
    keep_layout: bool = False,
    trust: bool = False,
    force: bool = False,
    **setup: Any,
) -> Report:
    """Write a model as source of the other framework, and prove that the two agree.

    `setup` is what a file does not hold of training: `optimizer`, `loss`, `optimizer_state`,
    `scheduler`, `steps_per_epoch` and `clip` for PyTorch, and `class_weight` and `callbacks` for
    Keras.

    Raises `PortsError` for what cannot be ported, and `MismatchError` if the check fails.
    """
    if to not in KERAS_AND_TORCH:
        raise PortsError(f"Cannot convert to {to}: choose torch or keras.")
    framework = Framework(to)
    given, parts = Given(input_shape, example), Parts(**setup)
    options = sources.Options(weights, args, custom_objects, trust)
    read = [model, example, weights, custom_objects, *setup.values(), sources.file_of(model)]

    with (
        borrowed(),
        folder.claimed(Path(out), force, read) as destination,
        worker.process(framework) as runner,
    ):
        opened = sources.open_model(model, options)
        target = Target(framework, keep_layout, destination.draft)
        report = write_verified(opened, given, parts, target, runner)
        destination.sources += (path for path in imported_files() if path.name in folder.FILES)
        destination.publish(report)
    return report

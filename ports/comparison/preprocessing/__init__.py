"""Comparing two functions from an image's path to an array.

Equality is decided on the outputs themselves. Probe images then say why they differ.
"""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ports.comparison.preprocessing.diagnosis import Diagnosis, layout
from ports.comparison.preprocessing.pipeline import TOLERANCE, Function, error, load
from ports.errors import PortsError
from ports.frameworks.host import borrowed
from ports.image_files import list_images
from ports.report.causes import Cause
from ports.report.result import Finding, Report

Place = str | os.PathLike[str]

MAX_IMAGES = 200
CAUSES = (  # in data-flow order
    *(
        Cause.RANDOM,
        Cause.JPEG_DECODER,
        Cause.EXIF_ROTATION,
        Cause.GREYSCALE,
        Cause.SHAPE,
        Cause.CROP,
        Cause.RESIZE_MODE,
    ),
    *(
        Cause.ANTIALIAS,
        Cause.CHANNEL_ORDER,
        Cause.PIXEL_SCALE,
        Cause.NORMALIZATION,
        Cause.LAYOUT,
        Cause.UNKNOWN,
    ),
)


@borrowed()
def compare_preprocessing(a: Function, b: Function, images: Place | Iterable[Place]) -> Report:
    """Name each way in which `a` and `b` differ, on `images` (files and folders) and on probes.

    Channels-first against channels-last is a finding, but the only one that leaves the report ok.
    """
    every = _listed(images)
    spread = np.linspace(0, len(every) - 1, min(len(every), MAX_IMAGES))
    paths = [every[round(place)] for place in spread]
    first, second = load("A", a), load("B", b)
    gaps = ["kinds of file that are not among these images, other than RGB JPEG and PNG"]
    if len(paths) < len(every):
        gaps.append(f"{len(every) - len(paths):,} of the {len(every):,} images")

    with np.errstate(all="ignore"), tempfile.TemporaryDirectory() as folder:
        errors = {path: error(first(path), second(path)) for path in paths}
        differing = sorted((p for p in paths if errors[p] > TOLERANCE), key=lambda p: -errors[p])
        diagnosis = Diagnosis(first, second, paths[0], differing)
        diagnosis.run(Path(folder))

    worst = max(errors.values())
    return Report(
        ok=not diagnosis.faults,
        findings=sorted([*diagnosis.faults, *layout(first, second, paths[0])], key=_in_order),
        not_compared=gaps + diagnosis.gaps,
        error=worst if np.isfinite(worst) else None,
        tolerance=TOLERANCE,
        models=[first.title, second.title],
    )


def _in_order(found: Finding) -> int:
    return CAUSES.index(found.cause)


def _listed(images: Place | Iterable[Place]) -> list[Path]:
    found: list[Path] = []
    for path in map(Path, [images] if isinstance(images, str | os.PathLike) else images):
        if not path.exists():
            raise PortsError(f"{path} does not exist.")
        if not (inside := list_images(path) if path.is_dir() else [path]):
            raise PortsError(f"{path} holds no images.")
        found += inside
    if not found:
        raise PortsError("No images were given.")
    return list(dict.fromkeys(found))

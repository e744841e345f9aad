"""Comparing two functions from an image's path to an array.

Equality is decided on the outputs themselves. Probes then say why they differ: temporary images,
each made to show one step of a pipeline. A level is a pixel's value, from 0 to 255.
"""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ports.comparison.preprocessing.diagnosis import Diagnosis, layout_remark
from ports.comparison.preprocessing.pipeline import TOLERANCE, Function, error, load
from ports.errors import PortsError
from ports.frameworks.host import borrowed
from ports.image_files import list_images
from ports.report.causes import Cause
from ports.report.result import Report, finite_or_none

PathLike = str | os.PathLike[str]

MAX_IMAGES = 200
# Findings are sorted as the steps come in a pipeline.
CAUSE_ORDER = (
    Cause.RANDOM,
    Cause.JPEG_DECODER,
    Cause.EXIF_ROTATION,
    Cause.GREYSCALE,
    Cause.SHAPE,
    Cause.CROP,
    Cause.RESIZE_MODE,
    Cause.ANTIALIAS,
    Cause.CHANNEL_ORDER,
    Cause.PIXEL_SCALE,
    Cause.NORMALIZATION,
    Cause.LAYOUT,
    Cause.UNKNOWN,
)


@borrowed()
def compare_preprocessing(
    a: Function, b: Function, images: PathLike | Iterable[PathLike]
) -> Report:
    """Name each way in which `a` and `b` differ, on `images` (files and folders) and on probes.

    Channels-first against channels-last is a finding, but the only one that leaves the report ok.
    """
    every = _image_paths(images)
    evenly_spread = np.linspace(0, len(every) - 1, min(len(every), MAX_IMAGES))
    paths = [every[round(index)] for index in evenly_spread]
    first, second = load("A", a), load("B", b)
    not_compared = ["kinds of file that are not among these images, other than RGB JPEG and PNG"]
    if len(paths) < len(every):
        not_compared.append(f"{len(every) - len(paths):,} of the {len(every):,} images")

    with np.errstate(all="ignore"), tempfile.TemporaryDirectory() as folder:
        errors = {path: error(first(path), second(path)) for path in paths}
        differing = [path for path in paths if errors[path] > TOLERANCE]
        differing.sort(key=lambda path: errors[path], reverse=True)
        diagnosis = Diagnosis(first, second, paths[0], differing)
        diagnosis.run(Path(folder))

    findings = [*diagnosis.faults, *layout_remark(first, second, paths[0])]
    return Report(
        ok=not diagnosis.faults,
        findings=sorted(findings, key=lambda finding: CAUSE_ORDER.index(finding.cause)),
        not_compared=not_compared + diagnosis.not_compared,
        error=finite_or_none(max(errors.values())),
        tolerance=TOLERANCE,
        models=[first.title, second.title],
    )


def _image_paths(images: PathLike | Iterable[PathLike]) -> list[Path]:
    found: list[Path] = []
    for path in map(Path, [images] if isinstance(images, str | os.PathLike) else images):
        if not path.exists():
            raise PortsError(f"{path} does not exist.")
        inside = list_images(path) if path.is_dir() else [path]
        if not inside:
            raise PortsError(f"{path} holds no images.")
        found += inside
    if not found:
        raise PortsError("No images were given.")
    return list(dict.fromkeys(found))

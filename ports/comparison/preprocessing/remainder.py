"""What still differs on an image, once the causes that the probes named are taken out."""

import dataclasses
import math
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from ports.comparison.preprocessing.colour import GREY_ROUNDING
from ports.comparison.preprocessing.colour_causes import GREY_FIX
from ports.comparison.preprocessing.pipeline import TOLERANCE, error
from ports.comparison.preprocessing.spatial_causes import JPEG_FIX, PILLOW_FIX
from ports.comparison.preprocessing.traits import Traits, finding
from ports.image_files import FORMATS
from ports.report.causes import Cause
from ports.report.result import Finding

# These cannot be undone on an output, as scaling and the order of channels can.
IRREVERSIBLE = {
    Cause.SHAPE,
    Cause.CROP,
    Cause.RESIZE_MODE,
    Cause.ANTIALIAS,
    Cause.LAYOUT,
    Cause.GREYSCALE,
}
MAP_SIDE = 128  # the most pixels along an error map


def unknown(path: Path, x: np.ndarray, y: np.ndarray, why: str = "for no known reason") -> Finding:
    """For the outputs `x` of A and `y` of B."""
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        why = "as an output is not finite"
    fix = "Mend any other finding, then compare the two functions' steps one by one."
    found = finding(Cause.UNKNOWN, f"They differ on {path.name}, {why}.", fix, error(x, y))
    if not found.error:
        return found
    stride = math.ceil(max(x.shape) / MAP_SIDE)
    by_pixel = np.abs(x - y).max(-1)
    return dataclasses.replace(found, error_map=by_pixel[::stride, ::stride].copy())


def remainder(a: Traits, b: Traits, path: Path, named: set[Cause]) -> Finding | None:
    """A finding for this image, unless the `named` causes explain how it differs."""
    read_a, read_b = (a.levels, b.levels) if a.colour and b.colour else (a.pipeline, b.pipeline)
    x, y = read_a(path), read_b(path)
    if error(x, y) <= TOLERANCE:
        return None
    if x.shape[-1] != y.shape[-1] and Cause.GREYSCALE not in named:
        cause = Cause.GREYSCALE if 1 in (x.shape[-1], y.shape[-1]) else Cause.SHAPE
        message = f"For {path.name}, A gives {x.shape[-1]} channel(s), and B {y.shape[-1]}."
        return finding(cause, message, GREY_FIX)
    if named & IRREVERSIBLE:  # so all that is left to ask is whether each side is understood
        odd = [
            side.pipeline.name for side in (a, b) if not (side.geometry and side.geometry.method)
        ]
        if not odd:
            return None
        return unknown(path, x, y, f"and no stock steps give the pixels of {' and '.join(odd)}")

    copy = a.probes.plain_copy(path)
    plain_x, plain_y = read_a(copy), read_b(copy)
    if error(plain_x, plain_y) <= TOLERANCE:
        return _in_reading(path, x, y, named)
    return _in_pixels(a, b, path, plain_x, plain_y)


def _in_reading(path: Path, x: np.ndarray, y: np.ndarray, named: set[Cause]) -> Finding | None:
    """The two agree on a PNG of the same pixels, so they read the file otherwise."""
    with Image.open(path, formats=FORMATS) as image:
        is_turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
        is_jpeg = image.format in ("JPEG", "MPO")
        kind = f"{image.format}, mode {image.mode}"
    if (is_turned and Cause.EXIF_ROTATION in named) or (is_jpeg and Cause.JPEG_DECODER in named):
        return None
    if is_turned:
        kind += ", with EXIF"
    elif is_jpeg:
        message = f"They differ on {path.name} ({kind}), and agree on a PNG of its pixels."
        return finding(Cause.JPEG_DECODER, message, JPEG_FIX, error(x, y))
    return unknown(path, x, y, f"in how they read the file ({kind})")


def _in_pixels(a: Traits, b: Traits, path: Path, x: np.ndarray, y: np.ndarray) -> Finding:
    """The two differ even on a PNG, so in what they do to the pixels."""
    size = error(x, y)
    if x.shape != y.shape:
        message = f"For {path.name}, A gives {x.shape} and B {y.shape}, channels last."
        return finding(Cause.SHAPE, message, "Resize to one height and width in both.")
    if not (a.colour and b.colour and a.geometry and b.geometry):
        if np.isfinite(size) and error(_standardised(x), _standardised(y)) <= TOLERANCE:
            message = f"On {path.name}, each channel of B is that of A, scaled and shifted."
            fix = "Use one fixed mean and std in both, or each image's own in both."
            return finding(Cause.NORMALIZATION, message, fix, size)
    elif (method := a.geometry.method) and method == b.geometry.method:
        is_slight = np.abs(x - y).max() / 255 <= GREY_ROUNDING
        if is_slight and a.colour.is_grey:
            return finding(Cause.GREYSCALE, "They round differently to grey.", GREY_FIX, size)
        if is_slight and a.geometry.rounds and a.geometry.step != 1 and method.kernel != "nearest":
            message = f"Both resize by {method}, but they round to 8 bits differently."
            return finding(Cause.RESIZE_MODE, message, PILLOW_FIX, size)
        if method.kernel == "nearest" and _differ_only_at_ties(path, x, y):
            message = "Both resize by nearest, but pick different pixels where two are as near."
            return finding(Cause.RESIZE_MODE, message, PILLOW_FIX, size)
    return unknown(path, x, y)


def _standardised(image: np.ndarray) -> np.ndarray:
    return (image - image.mean((0, 1))) / image.std((0, 1))


def _differ_only_at_ties(path: Path, x: np.ndarray, y: np.ndarray) -> bool:
    """Whether they agree but for samples that fall midway between two of the source's pixels."""
    with Image.open(path, formats=FORMATS) as image:
        width, height = image.size
    untied = np.ix_(_is_untied(height, x.shape[0]), _is_untied(width, x.shape[1]))
    return x[untied].size > 0 and error(x[untied], y[untied]) <= TOLERANCE


def _is_untied(source_size: int, output_size: int) -> np.ndarray:
    """For each output pixel, whether its centre misses the borders of the source's pixels."""
    doubled_centres = 2 * np.arange(output_size) + 1
    return doubled_centres * source_size % (2 * output_size) != 0

"""What still differs on an image, once the causes that the probes named are taken out."""

import dataclasses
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

SPATIAL = {Cause.SHAPE, Cause.CROP, Cause.RESIZE_MODE, Cause.ANTIALIAS, Cause.LAYOUT}
MAP_SIDE = 128


def unknown(path: Path, x: np.ndarray, y: np.ndarray, why: str = "for no known reason") -> Finding:
    if not (np.isfinite(x).all() and np.isfinite(y).all()):
        why = "as an output is not finite"
    fix = "Mend any other finding, then compare the two functions' steps one by one."
    found = finding(Cause.UNKNOWN, f"They differ on {path.name}, {why}.", fix, error(x, y))
    if not found.error:
        return found
    stride = -(-max(x.shape) // MAP_SIDE)
    return dataclasses.replace(found, error_map=np.abs(x - y).max(-1)[::stride, ::stride].copy())


def remainder(a: Traits, b: Traits, path: Path, named: set[str]) -> Finding | None:
    known = a.colour and b.colour
    read_a, read_b = (a.levels, b.levels) if known else (a.pipeline, b.pipeline)
    x, y = read_a(path), read_b(path)
    if error(x, y) <= TOLERANCE:
        return None
    if x.shape[-1] != y.shape[-1] and Cause.GREYSCALE not in named:
        message = f"For {path.name}, A gives {x.shape[-1]} channel(s), and B {y.shape[-1]}."
        return finding(
            Cause.GREYSCALE if 1 in (x.shape[-1], y.shape[-1]) else Cause.SHAPE, message, GREY_FIX
        )
    methods = [side.geometry and side.geometry.method for side in (a, b)]
    if named & {*SPATIAL, Cause.GREYSCALE}:  # these cannot be undone, so look at each side alone
        odd = " and ".join(name for name, method in zip("AB", methods, strict=True) if not method)
        return unknown(path, x, y, f"and no stock steps give the pixels of {odd}") if odd else None

    copy = a.probes.plain_copy(path)
    plain_x, plain_y = read_a(copy), read_b(copy)
    if error(plain_x, plain_y) <= TOLERANCE:
        return _in_reading(path, x, y, named)
    return _in_pixels(a, b, path, plain_x, plain_y)


def _in_reading(path: Path, x: np.ndarray, y: np.ndarray, named: set[str]) -> Finding | None:
    with Image.open(path, formats=FORMATS) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation, 1) != 1
        jpeg, kind = image.format in ("JPEG", "MPO"), f"{image.format}, mode {image.mode}"
    if (turned and Cause.EXIF_ROTATION in named) or (jpeg and Cause.JPEG_DECODER in named):
        return None
    if jpeg and not turned:
        message = f"They differ on {path.name} ({kind}), and agree on a PNG of its pixels."
        return finding(Cause.JPEG_DECODER, message, JPEG_FIX, error(x, y))
    return unknown(path, x, y, f"in how they read the file ({kind}{', with EXIF' * turned})")


def _in_pixels(a: Traits, b: Traits, path: Path, x: np.ndarray, y: np.ndarray) -> Finding:
    size = error(x, y)
    if x.shape != y.shape:
        message = f"For {path.name}, A gives {x.shape} and B {y.shape}, channels last."
        return finding(Cause.SHAPE, message, "Resize to one height and width in both.")
    if not (a.colour and b.colour and a.geometry and b.geometry):
        if np.isfinite(size) and _affine(x, y):
            message = f"On {path.name}, each channel of B is that of A, scaled and shifted."
            fix = "Use one fixed mean and std in both, or each image's own in both."
            return finding(Cause.NORMALIZATION, message, fix, size)
    elif (method := a.geometry.method) and method == b.geometry.method:
        slight = np.abs(x - y).max() / 255 <= GREY_ROUNDING
        if slight and a.colour.grey:
            return finding(Cause.GREYSCALE, "They round differently to grey.", GREY_FIX, size)
        if slight and a.geometry.rounds and a.geometry.step != 1 and method.kernel != "nearest":
            message = f"Both resize by {method}, but they round to 8 bits differently."
            return finding(Cause.RESIZE_MODE, message, PILLOW_FIX, size)
        if method.kernel == "nearest" and _only_at_ties(path, x, y):
            message = "Both resize by nearest, but pick different pixels where two are as near."
            return finding(Cause.RESIZE_MODE, message, PILLOW_FIX, size)
    return unknown(path, x, y)


def _affine(x: np.ndarray, y: np.ndarray) -> bool:
    x, y = ((z - z.mean((0, 1))) / z.std((0, 1)) for z in (x, y))
    return error(x, y) <= TOLERANCE


def _only_at_ties(path: Path, x: np.ndarray, y: np.ndarray) -> bool:
    """Whether they agree but for samples that fall midway between two of the source's pixels."""
    with Image.open(path, formats=FORMATS) as image:
        sizes = zip(image.size[::-1], x.shape[:2], strict=True)
    clear = np.ix_(*((2 * np.arange(new) + 1) * old % (2 * new) > 0 for old, new in sizes))
    return x[clear].size > 0 and error(x[clear], y[clear]) <= TOLERANCE

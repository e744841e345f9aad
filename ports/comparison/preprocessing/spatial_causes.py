"""Differences in which pixels are read: decoding, turning, cropping and resizing."""

from collections.abc import Iterator

import numpy as np

from ports.comparison.preprocessing.geometry import Geometry
from ports.comparison.preprocessing.pipeline import TOLERANCE, error
from ports.comparison.preprocessing.probes import Probes
from ports.comparison.preprocessing.resampling import Method
from ports.comparison.preprocessing.traits import Traits, finding
from ports.report.causes import Cause
from ports.report.result import Finding

JPEG_FIX = (
    'Decode with Pillow, torchvision or `tf.io.decode_jpeg(data, dct_method="INTEGER_ACCURATE")`, '
    "which agree."
)
PILLOW_FIX = "Resize with Pillow in both, or as float tensors in both."


def file_causes(a: Traits, b: Traits) -> Iterator[Finding]:
    for one, other in (a, b), (b, a):
        this, that = one.pipeline.name, other.pipeline.name
        if one.decoder_error > TOLERANCE >= other.decoder_error:
            message = f"{that} decodes a JPEG as Pillow does, and {this} does not."
            yield finding(Cause.JPEG_DECODER, message, JPEG_FIX, one.decoder_error)
        if one.exif_effect > TOLERANCE >= other.exif_effect:
            message = f"{this} turns a photo upright by its EXIF tag, and {that} does not."
            fix = "Do it in both or neither: `ImageOps.exif_transpose(image)`."
            yield finding(Cause.EXIF_ROTATION, message, fix, one.exif_effect)


def geometry_causes(a: Geometry, b: Geometry, probes: Probes) -> Iterator[Finding]:
    if a.transposed != b.transposed:
        message = f"{'A' if a.transposed else 'B'} swaps height and width."
        yield finding(Cause.LAYOUT, message, "Move the channels with `permute(2, 0, 1)`.")
    yield from _crop_causes(a, b, probes)
    yield from _resize_causes(a, b, probes)


def _crop_causes(a: Geometry, b: Geometry, probes: Probes) -> Iterator[Finding]:
    # Where the method is not known, half a pixel may be its doing.
    slack = 0.01 if a.method and b.method else 0.75 * max(a.step, b.step, 1)
    if np.abs(np.subtract(a.window, b.window)).max() <= slack:
        return
    height, width = probes.shape
    message = (
        f"Of an image {height} high and {width} wide, A keeps {_kept(a, probes)}, and B "
        f"{_kept(b, probes)}."
    )
    fix = (
        "Crop alike. `Resize(n)` keeps the aspect ratio, for `CenterCrop` to trim; "
        "`Resize((n, n))` and Keras's loaders squeeze the whole image in."
    )
    # The size is that of giving A the other window, and changing nothing else.
    method = a.method or Method("area")
    with_own, with_other = (method.resize(probes.texture, g.window, a.shape) for g in (a, b))
    yield finding(Cause.CROP, message, fix, error(with_own, with_other))


def _resize_causes(a: Geometry, b: Geometry, probes: Probes) -> Iterator[Finding]:
    if not (a.method and b.method):
        return
    if 1 in (a.step, b.step):  # it does not resize, so any method fits
        return
    message = f"A resizes by {a.method}, and B by {b.method}."
    # The size is that of giving A the other method, and changing nothing else.
    with_own = a.method.resize(probes.texture, a.window, a.shape)
    size = error(with_own, b.method.resize(probes.texture, a.window, a.shape))
    if (a.method.kernel, a.method.grid) != (b.method.kernel, b.method.grid):
        yield finding(Cause.RESIZE_MODE, message, f"Resize by {a.method} in B. {PILLOW_FIX}", size)
    if {a.method.antialias, b.method.antialias} == {True, False}:
        fix = (
            f"Pass `antialias={a.method.antialias}` in B, on a float tensor: Pillow's images are "
            "always antialiased."
        )
        yield finding(Cause.ANTIALIAS, message, fix, size)
    if a.method == b.method and a.rounds != b.rounds:
        rounder = "A" if a.rounds else "B"
        message = f"Both resize by {a.method}, but only {rounder} rounds the result to 8 bits."
        yield finding(Cause.RESIZE_MODE, message, PILLOW_FIX, 1 / 255)


def _kept(geometry: Geometry, probes: Probes) -> str:
    window = np.array(geometry.window)
    whole = [(0, size) for size in probes.shape]
    if np.abs(window - whole).max() < 0.5:
        return "all"
    rounded = window.round(1) + 0.0  # no negative zero
    rows, columns = (f"{start:g} to {end:g}" for start, end in rounded)
    kept = f"rows {rows} and columns {columns}"
    return f"{kept} (it pads)" if window.min() < -1 else kept

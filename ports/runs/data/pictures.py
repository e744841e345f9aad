"""An image file as a viewer shows it: upright, 8-bit, grey or RGB, on a white background."""

import io
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ports.frameworks.trainer import Preprocessing
from ports.image_files import FORMATS


def open_picture(path: Path) -> Image.Image:
    with path.open("rb") as file:
        image = Image.open(file, formats=FORMATS)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    return as_shown(image)


def is_plain(path: Path) -> bool:
    """Whether the stock loaders, which only open and convert, see what `open_picture` does."""
    with Image.open(path, formats=FORMATS) as image:
        upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
        return upright and image.mode in ("L", "RGB") and not image.has_transparency_data


def as_shown(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    elif image.mode == "CMYK" and "icc_profile" in image.info:
        image = _printed_colours(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def fit(image: Image.Image, steps: Preprocessing) -> np.ndarray:
    """Convert, then resize, as both stock loaders do. Only Pillow's own resize matches theirs."""
    mode = "L" if steps.channels == 1 else "RGB"
    image = image if image.mode == mode else image.convert(mode)
    resized = image.resize((steps.size, steps.size), Image.Resampling[steps.resize.upper()])
    return np.asarray(resized).reshape(steps.shape)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit or floating-point grey, which `convert` would clip."""
    values, white = np.asarray(image), 1 if image.mode == "F" else 65535
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(f"its values do not lie between 0 and {white}")
    grey = (values * np.float32(255 / white)).round().astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _printed_colours(image: Image.Image) -> Image.Image:
    from PIL import ImageCms  # only CMYK needs it

    profile, screen = io.BytesIO(image.info["icc_profile"]), ImageCms.createProfile("sRGB")
    return ImageCms.profileToProfile(image, profile, screen, outputMode="RGB") or image

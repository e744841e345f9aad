"""Temporary images, each made to show one step of a pipeline."""

from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from ports.image_files import FORMATS

# Black, white and the primaries fix an affine map of colour; the last two check it.
COLOURS = np.array([[0] * 3, [255] * 3, *(255 * np.eye(3, dtype=int)), [128] * 3, [200, 90, 40]])
FLAT_SHAPE = 301, 403
SHRINK = 2.3  # enough for antialiasing to show, and little enough to leave texture
MIN_HEIGHT, MAX_HEIGHT = 75, 1200
QUARTER_TURN = 6  # as an EXIF orientation


class Probes:
    def __init__(self, folder: Path, output_side: int) -> None:
        """Write them into the folder, at a size that suits outputs with this shorter side."""
        self.folder = folder
        height = _odd(int(np.clip(SHRINK * output_side, MIN_HEIGHT, MAX_HEIGHT)))
        self.shape = height, _odd(height * 4 // 3)
        random = np.random.default_rng(0)

        self.flats = [
            self._write(f"flat{index}.png", np.broadcast_to(colour, (*FLAT_SHAPE, 3)))
            for index, colour in enumerate(COLOURS)
        ]
        # A pixel's level gives its place. Dither beats the 8-bit steps, and the difference of a
        # rising and a falling ramp cancels any bias in rounding.
        self.ramps = []
        for axis, places in enumerate(np.indices(self.shape)):
            ramp = np.floor((places + 0.5) / self.shape[axis] * 255 + random.random(self.shape))
            self.ramps.append(
                (self._write(f"up{axis}.png", ramp), self._write(f"down{axis}.png", 255 - ramp))
            )
        self.texture = random.integers(48, 208, self.shape)  # with room for a filter to overshoot
        self.textured = self._write("texture.png", self.texture)

        pixels = self.texture[..., None] + random.integers(-48, 48, (*self.shape, 3))
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = QUARTER_TURN
        self.jpeg = self._write("plain.jpg", pixels)
        self.turned = self._write("turned.jpg", pixels, exif=exif)
        self.decoded = self.plain_copy(self.jpeg, "decoded.png")

    def plain_copy(self, path: Path, name: str = "copy.png") -> Path:
        """The pixels that Pillow decodes, in a file that every decoder reads alike."""
        with Image.open(path, formats=FORMATS) as image:
            return self._write(name, np.asarray(image.convert("RGB")))

    def _write(self, name: str, pixels: np.ndarray, **options: object) -> Path:
        image = Image.fromarray(pixels.astype(np.uint8)).convert("RGB")
        path = self.folder / f"probe-{name}"
        image.save(path, None, compress_level=1, **options)
        return path


def _odd(size: int) -> int:
    return size if size % 2 else size + 1

"""Which files are images, and the order in which they are listed."""

import os
from collections.abc import Iterator
from pathlib import Path

# HEIC is listed though Pillow cannot read it, so that such photos are named and not passed over.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff"),
    *(".webp", ".avif", ".ppm", ".pgm", ".pbm", ".heic", ".heif"),
)
# Pillow goes by content, and would hand a PostScript file to Ghostscript whatever its name.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")


def list_images(folder: Path) -> list[Path]:
    """The images in and below `folder`, in the same order on every system."""
    return sorted(_walk(folder), key=lambda path: path.parts)


def has_images(folder: Path) -> bool:
    return any(_walk(folder))


def visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [e for e in entries if not e.name.startswith((".", "__MACOSX", "@eaDir"))]
    return sorted(visible, key=lambda entry: entry.name)


def is_image(entry: os.DirEntry[str]) -> bool:
    return not entry.is_dir() and entry.name.lower().endswith(SUFFIXES)


def _walk(root: Path) -> Iterator[Path]:
    pending = [root]
    visited: set[Path] = set()
    while pending:
        folder = pending.pop()
        if (real := folder.resolve()) not in visited:  # links may form a loop
            visited.add(real)
            entries = visible_entries(folder)
            yield from (Path(entry) for entry in entries if is_image(entry))
            pending += [Path(entry) for entry in entries if entry.is_dir()]

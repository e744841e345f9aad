"""Labels files: JSON such as `{"1.png": 1, "garden/a.jpg": "roses"}`."""

import json
import os
import unicodedata
from pathlib import Path, PurePosixPath

from ports.errors import PortsError, listed

MAX_BYTES = 256 << 20

Parts = tuple[str, ...]


class Pairs(list[tuple[str, object]]):
    """A JSON object, with any repeated keys kept."""


def read_labels(path: Path, images: list[Path], class_names: list[str]) -> dict[Path, str]:
    """The class of each image that the file names, by the end of its path."""
    labels = _read(path, class_names)
    owners: dict[Parts, Path] = {}
    for image in images:
        parts = _parts(os.path.normpath(image.absolute()))
        endings = (parts[start:] for start in range(len(parts)))
        key = next((ending for ending in endings if ending in labels), None)
        if key and owners.setdefault(key, image) != image:
            raise PortsError(
                f"{path}: {'/'.join(key)} could be {owners[key]} or {image}. "
                "Put the folder before the name."
            )
    if not owners:
        raise PortsError(f"{path} names none of the images, such as {images[0].name}.")
    return {image: labels[key] for key, image in owners.items()}


def _read(path: Path, class_names: list[str]) -> dict[Parts, str]:
    if path.stat().st_size > MAX_BYTES:
        raise PortsError(f"{path} is larger than {MAX_BYTES >> 20} MB, the limit for labels.")
    try:
        pairs = json.loads(path.read_bytes(), object_pairs_hook=Pairs)
    except (ValueError, RecursionError) as error:
        raise PortsError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(pairs, Pairs):
        raise PortsError(f'{path} must hold one object, such as {{"1.png": 1}}.')

    by_name = {_normal(name): name for name in class_names}
    # Where a class is named "10", a number could be a name or a position: it is then a name.
    by_position = (
        {} if any(name.isdigit() for name in class_names) else dict(enumerate(class_names))
    )
    labels: dict[Parts, str] = {}
    problems = []
    for key, value in pairs:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        name = by_position.get(value) if type(value) is int else None
        name = name or by_name.get(_normal(str(value)))
        if name is None:
            problems.append(f"{key}: {json.dumps(value)[:60]} is not a class")
        elif labels.setdefault(_parts(key), name) != name:
            problems.append(f"{key} has two different labels")
    if problems:
        classes = ", ".join(class_names[:20]) + (", ..." if len(class_names) > 20 else "")
        raise PortsError(f"{path}:", *listed(problems), f"The classes are {classes}.")
    return labels


def _parts(name: str) -> Parts:
    return PurePosixPath(_normal(name).replace("\\", "/")).parts


def _normal(text: str) -> str:
    """macOS stores the accents of file names apart from their letters."""
    return unicodedata.normalize("NFC", text.strip())

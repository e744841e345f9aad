"""Reading a whole split once: into an array of a model's size, or a tree for the stock loaders."""

import math
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image, UnidentifiedImageError

from ports.errors import PortsError, listed
from ports.frameworks.trainer import Preprocessing
from ports.runs.data.dataset import Source, cache_folder
from ports.runs.data.pictures import as_shown, fit, is_plain, open_picture

MAX_BYTES_IN_MEMORY = 256 << 20
THREADS = min(8, os.cpu_count() or 1)  # each holds one full-size picture
FILES_AT_ONCE = 64

Result = TypeVar("Result")


def decode(source: Source, steps: Preprocessing, invert: bool = False) -> np.ndarray:
    """uint8 images of the model's shape. Many are kept on disk, and mapped."""
    if isinstance(source, list):
        images = _each_picture(source, lambda _, picture: fit(picture, steps))
    elif source.shape[1:] == steps.shape and not invert:
        return source
    else:
        arrays = source[..., 0] if source.shape[-1] == 1 else source
        images = (fit(as_shown(Image.fromarray(array)), steps) for array in arrays)
    if invert:
        images = (255 - image for image in images)

    shape = (len(source), *steps.shape)
    if math.prod(shape) <= MAX_BYTES_IN_MEMORY:
        return np.fromiter(images, np.dtype((np.uint8, steps.shape)), len(source))
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_folder()) as file:  # /tmp is often memory itself
        file.writelines(image.tobytes() for image in images)
        file.flush()
        return np.asarray(np.memmap(file, np.uint8, "r", shape=shape))


def stage(files: list[Path], labels: np.ndarray, root: Path) -> None:
    """Lay `files` out as numbered class folders, so that both stock loaders see just these.

    Each is a link, or an upright 8-bit copy where the loaders would misread the original.
    """
    for label in np.unique(labels):
        (root / f"{label:06}").mkdir()

    def place(index: int, picture: Image.Image) -> None:
        # The loaders filter by suffix, and then decode by content.
        target = root / f"{labels[index]:06}" / f"{index:09}.png"
        if is_plain(files[index]):
            target.symlink_to(files[index].absolute())
        else:
            Image.fromarray(np.asarray(picture)).save(target, compress_level=1)

    list(_each_picture(files, place))


def _each_picture(files: list[Path], use: Callable[[int, Image.Image], Result]) -> Iterator[Result]:
    """`use` of each picture, in order. Fails at the end, naming every unreadable file."""

    def attempt(index: int) -> Result | PortsError:
        try:
            picture = open_picture(files[index])
        except UnidentifiedImageError:
            return PortsError(f"{files[index]}: not an image in a supported format")
        except Exception as error:  # Pillow's decoders raise many types on a damaged file
            return PortsError(f"{files[index]}: {getattr(error, 'strerror', None) or error}")
        return use(index, picture)

    problems = []
    with ThreadPoolExecutor(THREADS) as pool:
        for start in range(0, len(files), FILES_AT_ONCE):
            for result in pool.map(attempt, range(start, min(start + FILES_AT_ONCE, len(files)))):
                if isinstance(result, PortsError):
                    problems.append(str(result))
                elif not problems:
                    yield result
    if problems:
        raise PortsError("These images cannot be read; mend or remove them:", *listed(problems))

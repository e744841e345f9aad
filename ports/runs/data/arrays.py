"""`.npz` files of `x_train`, `y_train`, `x_test` and `y_test`."""

import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ports.errors import PortsError
from ports.runs.data.dataset import DataSet, Split

KEYS = ("x_train", "y_train", "x_test", "y_test")
MAX_BYTES = 16 << 30  # unpacked; arrays are held in memory, and an image folder is not
CHANNELS = (1, 3, 4)


def read_npz(path: Path, say: Callable[[str], None]) -> DataSet:
    if not zipfile.is_zipfile(path):
        raise PortsError(f"{path} is not an .npz file, or is cut short.")
    try:
        with np.load(path, allow_pickle=False) as archive:
            if missing := [key for key in KEYS if key not in archive]:
                found = ", ".join(list(archive)[:10]) or "nothing"
                raise PortsError(f"{path} lacks {', '.join(missing)}; it holds {found}.")
            if sum(member.file_size for member in archive.zip.infolist()) > MAX_BYTES:
                raise PortsError(f"{path} unpacks to over {MAX_BYTES >> 30} GB: use a folder.")
            x_train, y_train, x_test, y_test = (np.asarray(archive[key]) for key in KEYS)
        pixels = _as_bytes(
            [_channels_last(x_train, "x_train"), _channels_last(x_test, "x_test")], say
        )
        labels = [_flat(y_train, "y_train"), _flat(y_test, "y_test")]
        for part, x, y in zip(("train", "test"), pixels, labels, strict=True):
            if len(x) != len(y):
                raise ValueError(f"x_{part} has {len(x)} images and y_{part} has {len(y)} labels")
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise PortsError(f"{path}: {error}.") from error

    classes, numbers = np.unique(np.concatenate(labels), return_inverse=True)
    train, held_out = map(Split, pixels, np.split(numbers, [len(labels[0])]))
    if len(unseen := classes[np.setdiff1d(held_out.labels, train.labels)]):
        raise PortsError(f"{path}: y_test has classes that y_train lacks: {unseen[:10].tolist()}.")
    return DataSet(train, held_out, [str(name) for name in classes.tolist()])


def _channels_last(images: np.ndarray, key: str) -> np.ndarray:
    if images.dtype.kind not in "buif" or not images.size:
        raise ValueError(f"{key} holds no pixels: it is {images.dtype} of shape {images.shape}")
    if images.ndim == 3:
        return images[..., None]
    if images.ndim == 4 and images.shape[3] in CHANNELS:
        return images
    if images.ndim == 4 and images.shape[1] in CHANNELS:
        return images.transpose(0, 2, 3, 1)
    raise ValueError(
        f"{key} has shape {images.shape}, and images must be (count, height, width), "
        "with 1, 3 or 4 channels second or last if at all"
    )


def _as_bytes(parts: list[np.ndarray], say: Callable[[str], None]) -> list[np.ndarray]:
    """Both parts as uint8, from values of 0 to 255, or of 0 to 1."""
    ranges = [(float(part.min()), float(part.max())) for part in parts]
    for low, high in ranges:
        if not 0 <= low <= high <= 255:
            raise ValueError(
                f"pixels run from {low:g} to {high:g}; save them unnormalised, "
                "from 0 to 255 or from 0 to 1"
            )
    unit_train, unit_test = (high <= 1 for _, high in ranges)
    if unit_train != unit_test:
        raise ValueError("one of x_train and x_test runs from 0 to 1 and the other to 255")
    if unit_train:
        say("The pixels run from 0 to 1: reading them as 0 to 255.")
        parts = [part * np.float32(255) for part in parts]
    elif any(part.dtype.kind == "f" and part.max() < 2 for part in parts):
        raise ValueError("pixels end just above 1; clip them to 0 to 1, or scale them to 255")
    rounded = (part.round() if part.dtype.kind == "f" else part for part in parts)
    return [np.ascontiguousarray(part, np.uint8) for part in rounded]


def _flat(labels: np.ndarray, key: str) -> np.ndarray:
    """One whole number or name for each image, from that, a column, or one-hot rows."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 1 and labels.dtype.kind in "SU":
        return labels.astype(str)
    if labels.dtype.kind in "buif":
        if labels.ndim == 1 and np.isfinite(labels).all() and not (labels % 1).any():
            return labels.astype(np.int64)
        if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
            return labels.argmax(1)
    raise ValueError(f"{key} must give each image one whole number, one name or a one-hot row")

"""A labelled set of images, before any model's preprocessing."""

import hashlib
import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

from ports.errors import PortsError

MAX_CLASSES = 100_000

Source = np.ndarray | list[Path]  # uint8 of (count, height, width, channels), or files


@dataclass(frozen=True)
class Split:
    images: Source
    labels: np.ndarray  # int64 positions in the class names


@dataclass(frozen=True)
class DataSet:
    train: Split
    held_out: Split
    class_names: list[str]
    unsplit: Split | None = None  # every image, where the seed made the split

    def __post_init__(self) -> None:
        if not 2 <= len(self.class_names) <= MAX_CLASSES:
            raise PortsError(
                f"A classifier needs 2 to {MAX_CLASSES:,} classes; "
                f"the data has {len(self.class_names):,}."
            )

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the images, their labels or the split, but not when the data is moved."""
        digest = hashlib.sha256(json.dumps(self.class_names).encode())
        for split in (self.train, self.held_out):
            digest.update(split.labels.tobytes())
            if isinstance(split.images, list):
                files = [(path.name, path.stat().st_size) for path in split.images]
                digest.update(json.dumps(files).encode())
            else:
                digest.update(np.ascontiguousarray(split.images).data)
        return digest.hexdigest()[:16]


def cache_folder() -> Path:
    return Path(os.environ.get("PORTS_CACHE") or user_cache_path("keras-torch-ports"))

"""MNIST and CIFAR-10, from the files that their authors publish."""

import gzip
import io
import math
import os
import pickle
import struct
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ports.errors import PortsError
from ports.runs.data.dataset import DataSet, Split, cache_folder

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
MNIST_FILES = {
    "train-images-idx3-ubyte.gz": (
        "sha256:440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"
    ),
    "train-labels-idx1-ubyte.gz": (
        "sha256:3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"
    ),
    "t10k-images-idx3-ubyte.gz": (
        "sha256:8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"
    ),
    "t10k-labels-idx1-ubyte.gz": (
        "sha256:f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"
    ),
}
CIFAR10_URL = "https://www.cs.toronto.edu/~kriz/"
CIFAR10_ARCHIVE = "cifar-10-python.tar.gz"
CIFAR10_FILES = {
    CIFAR10_ARCHIVE: "sha256:6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce"
}
CIFAR10_BATCHES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
CIFAR10_CLASSES = "airplane automobile bird cat deer dog frog horse ship truck"


def download(name: str, url: str, files: dict[str, str], say: Callable[[str], None]) -> Path:
    """The cache folder of a data set, holding `files` with the right checksums."""
    import pooch  # slow to import, and seldom needed

    pooch.get_logger().setLevel("WARNING")
    folder = cache_folder() / name
    for file, checksum in files.items():
        if not (folder / file).exists():
            say(f"Downloading {url}{file} into {folder}")
        try:
            pooch.retrieve(url + file, checksum, file, folder)
        except (OSError, ValueError) as error:
            raise PortsError(
                f"Could not download {url}{file}: {error}",
                f"If you have {', '.join(files)}, name the folder with --data-dir.",
            ) from error
    return folder


def read_mnist(folder: Path | None, say: Callable[[str], None]) -> DataSet:
    folder = folder or download("mnist", MNIST_URL, MNIST_FILES, say)
    paths = []
    for packed in MNIST_FILES:
        unpacked = packed.removesuffix(".gz")
        names = (packed, unpacked, unpacked.replace("-idx", ".idx"))
        paths.append(_find(folder, ("", "mnist", "raw", "MNIST/raw"), names))
    splits = []
    for images_file, labels_file in (paths[:2], paths[2:]):
        images, labels = _read_idx(images_file, rank=3), _read_idx(labels_file, rank=1)
        splits.append(_ten_classes(images[..., None], labels, labels_file))
    return DataSet(splits[0], splits[1], [str(digit) for digit in range(10)])


def read_cifar10(folder: Path | None, say: Callable[[str], None]) -> DataSet:
    folder = folder or download("cifar10", CIFAR10_URL, CIFAR10_FILES, say)
    places = ("", "cifar10", "cifar-10-batches-py")
    found = _find(folder, places, (CIFAR10_ARCHIVE, CIFAR10_BATCHES[0]))
    try:
        if found.name == CIFAR10_ARCHIVE:
            contents = _read_members(found, CIFAR10_BATCHES)
        else:
            contents = {name: found.with_name(name).read_bytes() for name in CIFAR10_BATCHES}
        batches = [ArrayUnpickler(contents[name]).load() for name in CIFAR10_BATCHES]
        batches = [{os.fsencode(key): value for key, value in b.items()} for b in batches]
        splits = []
        for part in (batches[:-1], batches[-1:]):
            images = np.concatenate([batch[b"data"] for batch in part]).reshape(-1, 3, 32, 32)
            labels = np.concatenate([batch[b"labels"] for batch in part])
            splits.append(_ten_classes(images.transpose(0, 2, 3, 1), labels, found))
    except (EOFError, KeyError, ValueError, pickle.PickleError, tarfile.TarError, zlib.error) as e:
        raise PortsError(f"The CIFAR-10 files at {found} are damaged: {e!r}") from e
    return DataSet(splits[0], splits[1], CIFAR10_CLASSES.split())


class ArrayUnpickler(pickle.Unpickler):
    """CIFAR-10 is published as pickles, which can run code. This one builds only arrays."""

    ALLOWED = frozenset(
        {
            ("numpy", "dtype"),
            ("numpy", "ndarray"),
            ("numpy._core.multiarray", "_reconstruct"),
            ("_codecs", "encode"),
        }
    )

    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content), encoding="bytes")

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) not in self.ALLOWED:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module, name)


def _find(folder: Path, places: tuple[str, ...], names: tuple[str, ...]) -> Path:
    for path in (folder / place / name for place in places for name in names):
        if path.is_file():
            return path
    raise PortsError(f"--data-dir {folder} has no {names[0]}, packed or unpacked.")


def _read_members(path: Path, names: list[str]) -> dict[str, bytes]:
    contents = {}
    with tarfile.open(path, "r|gz") as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if name in names and (file := archive.extractfile(member)):
                contents[name] = file.read()
    return contents


def _read_idx(path: Path, rank: int) -> np.ndarray:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            magic, *shape = struct.unpack(f">{rank + 1}I", file.read(4 * (rank + 1)))
            if magic != 0x800 + rank:
                raise ValueError("it does not start as an MNIST file does")
            return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
    except (EOFError, OSError, ValueError, struct.error, zlib.error) as error:
        raise PortsError(f"{path} is damaged: {error}") from error


def _ten_classes(images: np.ndarray, labels: np.ndarray, path: Path) -> Split:
    if not len(images) or len(images) != len(labels) or not np.isin(labels, range(10)).all():
        raise PortsError(f"{path} does not give each of {len(images):,} images a label of 0 to 9.")
    return Split(np.ascontiguousarray(images, np.uint8), labels.astype(np.int64))

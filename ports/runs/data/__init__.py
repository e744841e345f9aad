"""Data sets: the shipped sample, MNIST, CIFAR-10, `.npz` files and image folders."""

from collections.abc import Callable
from pathlib import Path

from ports.errors import PortsError
from ports.runs.data.arrays import read_npz
from ports.runs.data.canonical import read_cifar10, read_mnist
from ports.runs.data.dataset import DataSet
from ports.runs.data.image_folder import read_image_folder

SAMPLE = Path(__file__).with_name("mnist_sample.npz")
CANONICAL = {"mnist": read_mnist, "cifar10": read_cifar10}
NAMED = ("sample", *CANONICAL)


def load_data(data: str, data_dir: Path | None, seed: int, say: Callable[[str], None]) -> DataSet:
    if data in CANONICAL:
        return CANONICAL[data](data_dir, say)
    if data_dir:
        raise PortsError("--data-dir goes with --data mnist or --data cifar10.")
    if data == "sample":
        say("This is a sample of 5,000 MNIST digits. For all 70,000, train with --data mnist.")
        return read_npz(SAMPLE, say)
    path = Path(data)
    if not path.exists():
        raise PortsError(
            f"{path} does not exist.",
            f"--data takes {', '.join(NAMED)}, an .npz file or an image folder.",
        )
    return read_image_folder(path, seed, say) if path.is_dir() else read_npz(path, say)

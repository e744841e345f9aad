"""What a run needs from a reference model, whichever framework it is in."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from ports.errors import PortsError
from ports.framework import Framework
from ports.frameworks.process import silenced

if TYPE_CHECKING:
    import onnx

CHECKPOINT_SUFFIX = {Framework.TORCH: ".pt", Framework.KERAS: ".keras"}

Weights = dict[str, np.ndarray]  # under PyTorch's names and in its layouts, on both sides
OnBatch = Callable[[int, float], None]  # (batches done, mean loss so far)


class DeviceError(PortsError):
    """This machine lacks the device. Another could run the same settings."""


@dataclass(frozen=True)
class Preprocessing:
    """From a picture to a model's input: convert, resize, then (x / 255 - mean) / std."""

    size: int
    channels: int
    resize: str
    mean: float
    std: float

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, self.channels

    def scale(self, images: np.ndarray) -> np.ndarray:
        return (images.astype(np.float32) / 255 - self.mean) / self.std


@dataclass(frozen=True)
class Setup:
    model: str
    settings: dict[str, int]  # the model's keyword arguments
    preprocessing: Preprocessing
    augmentation: tuple[float, float] | None  # ranges of shear and zoom
    optimizer: str
    lr: float
    device: str
    log_interval: int


@dataclass(frozen=True)
class Images:
    pixels: np.ndarray  # uint8, (count, height, width, channels)
    labels: np.ndarray


class Trainer(Protocol):
    """A model with its optimizer. Batches are the framework's own, and opaque to the caller."""

    model: Any
    device: str
    channels_first: bool
    versions: dict[str, str]

    def weights(self) -> Weights: ...

    def set_weights(self, weights: Weights) -> None: ...

    def cached_batches(
        self, images: Images, order: np.ndarray, size: int, augmentation: np.ndarray | None = None
    ) -> Any: ...

    def stock_batches(self, source: Path | Images, size: int) -> Any: ...

    def reseed(self, seed: int) -> None:
        """Reset every random stream: dropout's, and the stock loader's."""

    def train_epoch(self, batches: Any, on_batch: OnBatch) -> tuple[float, float]: ...

    def evaluate(self, batches: Any) -> tuple[float, float]: ...

    def logits(self, inputs: np.ndarray) -> np.ndarray:
        """The model's answer for scaled, channels-last images."""

    def save(self, path: Path) -> None: ...

    def restore(self, path: Path) -> None:
        """The weights and the optimizer's state. The learning rate stays the setup's."""

    def to_onnx(self, opset: int) -> "onnx.ModelProto": ...


def is_out_of_memory(error: Exception) -> bool:
    """PyTorch's error on the CPU has no class of its own."""
    classes = ("OutOfMemoryError", "ResourceExhaustedError")
    known = isinstance(error, MemoryError) or type(error).__name__ in classes
    return known or "DefaultCPUAllocator" in str(error)


def make_trainer(framework: Framework, setup: Setup) -> Trainer:
    with silenced():
        return importlib.import_module(f"ports.frameworks.{framework}.train").Trainer(setup)

"""Hands a run's arrays and settings to `torch_impl`."""

from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import torch

from ports.frameworks.trainer import DeviceError, Images, OnBatch, Setup, Weights
from torch_impl import data, export, train
from torch_impl.models import MODELS


def choose_device(wanted: str) -> str:
    if wanted != "cpu" and torch.cuda.is_available():
        torch.backends.cudnn.allow_tf32 = False  # TF32 keeps 3 digits, and the twins would part
        return "cuda"
    if wanted == "cuda":
        raise DeviceError("--device cuda: PyTorch finds no GPU. Use --device cpu or auto.")
    return "cpu"


class Trainer:
    channels_first = True

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.device = choose_device(setup.device)
        self.versions = {name: version(name) for name in ("torch", "torchvision", "onnxscript")}
        self.model = MODELS[setup.model](**setup.settings)
        self.model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.optimizer = train.make_optimizer(self.model, setup.optimizer, setup.lr)

    def weights(self) -> Weights:
        return {name: value.cpu().numpy().copy() for name, value in self.model.state_dict().items()}

    def set_weights(self, weights: Weights) -> None:
        self.model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})

    def cached_batches(
        self, images: Images, order: np.ndarray, size: int, augmentation: np.ndarray | None = None
    ) -> Iterable[data.Batch]:
        mean, std = self.setup.preprocessing.mean, self.setup.preprocessing.std
        return data.cached_batches(
            images.pixels, images.labels, order, size, mean, std, augmentation
        )

    def stock_batches(self, source: Path | Images, size: int) -> Iterable[data.Batch]:
        steps = self.setup.preprocessing
        transform = data.stock_transform(steps.mean, steps.std, self.setup.augmentation)
        if isinstance(source, Images):
            return data.array_batches(transform, source.pixels, source.labels, size)
        return data.folder_batches(
            transform, source, size, steps.size, steps.channels, steps.resize
        )

    def reseed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def train_epoch(self, batches: Iterable[data.Batch], on_batch: OnBatch) -> tuple[float, float]:
        return train.train_epoch(self.model, self.optimizer, batches, on_batch)

    def evaluate(self, batches: Iterable[data.Batch]) -> tuple[float, float]:
        return train.evaluate(self.model, batches)

    @torch.no_grad()
    def logits(self, inputs: np.ndarray) -> np.ndarray:
        batch = torch.from_numpy(inputs).permute(0, 3, 1, 2).to(self.device)
        return self.model.eval()(batch).cpu().numpy()

    def save(self, path: Path) -> None:
        train.save_checkpoint(self.model, self.optimizer, path)

    def restore(self, path: Path) -> None:
        train.load_checkpoint(self.model, self.optimizer, path)
        for group in self.optimizer.param_groups:
            group["lr"] = self.setup.lr

    def to_onnx(self, opset: int) -> onnx.ModelProto:
        height, width, channels = self.setup.preprocessing.shape
        return export.to_onnx(self.model, (channels, height, width), opset)

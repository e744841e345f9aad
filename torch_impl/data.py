"""Batches of (images, labels), two ways: the stock pipeline, and a fast one on decoded images."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from torch_impl.compat.augmentation import RandomShearZoomFlip, shear_zoom_flip

Batch = tuple[torch.Tensor, torch.Tensor]
Transform = Callable[[Image.Image], torch.Tensor]


def stock_transform(mean: float, std: float, ranges: tuple[float, float] | None) -> Transform:
    """Scale to 0-1, normalise, and augment within `ranges` of (shear, zoom)."""
    from torchvision import transforms  # 2 s to import, and the cached pipeline has no use for it

    steps = [transforms.ToTensor()]
    if (mean, std) != (0, 1):
        steps.append(transforms.Normalize(mean, std))
    if ranges:
        steps.append(RandomShearZoomFlip(*ranges))
    return transforms.Compose(steps)


def folder_batches(
    transform: Transform, folder: Path, batch_size: int, size: int, channels: int, resize: str
) -> DataLoader[Batch]:
    """The stock pipeline on class folders: every epoch decodes every file again."""
    from torchvision import datasets, transforms

    # One integer would set only the short side. The default is bilinear, and Keras's is nearest.
    steps = [transforms.Resize((size, size), transforms.InterpolationMode(resize)), transform]
    if channels == 1:
        steps.insert(0, transforms.Grayscale())
    dataset = datasets.ImageFolder(folder, transforms.Compose(steps))
    return DataLoader(dataset, batch_size, shuffle=True)


class ImageArrays(Dataset):
    """Arrays served one picture at a time, as torchvision's MNIST and CIFAR10 serve theirs."""

    def __init__(self, images: np.ndarray, labels: np.ndarray, transform: Transform) -> None:
        self.images = images[..., 0] if images.shape[-1] == 1 else images
        self.labels = labels
        self.transform = transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), int(self.labels[index])


def array_batches(
    transform: Transform, images: np.ndarray, labels: np.ndarray, batch_size: int
) -> DataLoader[Batch]:
    """The stock pipeline on uint8 images of (count, height, width, channels)."""
    return DataLoader(ImageArrays(images, labels, transform), batch_size, shuffle=True)


def cached_batches(
    images: np.ndarray,
    labels: np.ndarray,
    order: np.ndarray,
    batch_size: int,
    mean: float,
    std: float,
    augmentation: np.ndarray | None = None,
) -> Iterator[Batch]:
    """The fast pipeline: take uint8 images in `order`, and scale and augment whole batches.

    `augmentation` has a row of `shear_zoom_flip` parameters for each image.
    """
    for start in range(0, len(order), batch_size):
        chosen = order[start : start + batch_size]
        # The permuted view is already in channels_last memory format, so nothing is moved.
        batch = torch.from_numpy(images[chosen]).permute(0, 3, 1, 2).float()
        batch.mul_(1 / (255 * std)).sub_(mean / std)
        if augmentation is not None:
            batch = shear_zoom_flip(batch, torch.from_numpy(augmentation[chosen]))
        yield batch, torch.from_numpy(labels[chosen])

"""Training as tutorials write it, with every default: the baseline. Prints each epoch's seconds.

python -m benchmarks.plain_training FRAMEWORK MODEL DATA EPOCHS
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path

from ports.runs.data import load_data
from ports.runs.data.dataset import Split
from ports.runs.recipes import RECIPES


def torch_epoch(name: str, split: Split) -> Callable[[], object]:
    import torch
    from torchvision import datasets, transforms

    from torch_impl.models import MODELS

    recipe = RECIPES[name]
    normalize = [transforms.Normalize(recipe.mean, recipe.std)] if recipe.mean else []
    # torchvision's own classes, filled from memory so that a subset will do.
    if recipe.channels == 1:
        dataset = object.__new__(datasets.MNIST)
        dataset.data = torch.tensor(split.images).squeeze(3)
        dataset.targets = torch.tensor(split.labels)
    else:
        dataset = object.__new__(datasets.CIFAR10)
        dataset.data, dataset.targets = split.images, split.labels.tolist()
    dataset.transform = transforms.Compose([transforms.ToTensor(), *normalize])
    dataset.target_transform = None
    loader = torch.utils.data.DataLoader(dataset, recipe.batch_size, shuffle=True)
    model = MODELS[name]()
    optimizer = torch.optim.Adam(model.parameters())

    def epoch() -> None:
        for images, labels in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()

    return epoch


def keras_epoch(name: str, split: Split) -> Callable[[], object]:
    import keras
    import numpy as np

    from keras_ref.models import MODELS

    recipe, model = RECIPES[name], MODELS[name]()
    images = (np.asarray(split.images, np.float32) / 255 - recipe.mean) / recipe.std
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"])
    return lambda: model.fit(images, split.labels, recipe.batch_size, verbose=0)


def main(framework: str, name: str, data: str, epochs: str) -> None:
    source, folder = ("mnist", Path(data)) if Path(data).is_dir() else (data, None)
    split = load_data(source, folder, 0, lambda line: None).train
    epoch = {"torch": torch_epoch, "keras": keras_epoch}[framework](name, split)
    for _ in range(int(epochs)):
        start = time.perf_counter()
        epoch()
        print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])

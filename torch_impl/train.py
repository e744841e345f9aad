"""The training loop, written out."""

from collections.abc import Callable, Iterable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, Optimizer

from torch_impl.data import Batch


def make_optimizer(model: nn.Module, name: str, lr: float) -> Optimizer:
    # Always pass the rate: SGD's default is 0.001 here and 0.01 in Keras.
    return {"adam": Adam, "sgd": SGD}[name](model.parameters(), lr=lr, fused=True)


def train_epoch(
    model: nn.Module,
    optimizer: Optimizer,
    batches: Iterable[Batch],
    on_batch: Callable[[int, float], None] = lambda done, loss: None,
) -> tuple[float, float]:
    """One pass over `batches`. Gives loss and accuracy, averaged per sample as Keras does."""
    model.train()
    device = next(model.parameters()).device
    total_loss, correct, seen = 0.0, 0, 0
    for done, (images, labels) in enumerate(batches, start=1):
        images, labels = images.to(device), labels.to(device)
        optimizer.zero_grad()
        logits = model(images)
        loss = F.cross_entropy(logits, labels)  # takes logits: no softmax before it
        loss.backward()
        optimizer.step()

        total_loss += loss.item() * len(labels)
        correct += int((logits.argmax(1) == labels).sum())
        seen += len(labels)
        on_batch(done, total_loss / seen)
    return total_loss / seen, correct / seen


@torch.no_grad()
def evaluate(model: nn.Module, batches: Iterable[Batch]) -> tuple[float, float]:
    """Loss and accuracy per sample, with dropout off."""
    model.eval()
    device = next(model.parameters()).device
    total_loss, correct, seen = 0.0, 0, 0
    for images, labels in batches:
        logits = model(images.to(device)).cpu()
        total_loss += F.cross_entropy(logits, labels, reduction="sum").item()
        correct += int((logits.argmax(1) == labels).sum())
        seen += len(labels)
    return total_loss / seen, correct / seen


def save_checkpoint(model: nn.Module, optimizer: Optimizer, path: Path) -> None:
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)


def load_checkpoint(model: nn.Module, optimizer: Optimizer, path: Path) -> None:
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)  # runs no code
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])

"""What a run's curves say."""

from ports.runs.folder import Metrics

RISE = 1.02  # less than this is noise
LATER_EPOCHS = 2  # and so is one bad epoch


def lowest_loss(history: list[Metrics]) -> Metrics:
    return min(history, key=lambda line: line["val_loss"])


def overfitting_start(history: list[Metrics]) -> int | None:
    """The epoch after the lowest held-out loss, if that has risen since and training's has not."""
    best, last = lowest_loss(history), history[-1]
    parted = last["val_loss"] > RISE * best["val_loss"] and last["train_loss"] < best["train_loss"]
    lasting = last["epoch"] - best["epoch"] >= LATER_EPOCHS
    return int(best["epoch"]) + 1 if parted and lasting else None

"""Scoring a run on held-out images."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ports.errors import PortsError, listed
from ports.runs.classifier import Classifier, log_probabilities
from ports.runs.config import Record, RunConfig, resolve
from ports.runs.data import load_data
from ports.runs.data.dataset import DataSet, Split
from ports.runs.data.decoding import decode
from ports.runs.folder import RunFolder

MISTAKES = 12


@dataclass(frozen=True)
class Mistake:
    source: str  # the file's name, or the image's position
    pixels: np.ndarray  # as the model gets them, before scaling
    label: str
    prediction: str
    probability: float  # of the prediction


@dataclass(frozen=True)
class Evaluation:
    run: Path
    config: RunConfig
    epoch: int
    train_seconds: float
    class_names: list[str]
    data_fingerprint: str
    labels: np.ndarray
    predictions: np.ndarray
    loss: float
    worst: list[Mistake]  # those with the highest loss

    def accuracy(self, class_name: str | None = None) -> float | None:
        right = self.predictions == self.labels
        if class_name is not None:
            right = right[np.array(self.class_names)[self.labels] == class_name]
        return float(right.mean()) if len(right) else None

    def agreement(self, other: "Evaluation") -> float | None:
        """The share of equal predictions, if both were scored on the same images."""
        if (self.data_fingerprint, self.class_names) != (other.data_fingerprint, other.class_names):
            return None
        return float((self.predictions == other.predictions).mean())


def evaluate(
    run: Path,
    data: str | None,
    data_dir: Path | None,
    epoch: int | None,
    say: Callable[[str], None],
) -> Evaluation:
    folder = RunFolder(run)
    trained, record = folder.read_config()
    elsewhere = {"data": data, "data_dir": None} if data and data != trained.data else {}
    config = resolve(
        trained.model_dump() | elsewhere | ({"data_dir": data_dir} if data_dir else {})
    )
    use_export = epoch is None and folder.model_file.exists()  # it needs no framework
    epoch = folder.saved_epoch(epoch)

    dataset = load_data(config.data, config.data_dir, config.seed, say)
    split = _images_to_score(dataset, record, config.data == trained.data, say)
    labels = _in_run_order(split.labels, dataset.class_names, record.class_names)
    pixels = decode(split.images, config.preprocessing)
    model = Classifier(folder.model_file) if use_export else folder.load_trainer(epoch)
    scores = log_probabilities(model.logits, pixels, config.preprocessing)
    predictions, losses = scores.argmax(1), -scores[np.arange(len(labels)), labels]
    wrong = np.flatnonzero(predictions != labels)
    worst = [
        Mistake(
            source=split.images[i].name if isinstance(split.images, list) else f"image {i}",
            pixels=pixels[i].copy(),
            label=record.class_names[labels[i]],
            prediction=record.class_names[predictions[i]],
            probability=float(np.exp(scores[i].max())),
        )
        for i in wrong[np.argsort(-losses[wrong])[:MISTAKES]]
    ]
    return Evaluation(
        run=run,
        config=config,
        epoch=epoch,
        train_seconds=sum(line["train_seconds"] for line in folder.read_metrics(epoch)),
        class_names=record.class_names,
        data_fingerprint=f"{dataset.fingerprint} {len(labels)}",
        labels=labels,
        predictions=predictions,
        loss=float(losses.mean()),
        worst=worst,
    )


def _images_to_score(
    data: DataSet, record: Record, trained_on: bool, say: Callable[[str], None]
) -> Split:
    if data.unsplit is None or data.fingerprint == record.data_fingerprint:
        return data.held_out
    if trained_on:
        raise PortsError(
            "The image folder has changed since the run, so its held-out part is no longer known.",
            "Pass --data with a folder of images that the run did not train on.",
        )
    say(f"Scoring all {len(data.unsplit.labels):,} images: this run held none of them out.")
    return data.unsplit


def _in_run_order(labels: np.ndarray, names: list[str], run_names: list[str]) -> np.ndarray:
    """Classes are matched by name: another folder may lack some, which shifts the numbers."""
    numbers = {name: number for number, name in enumerate(run_names)}
    if unknown := [names[label] for label in np.unique(labels) if names[label] not in numbers]:
        raise PortsError("The run was not trained on these classes:", *listed(unknown))
    return np.array([numbers.get(name, -1) for name in names])[labels]

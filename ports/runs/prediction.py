"""Classifying the user's own images with a run's ONNX file. No framework is loaded."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ports.errors import PortsError
from ports.files import write_text
from ports.image_files import list_images
from ports.runs.classifier import MODEL_FILE, Classifier, log_probabilities
from ports.runs.data.decoding import decode
from ports.runs.labels import read_labels


@dataclass(frozen=True)
class Predictions:
    images: list[Path]
    class_names: list[str]
    probabilities: np.ndarray
    expected: list[str | None]

    @property
    def labels(self) -> list[str]:
        return [self.class_names[index] for index in self.probabilities.argmax(1)]

    @property
    def marks(self) -> list[bool]:
        """Right or wrong, for each image that has a label."""
        pairs = zip(self.labels, self.expected, strict=True)
        return [label == expected for label, expected in pairs if expected is not None]

    def write_json(self, path: Path) -> None:
        rows = zip(
            self.images, self.labels, self.probabilities.tolist(), self.expected, strict=True
        )
        marks = self.marks
        content = {
            "format": 1,
            "accuracy": sum(marks) / len(marks) if marks else None,
            "predictions": [
                {
                    "image": str(image),
                    "label": label,
                    "expected": expected,
                    "probabilities": dict(zip(self.class_names, shares, strict=True)),
                }
                for image, label, shares, expected in rows
            ],
        }
        write_text(path, json.dumps(content, indent=2) + "\n")


def predict(run: Path, inputs: Sequence[Path], labels: Path | None, invert: bool) -> Predictions:
    if not (run / MODEL_FILE).is_file():
        unfinished = (run / "config.yaml").is_file()
        advice = "Finish it with --resume." if unfinished else "It is not a run folder."
        raise PortsError(f"{run} has no {MODEL_FILE}. {advice}")
    model = Classifier(run / MODEL_FILE)
    images = list(dict.fromkeys(image for path in inputs for image in _images_at(path)))
    expected = read_labels(labels, images, model.class_names) if labels else {}
    pixels = decode(images, model.preprocessing, invert)
    scores = log_probabilities(model.logits, pixels, model.preprocessing)
    return Predictions(images, model.class_names, np.exp(scores), [expected.get(i) for i in images])


def _images_at(path: Path) -> list[Path]:
    images = list_images(path) if path.is_dir() else [path]
    if not images:
        raise PortsError(f"{path} holds no images.")
    return images

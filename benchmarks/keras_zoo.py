"""Convert the smallest member of every family in `keras.applications`, and print a table.

Weights are random. BatchNorm statistics are calibrated, since the defaults would let the
activations vanish or explode, and then any port would pass.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import python, wall_time

FAMILIES = (
    *("ConvNeXtTiny", "DenseNet121", "EfficientNetB0", "EfficientNetV2B0", "InceptionResNetV2"),
    *("InceptionV3", "MobileNet", "MobileNetV2", "MobileNetV3Small", "NASNetMobile", "ResNet50"),
    *("ResNet50V2", "VGG16", "Xception"),
)


def calibrated(name: str) -> Any:
    import keras

    keras.utils.set_random_seed(0)
    model, random = getattr(keras.applications, name)(weights=None), np.random.default_rng(0)
    for weight in model.trainable_weights:
        if weight.ndim == 1:  # biases, scales and shifts all start as constants
            weight.assign(weight + random.normal(0, 0.1, weight.shape).astype("float32"))
    norms = [layer for layer in model.layers if isinstance(layer, keras.layers.BatchNormalization)]
    momenta = [layer.momentum for layer in norms]
    for layer in norms:
        layer.momentum = 0.0
    shape = (8, *(size or 224 for size in model.input_shape[1:]))
    rescales = any(isinstance(layer, keras.layers.Rescaling) for layer in model.layers)
    images = random.uniform(0, 255, shape) if rescales else random.normal(size=shape)
    model(images.astype("float32"), training=True)
    for layer, momentum in zip(norms, momenta, strict=True):
        layer.momentum = momentum
    return model


def saved(name: str, folder: Path) -> Path:
    """The model's file, made in another process so that this one stays small."""
    path = folder / f"{name}.keras"
    if not path.exists():
        here = "from benchmarks.keras_zoo import calibrated"
        python("-c", f"{here}; calibrated({name!r}).save({str(path)!r})")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=FAMILIES)
    parser.add_argument("--out", type=Path, help="keep the models and their ports here")
    options = parser.parse_args()
    failures = 0
    print("| model | lines | output error | worst layer | seconds |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.out or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for name in options.names:
            port, model = folder / name, saved(name, folder)
            try:
                seconds = wall_time(
                    "-m", "ports", "convert", model, "--to=torch", "--out", port, "--force"
                )
                python("-m", "ruff", "check", "--isolated", "--no-cache", port)
            except RuntimeError as error:
                failures += 1
                print(error, file=sys.stderr)
                continue
            report = json.loads((port / "report.json").read_text())
            lines = len((port / "model.py").read_text().splitlines())
            worst = max(layer["error"] for layer in report["layers"])
            print(
                f"| {name} | {lines} | {report['error']:.0e} | {worst:.0e} | {seconds:.0f} |",
                flush=True,
            )
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()

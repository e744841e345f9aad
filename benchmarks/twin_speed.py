"""Time the ports of BERT and GPT-2 beside their hand-written twins in KerasHub.

    python -m benchmarks.twin_speed convert FOLDER
    KERAS_BACKEND=jax python -m benchmarks.twin_speed time FOLDER

It needs KerasHub, and so Keras 3.15. The models have their published width, and two blocks.
"""

import argparse
import math
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

import ports
from benchmarks.running import row, seconds
from benchmarks.twin_models import HUB_NAMES, TWINS, Sizes, text

NAMES = ("bert", "gpt2")
# The vocabulary is cut as the depth is, so that the blocks keep their share of the weights.
WIDE = Sizes(words=6000, depth=2, heads=12, width=768, inner=3072, positions=512)
ROWS, ROUNDS = 4, 7


def _forward(model: Any, inputs: dict[str, np.ndarray]) -> Callable[[], float]:
    return seconds(model.predict_on_batch, inputs)


def _step(model: Any, inputs: dict[str, np.ndarray]) -> Callable[[], float]:
    targets = keras.tree.map_structure(np.zeros_like, model.predict_on_batch(inputs))
    model.compile(keras.optimizers.Adam(1e-5), keras.tree.map_structure(lambda _: "mse", targets))
    model.train_on_batch(inputs, targets)  # the first also makes the optimizer's state
    return seconds(model.train_on_batch, inputs, targets)


def _size(model: Any) -> int:
    return sum(math.prod(weight.shape) for weight in model.trainable_weights)


def _time(name: str, folder: Path, sizes: Sizes) -> None:
    port, twin = runpy.run_path(str(folder / "model.py"))["load"](), TWINS[name].hub(sizes)
    if _size(port) != _size(twin):
        raise SystemExit(f"The port in {folder} is of another size. Convert it again.")
    batch = text(sizes, ROWS, sizes.positions // 4)
    for_port = {key: batch[key].astype(tensor.dtype) for key, tensor in port.input.items()}
    for_twin = {HUB_NAMES[key]: batch[key] for key in port.input}
    for title, timer in (("forward pass", _forward), ("training step", _step)):
        row(f"{name}, {title}", timer(port, for_port), timer(twin, for_twin), rounds=ROUNDS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("convert", "time"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=NAMES)
    parser.add_argument("--tiny", action="store_true", help="to see that it runs")
    options = parser.parse_args()
    sizes = Sizes() if options.tiny else WIDE
    if options.action == "time":
        print(f"| on {keras.backend.backend()} | port, ms | KerasHub, ms |\n|---|---|---|")
    for name in [options.only] if options.only else NAMES:
        if options.action == "time":
            _time(name, options.folder / name, sizes)
        else:
            model = TWINS[name].torch(sizes)
            ports.convert(model, to="keras", out=options.folder / name, force=True)


if __name__ == "__main__":
    main()

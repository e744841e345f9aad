"""Time what `convert` writes beside hand-written code, in inference, both ways."""

import argparse
import runpy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ports
from benchmarks.keras_zoo import saved
from benchmarks.timing import interleaved, python

ROUNDS = 9


def seconds(
    function: Callable[..., Any], *arguments: Any, clock: Callable[[], float] = time.perf_counter
) -> Callable[[], float]:
    function(*arguments)

    def timed() -> float:
        start = clock()
        function(*arguments)
        return clock() - start

    return timed


def row(title: str, *contenders: Callable[[], float], rounds: int = ROUNDS) -> None:
    ours, *others = interleaved(rounds, *contenders)
    cells = (f"{other * 1e3:.1f} ({other / ours:.2f}x)" for other in others)
    print(f"| {title} | {ours * 1e3:.1f} | {' | '.join(cells)} |", flush=True)


def pytorch_ports(zoo: Path, folder: Path) -> None:
    """For a process whose Keras runs on PyTorch."""
    import keras
    import torch
    import torchvision

    for name, by_hand in (("ResNet50", "resnet50"), ("MobileNetV2", "mobilenet_v2")):
        port = runpy.run_path(f"{folder}/{name}/model.py")["load"]()
        twin, source = (
            torchvision.models.get_model(by_hand).eval(),
            keras.saving.load_model(saved(name, zoo)),
        )
        for batch in (1, 16):
            x = torch.randn(batch, 3, 224, 224)
            with torch.no_grad():
                last = x.permute(0, 2, 3, 1).contiguous()
                row(
                    f"{name}, batch {batch}",
                    seconds(port, x),
                    seconds(twin, x),
                    seconds(source, last),
                )


def keras_ports(folder: Path) -> None:
    import keras
    import tensorflow as tf

    import keras_ref.models
    import torch_impl.models

    twins = {
        "simple_cnn": (
            torch_impl.models.MODELS["simple_cnn"](),
            keras_ref.models.MODELS["simple_cnn"](),
            (28, 28, 1),
        ),
        "ResNet50": (
            runpy.run_path(f"{folder}/ResNet50/model.py")["load"](),
            keras.applications.ResNet50(weights=None),
            (224, 224, 3),
        ),
    }
    for name, (source, twin, (height, width, channels)) in twins.items():
        out = folder / f"keras-{name}"
        ports.convert(source, to="keras", out=out, input_shape=(channels, height, width))
        port = runpy.run_path(f"{out}/model.py")["load"]()
        for batch in (1, 16):
            x = tf.random.normal((batch, height, width, channels))
            calls = (seconds(tf.function(model), x) for model in (port, twin))
            row(f"{name}, batch {batch}", *calls, rounds=ROUNDS if height > 28 else 301)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--zoo", type=Path, help="where keras_zoo keeps its models")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, zoo = Path(scratch), options.zoo or Path(scratch)
        for name in ("ResNet50", "MobileNetV2"):
            python("-m", "ports", "convert", saved(name, zoo), "--to=torch", "--out", folder / name)
        print("| PyTorch port | ms | torchvision | Keras on PyTorch |\n|---|---|---|---|")
        start = "import os; os.environ['KERAS_BACKEND'] = 'torch'; from benchmarks.running import *"
        print(python("-c", f"{start}; pytorch_ports(Path({str(zoo)!r}), Path({scratch!r}))"))
        print("| Keras port, in tf.function | ms | by hand |\n|---|---|---|")
        keras_ports(folder)


if __name__ == "__main__":
    main()

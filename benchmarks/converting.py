"""Time the whole `convert` and `compare` commands beside what people would otherwise run.

Needs `pip install onnx2torch`. nobuco needs TensorFlow 2.15, and so an environment of its own.
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.keras_zoo import saved
from benchmarks.timing import interleaved, python, wall_time

KERAS_FLOOR = """
import sys, keras, numpy as np
model = keras.saving.load_model(sys.argv[1])
model(np.ones((1, *model.input_shape[1:]), "float32"))
"""
BOTH_FLOOR = f"""{KERAS_FLOOR}
import torch, torchvision
torchvision.models.resnet50().eval()(torch.ones(1, 3, 224, 224))
"""
THROUGH_ONNX = """
import sys, keras, onnx2torch, tensorflow as tf, tf2onnx, torch
model = keras.saving.load_model(sys.argv[1])
proto, _ = tf2onnx.convert.from_keras(model, [tf.TensorSpec(model.input_shape)])
torch.save(onnx2torch.convert(proto).state_dict(), sys.argv[2])
"""
NOBUCO = """
import runpy, sys, nobuco, torch
file, name, shape, out = sys.argv[1:]
model = runpy.run_path(file)[name]().eval()
nobuco.pytorch_to_keras(model, [torch.rand(1, *map(int, shape.split(",")))]).save(out)
"""
SMALL = """
import sys, keras_ref.models
keras_ref.models.MODELS["lenet"]().save(sys.argv[1])
"""
TORCH_MODELS = """
import torch.nn.functional as F
from torch import nn

class Mnist(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 10, 5), nn.Conv2d(10, 20, 5)
        self.fc1, self.fc2 = nn.Linear(320, 50), nn.Linear(50, 10)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        return self.fc2(F.relu(self.fc1(x.view(-1, 320))))

def resnet18():
    import torchvision
    return torchvision.models.resnet18()
"""
Timed = Callable[[], float]


def contests(folder: Path, zoo: Path, nobuco: str | None) -> dict[str, tuple[Timed, Timed]]:
    def command(*arguments: object, **options: str | int) -> Timed:
        return functools.partial(wall_time, *arguments, **options)

    def convert(*arguments: object) -> Timed:
        return command("-m", "ports", "convert", *arguments, "--out", folder / "port", "--force")

    small, resnet, nets = folder / "small.keras", saved("ResNet50", zoo), folder / "nets.py"
    python("-c", SMALL, small)
    nets.write_text(TORCH_MODELS)
    found = {
        "ResNet50 to PyTorch | tf2onnx, then onnx2torch": (
            convert(resnet, "--to=torch"),
            command("-c", THROUGH_ONNX, resnet, folder / "onnx.pt"),
        ),
        "LeNet to PyTorch | import Keras, load, call once": (
            convert(small, "--to=torch"),
            command("-c", KERAS_FLOOR, small),
        ),
        "compare two ResNet50s | import both, call each once": (
            command("-m", "ports", "compare", resnet, "torchvision.models:resnet50", status=1),
            command("-c", BOTH_FLOOR, resnet),
        ),
    }
    for name, shape in (("Mnist", "1,28,28"), ("resnet18", "3,224,224")) if nobuco else ():
        found[f"{name} to Keras | nobuco"] = (
            convert(f"{nets}:{name}", "--to=keras", "--input-shape", shape),
            command("-c", NOBUCO, nets, name, shape, folder / "n.h5", executable=nobuco or ""),
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the rows that have one of these")
    parser.add_argument("--nobuco", help="the Python of an environment with nobuco and torchvision")
    parser.add_argument("--zoo", type=Path, help="where keras_zoo keeps its models")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| ports | against | seconds | its seconds | its time / ours |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        rows = contests(Path(scratch), options.zoo or Path(scratch), options.nobuco)
        for title, pair in rows.items():
            if not options.words or any(word in title for word in options.words):
                ours, theirs = interleaved(options.rounds, *pair)
                print(f"| {title} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    main()

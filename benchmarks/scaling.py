"""Time and peak memory of every command on a small model, and on ones ten times as deep or wide."""

import argparse
import resource
import tempfile
from pathlib import Path

from benchmarks.timing import python, wall_time

NET = """
from torch import nn

def net(depth, width):
    pairs = ((nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(depth // 2))
    return nn.Sequential(*(layer for pair in pairs for layer in pair))
"""


def measure(*arguments: str) -> str:
    """For a process of its own, whose largest child is then the command or its verifier."""
    seconds = wall_time("-m", "ports", *arguments, "--force")
    return f"{seconds:.0f} s, {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6:.1f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sizes", nargs="*", default=["10x64", "500x64", "5000x64", "12x4096"], help="layers x units"
    )
    print(
        "| layers x units | weights | to Keras | to PyTorch | compare | transfer | export |\n"
        + "|---" * 7
        + "|"
    )
    for size in parser.parse_args().sizes:
        depth, width = map(int, size.split("x"))
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "net.py").write_text(NET)
            net, args = f"{folder}/net.py:net", f'{{"depth": {depth}, "width": {width}}}'
            keras, own = (
                f"{folder}/keras/model.keras",
                (net, "--args", args, f"--input-shape={width}"),
            )
            commands = (
                ("convert", *own, "--to=keras", f"--out={folder}/keras"),
                ("convert", keras, "--to=torch", f"--out={folder}/torch"),
                ("compare", keras, net, "--torch-args", args),
                ("transfer", keras, net, "--torch-args", args, f"--out={folder}/w.safetensors"),
                ("export", *own, f"--out={folder}/m.onnx"),
            )
            start = "from benchmarks.scaling import measure"
            cells = (python("-c", f"{start}; print(measure(*{c!r}))").strip() for c in commands)
            print(
                f"| {size} | {depth * width * width * 2 / 1e6:.0f} MB | {' | '.join(cells)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""Training and start-up times, beside the plain way. Prints the tables of docs/performance.md."""

import argparse
import json
import shutil
import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.timing import interleaved, python, wall_time
from ports.image_files import list_images

EPOCHS = 3


def ours(run: Path, framework: str, model: str, epochs: int, *flags: object) -> list[float]:
    python(
        *("-m", "ports.train", "--framework", framework, "--model", model, "--epochs", epochs),
        *("--device", "cpu", "--out", run, "--force", *flags),
    )
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["train_seconds"] for line in lines]


def row(framework: str, what: str, fast: float, plain: float) -> None:
    print(f"| {framework} | {what} | {fast:.2f} | {plain:.2f} | {plain / fast:.1f}x |", flush=True)


def time_epoch(run: Path, framework: str, model: str, data: Path, rounds: int) -> None:
    flags = ("--data", "mnist", "--data-dir", data) if data.is_dir() else ("--data", data)

    def plain() -> float:
        printed = python("-m", "benchmarks.plain_training", framework, model, data, EPOCHS)
        return statistics.median(map(float, printed.split()))

    def fast() -> float:
        return statistics.median(ours(run, framework, model, EPOCHS, *flags))

    row(framework, f"`{model}`, an epoch", *interleaved(rounds, fast, plain))


def time_photos(run: Path, framework: str, photos: Path, rounds: int) -> None:
    def total(loader: str) -> float:
        return sum(ours(run, framework, "lenet", 10, "--data", photos, "--loader", loader))

    times = interleaved(rounds, partial(total, "cached"), partial(total, "stock"))
    row(framework, f"`lenet`, {len(list_images(photos)):,} photos, 10 epochs", *times)


def repeated(photos: Path, copies: int, into: Path) -> Path:
    for image in list_images(photos):
        target = into / image.relative_to(photos)
        target.parent.mkdir(parents=True, exist_ok=True)
        for copy in range(copies):
            shutil.copy(image, target.with_stem(f"{target.stem}-{copy}"))
    return into


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, required=True, help="folder of MNIST's four files")
    parser.add_argument("--cifar", type=Path, required=True, help=".npz of CIFAR-10 images")
    parser.add_argument("--photos", type=Path, required=True, help="class folders of photos")
    parser.add_argument("--copies", type=int, default=10, help="size of the larger photo folder")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    arrays = {"mnist_cnn": options.mnist, "simple_cnn": options.mnist, "cifar_cnn": options.cifar}

    print("| framework | work | ports (s) | plain (s) | ratio |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        many = repeated(options.photos, options.copies, Path(scratch, "photos"))
        for framework in ("torch", "keras"):
            for model, data in arrays.items():
                time_epoch(run, framework, model, data, options.rounds)
            for photos in (options.photos, many):
                time_photos(run, framework, photos, options.rounds)

        print("\n| command | seconds |\n|---|---|")
        for command in (["--help"], ["predict", run, list_images(options.photos)[0]]):
            (seconds,) = interleaved(9, partial(wall_time, "-m", "ports", *command))
            print(f"| `ports {command[0]}` | {seconds:.2f} |")


if __name__ == "__main__":
    main()

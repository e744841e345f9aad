"""A sweep beside as many separate `ports.train` commands, and its memory from trial to trial."""

import argparse
import itertools
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import yaml

from benchmarks.timing import ENVIRONMENT, interleaved, wall_time

FRAMEWORKS = ("keras", "torch")


def separately(out: Path, fixed: dict[str, object], rates: list[float]) -> float:
    flags = [part for key, value in fixed.items() for part in (f"--{key}", value)]
    train = partial(wall_time, "-m", "ports.train", *flags, "--out", out, "--force")
    pairs = itertools.product(rates, FRAMEWORKS)
    return sum(train("--lr", rate, "--framework", framework) for rate, framework in pairs)


def memory_as_trials_start(*arguments: object) -> list[int]:
    """The sweep's resident memory, in MB."""
    command, readings = [sys.executable, *map(str, arguments)], []
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if line.startswith("Trial "):
                kilobytes = subprocess.check_output(["ps", "-o", "rss=", "-p", str(process.pid)])
                readings.append(int(kilobytes) >> 10)
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} failed")
    return readings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cifar", type=Path, required=True, help=".npz of CIFAR-10 images")
    parser.add_argument("--trials", type=int, default=20, help="half in each framework")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    rates = np.geomspace(1e-4, 1e-2, options.trials // 2).tolist()
    fixed = {
        "model": "cifar_cnn",
        "data": str(options.cifar),
        "epochs": options.epochs,
        "device": "cpu",
    }
    parameters = {"lr": {"values": rates}, "framework": {"values": list(FRAMEWORKS)}}
    parameters |= {key: {"values": [value]} for key, value in fixed.items()}

    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "sweep.yaml")
        content = {"method": "grid", "parameters": parameters}
        file.write_text(yaml.safe_dump(content, sort_keys=False))
        sweep = "-m", "ports", "sweep", file, "--out", Path(scratch, "sweep"), "--force"
        readings = memory_as_trials_start(*sweep)  # first: it also warms the file cache
        together, apart = interleaved(
            options.rounds,
            partial(wall_time, *sweep),
            partial(separately, Path(scratch, "run"), fixed, rates),
        )
    print("| work | sweep (s) | separate commands (s) | ratio |\n|---|---|---|---|")
    work = f"{len(readings)} trials of `cifar_cnn`, {options.epochs} epochs"
    print(f"| {work} | {together:.1f} | {apart:.1f} | {apart / together:.1f}x |")
    print("\nMB as each trial starts (the first two load the frameworks):", *readings)


if __name__ == "__main__":
    main()

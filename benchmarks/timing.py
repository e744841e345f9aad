"""Timing on a noisy machine: fresh processes, taken in turn, and medians."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1", **os.environ}


def python(*arguments: object, executable: str = sys.executable, status: int = 0) -> str:
    """Run Python with these arguments, and give its output."""
    command = [executable, *map(str, arguments)]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode != status:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def wall_time(*arguments: object, **options: Any) -> float:
    start = time.perf_counter()
    python(*arguments, **options)
    return time.perf_counter() - start


def interleaved(rounds: int, *contenders: Callable[[], float]) -> list[float]:
    """The median result of each contender."""
    results = [[contender() for contender in contenders] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]

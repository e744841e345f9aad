"""Running a written port, as a user would: from its files, in a process that knows nothing else."""

import importlib
import os
import pickle
import subprocess
import sys
import types
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ports.errors import MismatchError, reason
from ports.frameworks.process import prepare, use_onednn, without_extras

SAMPLE_SIZE = 2048

Sample = tuple[tuple[int, ...], np.ndarray]  # a tensor's shape, and some of its values


def sample_places(size: int) -> np.ndarray:
    """Scattered places in a flattened tensor, the same on both sides."""
    if size <= SAMPLE_SIZE:
        return np.arange(size)
    return (np.arange(SAMPLE_SIZE) * (5**0.5 - 1) / 2 % 1 * size).astype(np.int64)


def sample(array: np.ndarray) -> Sample:
    return array.shape, array.flat[sample_places(array.size)]


@dataclass
class Result:
    outputs: list[np.ndarray]
    tensors: list[Sample]  # everything that the port computed on the way, in order
    trainable_parameters: int


# What each framework's `port.run_port(folder)` is: it loads the port, and then answers requests.
Session = Generator[Any, Any, None]


def training_session(learner: Any, request: Any) -> Session:
    """After the lists of inputs, each request is a learner's method with its arguments."""
    while True:
        method, *arguments = request
        request = yield getattr(learner, method)(*arguments)


def execute(path: Path) -> types.ModuleType:
    """A written file as a module, compiled here so that nothing appears beside it."""
    module = types.ModuleType(path.stem)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path.name, "exec"), vars(module))
    return module


@dataclass
class Runner:
    """Takes a folder and then lists of inputs, and gives a result for each list."""

    send: Callable[[Any], Any]
    receive: Callable[[], Any]


@contextmanager
def process(framework: str) -> Iterator[Runner]:
    """Starts at once, so that the framework is imported while the source is read."""
    root = str(Path(__file__).parents[2])
    start = f"import sys; sys.path.append({root!r}); from {__name__} import serve; serve()"
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", start, framework],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
    )
    requests, replies = child.stdin, child.stdout
    assert requests and replies
    sender = ThreadPoolExecutor(1)

    def write(request: Any) -> None:
        with suppress(BrokenPipeError):  # `receive` says why
            pickle.dump(request, requests)
            requests.flush()

    def receive() -> Any:
        try:
            reply = pickle.load(replies)
        except EOFError:
            reply = f"its process ended with status {child.wait()}"
        if isinstance(reply, str):
            raise MismatchError(f"The port does not run: {reply}")
        return reply

    try:
        # From a thread, so that the source goes on while the port is not yet reading.
        yield Runner(lambda request: sender.submit(write, request), receive)
    finally:
        child.kill()
        sender.shutdown()
        with suppress(BrokenPipeError):
            child.communicate()


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a registered port may print
    prepare()
    use_onednn(False)
    try:
        with without_extras():
            runner = importlib.import_module(f"ports.frameworks.{sys.argv[1]}.port")
        session = runner.run_port(pickle.load(sys.stdin.buffer))
        next(session)
        while True:
            pickle.dump(session.send(pickle.load(sys.stdin.buffer)), replies)
            replies.flush()
    except Exception as error:  # any failure of the port is its verdict
        pickle.dump(f"{type(error).__name__}: {reason(error)}", replies)
        replies.flush()

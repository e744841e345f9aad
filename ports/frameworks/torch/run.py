"""Running a written port, as a user would: from its files, in a process that knows nothing else."""

import os
import pickle
import subprocess
import sys
import types
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ports.errors import MismatchError, reason

SAMPLE_SIZE = 2048

Sample = tuple[tuple[int, ...], np.ndarray]  # a tensor's shape, and some of its values


def sample_places(size: int) -> np.ndarray:
    """Scattered places in a flattened tensor, the same on both sides."""
    if size <= SAMPLE_SIZE:
        return np.arange(size)
    return (np.arange(SAMPLE_SIZE) * (5**0.5 - 1) / 2 % 1 * size).astype(np.int64)


@dataclass
class Result:
    outputs: list[np.ndarray]
    tensors: list[Sample]  # everything that the port computed on the way, in order
    trainable_parameters: int


def run_port(folder: Path) -> Generator[Result | None, list[np.ndarray], None]:
    """Load the port, then give a result for each list of inputs that is sent."""
    import torch

    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            returned = func(*args, **(kwargs or {}))
            for item in returned if isinstance(returned, tuple | list) else [returned]:
                if isinstance(item, torch.Tensor):
                    values = item.take(torch.from_numpy(sample_places(item.numel())))
                    tensors.append((tuple(item.shape), values.detach().numpy()))
            return returned

    # A module of its own, compiled here so that nothing is written beside it.
    module = types.ModuleType("model")
    module.__file__ = str(folder / "model.py")
    exec(compile((folder / "model.py").read_bytes(), "model.py", "exec"), vars(module))
    model = module.load()
    trainable = sum(
        parameter.numel() for parameter in model.parameters() if parameter.requires_grad
    )
    arrays = yield None
    while True:
        tensors: list[Sample] = []
        with torch.no_grad():
            # Twice, since being recorded turns PyTorch's fast paths off.
            outputs = model(*map(torch.tensor, arrays))
            with Recorder():
                model(*map(torch.tensor, arrays))
        outputs = outputs.values() if isinstance(outputs, dict) else outputs
        flat = [outputs] if isinstance(outputs, torch.Tensor) else outputs
        arrays = yield Result([output.detach().numpy() for output in flat], tensors, trainable)


@dataclass
class Runner:
    """Takes a folder and then lists of inputs, and gives a result for each list."""

    send: Callable[[Path | list[np.ndarray]], None]
    receive: Callable[[], Result]


@contextmanager
def fresh_process() -> Iterator[Runner]:
    """Starts at once, so that PyTorch is imported while the source is read."""
    root = str(Path(__file__).parents[3])
    start = f"import sys; sys.path.append({root!r}); from {__name__} import serve; serve()"
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", start],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
    )
    requests, replies = process.stdin, process.stdout
    assert requests and replies

    def send(request: Path | list[np.ndarray]) -> None:
        with suppress(BrokenPipeError):  # `receive` says why
            pickle.dump(request, requests)
            requests.flush()

    def receive() -> Result:
        try:
            reply = pickle.load(replies)
        except EOFError:
            reply = f"its process ended with status {process.wait()}"
        if isinstance(reply, str):
            raise MismatchError(f"The port does not run: {reply}")
        return reply

    try:
        yield Runner(send, receive)
    finally:
        process.kill()
        with suppress(BrokenPipeError):
            process.communicate()


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a registered port may print
    try:
        import safetensors.torch  # noqa: F401  (and PyTorch, before the request comes)

        port = run_port(pickle.load(sys.stdin.buffer))
        next(port)
        while True:
            pickle.dump(port.send(pickle.load(sys.stdin.buffer)), replies)
            replies.flush()
    except Exception as error:  # any failure of the port is its verdict
        pickle.dump(f"{type(error).__name__}: {reason(error)}", replies)
        replies.flush()

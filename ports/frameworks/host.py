"""The caller's process, which a library call borrows and gives back as it was."""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from ports.errors import Defect

RECURSION_LIMIT = 60_000  # Keras walks a model recursively, three frames to a layer

# Calls take turns, since each listens to live layers and changes settings of the whole process.
_turn = threading.RLock()


@contextmanager
def borrowed() -> Iterator[None]:
    """Around each call of the library that runs a model."""
    with _turn, ExitStack() as stack:
        stack.callback(sys.setrecursionlimit, sys.getrecursionlimit())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        sys.setrecursionlimit(max(sys.getrecursionlimit(), RECURSION_LIMIT))
        if torch := sys.modules.get("torch"):  # else the caller has set none of its modes
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autocast("cpu", enabled=False))
            stack.enter_context(torch.random.fork_rng(devices=[]))
        try:
            yield
        except Defect as defect:
            failure = defect.__cause__
            raise RuntimeError(f"ports failed, and not the model: {failure!r}") from failure

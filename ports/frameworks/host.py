"""The caller's process, which a library call borrows and gives back as it was."""

import io
import logging
import os
import random
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import numpy as np

from ports.errors import Defect

RECURSION_LIMIT = 60_000  # Keras walks a model recursively, three frames to a layer
# Where `ports.register` and `register_keras_serializable` keep their entries.
REGISTRIES = {
    "ports.ops.custom": ("REGISTERED",),
    "keras.src.saving.object_registration": ("GLOBAL_CUSTOM_OBJECTS", "GLOBAL_CUSTOM_NAMES"),
    "tf_keras.src.saving.object_registration": ("_GLOBAL_CUSTOM_OBJECTS", "_GLOBAL_CUSTOM_NAMES"),
}

# Calls take turns, since each listens to live layers and changes settings of the whole process.
_turn = threading.RLock()
_calls: list[ExitStack] = []


@contextmanager
def borrowed() -> Iterator[ExitStack]:
    """Around each call of the library that runs a model, or a file of the user's.

    Gives the stack that is unwound when the outermost call returns.
    """
    with _turn:
        if _calls:
            yield _calls[0]
            return
        with ExitStack() as stack:
            _calls.append(stack)
            stack.callback(_calls.clear)
            _borrow_python(stack)
            _keep_random_state(stack)
            stack.enter_context(_registries_kept())
            if torch := sys.modules.get("torch"):  # else the caller has set none of its modes
                _borrow_torch(stack, torch)
            try:
                yield stack
            except Defect as defect:
                failure = defect.__cause__
                raise RuntimeError(f"ports failed, and not the model: {failure!r}") from failure


@contextmanager
def unnoticed() -> Iterator[None]:
    """Around the user's code where they did not ask for it to run: no output, and no draws."""
    with borrowed(), ExitStack() as stack:
        _keep_random_state(stack)
        stack.enter_context(redirect_stdout(io.StringIO()))
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        stack.callback(reset_torch_modes)
        yield


def _keep_random_state(stack: ExitStack) -> None:
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
    if torch := sys.modules.get("torch"):
        stack.enter_context(torch.random.fork_rng(devices=[]))


def reset_torch_modes() -> None:
    """Go back to PyTorch's defaults, which the caller or a file of the user's may have left."""
    if torch := sys.modules.get("torch"):
        torch.set_grad_enabled(True)
        torch.set_default_dtype(torch.float32)


def _borrow_python(stack: ExitStack) -> None:
    stack.callback(sys.setrecursionlimit, sys.getrecursionlimit())
    stack.callback(_restore_environment, dict(os.environ))  # importing TensorFlow changes it
    stack.enter_context(np.errstate(divide="warn", over="warn", under="ignore", invalid="warn"))
    stack.enter_context(warnings.catch_warnings())
    sys.setrecursionlimit(max(sys.getrecursionlimit(), RECURSION_LIMIT))
    # As an exception, a framework's warning would pass for a failure of the model.
    warnings.filters = [entry for entry in warnings.filters if entry[0] != "error"]


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update({name: text for name, text in before.items() if os.getenv(name) != text})


def _borrow_torch(stack: ExitStack, torch: Any) -> None:
    stack.enter_context(torch.inference_mode(False))
    stack.enter_context(torch.enable_grad())
    stack.enter_context(torch.autocast("cpu", enabled=False))
    stack.callback(torch.set_default_dtype, torch.get_default_dtype())
    reset_torch_modes()
    if torch.get_default_device().type != "cpu":  # else the mode would only slow every op
        stack.enter_context(torch.device("cpu"))


def _registries() -> dict[str, dict[Any, Any]]:
    return {
        name: getattr(sys.modules[module], name)
        for module, names in REGISTRIES.items()
        if module in sys.modules
        for name in names
    }


@contextmanager
def _registries_kept() -> Iterator[None]:
    """Forget what the user's files register. A library's entries stay: it is imported only once."""
    before = {name: dict(registry) for name, registry in _registries().items()}
    imported_before = set(sys.modules)
    try:
        yield
    finally:
        libraries = sys.modules.keys() - imported_before
        for name, registry in _registries().items():
            earlier = before.get(name, {})
            for key, value in list(registry.items()):
                item = getattr(value, "port", value) if isinstance(key, str) else key
                if key not in earlier and getattr(item, "__module__", None) not in libraries:
                    del registry[key]
            registry.update(earlier)

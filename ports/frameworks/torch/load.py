"""PyTorch files as people save them. Nothing in one is run without `trust`."""

import argparse
import collections
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from ports.errors import PortsError, explained, listed
from ports.files import leading_bytes

WRAPPER_KEYS = ("state_dict", "model", "model_state_dict")
PREFIX = re.compile(r"^module\.|(?<![^.])_orig_mod\.")
# Checkpoints often hold these beside the weights, and they are only data.
PLAIN_DATA: list[Any] = [argparse.Namespace, collections.defaultdict, np.ndarray, np.dtype]
PLAIN_DATA += [type(np.dtype(code)) for code in "?bBhilqefd"]
PLAIN_DATA += [
    (function, f"numpy.{package}.multiarray.{function.__name__}")
    for function in (np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0])
    for package in ("core", "_core")
    if callable(function)
]


def read(path: Path, trust: bool) -> Any:
    is_safetensors = leading_bytes(path)[8:9] == b"{"
    with explained(f"{path} is truncated, damaged, or not a PyTorch file"):
        if is_safetensors:
            return safetensors.torch.load_file(path)
        try:
            with torch.serialization.safe_globals(PLAIN_DATA):
                return torch.load(path, "cpu", weights_only=not trust)
        except (pickle.UnpicklingError, RuntimeError) as error:
            code = re.search(r"GLOBAL (\S+)|TorchScript", str(error))
            if trust or not code:
                raise
            raise PortsError(
                f"{path} holds more than weights ({code[1] or code[0]}), and opening it runs code.",
                "Pass --trust if you trust it, or save only the `state_dict()`.",
            ) from None


def load_module(path: Path, trust: bool) -> nn.Module:
    content = read(path, trust)
    content = content.get("model") if isinstance(content, dict) else content
    if not isinstance(content, nn.Module):
        raise PortsError(
            f"{path} holds weights but no architecture. Give the model as file.py:name, "
            "and this file as --weights."
        )
    return content


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside `DataParallel` or `torch.compile`."""
    if isinstance(model, torch.jit.ScriptModule):
        raise PortsError("A TorchScript module cannot be read. Give the module it was made from.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model  # type: ignore[arg-type]


def made_parameters(model: nn.Module) -> list[np.ndarray]:
    """The parameters that have values, which those of a lazy module do not."""
    made = (parameter for parameter in model.parameters() if not nn.parameter.is_lazy(parameter))
    return [parameter.detach().float().numpy(force=True) for parameter in made]


def _state_in(content: object, path: Path) -> dict[str, torch.Tensor]:
    if isinstance(content, nn.Module):
        return content.state_dict()
    if isinstance(content, dict) and content:
        if all(isinstance(item, torch.Tensor) for item in content.values()):
            return content
        wrapped = [key for key in WRAPPER_KEYS if isinstance(content.get(key), dict | nn.Module)]
        if len(wrapped) == 1:
            return _state_in(content[wrapped[0]], path)
    found = ", ".join(map(str, [*content][:10])) if isinstance(content, dict) else "no dict"
    raise PortsError(
        f"{path} has no state dict, by itself or under just one of {', '.join(WRAPPER_KEYS)}. "
        f"It has {found}."
    )


def load_weights(model: nn.Module, path: Path, trust: bool) -> None:
    own, state = model.state_dict(keep_vars=True), _state_in(read(path, trust), path)
    for _ in range(3):  # wrappers nest
        state = {key if key in own else PREFIX.sub("", key): item for key, item in state.items()}
    filled = {id(own[key]) for key in state if key in own}  # a tied weight may be saved once
    problems = [
        f"missing: {key}"
        for key, tensor in own.items()
        if id(tensor) not in filled and not key.endswith("num_batches_tracked")
    ]
    for key, tensor in state.items():
        if key not in own:
            problems.append(f"unexpected: {key}")
        elif not nn.parameter.is_lazy(own[key]) and tensor.shape != own[key].shape:
            problems.append(f"{key} is {[*tensor.shape]} there, and {[*own[key].shape]} here")
    if problems:
        raise PortsError(f"The weights in {path} do not fit the model:", *listed(problems, 30))
    own.clear()  # but for the version numbers that some modules ask for
    own.update(state)
    model.load_state_dict(own, strict=False)

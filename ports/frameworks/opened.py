"""A live model, with what is known of it from the way that it was named."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ports.errors import PortsError
from ports.framework import Framework
from ports.frameworks import user_code
from ports.graph.training import Parts

CustomObjects = str | os.PathLike[str] | dict[str, Any] | None  # a file of them, or by name


@dataclass
class Compiled:
    """How a Keras model was compiled, and its optimizer's state."""

    optimizer: Any  # as Keras serialises it; of a live model, the object
    loss: Any  # None where the model has a `train_step` or losses of its own
    loss_weights: Any
    state: list[np.ndarray] = field(default_factory=list)  # in the order of its variables
    version: str = ""
    weight_names: dict[str, list[str]] = field(default_factory=dict)  # by layer, when it was saved
    lost: str = ""  # why there is no state, where the file may have some
    is_float16: bool = False  # a file's model has that mixed policy
    custom_objects: dict[str, Any] = field(default_factory=dict)  # that a file's names may mean
    metrics: Any = None
    weighted_metrics: Any = None
    names_metrics: bool = False  # Keras 2 has already put the outputs' names before theirs


@dataclass
class Opened:
    model: Any
    pending_weights: Path | None = None  # for a model that may have to be called first
    not_compared: list[str] = field(default_factory=list)
    input_shapes: list[str] | None = None  # what a run or a converted folder takes
    trained: bool = True  # false where code built it, and no weights were given
    live: bool = False
    compiled: Compiled | None = None
    trust: bool = False
    mixed_dtype: str = ""  # that a Keras model computed in, before it was set to float32
    parts: Parts | None = None  # the setup of a PyTorch run
    maker: Any = None  # the class or function that made it, if one was named
    make_again: Callable[..., Any] | None = None  # calls that, with the keywords that it is given
    args: dict[str, Any] = field(default_factory=dict)  # what the user says that it was given
    shared: bool = False  # the caller holds it too
    architecture: Path | None = None  # a file that has no weights
    is_converted: bool = False  # and not compared or exported as it is
    is_trained_on: bool = False  # its port gets a training.py
    step_failure: str = ""  # why its own training step has no port
    way_out: str = ""  # of a refusal, for a model without code to register ports for
    whole: Any = None  # the user's model, where `model` only holds its parts side by side
    first_length: int | None = None  # of its inputs, where it is declared to take only one

    @property
    def framework(self) -> Framework:
        if isinstance(self.model, Path):
            return Framework.ONNX
        if keras_version(self.model):
            return Framework.KERAS
        if any(base.__module__ == "torch.nn.modules.module" for base in type(self.model).__mro__):
            return Framework.TORCH
        raise PortsError(
            f"Expected a Keras or PyTorch model, and got a {type(self.model).__name__}."
        )


def keras_version(item: object) -> int | None:
    """The major version of the Keras that a layer, or a layer class, belongs to."""
    classes = (item if isinstance(item, type) else type(item)).__mro__
    packages = {base.__module__.partition(".")[0] for base in classes if base.__name__ == "Layer"}
    if "tf_keras" in packages:
        return 2
    return 3 if "keras" in packages else None


def read_custom_objects(given: CustomObjects) -> dict[str, Any]:
    if given is None or isinstance(given, dict):
        return dict(given or {})
    return user_code.definitions(Path(given))

"""Opening two models, whose weights and arguments the user names by framework."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ports.errors import PortsError
from ports.framework import KERAS_AND_TORCH, Framework
from ports.frameworks.adapter import ADAPTERS
from ports.frameworks.opened import CustomObjects, Opened
from ports.sources.opening import File, Options, open_without_weights, with_weights
from ports.sources.runs import is_run


@dataclass(frozen=True)
class PairOptions:
    keras_weights: File | None = None
    torch_weights: File | None = None
    keras_args: dict[str, Any] | None = None
    torch_args: dict[str, Any] | None = None
    custom_objects: CustomObjects = None
    trust: bool = False

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> "PairOptions":
        for name in ("weights", "args"):
            if name in keywords:
                raise PortsError(f"Say whose they are: pass keras_{name} or torch_{name}.")
        return cls(**keywords)


def open_two(a: Any, b: Any, keywords: dict[str, Any]) -> list[Opened]:
    """`keywords` are the fields of `PairOptions`, as the user passed them."""
    options = PairOptions.of(keywords)
    if is_run(a) and is_run(b):
        a, b = Path(a, "model.onnx"), Path(b, "model.onnx")
    common = Options(custom_objects=options.custom_objects, trust=options.trust)
    weights = {Framework.KERAS: options.keras_weights, Framework.TORCH: options.torch_weights}
    arguments = {
        Framework.KERAS: options.keras_args or {},
        Framework.TORCH: options.torch_args or {},
    }
    flags = "--keras-args or --torch-args"
    pair = [open_without_weights(model, common, arguments, flags) for model in (a, b)]
    for side in KERAS_AND_TORCH:
        candidates = [opened for opened in pair if opened.framework is side]
        if arguments[side] and not any(opened.make_again for opened in candidates):
            raise PortsError(
                f"--{side}-args applies to neither model: it is for a {side.label} class or "
                "function that is named as file.py:name."
            )
        flag = f"--{side}-weights"
        takers = _takers(candidates, side.label, flag) if weights[side] else []
        for opened in candidates:
            takes = any(opened is taker for taker in takers)
            with_weights(opened, weights[side] if takes else None, flag)
        if len(takers) == 2:
            pair[0].not_compared.append(f"the weights: both models were given {weights[side]}")
    return pair


def _takers(candidates: list[Opened], title: str, flag: str) -> list[Opened]:
    """Which of a framework's models take its weights. Of two, neither loses any of its own."""
    if not candidates:
        raise PortsError(f"{flag} applies to neither model, since neither is a {title} model.")
    if len(candidates) == 1:
        return candidates
    for opened in candidates:
        opened.trained = opened.trained or _loads_its_own_weights(opened)
    if takers := [opened for opened in candidates if not opened.trained]:
        return takers
    raise PortsError(
        f"Both are {title} models with weights of their own, and {flag} could be for either.",
        "Save the model with the weights that are meant, and name that file.",
    )


def _loads_its_own_weights(opened: Opened) -> bool:
    """Code that loads its weights gives the same ones twice, and code that draws them does not."""
    if opened.make_again is None:
        return False

    arrays = ADAPTERS[opened.framework].made_weights
    first, second = arrays(opened.model), arrays(opened.make_again(**opened.args))
    return bool(first) and all(map(np.array_equal, first, second))

"""From the draws of a PyTorch model's parameters to the initialisers of its graph's weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ports.errors import ModelError, users_code
from ports.frameworks.host import unnoticed
from ports.frameworks.torch import construction
from ports.frameworks.torch.copies import without_values
from ports.frameworks.torch.draws import Draw, fans
from ports.graph.core import Initializer, Weight

SCALES = ("weight", "scale", "gamma", "gain", "g")
PLAIN_DEVIATION = 0.02


@dataclass(frozen=True)
class Start:
    draw: Draw
    shape: tuple[int, ...]
    fans: dict[str, float]  # those that its variance might be divided by

    @property
    def is_by_hand(self) -> bool:
        """Whether the author's code chose its numbers, which may come from the model's sizes."""
        is_plain = self.draw.form == "constant" and self.draw.mean in (0, 1)
        return not (self.draw.is_stock or is_plain)


def starts_of(model: nn.Module) -> dict[str, Start]:
    """For a model whose construction was watched. A tied parameter is under each of its names."""
    found = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, draw in vars(module).get(construction.DRAWS, {}).items():
            parameter = module._parameters.get(name)
            if draw and parameter is not None:
                start = Start(draw, tuple(parameter.shape), _fans(module, parameter))
                found[f"{path}.{name}".lstrip(".")] = _with_stock_fan(start)
    return found


def _fans(module: nn.Module, parameter: torch.Tensor) -> dict[str, float]:
    found = {}
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        found["units"] = float(module.hidden_size)
    kernel = module._parameters.get("weight")
    if kernel is not None and kernel.ndim > 1 and parameter.ndim == 1:
        found["kernel_fan_in"] = fans(tuple(kernel.shape))["fan_in"]
    found |= fans(tuple(parameter.shape))
    if parameter.ndim:
        found["last_axis"] = parameter.shape[-1]
    return found


def _with_stock_fan(start: Start) -> Start:
    """PyTorch's modules draw biases and recurrent weights within one over the root of a size."""
    draw = start.draw
    if draw.is_stock and draw.form == "uniform" and not draw.fan:
        for mode, fan in start.fans.items():
            if math.isclose(draw.spread**2 * fan, 1):
                return replace(start, draw=replace(draw, fan=(mode, fan)))
    return start


def with_fan(start: Start, others: list[Start]) -> Start:
    """Where the author worked out a spread from a fan, the same weight at other sizes shows it."""
    draw = start.draw
    others = [other for other in others if other.draw.form == draw.form]
    if draw.fan or draw.mean or draw.form not in ("uniform", "normal"):
        return start
    if all(math.isclose(other.draw.spread, draw.spread) for other in others):
        return _with_plain_fan(start, others)
    for mode, fan in start.fans.items():
        scales = (other.draw.variance * other.fans.get(mode, 0) for other in others)
        if all(math.isclose(scale, draw.variance * fan) for scale in scales):
            return replace(start, draw=replace(draw, fan=(mode, fan)))
    return start


def _with_plain_fan(start: Start, others: list[Start]) -> Start:
    """Where the fan was the same at the other sizes too, a variance of 1 or 2 over it tells."""
    fan = start.fans.get("fan_in", 0)
    is_plain = any(math.isclose(start.draw.variance * fan, scale) for scale in (1, 2))
    if is_plain and all(other.fans.get("fan_in") == fan for other in others):
        return replace(start, draw=replace(start.draw, fan=("fan_in", fan)))
    return start


def starts_by_resetting(model: nn.Module) -> dict[str, Start]:
    """What each module's own `reset_parameters` does, inner modules first."""

    def reset() -> nn.Module:
        done: set[int] = set()
        for module in _inner_first(empty):
            method = getattr(module, "reset_parameters", getattr(module, "_reset_parameters", None))
            own = {id(parameter) for parameter in module.parameters(recurse=False)}
            # A module that borrows another's parameter, as a tied head does, did not draw it.
            if method and not (own and own <= done):
                try:
                    with users_code():
                        method()
                except ModelError:
                    continue
            done |= own
        return empty

    with unnoticed():
        empty = without_values(model)
        return starts_of(construction.watched(reset))


def _inner_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _inner_first(child)
    yield module


def start_by_role(name: str, parameter: Any) -> Start:
    """For a parameter of which nothing is known: a scale at one, and a shift at zero."""
    shape, values = tuple(parameter.shape), parameter.detach().real.float()
    if sum(size > 1 for size in shape) > 1:
        return Start(Draw("normal", spread=PLAIN_DEVIATION), shape, {})
    is_scale = name.rpartition(".")[2] in SCALES or abs(float(values.mean()) - 1) < 0.5
    return Start(Draw("constant", float(is_scale)), shape, {})


def initializer_of(weight: Weight, starts: dict[str, Start]) -> Initializer | None:
    """None for a statistic, and for a start that cannot be stated in Keras's layout."""
    if not weight.locations or any(place.name not in starts for place in weight.locations):
        return None
    first, *others = (starts[location.name] for location in weight.locations)
    parts = [_initializer(start) for start in (first, *others)]
    draws = [start.draw for start in (first, *others)]
    patches = [draw.patch for draw in draws if draw.patch]
    if weight.locations[0].column is not None:  # a GRU's two biases, side by side
        return parts[0] if len(set(parts)) == 1 and not patches else None
    whole = parts[0] if len(parts) == 1 else _sum(parts)
    if not patches or whole is None:
        return whole
    if any(not draw.patch and draw.form != "constant" for draw in draws):
        return None
    row = math.prod(first.shape[1:])
    if len({patch[:2] for patch in patches}) > 1 or patches[0][0] % row or patches[0][1] % row:
        return None
    value = sum(draw.patch[2] if draw.patch else draw.mean for draw in draws)
    return Initializer("patched", (whole, patches[0][0] // row, patches[0][1] // row, value))


def _sum(parts: list[Initializer | None]) -> Initializer | None:
    """Of a recurrent layer's two biases, which are one in Keras."""
    known = [part for part in parts if part]
    if len(known) < len(parts):
        return None
    if all(part.kind == "constant" for part in known):
        return Initializer("constant", (sum(part.arguments[0] for part in known),))
    drawn = [part for part in known if part != Initializer("constant", (0.0,))]
    return drawn[0] if len(drawn) == 1 else Initializer("sum", tuple(drawn))


def _initializer(start: Start) -> Initializer | None:
    draw = start.draw
    mean, spread = _rounded(draw.mean), _rounded(draw.spread)
    if draw.cut not in (2, math.inf):  # Keras cuts only there
        return None
    if draw.fan and not mean and draw.cut == math.inf:
        mode, fan = draw.fan
        form = "untruncated_normal" if draw.form == "normal" else draw.form
        return Initializer("variance", (_rounded(draw.variance * fan), mode, form, fan))
    match draw.form:
        case "constant":
            return Initializer("constant", (mean,))
        case "uniform":
            return Initializer("uniform", (_rounded(mean - spread), _rounded(mean + spread)))
        case "normal":
            return Initializer("truncated_normal" if draw.cut == 2 else "normal", (mean, spread))
        case "orthogonal":
            longer_side = max(start.shape[0], math.prod(start.shape[1:]))
            return Initializer("orthogonal", (spread, longer_side))
    return Initializer("identity", (spread,)) if len(start.shape) == 2 else None


def _rounded(number: float) -> float:
    return float(f"{number:.8g}")

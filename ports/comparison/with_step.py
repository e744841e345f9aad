"""Comparing two models whose PyTorch setup is given as a whole step.

No one call need go through all that such a step trains. So where the models hold several parts,
each is replaced by a model that calls its parts side by side, and all their layers are paired.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ports.comparison.layers import compare_layers
from ports.comparison.models.sides import Sides
from ports.comparison.options import Options
from ports.errors import PortsError
from ports.framework import Framework
from ports.frameworks.adapter import ADAPTERS
from ports.frameworks.keras.parts import parts_of, side_by_side
from ports.frameworks.keras.run import Source
from ports.frameworks.replay import Replay
from ports.frameworks.torch.parts import SideBySide, has_forward
from ports.graph.core import Value
from ports.report.causes import Scope
from ports.report.result import Report
from ports.sources import Opened
from ports.sources.given import Given

OPEN_SIZE = 16  # at which a part's axis of any length is first tried


class SqueezedReplay(Replay):
    """Noise of (N, 100, 1, 1) gets the numbers of noise of (N, 100)."""

    def _generator(self, distribution: str, shape: Sequence[int]) -> np.random.Generator:
        return super()._generator(distribution, [size for size in shape if size != 1])


def compare_with_step(original: Opened, port: Opened, given: Given, options: Options) -> Report:
    """Both draw the same random numbers throughout."""
    is_from_keras = original.framework is Framework.KERAS
    opened = Sides(original, port) if is_from_keras else Sides(port, original)
    module, parts = opened.torch.model, parts_of(opened.keras.model)
    in_torch = {options.layer_map.get(name, name) for name in parts}
    replay = SqueezedReplay({type(each).__name__ for each in module.modules()})
    with ADAPTERS[Framework.KERAS].replaying(replay), ADAPTERS[Framework.TORCH].replaying(replay):
        if len(parts) < 2 or not in_torch <= dict(module.named_children()).keys():
            return compare_layers(original, port, given, options)
        layer_map = {name: own for name, own in options.layer_map.items() if name not in parts}
        report = _compare_parts(opened, parts, options, layer_map)
        if has_forward(module):
            _add_own_calls(report, original, port, given, layer_map)
    return report


def _compare_parts(
    opened: Sides[Opened], parts: dict[str, Source], options: Options, layer_map: dict[str, str]
) -> Report:
    counts = {options.layer_map.get(name, name): len(part.inputs) for name, part in parts.items()}
    model, module = opened.keras.model, opened.torch.model
    return compare_layers(
        replace(opened.keras, model=side_by_side(parts), whole=model),
        replace(opened.torch, model=SideBySide(module, counts), whole=module),
        Given([_spelled(value) for part in parts.values() for value in part.inputs], None),
        replace(options, data=None, layer_map=layer_map),
    )


def _spelled(value: Value) -> str:
    sizes = (str(size or f"?{OPEN_SIZE}") for size in value.shape[1:])
    return f"{','.join(sizes)}:{value.dtype}"


def _add_own_calls(
    report: Report, original: Opened, port: Opened, given: Given, layer_map: dict[str, str]
) -> None:
    code_only = Options(layer_map, accept_logits=True, carry=True)
    try:
        own = compare_layers(original, port, given, code_only)
    except PortsError as error:
        report.not_compared.append(f"the models' own calls. {error.args[0].rstrip('.')}")
        return
    if not (own.agrees or report.findings):
        report.findings += (each for each in own.findings if each.scope is Scope.INFERENCE)

"""Filling a hand-written model with the weights of its twin."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ports import sources
from ports.comparison import judged, read_map, title_of
from ports.comparison.layers import diagnose, twins_of
from ports.comparison.options import Options
from ports.errors import PortsError, listed
from ports.files import new_file
from ports.framework import KERAS_AND_TORCH, Framework
from ports.frameworks.host import borrowed
from ports.report.result import Report
from ports.sources.given import Given

SUFFIXES = {
    Framework.TORCH: (".safetensors", ".pt", ".pth"),
    Framework.KERAS: (".weights.h5", ".keras"),
}


def transfer_weights(
    source: Any,
    target: Any,
    *,
    out: str | os.PathLike[str] | None = None,
    example: Any = None,
    input_shape: Any = None,
    mapping: Any = None,
    logits: bool = False,
    force: bool = False,
    **options: Any,
) -> Report:
    """Fill `target` from `source`, in place if it is live, and into `out` if that is given.

    Raises `PortsError`, and changes nothing, unless every weight of the target can be filled. The
    report is of a comparison of the two afterwards.
    """
    read = [source, target, example, mapping, *options.values()]
    given_weights = {side for side in SUFFIXES if options.get(f"{side}_weights")}
    destination = new_file(Path(out), force, read, of_weights=True) if out else nullcontext()
    with borrowed(), destination as draft:
        first, second = sources.open_two(source, target, options)
        side = second.framework
        if {first.framework, side} != set(KERAS_AND_TORCH):
            raise PortsError("Weights are transferred between a Keras model and a PyTorch model.")
        if not first.trained:
            raise PortsError(
                f"The source has no weights. Pass them with --{first.framework}-weights."
            )
        if second.live and side in given_weights:
            raise PortsError("The target is filled from the source, so it takes no weights file.")
        if not (out or second.live):
            raise PortsError("The target is not a live model, so name a file to write with `out`.")
        if out and not str(out).endswith(SUFFIXES[side]):
            raise PortsError(f"The name of {out} must end in {' or '.join(SUFFIXES[side])}.")

        twins = twins_of(first, second, Given(input_shape, example), read_map(mapping))
        reading = twins.read(twins.cases[1].arrays)
        filled, receiver = twins.carry(reading, side), getattr(twins, side)
        if unfilled := receiver.unfilled(filled):
            raise PortsError(
                "Nothing was transferred, since these weights of the target have no partner:",
                *listed(unfilled, 30),
                "`ports compare` shows how the two models differ.",
            )
        second.live = False  # its mode says nothing of its weights
        with twins.holding(filled, side):
            report = diagnose(twins, reading, side, Options(logits=logits))
            if draft:
                receiver.save_weights(draft)
        receiver.assign(filled, for_good=True)
    report.not_compared[:0] = first.not_compared
    report.models = [title_of(source), title_of(target)]
    return judged(report, training=False)

"""Filling a hand-written model with the weights of its counterpart in the other framework."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ports import sources
from ports.comparison.layers import diagnose
from ports.comparison.models.both import BothModels
from ports.comparison.options import LayerMap, Options, read_layer_map
from ports.comparison.verdict import conclude
from ports.errors import PortsError, listed
from ports.files import new_file
from ports.framework import KERAS_AND_TORCH, Framework
from ports.frameworks.host import borrowed
from ports.report.result import Report
from ports.sources.given import Given, InputShape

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
    input_shape: InputShape = None,
    mapping: LayerMap = None,
    logits: bool = False,
    force: bool = False,
    **options: Any,
) -> Report:
    """Fill `target` from `source`, in place if it is live, and into `out` if that is given.

    Raises `PortsError`, and changes nothing, unless every weight of the target can be filled. The
    report is of a comparison of the two afterwards.
    """
    inputs = [source, target, example, mapping, *options.values()]  # `out` must not replace these
    given_weights = {side for side in KERAS_AND_TORCH if options.get(f"{side}_weights")}
    destination = new_file(Path(out), force, inputs, of_weights=True) if out else nullcontext()
    with borrowed(), destination as draft:
        giver, receiver = sources.open_two(source, target, options)
        _check_models(giver, receiver, given_weights)
        _check_destination(receiver, out)
        models = BothModels(giver, receiver, Given(input_shape, example), read_layer_map(mapping))
        receiver.live = False  # its mode says nothing of its weights
        report = _transfer(models, draft, Options(accept_logits=logits))
    report.not_compared[:0] = giver.not_compared
    conclude(report, source, target, training=False)
    return report


def _check_models(
    giver: sources.Opened, receiver: sources.Opened, given_weights: set[Framework]
) -> None:
    if {giver.framework, receiver.framework} != set(KERAS_AND_TORCH):
        raise PortsError("Weights are transferred between a Keras model and a PyTorch model.")
    if not giver.trained:
        raise PortsError(f"The source has no weights. Pass them with --{giver.framework}-weights.")
    if receiver.live and receiver.framework in given_weights:
        raise PortsError("The target is filled from the source, so it takes no weights file.")


def _check_destination(receiver: sources.Opened, out: str | os.PathLike[str] | None) -> None:
    if not (out or receiver.live):
        raise PortsError("The target is not a live model, so name a file to write with `out`.")
    suffixes = SUFFIXES[receiver.framework]
    if out and not str(out).endswith(suffixes):
        raise PortsError(f"The name of {out} must end in {' or '.join(suffixes)}.")


def _transfer(models: BothModels, draft: Path | None, options: Options) -> Report:
    """The target keeps the weights only once the comparison and the saving have gone through."""
    target = models.source(models.port)
    matching = models.match(models.sample.arrays)
    weights = matching.copy_weights(models.port)
    unfilled = target.unfilled(weights)
    unused = []
    if models.roles and not models.unread_glue:
        # A library's backbone may keep an output head for the models that are built on it.
        graph = matching.graphs.of(models.port)
        unused = target.unfilled([weight.root for weight in graph.weights()])
    if unfilled != unused:
        raise PortsError(
            "Nothing was transferred, since these weights of the target have no partner:",
            *listed(unfilled, 30),
            "`ports compare` shows how the two models differ.",
        )
    with models.lending(weights, models.port):
        report = diagnose(models, matching, options)
        if draft:
            target.save_weights(draft)
    target.assign(weights, for_good=True)
    if unused:
        names = ", ".join(unused)
        report.not_compared.append(
            f"{names}, which no output depends on, and which stayed unfilled"
        )
    return report

"""Why two aligned layers differ: from their settings, and from hypotheses about their weights."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ports import tolerances
from ports.codegen.tree import compact
from ports.comparison.models.arrangement import Link, Pair
from ports.comparison.models.findings import Mismatch
from ports.graph.core import Node, Value
from ports.ops.conv import ConvTranspose
from ports.ops.norm import BatchNorm, Norm
from ports.ops.recurrent import GATES, Recurrent
from ports.ops.windows import Window
from ports.report.causes import Cause

# An op's attribute, its cause, and what people call it.
SETTINGS = (
    ("strides", Cause.STRIDE, "The stride"),
    ("dilation", Cause.DILATION, "The dilation"),
    ("epsilon", Cause.EPSILON, "Epsilon"),
    ("groups", Cause.NORM_AXIS, "The number of groups"),
    ("centred", Cause.NORM_AXIS, "Subtracting the mean"),
    ("activation", Cause.DIFFERENT_ACTIVATION, "The activation"),
    ("gate_activation", Cause.DIFFERENT_ACTIVATION, "The gates' activation"),
    ("reset_after", Cause.GRU_RESET, "Resetting after the matrix product"),
    ("recurrent_dropout", Cause.DROPOUT, "The recurrent dropout"),
)


def differ(what: str, ours: Any, theirs: Any) -> str:
    return f"{what} is {ours} in Keras, and {theirs} in PyTorch."


def setting(op: Any, name: str) -> Any:
    value = getattr(op, name, 1 if name in ("strides", "dilation") else None)
    return (
        compact(value)
        if isinstance(value, tuple)
        else float(f"{value:.6g}")
        if isinstance(value, float)
        else value
    )


def reach(op: Window, x: np.ndarray) -> Any:
    """The padding that its windows touch on this input."""
    value = Value(x.shape)
    if isinstance(op, ConvTranspose):
        return compact(tuple(op.crops()))
    sides = zip(op.pads(value) or (), op.spatial(value), op.extents, op.strides, strict=True)
    return compact(tuple((a, max(b - ((n or 0) + a + b - k) % s, 0)) for (a, b), n, k, s in sides))


def of_settings(pair: Pair, inputs: tuple[np.ndarray, np.ndarray] | None) -> Iterator[Mismatch]:
    nodes = pair.keras, pair.torch
    ours, theirs = ops = pair.keras.op, pair.torch.op
    if not pair.fits:
        link = pair.links[0]
        shapes = (weight and weight.array.shape for weight in (link.keras, link.torch))
        yield Mismatch(Cause.SHAPE, differ(f"In Keras's layout, the {link.role}", *shapes), *nodes)
        return
    changed = [row for row in SETTINGS if setting(ours, row[0]) != setting(theirs, row[0])]
    for name, slug, what in changed:
        yield Mismatch(slug, differ(what, *(setting(op, name) for op in ops)), *nodes)
    if isinstance(ours, Window) and isinstance(theirs, Window) and inputs and not changed:
        pads = reach(ours, inputs[0]), reach(theirs, inputs[1])
        if pads[0] != pads[1]:
            what = "What is cropped" if isinstance(ours, ConvTranspose) else "The padding"
            yield Mismatch(Cause.PADDING, differ(f"{what} (before, after)", *pads), *nodes)
    if isinstance(ours, Norm) and isinstance(theirs, Norm) and len(ours.axes) != len(theirs.axes):
        yield Mismatch(
            Cause.NORM_AXIS, differ("The number of axes", len(ours.axes), len(theirs.axes)), *nodes
        )
    if (
        isinstance(ours, Recurrent)
        and isinstance(theirs, Recurrent)
        and ours.mask
        and not theirs.mask
    ):
        yield Mismatch(
            Cause.MASK,
            "Keras skips the masked steps, and PyTorch runs them.",
            *nodes,
            "Pack the sequences, or take the masked layer that `ports convert` writes.",
        )
    for link in pair.links:
        if not (link.keras and link.torch):
            only = "Keras" if link.keras else "PyTorch"
            yield Mismatch(Cause.BIAS, f"Only {only}'s layer has a {link.role}.", *nodes)
    yield from in_training(pair)


def in_training(pair: Pair) -> Iterator[Mismatch]:
    nodes, (ours, theirs) = (pair.keras, pair.torch), (pair.keras.op, pair.torch.op)
    both = [link for link in pair.links if link.keras and link.torch]
    if frozen := [link for link in both if link.keras.trainable != link.torch.trainable]:  # type: ignore[union-attr]
        side = "PyTorch" if frozen[0].keras.trainable else "Keras"  # type: ignore[union-attr]
        fix = "Match `trainable` in Keras with `requires_grad_` in PyTorch."
        yield Mismatch(Cause.FROZEN, f"Its {frozen[0].role} is frozen only in {side}.", *nodes, fix)
    if isinstance(ours, BatchNorm) and isinstance(theirs, BatchNorm):
        if ours.trains != theirs.trains:
            message = (
                f"Only {'Keras' if ours.trains else 'PyTorch'} uses and tracks the batch's "
                "statistics in training."
            )
            fix = "`trainable=False` in Keras is `requires_grad_(False)` and `eval()` in PyTorch."
            yield Mismatch(Cause.FROZEN, message, *nodes, fix)
        elif ours.trains and setting(ours, "momentum") != setting(theirs, "momentum"):
            kept = (setting(op, "momentum") for op in (ours, theirs))
            yield Mismatch(
                Cause.MOMENTUM,
                differ("The share of the old statistics that a step keeps", *kept),
                *nodes,
            )


def same(a: np.ndarray, b: np.ndarray) -> bool:
    return tolerances.relative_error(a, b) <= tolerances.OUTPUTS


def of_weights(pair: Pair) -> Iterator[Mismatch]:
    """At most one, since a mistake in copying usually touches all of a layer's weights."""
    for link in pair.links if pair.fits else ():
        if link.keras and link.torch and link.fits:
            right, actual = link.to_torch(link.keras.array), link.torch.array
            if not same(actual, right):
                slug, message = _hypothesis(pair, link, right, actual)
                fix = "Copy the weights with `ports transfer`."
                yield Mismatch(slug, message, pair.keras, pair.torch, fix)
                return


def _hypothesis(pair: Pair, link: Link, right: np.ndarray, actual: np.ndarray) -> tuple[Cause, str]:
    op, role = pair.keras.op, link.role
    if isinstance(op, Recurrent):
        blocks = np.split(right, len(GATES[op.kind]), axis=-1)
        if any(same(actual, np.concatenate(order, -1)) for order in itertools.permutations(blocks)):
            return (
                Cause.GATE_ORDER,
                f"The gates of the {role} are in another order. Keras's GRU has z, r, h where "
                "PyTorch's has r, z, n; the LSTMs agree.",
            )
        if role == "bias" and same(actual, 2 * right):
            return Cause.DOUBLED_BIAS, "PyTorch adds its two biases, and both hold Keras's one."
        if role == "bias" and right.ndim == 2 and same(actual.sum(0), right.sum(0)):
            return (
                Cause.DOUBLED_BIAS,
                "A GRU's two biases are not interchangeable: they must stay apart.",
            )
    for other in pair.links:
        if (
            other is not link
            and other.keras
            and other.keras.array.shape == actual.shape
            and same(actual, other.keras.array)
        ):
            return Cause.SWAPPED_WEIGHTS, f"PyTorch's {role} holds Keras's {other.role}."
    if same(np.sort(actual, None), np.sort(right, None)):
        rows_moved = actual.ndim <= 2 and same(np.sort(actual, 0), np.sort(right, 0))
        unflattened = pair.columns is not None and same(np.sort(actual, -1), np.sort(right, -1))
        if unflattened or (rows_moved and (pair.rows is not None or _is_flattened(pair.keras))):
            return Cause.FLATTEN_ORDER, (
                f"The {role} expects the flattened features in another order. Keras flattens an "
                "image as height, width, channels, and PyTorch as channels, height, width."
            )
        axes = itertools.permutations(range(right.ndim))
        turned = any(same(actual, right.transpose(order)) for order in axes)
        how = "transposed" if turned else "flipped, or reshaped where it needed transposing"
        return Cause.KERNEL_LAYOUT, f"The {role} has the right values, but is {how}."
    return (
        Cause.WEIGHTS,
        f"The {role} has other values, by {tolerances.relative_error(actual, right):.1e} of its "
        "scale.",
    )


def _is_flattened(node: Node) -> bool:
    value = node.inputs[0]
    while value.node and value.node.inputs and value.node.inputs[0].shape == value.shape:
        value = value.node.inputs[0]
    return bool(value.node and value.node.inputs and value.node.inputs[0].rank > value.rank)

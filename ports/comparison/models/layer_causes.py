"""Why two aligned layers differ: in their settings, or by a usual mistake in copying weights."""

import itertools
from collections.abc import Iterator

import numpy as np

from ports import tolerances
from ports.codegen.tree import compact
from ports.comparison.models.findings import Mismatch
from ports.comparison.models.pairs import LayerPair, WeightPair
from ports.comparison.models.sides import Sides, differ
from ports.graph.core import Node, Op, Value, as_typed
from ports.ops.conv import ConvTranspose
from ports.ops.norm import BatchNorm, Norm
from ports.ops.recurrent import GATES, Recurrent
from ports.ops.windows import Window
from ports.report.causes import Cause


def same(a: np.ndarray, b: np.ndarray) -> bool:
    return tolerances.relative_error(a, b) <= tolerances.OUTPUTS


def same_when_sorted(a: np.ndarray, b: np.ndarray, axis: int | None = None) -> bool:
    """Whether they hold the same values in any order, overall or along one axis."""
    return same(np.sort(a, axis), np.sort(b, axis))


def padding_used(op: Window, x: np.ndarray) -> object:
    """The padding before and after that the op's windows reach on this input."""
    if isinstance(op, ConvTranspose):
        return compact(tuple(op.crops()))
    value = Value(x.shape)
    axes = zip(op.pads(value) or (), op.spatial(value), op.extents, op.strides, strict=True)
    used = []
    for (before, after), length, extent, stride in axes:
        past_last_window = ((length or 0) + before + after - extent) % stride
        used.append((before, max(after - past_last_window, 0)))
    return compact(tuple(used))


def of_settings(pair: LayerPair, inputs: Sides[np.ndarray] | None) -> Iterator[Mismatch]:
    """`inputs` are what the two layers were run on, if they were."""
    if not pair.fits:
        yield _of_shapes(pair)
        return
    changed = list(_of_attributes(pair))
    yield from changed
    if inputs and not changed:  # another stride or dilation changes the padding too
        yield from _of_padding(pair, inputs)

    keras, torch = pair.keras.op, pair.torch.op
    if isinstance(keras, Norm) and isinstance(torch, Norm) and len(keras.axes) != len(torch.axes):
        message = differ("The number of axes", len(keras.axes), len(torch.axes))
        yield Mismatch(Cause.NORM_AXIS, message, pair.nodes)
    if _has_mask(keras) and isinstance(torch, Recurrent) and not torch.mask:
        message = "Keras skips the masked steps, and PyTorch runs them."
        fix = "Pack the sequences, or take the masked layer that `ports convert` writes."
        yield Mismatch(Cause.MASK, message, pair.nodes, fix)
    for weights in pair.weights:
        if not (weights.keras and weights.torch):
            owner = "Keras" if weights.keras else "PyTorch"
            yield Mismatch(Cause.BIAS, f"Only {owner}'s layer has a {weights.role}.", pair.nodes)
    yield from of_training_settings(pair)


def _has_mask(op: Op) -> bool:
    return isinstance(op, Recurrent) and op.mask is not None


def _of_shapes(pair: LayerPair) -> Mismatch:
    main = pair.weights[0]
    keras, torch = (weight.array.shape if weight else None for weight in (main.keras, main.torch))
    message = differ(f"In Keras's layout, the {main.role}", keras, torch)
    return Mismatch(Cause.SHAPE, message, pair.nodes)


def _of_attributes(pair: LayerPair) -> Iterator[Mismatch]:
    in_keras = {setting.title: setting for setting in pair.keras.op.settings()}
    in_torch = {setting.title: setting for setting in pair.torch.op.settings()}
    for title, setting in (in_keras | in_torch).items():
        keras = in_keras[title].value if title in in_keras else setting.default
        torch = in_torch[title].value if title in in_torch else setting.default
        if keras != torch:
            yield Mismatch(setting.cause, differ(title, keras, torch), pair.nodes)


def _of_padding(pair: LayerPair, inputs: Sides[np.ndarray]) -> Iterator[Mismatch]:
    if not (isinstance(pair.keras.op, Window) and isinstance(pair.torch.op, Window)):
        return
    keras = padding_used(pair.keras.op, inputs.keras)
    torch = padding_used(pair.torch.op, inputs.torch)
    if keras != torch:
        what = "What is cropped" if isinstance(pair.keras.op, ConvTranspose) else "The padding"
        yield Mismatch(Cause.PADDING, differ(f"{what} (before, after)", keras, torch), pair.nodes)


def of_training_settings(pair: LayerPair) -> Iterator[Mismatch]:
    """Differences that show only in training."""
    for weights in pair.weights:
        if weights.keras and weights.torch and weights.keras.trainable != weights.torch.trainable:
            frozen_in = "PyTorch" if weights.keras.trainable else "Keras"
            message = f"Its {weights.role} is frozen only in {frozen_in}."
            fix = "Match `trainable` in Keras with `requires_grad_` in PyTorch."
            yield Mismatch(Cause.FROZEN, message, pair.nodes, fix)
            break

    keras, torch = pair.keras.op, pair.torch.op
    if not (isinstance(keras, BatchNorm) and isinstance(torch, BatchNorm)):
        return
    if keras.trains != torch.trains:
        tracker = "Keras" if keras.trains else "PyTorch"
        message = f"Only {tracker} uses and tracks the batch's statistics in training."
        fix = "`trainable=False` in Keras is `requires_grad_(False)` and `eval()` in PyTorch."
        yield Mismatch(Cause.FROZEN, message, pair.nodes, fix)
    elif keras.trains and as_typed(keras.momentum) != as_typed(torch.momentum):
        what = "The share of the old statistics that a step keeps"
        message = differ(what, as_typed(keras.momentum), as_typed(torch.momentum))
        yield Mismatch(Cause.MOMENTUM, message, pair.nodes)


def of_weights(pair: LayerPair) -> list[Mismatch]:
    """At most one, since a mistake in copying usually touches all of a layer's weights."""
    if not pair.fits:
        return []
    for weights in pair.weights:
        if weights.keras and weights.torch and weights.fits:
            expected, actual = weights.to_torch(weights.keras.array), weights.torch.array
            if not same(actual, expected):
                cause, message = _copying_mistake(pair, weights, expected, actual)
                fix = "Copy the weights with `ports transfer`."
                return [Mismatch(cause, message, pair.nodes, fix)]
    return []


def _copying_mistake(
    pair: LayerPair, weights: WeightPair, expected: np.ndarray, actual: np.ndarray
) -> tuple[Cause, str]:
    """The first of the usual mistakes that would turn `expected` into `actual`, and a message."""
    op, role = pair.keras.op, weights.role
    if isinstance(op, Recurrent) and (mistake := _recurrent_mistake(op, role, expected, actual)):
        return mistake
    for other in pair.weights:
        if other is not weights and other.keras and same(actual, other.keras.array):
            return Cause.SWAPPED_WEIGHTS, f"PyTorch's {role} holds Keras's {other.role}."
    if not same_when_sorted(actual, expected):
        error = tolerances.relative_error(actual, expected)
        return Cause.WEIGHTS, f"The {role} has other values, by {error:.1e} of its scale."
    if _has_other_flatten_order(pair, expected, actual):
        return Cause.FLATTEN_ORDER, (
            f"The {role} expects the flattened features in another order. Keras flattens an "
            "image as height, width, channels, and PyTorch as channels, height, width."
        )
    orders = itertools.permutations(range(expected.ndim))
    if any(same(actual, expected.transpose(order)) for order in orders):
        how = "transposed"
    else:
        how = "flipped, or reshaped where it needed transposing"
    return Cause.KERNEL_LAYOUT, f"The {role} has the right values, but is {how}."


def _recurrent_mistake(
    op: Recurrent, role: str, expected: np.ndarray, actual: np.ndarray
) -> tuple[Cause, str] | None:
    gates = np.split(expected, len(GATES[op.kind]), axis=-1)
    if any(same(actual, np.concatenate(order, -1)) for order in itertools.permutations(gates)):
        return Cause.GATE_ORDER, (
            f"The gates of the {role} are in another order. Keras's GRU has z, r, h where "
            "PyTorch's has r, z, n; the LSTMs agree."
        )
    if role == "bias" and same(actual, 2 * expected):
        return Cause.DOUBLED_BIAS, "PyTorch adds its two biases, and both hold Keras's one."
    if role == "bias" and expected.ndim == 2 and same(actual.sum(0), expected.sum(0)):
        message = "A GRU's two biases are not interchangeable: they must stay apart."
        return Cause.DOUBLED_BIAS, message
    return None


def _has_other_flatten_order(pair: LayerPair, expected: np.ndarray, actual: np.ndarray) -> bool:
    """Whether only its columns moved before an image, or only its rows after a flattened one."""
    if pair.output_order is not None and same_when_sorted(actual, expected, axis=-1):
        return True
    rows_moved = actual.ndim <= 2 and same_when_sorted(actual, expected, axis=0)
    return rows_moved and (pair.input_order is not None or _follows_flattening(pair.keras))


def _follows_flattening(node: Node) -> bool:
    """Whether the last step before it that changed the shape also lowered the rank."""
    value = node.inputs[0]
    while value.node and value.node.inputs:
        earlier = value.node.inputs[0]
        if earlier.shape != value.shape:
            return earlier.rank > value.rank
        value = earlier
    return False

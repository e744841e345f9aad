"""Why the steps between aligned layers differ: from their ops, and from hypotheses on tensors."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ports import tolerances
from ports.codegen.tree import Omittable
from ports.comparison.models.findings import Mismatch
from ports.comparison.models.layer_causes import differ, reach, same, setting
from ports.comparison.models.tensors import Glue, Tensors
from ports.graph.core import Node, Value
from ports.ops.activation import Activation
from ports.ops.elementwise import Elementwise, Triangle
from ports.ops.noise import Noise
from ports.ops.pad import Pad
from ports.ops.pool import AdaptivePool, Pool
from ports.ops.recurrent import Recurrent
from ports.ops.reduce import Reduce
from ports.ops.resize import Resample, Resize
from ports.ops.shape import Join
from ports.report.causes import Cause

MASKED = -1e8  # scores below this stand for minus infinity
MAX_JOINED = 5  # whose orders are all tried


def _unpaired(keras: list[Node], torch: list[Node], label: Callable[[Node], Any]) -> Any:
    """Side by side, the nodes that have no equal on the other side."""
    ours, theirs = [], list(torch)
    for node in keras:
        equal = next((other for other in theirs if label(other) == label(node)), None)
        theirs.remove(equal) if equal else ours.append(node)
    return itertools.zip_longest(ours, theirs)


def _activation(node: Node) -> str:
    op: Any = node.op
    options = (
        f"{key}={v.value if isinstance(v, Omittable) else v}"
        for key, v in op.options
        if not isinstance(v, Omittable) or v.value != v.default
    )
    name = "Keras 2's hard_sigmoid" if op.name == "hard_sigmoid_2" else op.name
    return f"{name}({text})" if (text := ", ".join(options)) else name


def _activations(keras: Glue, torch: Glue) -> Iterator[Mismatch]:
    for ours, theirs in _unpaired(keras.of(Activation), torch.of(Activation), _activation):
        if ours and theirs:
            message = differ("The activation", _activation(ours), _activation(theirs))
            yield Mismatch(Cause.DIFFERENT_ACTIVATION, message, ours, theirs)
        else:
            sides = ("Keras", "PyTorch") if ours else ("PyTorch", "Keras")
            message = (
                f"{sides[0]} applies {_activation(ours or theirs)} here, and {sides[1]} does not."
            )
            yield Mismatch(Cause.MISSING_ACTIVATION, message, ours, theirs)


def dropouts(keras: Glue, torch: Glue) -> Iterator[Mismatch]:
    def label(node: Node | None) -> str:
        op: Any = node and node.op
        if not op:
            return "none"
        shared = f", shared along {len(op.shared_axes)} axes" * bool(op.shared_axes)
        return f"{op.module.removeprefix('nn.')} at {setting(op, 'amount')}{shared}"

    for ours, theirs in _unpaired(keras.of(Noise), torch.of(Noise), label):
        yield Mismatch(
            Cause.DROPOUT, differ("The dropout", label(ours), label(theirs)), ours, theirs
        )
    if len(keras.of(Noise)) == len(torch.of(Noise)) == 1:
        (ours,), (theirs,) = keras.of(Noise), torch.of(Noise)
        draws = _draws(keras, ours), _draws(torch, theirs)
        # Draws that a slice leaves out change nothing, but those that are pooled do.
        glue, node = (keras, ours) if draws[0] > draws[1] else (torch, theirs)
        after = glue.nodes[glue.nodes.index(node) :]
        is_pooled = any(isinstance(n.op, Pool | AdaptivePool | Reduce) for n in after)
        if draws[0] != draws[1] and is_pooled and label(ours) == label(theirs):
            fix = "Drop the same axes, on the same side of the pooling."
            yield Mismatch(Cause.DROPOUT, differ("The number of draws", *draws), ours, theirs, fix)


def _draws(glue: Glue, node: Node) -> int:
    """How many values a dropout keeps or drops, each by itself."""
    op: Any = node.op
    sizes = enumerate(glue.input_of(node).shape)
    return math.prod(size for axis, size in sizes if axis not in op.shared_axes)


def _pools(keras: Glue, torch: Glue) -> Iterator[Mismatch]:
    def label(node: Node | None) -> str:
        op: Any = node and node.op
        if isinstance(op, Pool):
            return f"{op.reduction} over {setting(op, 'size')} with stride {setting(op, 'strides')}"
        if isinstance(op, Reduce):
            return f"a global {'max' if op.method == 'amax' else op.method}"
        return f"{op.reduction} to {setting(op, 'size')}" if op else "none"

    pools = [
        [
            n
            for n in glue.of(Pool | AdaptivePool | Reduce)
            if getattr(n.op, "method", "sum") in ("sum", "mean", "amax")
        ]
        for glue in (keras, torch)
    ]
    if unpaired := list(_unpaired(pools[0], pools[1], label)):
        for ours, theirs in unpaired:
            yield Mismatch(
                Cause.POOLING, differ("The pooling", label(ours), label(theirs)), ours, theirs
            )
        return

    def padding(glue: Glue, node: Node) -> str:
        before = node.inputs[0].node
        if before and before in glue.nodes and isinstance(before.op, Pad):
            return f"{_padding(before)} that count"
        return str(reach(node.op, glue.input_of(node)))  # type: ignore[arg-type]

    for ours, theirs in zip(keras.of(Pool), torch.of(Pool), strict=True):
        if (pads := (padding(keras, ours), padding(torch, theirs)))[0] != pads[1]:
            yield Mismatch(
                Cause.PADDING, differ("The pool's padding (before, after)", *pads), ours, theirs
            )


def _padding(node: Node | None) -> str:
    op: Any = node and node.op
    if not op:
        return "the layer's own"
    pads = ", ".join(str(pair) for pair in dict.fromkeys(op.pads) if any(pair))
    return f"{pads} cells of {f'{op.value:g}' if op.mode == 'constant' else op.mode}"


def _pads(keras: Glue, torch: Glue) -> Iterator[Mismatch]:
    for ours, theirs in _unpaired(keras.of(Pad), torch.of(Pad), _padding):
        fix = "Pad both by the same amounts, in the same mode."
        yield Mismatch(
            Cause.PADDING, differ("The padding", _padding(ours), _padding(theirs)), fix=fix
        )


def _resizes(keras: Glue, torch: Glue) -> Iterator[Mismatch]:
    def label(node: Node | None) -> str:
        op = node and node.op
        if not isinstance(op, Resize):
            return "bicubic, antialiased or by area" if op else "none"
        mode = "nearest" if op.factors and "nearest" in op.mode else op.mode
        return mode + " with aligned corners" * op.align_corners

    ours, theirs = (glue.of(Resize | Resample) for glue in (keras, torch))
    both_matrices = [
        (a, b)
        for a, b in zip(ours, theirs, strict=False)
        if isinstance(a.op, Resample) and isinstance(b.op, Resample)
    ]
    for a, b in list(_unpaired(ours, theirs, label)) or both_matrices:
        yield Mismatch(Cause.RESIZE_MODE, differ("The resizing", label(a), label(b)), a, b)


def _softmaxes(keras: Glue, torch: Glue) -> Iterator[Mismatch]:
    """What goes into a softmax, and along which axis it runs: mostly, faults in attention."""
    found = ([n for n in glue.of(Activation) if n.op.axis is not None] for glue in (keras, torch))  # type: ignore[attr-defined]
    masks = [
        next(
            (
                n
                for n in glue.nodes
                if n.op == Elementwise("SelectV2") or isinstance(n.op, Triangle)
            ),
            None,
        )
        for glue in (keras, torch)
    ]
    for ours, theirs in zip(*found, strict=False):
        scores = keras.input_of(ours), torch.input_of(theirs)
        a, b = (np.sort(array[array > MASKED]) for array in scores)
        shapes = scores[0].shape, scores[1].shape
        if scores[0].size != scores[1].size and shapes[0][0] == shapes[1][-1]:
            message = "PyTorch's layer attends across the batch, and takes the steps for samples."
            yield Mismatch(Cause.BATCH_FIRST, message, ours, theirs, "Pass batch_first=True.")
        elif scores[0].size != scores[1].size:
            message, fix = differ("The shape of the scores", *shapes), "Use as many heads."
            yield Mismatch(Cause.ATTENTION_HEADS, message, ours, theirs, fix)
        elif same(b, a):
            results = keras.arrays[ours.outputs[0]], torch.arrays[theirs.outputs[0]]
            if not same(*(np.sort(result, None) for result in results)):
                yield Mismatch(
                    Cause.SOFTMAX_AXIS, "The softmax runs along another axis.", ours, theirs
                )
        elif scaled := list(_scaling(a, b)):
            yield dataclasses.replace(scaled[0], keras=ours, torch=theirs)
        elif any(masks):
            fix = (
                "Mask the same places. True means 'attend' in Keras, and 'block' in "
                "nn.MultiheadAttention."
            )
            yield Mismatch(
                Cause.MASK, "The two mask other scores before the softmax.", masks[0], masks[1], fix
            )


def _scaling(right: np.ndarray, actual: np.ndarray) -> Iterator[Mismatch]:
    if right.shape == actual.shape and right.size > 2 and np.isfinite(actual).all() and right.std():
        slope, offset = np.polyfit(right.ravel().astype(float), actual.ravel().astype(float), 1)
        if same(slope * right + offset, actual):
            shift = f" plus {offset:.4g}" * bool(
                abs(offset) > tolerances.OUTPUTS * np.abs(actual).max()
            )
            message = f"PyTorch's values are {slope:.4g} times Keras's{shift}."
            yield Mismatch(Cause.SCALING, message, fix="Scale and shift both alike.")


def _join_order(keras: Glue, torch: Glue, tensors: Tensors) -> Iterator[Mismatch]:
    for node in torch.of(Join):
        for order in itertools.islice(itertools.permutations(range(len(node.inputs))), 1, 120):
            changed = dataclasses.replace(node, inputs=tuple(node.inputs[place] for place in order))
            if len(order) <= MAX_JOINED and same(
                tensors.rerun(torch, {}, {node: changed}), keras.result
            ):
                fix = (
                    "Join PyTorch's parts in the order "
                    f"{', '.join(str(place + 1) for place in order)}."
                )
                ours = next(iter(keras.of(Join)), None)
                yield Mismatch(
                    Cause.CONCAT_ORDER,
                    "The same tensors are joined in another order.",
                    ours,
                    node,
                    fix,
                )
                return


def _sources(keras: Glue, torch: Glue, partners: dict[Value, Value]) -> Iterator[Mismatch]:
    """The two start from other values."""
    ours, theirs = {partners[value] for value in keras.starts}, set(torch.starts)
    lone = [value.node for value in ours ^ theirs]
    if lone and all(node and isinstance(node.op, Recurrent) for node in lone):
        message = (
            "The two take other steps or states from the recurrent layer. `out[:, -1]` has only "
            "one step of a backward direction."
        )
        fix = "For Keras's result without return_sequences, join the final states in `h_n`."
        yield Mismatch(Cause.RECURRENT_OUTPUT, message, keras.starts[0].node, lone[0], fix)
    elif ours != theirs:
        names = [
            " and ".join(
                sorted({v.node.origin.name if v.node else "the input" for v in glue.starts})
            )
            or "nothing"
            for glue in (keras, torch)
        ]
        yield Mismatch(
            Cause.CONNECTION,
            differ("What feeds this", *names),
            fix="Connect the same layers: look for a skip connection or a branch.",
        )


def _layout(right: np.ndarray, actual: np.ndarray) -> Iterator[Mismatch]:
    if right.size == actual.size and same(np.sort(actual, None), np.sort(right, None)):
        fix = "Look for a reshape that should be a permute, or a flatten of another layout."
        slug = Cause.FLATTEN_ORDER if right.ndim == 2 else Cause.LAYOUT
        yield Mismatch(slug, "The values are the same, in another order.", fix=fix)


def unlike_ops(keras: Glue, torch: Glue) -> list[Mismatch]:
    """These may still be two ways to write one thing, so only a measurement makes them findings."""
    return [*_activations(keras, torch), *_pools(keras, torch), *_resizes(keras, torch)]


def explain(
    keras: Glue,
    torch: Glue,
    partners: dict[Value, Value],
    tensors: Tensors,
) -> list[Mismatch]:
    """The causes of a measured difference."""
    exact = (
        _join_order(keras, torch, tensors),
        _layout(keras.result, torch.result),
        _sources(keras, torch, partners),
    )
    causes = next(filter(None, map(list, exact)), []) or unlike_ops(keras, torch)
    guesses = _softmaxes(keras, torch), _pads(keras, torch), _scaling(keras.result, torch.result)
    return causes or next(filter(None, map(list, guesses)), [])

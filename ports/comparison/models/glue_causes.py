"""Why the glue of two graphs gives other results: from its ops, and from tests on its tensors."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np

from ports import tolerances
from ports.comparison.models.findings import Mismatch
from ports.comparison.models.layer_causes import padding_used, same, same_when_sorted
from ports.comparison.models.normal_form import QueryKeyValue
from ports.comparison.models.sides import Sides, differ
from ports.comparison.models.tensors import Glue, GluePair, Tensors
from ports.graph.core import Node
from ports.ops.activation import Activation
from ports.ops.dense import Dense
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
MAX_JOINED = 5  # tensors, of which every order is tried
POOLING_REDUCTIONS = ("sum", "mean", "amax")


def explain(glue: GluePair, tensors: Tensors) -> list[Mismatch]:
    """The causes of a measured difference. The surest kind that applies is taken."""
    return (
        _of_join_order(glue, tensors)
        or _of_swapped_layers(glue, tensors)
        or _of_layout(glue)
        or _of_starts(glue)
        or unlike_ops(glue)
        or _of_angles(glue)
        or _of_softmaxes(glue)
        or _of_pads(glue)
        or _of_scaling(glue.keras.result, glue.torch.result)
    )


def unlike_ops(glue: GluePair) -> list[Mismatch]:
    """These may still be two ways to write one thing, so only a measurement makes them findings."""
    return [*_of_activations(glue), *_of_pools(glue), *_of_resizes(glue)]


def _describe(node: Node | None) -> str:
    return node.op.describe() if node else "none"


def _unmatched(nodes: Sides[list[Node]]) -> list[Sides[Node | None]]:
    """The nodes that have no equal on the other side, set side by side in their order."""
    only_keras, only_torch = [], list(nodes.torch)
    for node in nodes.keras:
        equals = [other for other in only_torch if _describe(other) == _describe(node)]
        if equals:
            only_torch.remove(equals[0])
        else:
            only_keras.append(node)
    return [Sides(keras, torch) for keras, torch in itertools.zip_longest(only_keras, only_torch)]


def _mismatch(cause: Cause, what: str, nodes: Sides[Node | None]) -> Mismatch:
    return Mismatch(cause, differ(what, _describe(nodes.keras), _describe(nodes.torch)), nodes)


def _of_activations(glue: GluePair) -> Iterator[Mismatch]:
    for nodes in _unmatched(glue.nodes_of(Activation)):
        if nodes.keras and nodes.torch:
            yield _mismatch(Cause.DIFFERENT_ACTIVATION, "The activation", nodes)
        elif nodes.keras:
            message = f"Keras applies {_describe(nodes.keras)} here, and PyTorch does not."
            yield Mismatch(Cause.MISSING_ACTIVATION, message, nodes)
        else:
            message = f"PyTorch applies {_describe(nodes.torch)} here, and Keras does not."
            yield Mismatch(Cause.MISSING_ACTIVATION, message, nodes)


def of_dropouts(glue: GluePair) -> list[Mismatch]:
    """Dropout does nothing in inference, so no measurement is needed or possible."""
    dropouts = glue.nodes_of(Noise)
    if unmatched := _unmatched(dropouts):
        return [_mismatch(Cause.DROPOUT, "The dropout", nodes) for nodes in unmatched]
    if len(dropouts.keras) != 1:
        return []
    keras, torch = dropouts.keras[0], dropouts.torch[0]
    keras_draws, torch_draws = _count_draws(glue.keras, keras), _count_draws(glue.torch, torch)
    # Extra draws that a slice leaves out change nothing, but those that are pooled do.
    if (keras_draws > torch_draws and _is_pooled(glue.keras, keras)) or (
        torch_draws > keras_draws and _is_pooled(glue.torch, torch)
    ):
        message = differ("The number of draws", keras_draws, torch_draws)
        fix = "Drop the same axes, on the same side of the pooling."
        return [Mismatch(Cause.DROPOUT, message, Sides(keras, torch), fix)]
    return []


def _count_draws(glue: Glue, dropout: Node) -> int:
    """How many values it keeps or drops, each by itself."""
    assert isinstance(dropout.op, Noise)
    sizes = enumerate(glue.input_of(dropout).shape)
    return math.prod(size for axis, size in sizes if axis not in dropout.op.shared_axes)


def _is_pooled(glue: Glue, node: Node) -> bool:
    following = glue.nodes[glue.nodes.index(node) :]
    return any(isinstance(later.op, Pool | AdaptivePool | Reduce) for later in following)


def _of_pools(glue: GluePair) -> Iterator[Mismatch]:
    if unmatched := _unmatched(Sides(_pools_in(glue.keras), _pools_in(glue.torch))):
        for nodes in unmatched:
            yield _mismatch(Cause.POOLING, "The pooling", nodes)
        return
    for keras, torch in zip(*glue.nodes_of(Pool), strict=True):
        in_keras, in_torch = _pool_padding(glue.keras, keras), _pool_padding(glue.torch, torch)
        if in_keras != in_torch:
            message = differ("The pool's padding (before, after)", in_keras, in_torch)
            yield Mismatch(Cause.PADDING, message, Sides(keras, torch))


def _pools_in(glue: Glue) -> list[Node]:
    return [
        node
        for node in glue.nodes
        if isinstance(node.op, Pool | AdaptivePool)
        or (isinstance(node.op, Reduce) and node.op.method in POOLING_REDUCTIONS)
    ]


def _pool_padding(glue: Glue, pool: Node) -> str:
    assert isinstance(pool.op, Pool)
    before = pool.inputs[0].node
    if before in glue.nodes_of(Pad):  # a pool leaves out its own padding, but not this
        return f"{_describe(before)} that count"
    return str(padding_used(pool.op, glue.input_of(pool)))


def _of_pads(glue: GluePair) -> list[Mismatch]:
    mismatches = []
    for nodes in _unmatched(glue.nodes_of(Pad)):
        keras, torch = (_describe(node) if node else "the layer's own" for node in nodes)
        fix = "Pad both by the same amounts, in the same mode."
        mismatches.append(Mismatch(Cause.PADDING, differ("The padding", keras, torch), fix=fix))
    return mismatches


def _of_resizes(glue: GluePair) -> list[Mismatch]:
    resizes = glue.nodes_of(Resize | Resample)
    # A `Resample` holds only a matrix, so two that read alike may still differ.
    suspects = _unmatched(resizes) or [
        Sides(keras, torch)
        for keras, torch in zip(*resizes, strict=False)
        if isinstance(keras.op, Resample) and isinstance(torch.op, Resample)
    ]
    return [_mismatch(Cause.RESIZE_MODE, "The resizing", nodes) for nodes in suspects]


def _of_softmaxes(glue: GluePair) -> list[Mismatch]:
    """What goes into each softmax, and along which axis it runs: mostly, faults in attention."""
    mismatches = []
    for keras, torch in zip(_softmaxes_in(glue.keras), _softmaxes_in(glue.torch), strict=False):
        if mismatch := _of_softmax(glue, Sides(keras, torch)):
            mismatches.append(mismatch)
    return mismatches


def _softmaxes_in(glue: Glue) -> list[Node]:
    return [
        node for node in glue.nodes if isinstance(node.op, Activation) and node.op.axis is not None
    ]


def _of_softmax(glue: GluePair, nodes: Sides[Node]) -> Mismatch | None:
    keras, torch = glue.keras.input_of(nodes.keras), glue.torch.input_of(nodes.torch)
    if keras.size != torch.size:
        if keras.shape[0] == torch.shape[-1]:
            message = "PyTorch's layer attends across the batch, and takes the steps for samples."
            return Mismatch(Cause.BATCH_FIRST, message, nodes, "Pass batch_first=True.")
        message = differ("The shape of the scores", keras.shape, torch.shape)
        return Mismatch(Cause.ATTENTION_HEADS, message, nodes, "Use as many heads.")

    keras_scores, torch_scores = np.sort(keras[keras > MASKED]), np.sort(torch[torch > MASKED])
    if same(torch_scores, keras_scores):
        keras_result = glue.keras.arrays[nodes.keras.outputs[0]]
        torch_result = glue.torch.arrays[nodes.torch.outputs[0]]
        if same_when_sorted(keras_result, torch_result):
            return None
        return Mismatch(Cause.SOFTMAX_AXIS, "The softmax runs along another axis.", nodes)
    if scaling := _of_scaling(keras_scores, torch_scores):
        return dataclasses.replace(scaling[0], nodes=nodes)

    masks = Sides(_first(glue.keras, _is_mask), _first(glue.torch, _is_mask))
    if not any(masks) or np.array_equal(keras > MASKED, torch > MASKED):
        return None
    fix = (
        "Mask the same places. True means 'attend' in Keras, and 'block' in nn.MultiheadAttention."
    )
    return Mismatch(Cause.MASK, "The two mask other scores before the softmax.", masks, fix)


def _is_mask(node: Node) -> bool:
    return node.op == Elementwise("SelectV2") or isinstance(node.op, Triangle)


def _first(glue: Glue, condition: Callable[[Node], bool]) -> Node | None:
    return next(filter(condition, glue.nodes), None)


def _of_scaling(keras: np.ndarray, torch: np.ndarray) -> list[Mismatch]:
    """Whether a straight line leads from Keras's values to PyTorch's."""
    if keras.shape != torch.shape or keras.size <= 2:
        return []
    if not np.isfinite(torch).all() or not keras.std():
        return []
    slope, offset = np.polyfit(keras.ravel().astype(float), torch.ravel().astype(float), 1)
    if not same(slope * keras + offset, torch):
        return []
    message = f"PyTorch's values are {slope:.4g} times Keras's"
    if abs(offset) > tolerances.OUTPUTS * np.abs(torch).max():
        message += f" plus {offset:.4g}"
    return [Mismatch(Cause.SCALING, f"{message}.", fix="Scale and shift both alike.")]


def _of_join_order(glue: GluePair, tensors: Tensors) -> list[Mismatch]:
    """Whether PyTorch gives Keras's result if it joins its tensors in another order."""
    joins = glue.nodes_of(Join)
    for join in joins.torch:
        if len(join.inputs) > MAX_JOINED or isinstance(join.op, QueryKeyValue):
            continue
        _, *other_orders = itertools.permutations(range(len(join.inputs)))
        for order in other_orders:
            reordered = dataclasses.replace(join, inputs=tuple(join.inputs[i] for i in order))
            if same(tensors.rerun(glue.torch, nodes={join: reordered}), glue.keras.result):
                message = "The same tensors are joined in another order."
                nodes = Sides(joins.keras[0] if joins.keras else None, join)
                fix = f"Join PyTorch's parts in the order {', '.join(str(i + 1) for i in order)}."
                return [Mismatch(Cause.CONCAT_ORDER, message, nodes, fix)]
    return []


def _of_swapped_layers(glue: GluePair, tensors: Tensors) -> list[Mismatch]:
    """Whether PyTorch gives Keras's result if two layers on one input change places.

    Layers are paired by their weights first, so that is how swapped weights show.
    """
    arrays = glue.torch.arrays
    keras_values = {glue.partners[value]: value for value in glue.keras.starts}
    layers = [value.node for value in glue.torch.starts if value.node and value in keras_values]
    for a, b in itertools.combinations(sorted(layers, key=tensors.node_order.__getitem__), 2):
        x, y = a.outputs[0], b.outputs[0]
        if not (isinstance(a.op, Dense) and a.inputs == b.inputs and x.shape == y.shape):
            continue
        result = tensors.rerun(glue.torch, starts={x: arrays[y], y: arrays[x]})
        expected = glue.keras.result
        if same(tensors.but_for_padding(glue.keras.end, expected, result), expected):
            names = " and ".join(dict.fromkeys([a.origin.name, b.origin.name]))
            message = f"Two sets of weights have changed places, in PyTorch those of {names}."
            fix = "Swap them back, or use each layer's result where the other's is used."
            return [Mismatch(Cause.SWAPPED_WEIGHTS, message, Sides(keras_values[x].node, a), fix)]
    return []


def _of_angles(glue: GluePair) -> list[Mismatch]:
    """Whether rotary or sinusoidal positions have other frequencies."""
    nodes = Sides(_first(glue.keras, _is_cosine), _first(glue.torch, _is_cosine))
    keras, torch = _mean_cosines(glue.keras), _mean_cosines(glue.torch)
    if not (any(nodes) and keras and torch):
        return []
    if any(same(a, b) for a, b in itertools.product(keras, torch)):
        return []
    if any(found.cause is Cause.ATTENTION_HEADS for found in _of_softmaxes(glue)):
        return []  # heads of another width have other angles too
    message = "The two encode positions by other angles."
    fix = "Use the same base and scaling, such as `rope_theta` and `rope_max_wavelength`."
    return [Mismatch(Cause.POSITIONS, message, nodes, fix)]


def _is_cosine(node: Node) -> bool:
    return node.op == Elementwise("Cos")


def _mean_cosines(glue: Glue) -> list[np.ndarray]:
    """A mean is the same in any layout. Cosines may be constants, of which the first is 1."""
    tables = [glue.arrays[node.outputs[0]] for node in glue.nodes if _is_cosine(node)]
    for value in (value for node in glue.nodes for value in node.inputs):
        array = value.constant
        if array is not None and array.dtype.kind == "f" and array.ndim > 1 and array.size:
            tables += [array] if array.flat[0] == 1 == np.abs(array).max() else []
    return [np.asarray(table.mean(dtype=float)) for table in tables]


def _of_starts(glue: GluePair) -> list[Mismatch]:
    """Whether the two start from other values."""
    expected = {glue.partners[value] for value in glue.keras.starts}
    one_sided = [value.node for value in expected.symmetric_difference(glue.torch.starts)]
    if not one_sided:
        return []
    if not any(one_sided):  # only inputs, such as a mask that one of the two drops
        masks = [found for found in _of_softmaxes(glue) if found.cause is Cause.MASK]
        if masks:
            return masks
    if all(node and isinstance(node.op, Recurrent) for node in one_sided):
        message = (
            "The two take other steps or states from the recurrent layer. `out[:, -1]` has only "
            "one step of a backward direction."
        )
        fix = "For Keras's result without return_sequences, join the final states in `h_n`."
        nodes = Sides(glue.keras.starts[0].node, one_sided[0])
        return [Mismatch(Cause.RECURRENT_OUTPUT, message, nodes, fix)]
    message = differ("What feeds this", _name_starts(glue.keras), _name_starts(glue.torch))
    fix = "Connect the same layers: look for a skip connection or a branch."
    return [Mismatch(Cause.CONNECTION, message, fix=fix)]


def _name_starts(glue: Glue) -> str:
    names = {value.node.origin.name if value.node else "the input" for value in glue.starts}
    return " and ".join(sorted(names)) or "nothing"


def _of_layout(glue: GluePair) -> list[Mismatch]:
    keras, torch = glue.keras.result, glue.torch.result
    if not same_when_sorted(torch, keras):
        return []
    cause = Cause.FLATTEN_ORDER if keras.ndim == 2 else Cause.LAYOUT
    fix = "Look for a reshape that should be a permute, or a flatten of another layout."
    return [Mismatch(cause, "The values are the same, in another order.", fix=fix)]

"""The inputs that a port is checked on: the user's, or generated ones that suit the model."""

from collections.abc import Iterator

import numpy as np

from ports.graph.core import Graph, Node, Value
from ports.ops.dense import Embedding
from ports.ops.elementwise import Elementwise
from ports.ops.indexing import Gather, OneHot
from ports.sources.sizes import BATCH_SIZES, LENGTHS, SIDES, filled, refuse_large


def candidates(
    graph: Graph, examples: list[np.ndarray] | None, hints: list[tuple[int | None, ...]], case: int
) -> Iterator[list[np.ndarray]]:
    """Inputs for one case, best first. The caller goes on to the next where the source fails."""
    is_open = graph.has_open_axes
    if examples and (case == 0 or not is_open):
        rows = np.arange(BATCH_SIZES[1] if case else min(len(examples[0]), 2)) + case
        yield [
            x[rows % len(x)].astype(v.dtype) for x, v in zip(examples, graph.inputs, strict=True)
        ]
        return
    consumers, random = graph.consumers(), np.random.default_rng(case)
    images = any(value.rank > 3 and None in value.shape[1:] for value in graph.inputs)
    hints = hints or [x.shape for x in examples or ()]
    choices: list[list[tuple[int, ...]]] = []
    for pair in (SIDES if images else LENGTHS) if is_open else LENGTHS[:1]:
        choices.append([filled(value, case, (), pair) for value in graph.inputs])
    if hints and is_open:
        hinted = [
            [
                filled(v, case, [n and n * times for n in hint], SIDES[0])
                for v, hint in zip(graph.inputs, hints, strict=True)
            ]
            for times in (1, 2)
        ]
        choices = [hinted[0], *choices] if case == 0 else [*choices, hinted[1]]
    for shapes in choices:
        refuse_large(shapes)
        yield [
            _generate(v, shape, consumers, random)
            for v, shape in zip(graph.inputs, shapes, strict=True)
        ]


def _early_nodes(value: Value, consumers: dict[Value, list[Node]]) -> list[tuple[Node, Value]]:
    """The nodes that an input reaches before it has passed through any weights."""
    found: list[tuple[Node, Value]] = []
    pending, seen = [value], {value}
    while pending and len(found) < 200:
        value = pending.pop(0)
        for node in consumers.get(value, ()):
            found.append((node, value))
            if not any(hasattr(part, "trainable") for part in node.op.parts()):
                pending += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)
    return found


def _generate(
    value: Value,
    shape: tuple[int, ...],
    consumers: dict[Value, list[Node]],
    random: np.random.Generator,
) -> np.ndarray:
    """Valid ids for an embedding, pixels for a model that rescales, and some steps to mask."""
    limits, masked, pixels, positive = [], None, value.dtype == "uint8", False
    for node, reached in _early_nodes(value, consumers):
        op, constants = node.op, [v.constant for v in node.inputs if v.constant is not None]
        if isinstance(op, Embedding | OneHot):
            limits.append(len(op.table.array) if isinstance(op, Embedding) else op.depth)
        elif isinstance(op, Gather) and reached is node.inputs[1]:
            limits.append(node.inputs[0].shape[op.axis] or 1)
        elif isinstance(op, Elementwise):
            largest = np.abs(constants[0]).max() if constants else 1
            pixels |= (op.name == "Mul" and 0 < largest < 0.02) or (
                op.name in ("RealDiv", "Sub") and 50 < largest < 256
            )
            positive |= op.name in ("Log", "Log1p", "Sqrt", "Rsqrt", "Pow")
            masked = (
                constants[0].flat[0] if op.name in ("NotEqual", "Equal") and constants else masked
            )
    array: np.ndarray
    if limits or (not value.dtype.startswith("float") and not pixels):
        array = random.integers(0, min(limits, default=2), shape)
    elif pixels or positive:
        array = random.uniform(0.1, 255 if pixels else 1, shape)
    else:
        array = random.normal(size=shape)
    if masked is not None and len(shape) > 1:  # at the end, then at the start and in the middle too
        steps = random.random(shape[:2]) < 0.3
        steps[0], steps[1:2, 0] = np.arange(shape[1]) >= max(1, shape[1] - 2), True
        array[steps] = masked
    return array.astype(value.dtype)

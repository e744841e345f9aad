"""Finding the layer at which a port begins to differ in training."""

from collections import defaultdict
from collections.abc import Hashable

import numpy as np

from ports import tolerances
from ports.frameworks.rehearsal import Step
from ports.graph.core import Graph, Node, Value, Weight

Sides = tuple[list[Step], list[Step]]  # the source's steps, and the port's


def first_to_differ(inference: Sides, training: Sides) -> tuple[str | None, set[str]]:
    """The first layer with a result that the port has in inference, and lacks in training.

    Also gives the layers that begin only after that.
    """
    lost = _shared(*inference) - _shared(*training)
    steps = training[0]
    for place, step in enumerate(steps):
        if step.key in lost:
            begun = {earlier.layer for earlier in steps[: place + 1]}
            return step.layer, {later.layer for later in steps[place:]} - begun
    return None, set()


def _shared(source: list[Step], port: list[Step]) -> set[Hashable]:
    by_size = defaultdict(list)
    for step in port:
        if step.moments:
            by_size[step.size].append(step.moments)
    alike = {size: np.array(moments) for size, moments in by_size.items()}
    return {
        step.key
        for step in source
        if step.moments
        and step.size in alike
        and np.isclose(alike[step.size], step.moments, tolerances.UNSTEADY_OUTPUTS).all(1).any()
    }


def _weights(node: Node) -> set[Weight]:
    return {part for part in node.op.parts() if isinstance(part, Weight) and part.trainable}


def last_layers(graph: Graph, wrong: list[Weight | int]) -> list[str]:
    """A wrong gradient spreads towards the inputs. These are the layers that it reaches first.

    An integer stands for the input in that place.
    """
    weights, found = {key for key in wrong if isinstance(key, Weight)}, []
    reached: set[Value] = set()
    for node in reversed(graph.nodes):
        is_reached, is_wrong = not reached.isdisjoint(node.outputs), bool(_weights(node) & weights)
        if is_wrong and not is_reached:
            found.append(node.origin.name)
        if is_wrong or is_reached:
            reached.update(node.uses)
    return list(dict.fromkeys(found)) or [graph.nodes[0].origin.name if graph.nodes else graph.name]


def for_gradients(graph: Graph, wrong: list[Weight | int], steps: list[Step]) -> list[str]:
    """For each of the last layers that are wrong, the nearest code that overrides a gradient."""
    weighted = [(node.origin.name, _weights(node)) for node in graph.nodes]
    right = {layer for layer, weights in weighted if weights and weights.isdisjoint(wrong)}
    layers = last_layers(graph, wrong)
    if not any(isinstance(key, Weight) for key in wrong):  # it is before the first weights
        return [_overriding(steps, right) or layers[0]]
    found = []
    for layer in layers:
        own = [place for place, step in enumerate(steps) if step.layer == layer] or [0]
        inside = (step.layer for step in steps[own[0] : own[-1] + 1] if step.overrides_gradient)
        found.append(next(inside, None) or _overriding(steps[own[0] :], right - {layer}) or layer)
    return list(dict.fromkeys(found))


def _overriding(steps: list[Step], right: set[str]) -> str | None:
    """The last to do so before a layer whose gradients are right, or else the first after it."""
    last, has_passed = None, False
    for step in steps:
        if step.overrides_gradient:
            last = step.layer
        has_passed = has_passed or (step.layer in right and step.key is not None)
        if last and has_passed:
            break
    return last

"""A training step, or a loss, that a model's author wrote."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from ports.graph.core import Graph, Op, Value, Weight
from ports.graph.orders import Order
from ports.graph.targets import Target, candidates, like_example

End = TypeVar("End")  # what stands for an input or an output: its value, its array or its order


@dataclass(frozen=True)
class StepTarget:
    form: Target
    place: int | None  # of the output that it is formed after; None is the first input

    def like(self, inputs: Sequence[End], outputs: Sequence[End]) -> End:
        return inputs[0] if self.place is None else outputs[self.place]


@dataclass
class StepGraph(Graph):
    """It takes the model's inputs and then the targets, and shares the model's weights.

    A whole step gives its logs. A loss gives itself, and then the model's outputs.
    """

    is_whole: bool = True  # a `train_step`, and else a `compute_loss`
    targets: list[StepTarget] = field(default_factory=list)
    starts_in_training: bool = True
    updated: dict[str, list[Weight]] = field(default_factory=dict)  # by each optimizer's name
    unlogged: list[str] = field(default_factory=list)  # what the source logs, and this does not
    # The logits of each call of a part whose loss reads them, with the softmax or the sigmoid.
    heads: dict[Value, Op] = field(default_factory=dict)

    def target_orders(self, inputs: Sequence[Order], outputs: Sequence[Order]) -> list[Order]:
        """How a port holds the targets, where it holds the model's ends in these orders."""
        return [target.form.order(target.like(inputs, outputs)) for target in self.targets]


def step_of(graph: Graph) -> StepGraph | None:
    return graph.step if isinstance(graph.step, StepGraph) else None


def target_forms(graph: Graph, examples: list[np.ndarray]) -> Iterator[list[StepTarget]]:
    """What a batch may hold after the inputs, the most usual first."""
    shapes = [value.shape for value in graph.outputs]
    if examples:
        places = [min(place, len(shapes) - 1) for place in range(len(examples))]
        forms = map(like_example, examples, [shapes[place] for place in places])
        yield [*map(StepTarget, forms, places)]
        return
    usual = [
        [StepTarget(form, place) for form in candidates(shape, -1)]
        for place, shape in enumerate(shapes)
    ]
    if len(usual) > 1:
        yield [forms[0] for forms in usual]
    yield from ([target] for forms in usual for target in forms)
    axes = tuple(range(graph.inputs[0].rank))
    yield [StepTarget(Target("shaped as the input", axes), None)]
    yield []

"""What the two code writers share."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ports.codegen.folding import fold
from ports.codegen.lowering import planned
from ports.codegen.names import Namespace, identifier
from ports.codegen.periods import Looped, turns_that_vary
from ports.codegen.plan import Placement, Plan
from ports.codegen.program import Block, Member, Tensor
from ports.codegen.source_file import SourceFile
from ports.codegen.table import UnlikeError
from ports.codegen.templates import Templates
from ports.codegen.tree import Expression, Statement, expression, one_or_tuple
from ports.codegen.vocabularies import Vocabularies
from ports.frameworks.classifier import open_the_classes
from ports.graph.core import Graph, Value, Weight
from ports.graph.mapping import Location, scatter
from ports.graph.orders import Order
from ports.ops.dense import Dense
from ports.ops.shape import Reshape, Transpose
from ports.ops.windows import ChannelOp


@dataclass
class PortVariant:
    """What the port's `build` needs to be the source at other hyper-parameters."""

    plan: Plan
    arguments: dict[str, int | float]
    weights: dict[str, np.ndarray]
    state: list[str]  # among those, in the order of the graph's


@dataclass
class StepCode:
    """A model's own training step, for its `training.py`."""

    names: list[str]  # of the inputs and the targets
    body: list[Statement]


@dataclass
class Port:
    """What was written, for checking it."""

    plan: Plan
    layer_names: dict[str, str] = field(default_factory=dict)  # the port's, by the source's
    # Where the port keeps each weight: by state dict key, or in Keras as layer/place.
    locations: dict[Weight, tuple[Location, ...]] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # The arguments of `build`, each with the source's value and then those of the variants.
    hyperparameters: dict[str, list[int | float]] = field(default_factory=dict)
    variant: PortVariant | None = None
    step: StepCode | None = None
    classes: list[str] = field(default_factory=list)  # that were generated, as helpers are not
    separates_lookups: bool = False  # its optimizer takes an embedding's gradient by rows
    # In Keras: the path of each layer with weights, and the code that finds each tensor which the
    # Functional `model` gives to such a layer or gets from it.
    paths: dict[Member, str] = field(default_factory=dict)
    borders: dict[Expression, Expression] = field(default_factory=dict)
    schedules: dict[str, str] = field(default_factory=dict)  # functions, by their optimizers' names

    @property
    def input_orders(self) -> list[Order]:
        return [placement.order for placement in self.plan.inputs]

    @property
    def output_orders(self) -> list[Order]:
        return [placement.order for placement in self.plan.outputs]

    def keep(self, name: str, tensor: Tensor) -> None:
        """Record a tensor of the port. Weights may be stacked in it, or it may be half of one."""
        self.shapes[name], rows = (
            tensor.array.shape,
            len(np.atleast_1d(tensor.array)) // max(len(tensor.sources), 1),
        )
        for place, weight in enumerate(tensor.sources):
            locations = self.locations.get(weight, ())
            column = len(locations) if weight.array.size > tensor.array.size else None
            stacked = (place * rows, (place + 1) * rows) if tensor.sources[1:] else None
            self.locations[weight] = *locations, Location(name, tensor.mapping, stacked, column)

    def as_ported(self, arrays: dict[Weight, np.ndarray]) -> dict[str, np.ndarray]:
        """Gradients, moments or values of the graph's weights, as the port's tensors."""
        names = (location.name for weight in arrays for location in self.locations[weight])
        tensors = {name: np.zeros(self.shapes[name], np.float32) for name in names}
        for weight, array in arrays.items():
            scatter(self.locations[weight], array, tensors)
        return tensors

    @property
    def trainable_parameters(self) -> int:
        return sum(weight.array.size for weight in self.plan.owners if weight.trainable)


@dataclass
class Constants:
    """Those that are too large to write out, and go in a file beside the code."""

    stored: dict[str, np.ndarray] = field(default_factory=dict)
    keys: dict[object, str] = field(default_factory=dict)  # by content
    names: Namespace = field(default_factory=Namespace)
    vocabularies: Vocabularies = field(default_factory=Vocabularies)

    def store(self, name: str, array: np.ndarray) -> str:
        content = array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
        if content not in self.keys:
            self.keys[content] = self.names.claim(identifier(name, "constant"))
            self.stored[self.keys[content]] = array
        return self.keys[content]


@dataclass
class Draft:
    """A port's code, before it is written. The plans after the first are those of variants."""

    plans: list[Plan]
    templates: Templates
    constants: Constants
    file: SourceFile
    code: list[Statement]
    step: StepCode | None = None

    def port(self, tensors_of: Callable[[Block], dict[str, Tensor]]) -> Port:
        """`tensors_of` gives a model's tensors, under the names that the port has for them."""
        root, port = self.templates.root, Port(self.plans[0])
        port.step = self.step
        port.classes = [template.name for template in (root, *self.templates.inner)]
        for name, tensor in tensors_of(root.block).items():
            port.keep(name, tensor)
        for place, parameter in enumerate(root.parameters):
            port.hyperparameters[parameter.name] = [
                [*m.settings.values()][place] for m in root.instances
            ]
        if self.plans[1:]:
            arguments = {name: values[-1] for name, values in port.hyperparameters.items()}
            tensors = tensors_of(root.instances[-1])
            weights = {name: tensor.array for name, tensor in tensors.items()}
            names = {weight: name for name, tensor in tensors.items() for weight in tensor.sources}
            state = [names[state.tensor] for state in self.plans[-1].graph.states]
            port.variant = PortVariant(self.plans[-1], arguments, weights, state)
        return port


def folded(graphs: list[Graph], lower: Callable[[Plan], None]) -> tuple[list[Plan], list[Block]]:
    """The source, and its variants at other hyper-parameters, in blocks of the same forms."""
    if len(graphs) == 1:
        plan = planned(graphs[0], lower)
        classes = {} if plan.model_orders[0] else open_the_classes(plan)
        return [plan], [dataclasses.replace(fold(plan), settings=classes)]
    has_stock_forms = any(node.op.even_split for node in graphs[0].nodes)
    for sizes_vary in (False, True) if has_stock_forms else (False,):
        for plans, models in _foldings(graphs, lower, sizes_vary):
            if len({model.form for model in models}) == 1:
                return plans, models
    raise UnlikeError


def _foldings(
    graphs: list[Graph], lower: Callable[[Plan], None], sizes_vary: bool
) -> Iterator[tuple[list[Plan], list[Block]]]:
    """As each would be folded alone, and then with a loop for what repeats with the depth."""

    def fold_each(looped: Looped, depth_varies: bool) -> tuple[list[Plan], list[Block]]:
        def lower_one(plan: Plan) -> None:
            plan.depth_varies, plan.sizes_vary = depth_varies, sizes_vary
            lower(plan)

        plans = [planned(graph, lower_one) for graph in graphs]
        return plans, [fold(plan, looped) for plan in plans]

    yield fold_each(frozenset(), depth_varies=False)
    _, with_every_loop = fold_each(None, depth_varies=True)
    yield fold_each(turns_that_vary(with_every_loop), depth_varies=True)


def is_image(value: Value, plan: Plan, channels_last: bool) -> bool:
    """Whether an input is an image or volume in that layout: by its first layer, or its shape."""
    if value.rank not in (4, 5):
        return False
    pending, seen = [value], {value}
    while pending:
        for node in plan.consumers.get(pending.pop(0), ()):
            if isinstance(node.op, ChannelOp):
                return node.op.channels_last == channels_last
            if not isinstance(node.op, Transpose | Reshape | Dense):
                following = [v for v in node.outputs if v.rank == value.rank and v not in seen]
                seen.update(following)
                pending += following
    return value.shape[-1 if channels_last else 1] in (1, 3, 4)


def packed(items: Sequence[Expression], keys: list[str] | None) -> Expression:
    """The code of a model's results."""
    return expression(dict(zip(keys, items, strict=True))) if keys else one_or_tuple(items)


def signature(plan: Plan, names: list[str]) -> str:
    """What the port takes and gives, for its docstring."""

    def shape(value: Value, placement: Placement) -> str:
        sizes = (value.shape[axis] or ("?" if axis else "batch") for axis in placement.order)
        return f"({', '.join(map(str, sizes))})"

    takes = zip(names, map(shape, plan.graph.inputs, plan.inputs), strict=True)
    gives = map(shape, plan.graph.outputs, plan.outputs)
    return f"{', '.join(map(' '.join, takes))} -> {', '.join(gives)}"

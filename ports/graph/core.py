"""The neutral graph. Shapes and axes are always the source's; `layout` decides the target's."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from ports.graph.decoding import Decoding
from ports.graph.formulas import Axis
from ports.graph.mapping import Location
from ports.graph.signature import Signature, TensorType
from ports.report.causes import Cause

Shape = tuple[int | None, ...]  # None is an open axis
SIZE = "size"  # the dtype of an open axis's length, which is a plain integer when the port runs


@dataclass(frozen=True)
class Initializer:
    kind: str  # constant, uniform, normal, truncated_normal, variance, orthogonal, identity, ...
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class WeightRule:
    """A regulariser or a constraint."""

    kind: str  # the name of its class or function, such as L2 or MaxNorm
    settings: dict[str, Any] | None = None  # Keras's config; None unless it is one that is ported


@dataclass(eq=False)
class Weight:
    """Whichever the source is, a layer's weights are in Keras's layout."""

    name: str
    array: np.ndarray
    trainable: bool
    initializer: Initializer | None  # None where it cannot be ported
    locations: tuple[Location, ...] = ()  # where the source keeps it
    regularizer: WeightRule | None = None
    constraint: WeightRule | None = None
    twice: bool = False  # it is the sum of two PyTorch parameters that both train
    # For a part of another weight: that, and where in it.
    whole: tuple["Weight", Any] | None = None

    @property
    def root(self) -> "Weight":
        return self.whole[0].root if self.whole else self

    def part(self, index: Any = ..., shape: tuple[int, ...] | None = None) -> "Weight":
        array = self.array[index]
        array = array.reshape(shape or array.shape)
        return Weight(self.name, array, self.trainable, None, whole=(self, index))

    def fill(self, array: np.ndarray) -> "Weight":
        """Take new values, leaving the source's memory alone. Gives the weight that it knows."""
        self.array = array
        if self.whole is None:
            return self
        self.root.array = self.placed(array, self.root.array)
        return self.root

    def within(self, array: np.ndarray) -> np.ndarray:
        """Its part of an array that is shaped as its root is, such as a gradient."""
        return (
            self.whole[0].within(array)[self.whole[1]].reshape(self.array.shape)
            if self.whole
            else array
        )

    def placed(self, part: np.ndarray, array: np.ndarray) -> np.ndarray:
        """A copy of such an array, with `part` as its part."""
        if self.whole is None:
            return part
        whole, index = self.whole
        values = whole.within(array).copy()
        values[index] = part.reshape(values[index].shape)
        return whole.placed(values, array)


@dataclass(eq=False)
class Value:
    shape: Shape
    dtype: str = "float32"
    name: str = ""
    # Known before the model runs. An array of objects holds integers and values of dtype SIZE.
    constant: np.ndarray | None = None
    node: "Node | None" = field(default=None, repr=False)
    examples: tuple[tuple[int, ...], ...] = ()  # its shape at each size that it was traced at
    rows_of: int = 0  # of an input: the earliest input whose first axis is the same as its own
    length_of: int | None = None  # of an input: the earliest one whose second axis is the same
    axes: tuple[Axis | None, ...] = ()  # of an input: in place of those two, each open axis's name

    @property
    def rank(self) -> int:
        return len(self.shape)

    @classmethod
    def of(cls, constant: Any) -> "Value":
        array = np.asarray(constant)
        return cls(array.shape, "int32" if array.dtype == object else array.dtype.name, "", array)


Size = int | Value


@dataclass(frozen=True, eq=False)
class Origin:
    """One call of a source layer."""

    name: str
    kind: str
    layer: int  # the same in every call of a shared layer
    scopes: tuple["Origin", ...] = ()  # the nested models and custom layers around it
    named: bool = True  # by a person, and not `conv2d_7` by the framework
    attribute: str = ""  # what the layer around it calls it
    place: str = ""  # file:line, in a PyTorch source
    is_leaf: bool = False  # a PyTorch module with no modules in it, which reports name as a layer

    @property
    def is_scope(self) -> bool:
        """Whether this is the model or a custom layer, which has code of its own."""
        return not self.layer or (bool(self.scopes) and self.scopes[-1].layer == self.layer)

    @property
    def is_between_layers(self) -> bool:
        """Whether this is the code of a scope that also has layers."""
        return self.is_scope and not self.is_leaf


@dataclass
class ModuleCall:
    """What the author of a module or a custom layer wrote, as seen in one call of it."""

    # The tensors that it was given, by parameter name, in the order of its parameters.
    arguments: dict[str, Value] = field(default_factory=dict)
    local_names: dict[Value, str] = field(default_factory=dict)  # of the tensors that it made
    # The numbers that its constructor was given, in the order of its parameters.
    settings: dict[str, int | float] = field(default_factory=dict)


@dataclass(frozen=True)
class LayerSetting:
    """An attribute of a layer, for the comparer to set beside the other model's."""

    title: str  # begins a sentence
    cause: Cause  # of a difference in it
    value: object
    default: object = None  # what it amounts to in a layer that has no such attribute


def as_typed(number: float) -> float:
    """A setting without the noise of float32: 0.1 for 0.10000000149."""
    return float(f"{number:.6g}") if isinstance(number, float) else number


@dataclass(frozen=True)
class Op:
    """An operation's attributes. Each subclass stands in its family's file in `ports/ops`."""

    # Facts that an op states where they hold for it.
    keeps_open_axes: ClassVar[bool] = False  # its first result has those of its first input
    is_pure: ClassVar[bool] = False  # it gives one result, and the same for the same inputs
    updates_in_training: ClassVar[bool] = False  # in Keras: its statistics, or its seed
    sizes_follow_values: ClassVar[bool] = False  # as the length of `x[mask]` does
    only_relabels: ClassVar[bool] = False  # its result is its input, with the axes in another order

    @property
    def makes_spare_result(self) -> bool:
        """Whether its backward pass does without its result, which may then be overwritten."""
        return False

    @property
    def title(self) -> str:
        """A name for a layer that does only this."""
        return f"{type(self).__name__.lower()}_layer"

    @property
    def even_split(self) -> tuple[int, int] | None:
        """A count and a size, where its usual port raises unless the one divides the other."""
        return None

    @property
    def regions(self) -> list["Region"]:
        return [item for item in vars(self).values() if isinstance(item, Region)]

    def drop_unused(self, node: "Node", needed: "set[Value]") -> None:
        """An op with regions may change its node, so that they compute only these results."""

    def parts(self) -> Iterator[Any]:
        """Every attribute, with tuples and slices opened. A region stands for what it uses."""
        pending = [getattr(self, item.name) for item in dataclasses.fields(self)]
        while pending:
            part = pending.pop()
            if isinstance(part, slice):
                part = part.start, part.stop
            if isinstance(part, Region):
                part = *part.outer_values(), *weights_of(part.nodes)
            if isinstance(part, tuple):
                pending.extend(part)
            else:
                yield part

    # What the comparer asks of an op

    def weights_by_role(self) -> dict[str, Weight | None]:
        """Its weights, the main one first. Two models are aligned by the ops that name any."""
        return {}

    def settings(self) -> list[LayerSetting]:
        """For an op with weights: what else must be the same in the layer it is aligned with."""
        return []

    @property
    def is_pointwise(self) -> bool:
        """For an op with weights: whether it treats every position alike, in whatever order."""
        return False

    def describe(self) -> str:
        """For messages. Two activations, pools or the like with one description count as equal."""
        return type(self).__name__


@dataclass(frozen=True)
class Unsupported(Op):
    """Stands in for what cannot be ported. It is an error only if an output depends on it."""

    reason: str


@dataclass(eq=False)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origin: Origin

    @property
    def uses(self) -> list[Value]:
        """Its inputs, the sizes and masks among its attributes, and what its regions take."""
        return [*self.inputs, *(part for part in self.op.parts() if isinstance(part, Value))]


@dataclass(eq=False)
class Region:
    """Nodes that run only when the op that holds them says so.

    They may use any value that was made before that op. Only `results` leave the region.
    """

    nodes: list[Node]
    results: list[Value]
    parameters: list[Value] = field(default_factory=list)  # which that op gives it

    def needs(self, results: list[Value]) -> set[Value]:
        """These, and all that its nodes compute them from."""
        needed = set(results)
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.uses)
        return needed

    def outer_values(self) -> list[Value]:
        made = {*self.parameters, *(value for node in self.nodes for value in node.outputs)}
        used = [*(value for node in self.nodes for value in node.uses), *self.results]
        return [value for value in dict.fromkeys(used) if value not in made]


def walk(nodes: list[Node]) -> Iterator[Node]:
    """Each node, followed by those in its regions."""
    for node in nodes:
        yield node
        for region in node.op.regions:
            yield from walk(region.nodes)


def weights_of(nodes: list[Node]) -> list[Weight]:
    parts = (part for node in nodes for part in node.op.parts())
    return list(dict.fromkeys(part for part in parts if isinstance(part, Weight)))


def _pruned(nodes: list[Node], results: list[Value]) -> list[Node]:
    needed, kept = set(results), []
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            node.op.drop_unused(node, needed)
            for region in node.op.regions:
                region.nodes = _pruned(region.nodes, region.results)
            needed.update(node.uses)
            kept.append(node)
    return kept[::-1]


@dataclass(eq=False)
class State:
    """A tensor that lasts from one call to the next. `ops/state.py` has its read and its write."""

    tensor: Weight  # with the values that the source has in it now
    layer: str  # that holds it
    stored: Value  # the result of its write, which no node uses
    start: np.ndarray  # what a reset leaves in it
    has_own_reset: bool = False  # the source has a method that does so

    @property
    def location(self) -> str:
        return self.tensor.locations[0].name

    @property
    def title(self) -> str:
        return f"{self.layer}.{self.tensor.name}" if self.layer else self.tensor.name


@dataclass(frozen=True)
class Note:
    """Something that the port does not do as the source does in training."""

    cause: Cause
    layer: str
    message: str
    fix: str
    size: float | None = None  # of the difference, where that is known


@dataclass
class Graph:
    name: str
    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    input_keys: list[str] | None = None  # where the model takes a dict
    output_keys: list[str] | None = None  # where the model gives a dict
    nodes: list[Node] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    added_losses: list[Value] = field(default_factory=list)  # the results of its `AddLoss` nodes
    effects: list[Value] = field(default_factory=list)  # of nodes that must run, and in their order
    step: "Graph | None" = None  # the model's own training step, as a `StepGraph`
    # What each source layer gave, under a key that the source's runner knows it by.
    layer_outputs: dict[Any, tuple[Origin, list[Value]]] = field(default_factory=dict)
    # The module tree: each call of a module that has code of its own, as in `Origin.scopes`.
    module_calls: dict[Origin, ModuleCall] = field(default_factory=dict)
    model_call: ModuleCall = field(default_factory=ModuleCall)
    # The mean and variance that `adapt` gave each Keras `Normalization`, by `Origin.layer`.
    adapted: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    decoding: Decoding | None = None  # of a language model, whose port has `generate`
    notes: list[Note] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)  # what only the inputs tried vouch for
    half_precision: str | None = None  # the type of the source's weights, where it is such a one
    signature: Signature = field(default_factory=Signature)

    @property
    def has_open_axes(self) -> bool:
        return any(None in value.shape[1:] for value in self.inputs)

    @property
    def has_sizes_that_follow_values(self) -> bool:
        return any(node.op.sizes_follow_values for node in walk(self.nodes))

    def note_output_types(self) -> None:
        """Enter its outputs in its signature."""
        names = self.output_keys or [f"output_{place}" for place in range(len(self.outputs))]
        pairs = zip(names, self.outputs, strict=True)
        self.signature.outputs = [TensorType(name, out.dtype, out.shape) for name, out in pairs]

    def all_nodes(self) -> list[Node]:
        """With those inside regions."""
        return list(walk(self.nodes))

    def weights(self) -> list[Weight]:
        return weights_of(self.nodes)

    @property
    def results(self) -> list[Value]:
        """All that a call is made for: its outputs, its losses and the state that it leaves."""
        stored = (state.stored for state in self.states)
        return [*self.outputs, *self.added_losses, *self.effects, *stored]

    def prune(self, also_needed: Sequence[Value] = ()) -> None:
        """Drop the nodes that no result depends on."""
        self.nodes = _pruned(self.nodes, [*self.results, *also_needed])

    def consumers(self) -> dict[Value, list[Node]]:
        """A node with regions is a consumer of their results, and of all that they take."""
        found: dict[Value, list[Node]] = {}
        for node in self.all_nodes():
            results = [value for region in node.op.regions for value in region.results]
            for value in node.uses + results:
                found.setdefault(value, []).append(node)
        return found

    def straighten(self) -> None:
        """Finish each branch before starting the next, where the source went level by level."""
        if self.effects:
            return
        depths: dict[Node | None, int] = {}
        for node in self.nodes:
            depths[node] = 1 + max((depths.get(value.node, 0) for value in node.uses), default=0)
        order: list[Node] = []
        for _, group in itertools.groupby(self.nodes, lambda node: node.origin.scopes):
            waiting = dict.fromkeys(group)
            used = {value.node for node in waiting for value in node.uses}
            stack = [node for node in reversed(waiting) if node not in used]
            while stack:
                needs = [v.node for v in stack[-1].uses if v.node and v.node in waiting]
                if needs:  # the longest branch first, since it holds all that came before
                    stack.append(max(needs, key=depths.__getitem__))
                else:
                    del waiting[stack[-1]]
                    order.append(stack.pop())
        self.nodes = order


def signature_taking(inputs: Sequence[Value]) -> Signature:
    """A signature of these inputs, with a name for each open axis and no conditions yet."""
    types = []
    for place, value in enumerate(inputs):
        if not value.rank:
            types.append(TensorType(value.name, value.dtype, ()))
            continue
        sizes = [size or Axis(place, axis) for axis, size in enumerate(value.shape[1:], start=1)]
        if value.length_of is not None:
            sizes[0] = Axis(value.length_of, 1)
        first = value.shape[0] if value.rows_of and value.shape[0] else Axis(value.rows_of, 0)
        named = tuple(axis or size for axis, size in zip(value.axes, value.shape, strict=False))
        types.append(TensorType(value.name, value.dtype, named or (first, *sizes)))
    return Signature(types, batch=inputs[0].shape[0] if inputs and inputs[0].rank else None)

"""What a trace holds: the calls that a module made, and the tensors that passed between them."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ports.frameworks.names import CallNames
from ports.frameworks.structures import flatten, mapped
from ports.frameworks.torch.guards import Guards
from ports.frameworks.torch.lengths import Length
from ports.frameworks.torch.shapes.probing import Probes, by_probing
from ports.frameworks.torch.shapes.rules import Context, Operand, Sizes, by_rule
from ports.graph.core import Origin
from ports.graph.formulas import Formula
from ports.graph.signature import Condition, Shapes

MAX_FORMULA_CHARACTERS = 1000  # nested slices can double a formula each time
OVERWRITING = ("copy", "zero", "fill")  # which do not read their first tensor


@dataclass(eq=False)
class Ref:
    """A tensor, as it was at one moment."""

    shape: tuple[int, ...]
    sizes: Sizes  # its shape for any input
    dtype: str
    array: np.ndarray | None  # its values, unless they depend on an input or a parameter
    number: int  # in the order in which tensors were first seen
    name: str = ""  # of a parameter or a buffer
    stale: bool = False  # changed in place through another view of it
    follows_sizes: bool = False  # its shape or its values were computed from open sizes


@dataclass(eq=False)
class Event:
    name: str
    function: Callable[..., Any]
    args: Any  # with a Ref for each tensor
    kwargs: dict[str, Any]
    origin: Origin
    key: tuple[Hashable, ...]  # the same in another trace, whatever that does elsewhere
    ordinal: tuple[str, int] | None  # as `Source.run` counts the outermost calls
    results: list[Ref] = field(default_factory=list)
    inner: list["Event"] = field(default_factory=list)  # what a function written in Python called
    inner_results: list[Ref] = field(default_factory=list)
    has_gradient: bool = True  # false under the model's own `no_grad`
    has_unread_backward: bool = False  # it ends a Function whose backward could not be traced
    backwards: list["Backward"] = field(default_factory=list)  # for its results, innermost first

    @property
    def refs(self) -> list[Ref]:
        items = flatten((self.args, self.kwargs))
        items += [end for s in items if isinstance(s, slice) for end in (s.start, s.stop, s.step)]
        return [item for item in items if isinstance(item, Ref)]

    @property
    def takes_lengths(self) -> bool:
        kinds: set[type] = set()
        mapped(lambda item: kinds.add(type(item)), (self.args, self.kwargs))  # in slices too
        return Length in kinds


@dataclass(eq=False)
class Backward:
    """The calls by which the model's own function passes on the gradient of a tensor."""

    result: Ref
    upstream: Ref  # the gradient of `result`
    events: list[Event]
    inputs: list[Ref] = field(default_factory=list)
    gradients: list[Ref] = field(default_factory=list)  # one for each input


@dataclass(frozen=True)
class Hook:
    """On the gradient of a result of a call."""

    key: tuple[Hashable, ...]  # of the call
    place: int  # among its results
    function: Callable[..., Any]


@dataclass(eq=False)
class Decision:
    """The model's Python asked whether a tensor is true, or compared two sizes."""

    key: Hashable  # the same on each path that comes to it, whatever the outcome
    outcome: bool
    operands: tuple[Any, ...]  # the tensor, or a size, a relation and a size
    origin: Origin
    place: str
    after: Event | None  # the last call before it
    condition: Condition | None = None  # on sizes, as it came out


@dataclass
class Trace:
    guards: Guards
    decisions: list[Decision] = field(default_factory=list)
    inputs: list[Ref] = field(default_factory=list)
    outputs: Any = None
    state: dict[str, tuple[Ref, Any]] = field(default_factory=dict)  # before and after, by name
    other_buffers: dict[str, tuple[Ref, Any]] = field(default_factory=dict)  # likewise
    events: list[Event] = field(default_factory=list)
    formulas: set[Formula] = field(default_factory=set)  # of every open axis of every tensor
    names: dict[Origin, CallNames] = field(default_factory=dict)  # if it was asked to keep them
    hooks: list[Hook] = field(default_factory=list)  # in training
    trace_hook: Callable[[Origin, Ref, Callable[..., Any]], Backward | None] | None = None

    @property
    def shapes(self) -> Shapes:
        return [ref.shape for ref in self.inputs]

    @property
    def ending(self) -> object:
        return len(self.events), mapped(_identity, self.results)

    @property
    def results(self) -> Any:
        """Its outputs, and after them any state that it left."""
        if not self.state:
            return self.outputs
        return self.outputs, [after for _, after in self.state.values()]


def unread_state(trace: Trace) -> list[str]:
    """The buffers that were taken for constants, though a call both uses and updates them."""
    needed = {item for item in flatten(trace.results) if isinstance(item, Ref)}
    for event in reversed(trace.events):
        if needed.intersection(event.results):
            needed.update(event.refs[1:] if event.name in OVERWRITING else event.refs)
    return [
        name
        for name, (before, after) in trace.other_buffers.items()
        if before in needed and _is_updated(before, after)
    ]


def _is_updated(before: Ref, after: object) -> bool:
    if after is before or not isinstance(after, Ref) or after.shape != before.shape:
        return False
    if before.array is None or after.array is None:
        return True
    return not np.array_equal(before.array, after.array, equal_nan=True)


def walk(events: list[Event]) -> Iterator[Event]:
    for event in events:
        yield event
        yield from walk(event.inner)


def fingerprint(event: Event) -> object:
    """Equal for the same step, in two runs on the same inputs."""
    return event.name, mapped(_identity, (event.args, event.kwargs))


def _identity(item: object) -> object:
    if isinstance(item, Ref):
        return item.number, None if item.name else _identity(item.array)
    if isinstance(item, np.ndarray):
        return item.shape, item.tobytes()
    return item.formula if isinstance(item, Length) else repr(item)


def sizes_of_results(event: Event, context: Context, probes: Probes) -> list[Sizes]:
    """By a rule, else by the calls inside the function, else by probing it."""
    if not event.takes_lengths and all(n.constant is not None for r in event.refs for n in r.sizes):
        return [ref.sizes for ref in event.results]

    def operand(item: object) -> object:
        if isinstance(item, Ref):
            return Operand(item.sizes, item.dtype)
        return item.formula if isinstance(item, Length) else item

    args, kwargs = mapped(operand, (event.args, event.kwargs))
    found = by_rule(context, args, kwargs)
    if found is None or [tuple(map(context.sample, sizes)) for sizes in found] != context.shapes:
        if event.inner:
            return [ref.sizes for ref in event.inner_results]
        found = by_probing(context, event.function, args, kwargs, probes)
    return [tuple(_unless_huge(size, context) for size in sizes) for sizes in found]


def _unless_huge(size: Formula, context: Context) -> Formula:
    characters = sum(len(variable.name) for product, _ in size.terms for variable in product)
    return (
        context.guards.unknown(context.sample(size))
        if characters > MAX_FORMULA_CHARACTERS
        else size
    )

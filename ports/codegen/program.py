"""A port before it has names: steps, and the members that they call."""

import enum
import functools
import hashlib
import itertools
from collections import abc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ports.codegen import tree
from ports.codegen.names import counts_up, numbered
from ports.codegen.tree import Argument, Code, Expression, Literal, Name, Variable, variables_in
from ports.graph.core import Initializer, Node, Origin, Shape, Weight
from ports.graph.mapping import UNCHANGED, Mapping, Reshape

MEMBER = Name("member")  # stands for a step's member, until that has a name
MAX_WRITTEN_CONSTANT = 16  # values; larger constants go in a file beside the code
PARAMETER, BUFFER = "parameter", "buffer"  # the kinds of member that are bare tensors


class Role(enum.Enum):
    """What a step is to a reader. Folding and line breaks go by it."""

    ARITHMETIC = enum.auto()
    LAYER = enum.auto()
    NORM = enum.auto()
    ACTIVATION = enum.auto()
    NOISE = enum.auto()
    BLOCK = enum.auto()  # calls a folded block, or a stack of them
    MOVE = enum.auto()  # changes the order of axes
    PRELUDE = enum.auto()  # pads or flattens for the layer that follows
    BARE = enum.auto()  # only names a parameter, a buffer, or a layer that a region calls
    STORE = enum.auto()  # writes its member, a tensor of the state, and gives no result
    EFFECT = enum.auto()  # gives no result, and no other step may move past it
    ENTRY = enum.auto()  # ends the model's steps, and takes the batch for its training step
    HELPER = enum.auto()  # calls a function that reads its input's sizes


@dataclass(frozen=True)
class Spec:
    """The type of a variable, with its axes as the port holds them."""

    shape: Shape
    dtype: str
    axis_names: tuple[str, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class Turn:
    """The steps that a loop repeats."""

    outline: str
    length: int
    owner: str  # the class of the module whose loop it is


@dataclass(frozen=True)
class Skip:
    """The tensor that each turn of a loop adds to a list, which is the loop's last result."""

    place: int  # among the inputs or the results of a turn
    is_input: bool
    is_extra: bool  # a result that the next turn does not take


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor of the port, and the source's weights that fill it."""

    array: np.ndarray
    sources: tuple[Weight, ...] = ()  # none: it has no counterpart, and never trains
    initializers: tuple[Initializer, ...] = ()
    mapping: Mapping = UNCHANGED
    statistic: bool = False

    @classmethod
    def of(cls, weight: Weight, mapping: Mapping = UNCHANGED, statistic: bool = False) -> "Tensor":
        initializers = (weight.initializer,) if weight.initializer else ()
        return cls(mapping.to_torch(weight.array), (weight,), initializers, mapping, statistic)

    @classmethod
    def reshaped(cls, weight: Weight, shape: tuple[int, ...]) -> "Tensor":
        if weight.array.shape == shape:
            return cls.of(weight)
        return cls.of(weight, Mapping((Reshape(weight.array.shape, shape),)))

    @classmethod
    def optional(cls, weight: Weight | None) -> "Tensor | None":
        return cls.of(weight) if weight else None

    @classmethod
    def filled(cls, shape: tuple[int, ...], value: float) -> "Tensor":
        return cls(np.full(shape, value, np.float32), (), (Initializer("constant", (value,)),))

    @property
    def trainable(self) -> bool:
        return any(weight.trainable for weight in self.sources)


@dataclass(eq=False)
class Member:
    """A layer or a bare tensor: something that a constructor makes."""

    kind: str  # its class, as in `nn.Linear`; or PARAMETER or BUFFER
    arguments: list[Argument] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)  # a bare tensor is under ""
    epilogue: tree.Body = ()  # statements that follow its making, with MEMBER for itself
    name: str = ""
    named: bool = True  # by a person
    part: str = ""  # which of its layer's members it is
    source: str = ""  # the layer's name in the source
    start: np.ndarray | None = None  # for a buffer that is state: what a reset leaves in it
    turn: Turn | None = None  # where one turn of a loop in the source made it

    @staticmethod
    def module(
        kind: str,
        positional: abc.Mapping[str, object],
        tensors: abc.Mapping[str, Tensor | None] | None = None,
        **named: object,
    ) -> "Member":
        arguments = [tree.argument(name, value, True) for name, value in positional.items()]
        arguments += (tree.argument(name, value) for name, value in named.items())
        present = {name: tensor for name, tensor in (tensors or {}).items() if tensor}
        return Member(kind, arguments, present)

    @property
    def construction(self) -> tree.Call:
        return tree.Call(Name(self.kind), tuple(self.arguments))

    @property
    def is_bare(self) -> bool:
        return self.kind in (PARAMETER, BUFFER)

    @functools.cached_property
    def form(self) -> str:
        """Equal for members that differ only in the data that they are given."""
        names = [item.name for item in self.arguments]
        functions = [node for node in self.construction.walk() if isinstance(node, Name)]
        return digest(names, functions, [*map(form_of, self.epilogue)])

    def walk(self) -> Iterator["Member"]:
        """Itself, and every member inside it."""
        yield self

    @property
    def has_weights(self) -> bool:
        return any(member.tensors for member in self.walk())

    @property
    def has_state(self) -> bool:
        return any(member.start is not None for member in self.walk())


@dataclass(eq=False)
class Step:
    """`target = value`."""

    target: Expression
    value: Expression
    origin: Origin
    member: Member | None = None
    role: Role = Role.ARITHMETIC
    node: Node | None = None  # that it comes from
    region_call: Expression | None = None  # where it only names a layer: how a region calls that

    @functools.cached_property
    def inputs(self) -> list[Variable]:
        return variables_in(self.value)

    @functools.cached_property
    def outputs(self) -> list[Variable]:
        return variables_in(self.target)

    @functools.cached_property
    def variables(self) -> list[Variable]:
        """Each mention of one, within its suites too."""
        return [node for node in self.value.walk() if isinstance(node, Variable)] + self.outputs

    @functools.cached_property
    def form(self) -> str:
        """Equal for steps that differ only in their variables and their numbers."""
        return digest(form_of(self.target), form_of(self.value))


@dataclass(eq=False, kw_only=True)
class Block(Member):
    """Steps that were folded into one member. Blocks of one form are instances of one class.

    Its `kind` is the name that is wanted for that class.
    """

    steps: list[Step]
    inputs: list[Variable]
    outputs: list[Variable]
    is_module: bool = False  # of the source, and not one that we found
    is_class: bool = True  # and else a function, which makes new layers each time that it is called
    prefix: str = ""  # what the names of its members start with
    names: dict[Variable, str] = field(default_factory=dict)  # as the source's author had them
    settings: dict[str, int | float] = field(default_factory=dict)  # its constructor's numbers
    specs: dict[Variable, Spec] = field(default_factory=dict)
    head: Expression | None = None  # the softmax or sigmoid of MEMBER that its callers apply
    stated: list[Variable] = field(default_factory=list)  # whose shapes its class must spell out

    @functools.cached_property
    def members(self) -> list[Member]:
        return members_of(self.steps)

    @functools.cached_property
    def form(self) -> str:
        numbers = {variable: number for number, variable in enumerate(self.inputs)}
        places = {member: place for place, member in enumerate(self.members)}
        steps = []
        for step in self.steps:
            variables = [numbers.setdefault(v, len(numbers)) for v in step.variables]
            steps.append((step.form, variables, step.member and places[step.member]))
        return digest(
            self.kind if self.is_module else "",
            self.is_class,
            self.head,
            steps,
            [member.form for member in self.members],
            [numbers.get(variable) for variable in self.outputs],
        )

    def walk(self) -> Iterator[Member]:
        yield self
        for member in self.members:
            yield from member.walk()


@dataclass(eq=False, kw_only=True)
class Stack(Member):
    """Alike members that a loop makes and calls, each on the results of the one before."""

    items: list[Member]
    carried: tuple[int, ...]  # for each result, the input that it replaces
    first_index: int | None = None  # where the items' names count up from a number
    skip: Skip | None = None

    @staticmethod
    def of(items: list[Member], carried: tuple[int, ...], skip: Skip | None = None) -> "Stack":
        first, names = items[0], [item.name for item in items]
        stack = Stack(
            "", name=first.name, named=first.named, items=items, carried=carried, skip=skip
        )
        start = numbered(first.name)
        if start and all(itertools.starmap(counts_up, itertools.pairwise(names))):
            stack.first_index = start[1]
        return stack

    @functools.cached_property
    def form(self) -> str:
        return digest("stack", self.items[0].form, self.carried, self.skip)

    def walk(self) -> Iterator[Member]:
        yield self
        for item in self.items:
            yield from item.walk()


def members_of(steps: Iterable[Step]) -> list[Member]:
    return list(dict.fromkeys(step.member for step in steps if step.member))


def form_of(code: Code) -> Code:
    """The code without what may differ between two instances of a class."""

    def blanked(node: Code) -> Code | None:
        if isinstance(node, Variable):
            return Name("variable")
        return Name("number") if isinstance(node, Literal) and node.is_number else None

    return tree.rewritten(code, blanked)


def digest(*parts: object) -> str:
    """Short, and so quick to compare however deeply blocks nest."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def joined(*parts: str) -> str:
    return ".".join(filter(None, parts))

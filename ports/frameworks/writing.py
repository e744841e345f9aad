"""What the two code writers share."""

import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from ruff.__main__ import find_ruff_bin

from ports.codegen.emitter import LayoutConflictError, Placement, Plan
from ports.codegen.names import Namespace, identifier
from ports.codegen.program import Block, Member, Tensor
from ports.errors import PortsError
from ports.graph.core import Graph, Value, Weight
from ports.graph.formulas import Axis
from ports.graph.mapping import Location, scatter
from ports.graph.orders import Order
from ports.ops.dense import Dense
from ports.ops.shape import Reshape, Transpose
from ports.ops.windows import ChannelOp

Lowered = tuple[Plan, list[Placement], list[Placement]]  # with its inputs and its outputs


@dataclass
class Port:
    """What was written, for checking it."""

    plan: Plan
    model: Member
    input_orders: list[Order]
    output_orders: list[Order]
    layer_names: dict[str, str] = field(default_factory=dict)  # the port's, by the source's
    # Where the port keeps each weight: by state dict key, or in Keras as layer/place.
    locations: dict[Weight, tuple[Location, ...]] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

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
    names: Namespace = field(default_factory=Namespace)

    def store(self, name: str, array: np.ndarray) -> str:
        key = self.names.claim(identifier(name, "constant"))
        self.stored[key] = array
        return key


def planned(graph: Graph, lower: Callable[[Plan], Lowered]) -> Lowered:
    """Flatten goes into the dense kernels, unless a shared kernel would then have two forms."""
    with suppress(LayoutConflictError):
        return lower(Plan(graph))
    try:
        return lower(Plan(graph, absorb_flatten=False))
    except LayoutConflictError as conflict:
        raise PortsError(f"{conflict} shares a weight that would need two forms.") from None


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


def blocks(member: Member, found: dict[Block, None]) -> dict[Block, None]:
    """Every block, each after those that it uses."""
    if isinstance(member.kind, Block) and member.kind not in found:
        for child in member.children:
            blocks(child, found)
        found[member.kind] = None
    return found


def quoted(key: str) -> str:
    """A string literal in which nothing looks like a variable of a step."""
    return repr(key).replace("$", r"\x24")


def packed(items: list[str], keys: list[str] | None) -> str:
    """The code of a model's results."""
    if not keys:
        return ", ".join(items)
    pairs = (f"{quoted(key)}: {item}" for key, item in zip(keys, items, strict=True))
    return f"{{{', '.join(pairs)}}}"


def signature(port: Port, names: list[str]) -> str:
    """What the port takes and gives, for its docstring."""

    def shape(value: Value, order: Order) -> str:
        sizes = (value.shape[axis] or ("?" if axis else "batch") for axis in order)
        return f"({', '.join(map(str, sizes))})"

    graph = port.plan.graph
    takes = zip(names, map(shape, graph.inputs, port.input_orders), strict=True)
    gives = map(shape, graph.outputs, port.output_orders)
    return f"{', '.join(map(' '.join, takes))} -> {', '.join(gives)}"


@dataclass(frozen=True)
class SizeChecks:
    """The parts of the code that raises where the signature's conditions do not hold."""

    lengths: list[str]  # statements that name the open axes
    conditions: list[tuple[str, str]]  # the code of each, and of the message for when it fails

    @classmethod
    def of(
        cls, port: Port, inputs: list[str], shape: str, reserved: set[str], **functions: str
    ) -> "SizeChecks":
        """`shape` is the code for a tensor's shape, with {} for the tensor."""
        conditions = port.plan.graph.signature.conditions
        namespace, lengths = Namespace({*reserved, *inputs}), []
        names: dict[Axis | str, str] = {**functions}  # type: ignore[dict-item]
        spoken: dict[Axis | str, str] = {}
        for axis in dict.fromkeys(axis for each in conditions for axis in each.formula.axes):
            tensor, place = inputs[axis.input], port.input_orders[axis.input].index(axis.axis)
            names[axis] = namespace.claim("length" if axis.axis else "batch")
            spoken[axis] = f"{tensor}.shape[{place}]"
            lengths.append(f"{names[axis]} = {shape.format(tensor)}[{place}]")
        return cls(lengths, [(each.code(names), repr(each.message(spoken))) for each in conditions])


def write_source(path: Path, code: str) -> None:
    """With sorted imports and in Ruff's default style, whatever project lies around."""
    path.write_text(code, encoding="utf-8")
    for command in (["check", "--select=I", "--fix-only"], ["format"]):
        ruff = [find_ruff_bin(), *command, "--isolated", "--no-cache", path.name]
        subprocess.run(ruff, cwd=path.parent, capture_output=True, check=True)

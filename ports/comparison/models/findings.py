"""Turning mismatches between nodes into the report's findings: named, placed, and with a fix."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.plan import Placement, Plan
from ports.codegen.printer import printed
from ports.codegen.program import MEMBER, Role, Step
from ports.codegen.torch_emitter import TorchEmitter
from ports.codegen.tree import Expression, Name, Variable, substituted
from ports.comparison.models.layouts import Layouts
from ports.comparison.models.sides import Sides
from ports.framework import Framework
from ports.graph.core import Graph, Node, Value
from ports.graph.orders import channels_first
from ports.report.causes import Cause, Scope
from ports.report.result import Finding, finite_or_none

TRAINING_CAUSES = (Cause.MOMENTUM, Cause.DROPOUT, Cause.FROZEN)
NO_NODES = Sides(None, None)


@dataclass(frozen=True)
class Mismatch:
    """A difference between the two graphs."""

    cause: Cause
    message: str
    nodes: Sides[Node | None] = NO_NODES  # None on a side that has no node for it
    fix: str = ""  # by default, to write the port's node as the original's is
    worked_around: bool = False  # as in `Finding`

    @property
    def scope(self) -> Scope:
        return Scope.TRAINING if self.cause in TRAINING_CAUSES else Scope.INFERENCE


class Findings:
    """Collects the findings of one walk, each once."""

    def __init__(self, port: Framework, layouts: Sides[Layouts]) -> None:
        self.port = port  # the framework whose model is to be mended
        self.layouts = layouts
        self.found: list[Finding] = []
        self._seen: set[tuple[Cause, Sides[str | None], str]] = set()

    def add(
        self,
        mismatch: Mismatch,
        near: Sides[Node | None],
        error: float | None = None,
        error_map: np.ndarray | None = None,
    ) -> None:
        """`near` are the layers at which it shows, or after which."""
        names = Sides(
            _name_for(mismatch.nodes.keras, near.keras), _name_for(mismatch.nodes.torch, near.torch)
        )
        # A layer of two parts, or glue that feeds two layers, would say the same twice. So would
        # padding that differs both before a layer and in it, though in other words.
        wording = "" if mismatch.cause is Cause.PADDING else mismatch.message
        if (mismatch.cause, names, wording) in self._seen:
            return
        self._seen.add((mismatch.cause, names, wording))

        error = finite_or_none(error) if mismatch.scope is Scope.INFERENCE else None
        finding = Finding(
            scope=mismatch.scope,
            cause=mismatch.cause,
            keras=names.keras,
            torch=names.torch,
            message=mismatch.message,
            fix=mismatch.fix or self._fix_by_copying(mismatch.nodes),
            line=_line_of(mismatch.nodes.torch or near.torch),
            error=error,
            error_map=error_map if error else None,
            layer=(_name(near.keras), _name(near.torch)),
            worked_around=mismatch.worked_around,
        )
        self.found.append(finding)

    def withdraw(self, findings: list[Finding]) -> None:
        self.found = [finding for finding in self.found if finding not in findings]

    def _fix_by_copying(self, nodes: Sides[Node | None]) -> str:
        """How to give the port what the original has here."""
        original = nodes.of(self.port.other)
        if original is None:
            return f"Remove it from the {self.port.label} model."
        code = _spelled(original, self.port, self.layouts.of(self.port.other))
        if not code:  # a bare weight is no step in Keras
            return f"Give the {self.port.label} model a weight like the other's."
        action = "write it as" if nodes.of(self.port) else "add"
        return f"In {self.port.label}, {action} `{code}`."


def _name(node: Node | None) -> str | None:
    return node.origin.name if node else None


def _name_for(node: Node | None, near: Node | None) -> str | None:
    """A node between layers has no name of its own, so the layer nearby lends it one."""
    if node is None or node.origin.is_between_layers:
        return _name(near or node)
    return node.origin.name


def _line_of(node: Node | None) -> str | None:
    if node is None or not node.origin.place:
        return None
    return node.origin.place.removeprefix(f"{Path.cwd()}/")


def _spelled(node: Node, framework: Framework, layouts: Layouts) -> str:
    """The converter's code for one node."""
    outputs = [Value(value.shape, value.dtype) for value in node.outputs[:1]]
    rest = (Value(value.shape, value.dtype) for value in node.outputs[1:])
    copy = dataclasses.replace(node, outputs=(*outputs, *rest))
    plan = Plan(Graph("", outputs=outputs, nodes=[copy]))
    for value in node.uses:
        order = layouts.order(value)
        if (
            framework == Framework.TORCH
            and (value.rank > 3 or hasattr(node.op, "channels_last"))
            and value.rank > 2
        ):
            order = tuple(order[axis] for axis in channels_first(value.rank))
        plan.placements[value] = Placement(Variable() if value.rank else Name("size"), order)
    (TorchEmitter if framework == Framework.TORCH else KerasEmitter)(plan, node.origin, copy).emit()
    return "`, then `".join(printed(_inlined(s)) for s in plan.steps if s.role is not Role.MOVE)


def _inlined(step: Step) -> Expression:
    if not step.member:
        return step.value
    made = Name("weight") if step.member.is_bare else step.member.construction
    return substituted(step.value, {MEMBER: made})

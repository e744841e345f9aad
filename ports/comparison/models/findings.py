"""What differences are called, and how they are worded."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.plan import Placement, Plan
from ports.codegen.printer import printed
from ports.codegen.program import MEMBER, Role, Step
from ports.codegen.torch_emitter import TorchEmitter
from ports.codegen.tree import Expression, Name, Variable, substituted
from ports.comparison.models.arrangement import Layouts
from ports.framework import Framework
from ports.graph.core import Graph, Node, Value
from ports.graph.orders import channels_first
from ports.report.causes import Cause, Scope
from ports.report.result import Finding

TRAINING_CAUSES = (Cause.MOMENTUM, Cause.DROPOUT, Cause.FROZEN)


@dataclass(frozen=True)
class Mismatch:
    """A difference, at a node of each graph. A side with no node for it has None."""

    cause: Cause
    message: str
    keras: Node | None = None
    torch: Node | None = None
    fix: str = ""  # by default, to write the port's node as the original's is
    worked_around: bool = False


@dataclass
class Findings:
    port: Framework  # the framework whose model is to be mended
    layouts: tuple[Layouts, Layouts]
    found: list[Finding] = field(default_factory=list)
    _seen: set[Any] = field(default_factory=set)

    def add(
        self, cause: Mismatch, near: tuple[Any, Any], error: float | None = None, where: Any = None
    ) -> None:
        """`near` stand in for a side where the cause has no node, or one without a name."""
        nodes = cause.keras or near[0], cause.torch or near[1]
        named = (
            other if other and (not node or node.origin.is_between_layers) else node
            for node, other in zip(nodes, near, strict=True)
        )
        keras, torch = (node.origin.name if node else None for node in named)
        # A layer of two parts, or glue that feeds two layers, would say the same twice.
        key = cause.cause, keras, torch, cause.cause == Cause.PADDING or cause.message
        if key in self._seen:
            return
        self._seen.add(key)
        scope = Scope.TRAINING if cause.cause in TRAINING_CAUSES else Scope.INFERENCE
        line = nodes[1].origin.place.removeprefix(f"{Path.cwd()}/") or None if nodes[1] else None
        finite = (
            error if error is not None and np.isfinite(error) and scope is Scope.INFERENCE else None
        )
        layer: Any = tuple(node.origin.name if node else None for node in near)
        fix = cause.fix or self._fix(cause)
        self.found.append(
            Finding(
                scope,
                cause.cause,
                keras,
                torch,
                cause.message,
                fix,
                line,
                finite,
                where if finite else None,
                layer=layer,
                worked_around=cause.worked_around,
            )
        )

    def _fix(self, cause: Mismatch) -> str:
        to_torch = self.port == Framework.TORCH
        right, wrong = (cause.keras, cause.torch) if to_torch else (cause.torch, cause.keras)
        if right is None:
            return f"Remove it from the {self.port.label} model."
        code = _spelled(right, self.port, self.layouts[not to_torch])
        return f"In {self.port.label}, {'write it as' if wrong else 'add'} `{code}`."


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

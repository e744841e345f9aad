"""Code that runs under any dtype policy, for a source in float16 or bfloat16.

The graph is that of a float32 copy. What depends on a weight or a float input is in the layers'
compute type. The rest, such as positions and their angles, stays in float32 until it meets that.
"""

import dataclasses
import functools

import numpy as np

from ports.codegen import tree
from ports.codegen.keras_emitter import KerasEmitter
from ports.codegen.plan import Plan
from ports.codegen.program import BUFFER, Member, Role
from ports.codegen.source_file import HERE
from ports.codegen.templates import Template, Templates
from ports.codegen.tree import SELF, Expression, Literal, Name, call
from ports.frameworks.keras.classes import LayerClass
from ports.graph.core import Graph, Node, Value, weights_of
from ports.graph.orders import Order
from ports.ops.elementwise import Cast, is_number
from ports.ops.indexing import Index
from ports.ops.shape import Reshape, Transpose

CHECKPOINT_DTYPE = "CHECKPOINT_DTYPE"  # a constant of the port
COMPUTE_DTYPE = SELF.attribute("compute_dtype")
LARGEST = float(np.finfo(np.float32).max)
LOWEST = call("lowest", COMPUTE_DTYPE)
# The limits of float32, with which masks are filled, are infinite in half precision.
LIMITS: dict[tree.Code, Expression] = {Literal(-LARGEST): LOWEST, Literal(LARGEST): -LOWEST}
MOVES = Cast, Index, Reshape, Transpose  # before or after which rounding is the same
LAYER_ROLES = Role.LAYER, Role.NORM, Role.NOISE


def kept_in_float32(graph: Graph) -> set[Value]:
    """The values that depend on no weight or float input, and are computed with as such."""
    independent, nodes = set[Value](), list[Node]()
    for node in graph.all_nodes():
        if _takes_only(node, independent):
            independent.update(node.outputs)
            nodes.append(node)
    kept = set[Value]()
    for node in reversed(nodes):
        if not _may_round_first(node, kept):
            kept.update(filter(_is_computed_float, node.uses))
    return kept


def _is_computed_float(value: Value) -> bool:
    return value.dtype == "float32" and value.constant is None and not is_number(value)


def _takes_only(node: Node, floats: set[Value]) -> bool:
    if node.op.regions or weights_of([node]):
        return False
    return all(value in floats for value in node.uses if _is_computed_float(value))


def _may_round_first(node: Node, kept: set[Value]) -> bool:
    is_move = isinstance(node.op, MOVES) and node.outputs[0].dtype == "float32"
    return is_move and node.outputs[0] not in kept


class HalfEmitter(KerasEmitter):
    @functools.cached_property
    def in_float32(self) -> bool:
        node, kept = self.node, self.plan.in_float32
        return bool(node and _takes_only(node, kept) and not _may_round_first(node, kept))

    @functools.cached_property
    def casts_operands(self) -> bool:
        """A layer with weights does that itself."""
        return bool(self.node and not self.in_float32 and not weights_of([self.node]))

    def emit(self) -> None:
        plan, first = self.plan, len(self.plan.steps)
        changes = LIMITS if self.in_float32 else LIMITS | {Literal("float32"): COMPUTE_DTYPE}
        super().emit()
        for place, step in enumerate(plan.steps[first:], first):
            if step.node is self.node and not changes.keys().isdisjoint(step.value.walk()):
                value = tree.rewritten(step.value, changes.get)
                plan.steps[place] = dataclasses.replace(step, value=value)
        if not self.in_float32 or any(step.role in LAYER_ROLES for step in plan.steps[first:]):
            plan.in_float32.difference_update(self.outputs)
            return
        for output in filter(_is_computed_float, self.outputs):
            if output not in plan.in_float32 and (placement := plan.placements.get(output)):
                plan.place(output, dataclasses.replace(placement, code=self._cast(placement.code)))

    def get(self, value: Value, order: Order | None = None) -> Expression:
        code = super().get(value, order)
        return self._cast(code) if self.casts_operands and value in self.plan.in_float32 else code

    def buffer(self, array: np.ndarray, name: str = "") -> Expression:
        code = super().buffer(array, name)
        return self._cast(code) if self.casts_operands and array.dtype == "float32" else code

    def _cast(self, code: Expression) -> Expression:
        cast, specs = self.step(call("ops.cast", code, COMPUTE_DTYPE)), self.plan.specs
        if isinstance(code, tree.Variable) and code in specs:
            specs[cast] = specs[code]
        return cast


class HalfLayerClass(LayerClass):
    """Keras would round its float32 inputs and buffers to its compute type."""

    def __init__(self, templates: Templates, template: Template, plan: Plan) -> None:
        super().__init__(templates, template)
        placed = plan.in_float32 & plan.placements.keys()
        kept = {plan.placements[value].code for value in placed}
        kept |= {step.target for value in placed for step in plan.moves.get(value, {}).values()}
        self.takes_float32 = any(kept.intersection(each.inputs) for each in template.instances)

    def constructor(self) -> list[tree.Statement]:
        exact = tree.Assign(SELF.attribute("autocast"), Literal(False))
        return [exact, *super().constructor()] if self.takes_float32 else super().constructor()

    def making(self, member: Member, name: str, code: Expression) -> tree.Statement:
        made = super().making(member, name, code)
        if member.kind != BUFFER or member.tensors[""].array.dtype != "float32":
            return made
        assert isinstance(made, tree.Assign) and isinstance(made.value, tree.Call)
        arguments = *made.value.arguments, tree.argument("autocast", False)
        return tree.Assign(made.target, tree.Call(made.value.function, arguments))


def loader(plain: tree.Function, dtype: str | None) -> list[tree.Statement]:
    """`load`, which gets a choice of the dtype policy if the source is in half precision."""
    if dtype is None:
        return [plain]
    policy = tree.Parameter("dtype", Name("str"), Literal("float32"))
    body = tree.Return(call("load_model", HERE / "model.keras", Name(policy.name)))
    about = f'The trained model. `dtype` may also be "{dtype}" or "mixed_{dtype}".'
    return [
        tree.Assign(Name(CHECKPOINT_DTYPE), Literal(dtype)),
        dataclasses.replace(plain, parameters=(policy,), body=(body,), docstring=about),
    ]

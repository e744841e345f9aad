"""Masks: made as booleans in the first place, and named after what they mask."""

import dataclasses

from ports.codegen.names import unnumbered
from ports.graph.core import Graph, ModuleCall, Node, Value
from ports.ops.attention import Attending
from ports.ops.elementwise import Cast, Triangle
from ports.ops.idioms.matching import Rewrite, Rewrites, Surroundings, only_reshapes
from ports.ops.sizes import Create

PLAIN_NAMES = ("", "x", "y", "z", "input", "inputs", "input_layer")  # which say nothing


def boolean_triangle(around: Surroundings) -> Rewrites:
    """`tril(ones(n, n)).bool()` needs no cast."""
    cast = around.node
    triangle = around.maker(cast.inputs[0]) if cast.op == Cast("bool") else None
    if triangle is None or not isinstance(triangle.op, Triangle):
        return
    filled = around.maker(triangle.inputs[0])
    if filled and isinstance(filled.op, Create) and filled.op.fill == 1:
        rewrite = Rewrite(cast.outputs[0], [filled, triangle, cast])
        ones = rewrite.call.add(dataclasses.replace(filled.op, fill=True), *filled.inputs)
        rewrite.call.add(triangle.op, ones)
        yield rewrite


def name_masks(graph: Graph) -> None:
    """Keras passes masks on unseen, so their author gave them no names."""
    consumers = graph.consumers()
    for node in graph.nodes:
        scopes = node.origin.scopes
        call = graph.module_calls.get(scopes[-1], graph.model_call) if scopes else graph.model_call
        for mask in node.outputs:
            users = consumers.get(mask, [])
            if mask.dtype == "bool" and _needs_a_variable(node, users):
                call.local_names.setdefault(mask, _name(mask, users, call))


def _needs_a_variable(node: Node, users: list[Node]) -> bool:
    """A name would keep any other from being written inside the step that uses it."""
    if len(users) != 1:
        return bool(users)
    (user,) = users
    if only_reshapes(node.op):
        return False
    return user.origin.scopes != node.origin.scopes or isinstance(user.op, Attending)


def _name(mask: Value, users: list[Node], call: ModuleCall) -> str:
    names = call.local_names | {value: name for name, value in call.arguments.items()}
    compared = mask.node.inputs[0] if mask.node and mask.node.inputs else mask
    name = names.get(compared, compared.name)
    if compared.dtype != "bool" and unnumbered(name) not in PLAIN_NAMES and "mask" not in name:
        return f"{name}_mask"
    return "attention_mask" if all(isinstance(user.op, Attending) for user in users) else "mask"

"""Which generated layers must spell out their shapes.

Keras builds a layer, and learns the shapes of its results, by calling it on made-up lengths. A
layer that slices by an open size, or changes one, may not take those, and one with a region may
not call all of its layers. It gets `build` and `compute_output_spec`, so that Keras need not try.
"""

from collections.abc import Iterator

from ports.codegen import helpers, tree
from ports.codegen.plan import Plan
from ports.codegen.program import Block, Member, Role, Stack, Step
from ports.graph.core import Node, Value
from ports.ops.elementwise import Elementwise
from ports.ops.shape import Reshape


def state_shapes(plans: list[Plan], models: list[Block]) -> None:
    """Fills `Block.stated`, alike for all blocks of a form."""
    outermost, inner = set[str](), set[str]()
    for plan, model in zip(plans, models, strict=True):
        usual = {lengths for value in plan.graph.inputs for lengths in _open_lengths(value)}
        is_open = plan.graph.has_open_axes or plan.graph.has_sizes_that_follow_values
        for layer in _layers(model):
            blocks = [member for member in layer.walk() if isinstance(member, Block)]
            steps = [step for block in blocks for step in block.steps]
            has_region = any(tree.has_suite(step.value) for step in steps)
            has_lengths = is_open and any(_needs_real_lengths(step, usual) for step in steps)
            has_lengths |= not plan.graph.signature.is_one_batch  # Keras would make all one length
            if has_region or has_lengths or any(map(_gives_a_helper_open_lengths, steps)):
                outermost.add(layer.form)
                inner.update(block.form for block in blocks)
    for block in (member for model in models for member in model.walk()):
        if isinstance(block, Block) and block.form in inner:
            stated = [variable for step in block.steps for variable in built_from(step)]
            block.stated = [
                *dict.fromkeys(stated + block.outputs if block.form in outermost else stated)
            ]


def built_from(step: Step) -> list[tree.Variable]:
    """The variables whose shapes the `build` of a step's layer takes, if it needs to be built."""
    code = step.region_call or step.value
    if not (step.member and isinstance(code, tree.Call) and _has_layers_to_build(step.member)):
        return []
    given = (item.value for item in code.arguments if item.positional or item.name == "key")
    return [value for value in given if isinstance(value, tree.Variable)]


def needs_no_building(member: Member) -> bool:
    """Whether it is a layer of the port's own that has nothing to build. Keras cannot tell."""
    helper = helpers.compat("keras_ref").get(member.kind)
    is_own = isinstance(member, Block | Stack) or bool(helper and helper.is_class)
    return is_own and not _has_layers_to_build(member)


def _has_layers_to_build(member: Member) -> bool:
    return any(part.tensors and not part.is_bare for part in member.walk())


def _layers(member: Member) -> Iterator[Block]:
    """The instances of generated classes that the Functional model itself calls."""
    if isinstance(member, Block) and member.is_class:
        yield member
    elif isinstance(member, Block | Stack):
        for child in member.members if isinstance(member, Block) else member.items:
            yield from _layers(child)


def _open_lengths(value: Value) -> set[tuple[int, ...]]:
    """For each open axis, its length in each trace."""
    axes = zip(value.shape, zip(*value.examples, strict=True), strict=False)
    return {lengths for size, lengths in axes if size is None}


def _gives_a_helper_open_lengths(step: Step) -> bool:
    """Even a model of fixed size has those, where it moves its batch into another axis."""
    given = step.node.inputs if step.node and step.role is Role.HELPER else ()
    return any(None in value.shape[1:] for value in given)


def _needs_real_lengths(step: Step, usual: set[tuple[int, ...]]) -> bool:
    slices = (node for node in step.value.walk() if isinstance(node, tree.Slice))
    if step.role is Role.HELPER or any(map(tree.variables_in, slices)):
        return True
    results = step.node.outputs if step.node and step.role is not Role.BLOCK else ()
    is_reshape = step.node and isinstance(step.node.op, Reshape) and -1 not in step.node.op.shape
    if is_reshape and any(None in result.shape[1:] and not result.examples for result in results):
        return True  # a reader's own step, whose lengths no trace shows
    if results and step.node and _broadcasts_to_a_fixed_length(step.node):
        return True
    given = step.node.inputs if is_reshape and step.node else ()
    return any(not _open_lengths(value) <= usual for value in (*given, *results))


def _broadcasts_to_a_fixed_length(node: Node) -> bool:
    """As `x[:, :3] * weight` does, where a made-up length of the slice would not fit."""
    shapes = (x.shape for x in node.inputs if isinstance(node.op, Elementwise))
    result = node.outputs[0].shape[::-1]
    axes = (pair for shape in shapes for pair in zip(shape[::-1], result, strict=False))
    return any(length is None and wanted for length, wanted in axes)

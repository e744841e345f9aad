"""`attention(x, x, x)` and `attention(x, y, y)` are calls of one class.

A trace cannot tell apart arguments that are one tensor. Where another call of the same module has
them apart, that call shows which is which.
"""

import dataclasses

from ports.codegen import tree
from ports.codegen.cuts import Cut
from ports.codegen.program import Block
from ports.codegen.tree import Variable


def unaliased(cuts: list[Cut]) -> list[Cut]:
    by_outline: dict[str, list[Cut]] = {}
    for cut in cuts:
        one = Variable()  # for all its inputs
        outline = _with_inputs(cut.block, [one], [one] * len(_uses(cut.block))).form
        by_outline.setdefault(outline, []).append(cut)
    found: list[Cut] = []
    for alike in by_outline.values():
        model = max((cut.block for cut in alike), key=lambda block: len(block.inputs))
        found += (_like(cut, model) for cut in alike)
    return found


def _uses(block: Block) -> list[Variable]:
    """Each mention of an input, in order."""
    return [
        variable for step in block.steps for variable in step.inputs if variable in block.inputs
    ]


def _like(cut: Cut, model: Block) -> Cut:
    """The cut with an input for each of the model's, if its own stand for those."""
    block, pairs = cut.block, set(zip(_uses(model), _uses(cut.block), strict=True))
    if len(block.inputs) == len(model.inputs) or len(pairs) > len(model.inputs):
        return cut
    passed, fresh = dict(pairs), {variable: Variable() for variable in model.inputs}
    changed = _with_inputs(block, [*fresh.values()], [fresh[use] for use in _uses(model)])
    changed.names = {v: name for v, name in block.names.items() if v not in block.inputs}
    for theirs, ours in fresh.items():
        if passed[theirs] in block.specs:
            block.specs[ours] = block.specs[passed[theirs]]
        if theirs in model.names:
            changed.names[ours] = model.names[theirs]
    return Cut(cut.span, changed, [passed[variable] for variable in model.inputs])


def _with_inputs(block: Block, inputs: list[Variable], uses: list[Variable]) -> Block:
    """A copy that has these in place of each mention of an input."""
    remaining = iter(uses)

    def replaced(node: tree.Code) -> Variable | None:
        return next(remaining) if isinstance(node, Variable) and node in block.inputs else None

    steps = [dataclasses.replace(s, value=tree.rewritten(s.value, replaced)) for s in block.steps]
    return dataclasses.replace(block, steps=steps, inputs=inputs)

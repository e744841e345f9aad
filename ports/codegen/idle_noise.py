"""A block whose dropout has a rate of zero is of the same class as its siblings.

A trace does not show noise that does nothing, as in the first block under stochastic depth.
"""

import dataclasses

from ports.codegen import tree
from ports.codegen.cuts import Cut
from ports.codegen.program import Block, Member, Role, Step
from ports.codegen.tree import Literal, Variable, substituted


def with_idle_noise(cuts: list[Cut]) -> list[Cut]:
    noisy = {
        _without_noise(cut.block).form: cut.block
        for cut in cuts
        if cut.block.is_module and any(_is_noise(step, cut.block) for step in cut.block.steps)
    }
    return [
        dataclasses.replace(cut, block=_like(cut.block, noisy[cut.block.form]))
        if cut.block.form in noisy
        else cut
        for cut in cuts
    ]


def _is_noise(step: Step, block: Block) -> bool:
    """Whether it has a rate, and its result stays inside the block."""
    arguments = step.member.arguments if step.member and step.role is Role.NOISE else []
    has_rate = bool(arguments) and arguments[0].name == "rate"
    return has_rate and step.outputs[0] not in block.outputs


def _without_noise(block: Block) -> Block:
    steps, passed = [], dict[Variable, Variable]()
    for step in block.steps:
        changed = dataclasses.replace(step, value=substituted(step.value, passed))
        if _is_noise(step, block):
            passed[step.outputs[0]] = changed.inputs[0]
        else:
            steps.append(changed)
    return dataclasses.replace(block, steps=steps)


def _like(block: Block, model: Block) -> Block:
    """The block with each noise step of the model, at a rate of zero."""
    ours, steps = dict(zip(model.inputs, block.inputs, strict=True)), list[Step]()
    own_steps, idle = iter(block.steps), dict[Member, Member]()
    for theirs in model.steps:
        if _is_noise(theirs, model):
            assert theirs.member
            member, target = idle.setdefault(theirs.member, _idle(theirs.member)), Variable()
            block.specs[target] = block.specs[ours[theirs.inputs[0]]]
            step = Step(target, theirs.value, block.steps[0].origin, member, Role.NOISE)
        else:
            step = next(own_steps)
        value = tree.with_variables(step.value, map(ours.get, theirs.variables, step.variables))
        ours.update(zip(theirs.outputs, step.outputs, strict=True))
        steps.append(dataclasses.replace(step, value=value))
    names = {ours[variable]: name for variable, name in model.names.items() if variable in ours}
    return dataclasses.replace(block, steps=steps, names=names)


def _idle(noise: Member) -> Member:
    rate, *others = noise.arguments
    zero = dataclasses.replace(rate, value=Literal(0.0))
    return dataclasses.replace(noise, arguments=[zero, *others])

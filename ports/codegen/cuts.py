"""Cutting a span out of a list of steps, and putting the call of a block in its place."""

import functools
from collections import Counter
from dataclasses import dataclass

from ports.codegen.plan import Plan
from ports.codegen.program import MEMBER, Block, Member, Role, Step
from ports.codegen.spans import CONTAINERS, Span
from ports.codegen.tree import Literal, Variable, call, one_or_tuple
from ports.graph.core import ModuleCall, Origin


@dataclass
class Cut:
    span: Span
    block: Block
    arguments: list[Variable] | None = None  # where they are not the block's inputs themselves

    @functools.cached_property
    def numbers(self) -> tuple[Literal, ...]:
        """Those in its steps, which its form leaves open."""
        nodes = (node for step in self.block.steps for node in step.value.walk())
        return tuple(node for node in nodes if isinstance(node, Literal) and node.is_number)

    def call(self, block: Member | None = None) -> Step:
        """The step that stands for it. It calls another `block` where that is the same module."""
        span, scopes = self.span, self.block.steps[0].origin.scopes
        origin = Origin(span.name, "", -1, scopes[:-1] if span.scope else scopes, span.named)
        value = call(MEMBER, *(self.arguments or self.block.inputs))
        return Step(
            one_or_tuple(self.block.outputs), value, origin, block or self.block, Role.BLOCK
        )


@dataclass
class Cutter:
    plan: Plan
    steps: list[Step]

    @functools.cached_property
    def last_use(self) -> dict[Variable, int]:
        found = {v: index for index, step in enumerate(self.steps) for v in step.inputs}
        for output in self.plan.outputs:
            assert isinstance(output.code, Variable)
            found[output.code] = len(self.steps)
        return found

    @functools.cached_property
    def calls(self) -> Counter[Member | None]:
        return Counter(step.member for step in self.steps)

    def cut(self, span: Span) -> Cut:
        inside = self.steps[span.start : span.stop]
        made = dict.fromkeys(variable for step in inside for variable in step.outputs)
        used = dict.fromkeys(variable for step in inside for variable in step.inputs)
        inputs = [variable for variable in used if variable not in made]
        is_module = span.scope is not None and span.scope.kind not in CONTAINERS
        module = ModuleCall()
        if span.scope and is_module:
            module = self.plan.graph.module_calls.get(span.scope, module)
        names = self.plan.names_in(module)
        places = {variable: place for place, variable in enumerate(names)}
        inputs.sort(key=lambda variable: places.get(variable, len(places)))  # as the author's
        block = Block(
            span.title,
            name=span.name,
            named=span.named,
            source=span.prefix,
            steps=inside,
            inputs=inputs,
            outputs=[variable for variable in made if self.last_use.get(variable, 0) >= span.stop],
            is_module=is_module,
            is_class=self.plan.uses_classes and self._is_class(inside[0]),
            prefix=span.prefix,
            names=names,
            settings=module.settings,
            specs=self.plan.specs,
        )
        if span.scope and len(span.scope.scopes) == 0 and len(block.outputs) == 1:
            block.head = self.plan.heads.get(block.outputs[0])
        return Cut(span, block)

    def _is_class(self, first: Step) -> bool:
        """In Keras, a block that we found in the Functional model's own code is a function."""
        return bool(first.origin.scopes) or not self.plan.is_functional

    def shared_members(self, cuts: list[Cut]) -> set[Member]:
        """Their members with weights that are also used outside them.

        Calls of one module have the same members, and a class can serve them with one instance.
        """
        inside: Counter[tuple[object, Member | None]] = Counter()
        for cut in cuts:
            inside.update((identity(cut), step.member) for step in cut.block.steps)
        return {
            member
            for cut in cuts
            for member in cut.block.members
            if inside[identity(cut), member] < self.calls[member] and _learns(member)
        }

    def replaced(self, calls: dict[Span, list[Step]]) -> list[Step]:
        """The steps, with others in place of these spans."""
        result, position = list[Step](), 0
        for span in sorted(calls, key=lambda span: span.start):
            result += [*self.steps[position : span.start], *calls[span]]
            position = span.stop
        return result + self.steps[position:]


def identity(cut: Cut) -> object:
    """Equal for cuts that one instance can serve: its code has the numbers of only one call."""
    block = cut.block
    if not block.is_class:
        return cut.span
    if not block.members:  # so only the source tells whether two calls are of one module
        scope = cut.span.scope
        return (block.form, cut.numbers, scope.layer) if scope and scope.layer else cut.span
    return block.form, cut.numbers, *block.members


def _learns(member: Member) -> bool:
    """Any other member can be made twice."""
    return any(tensor.sources for part in member.walk() for tensor in part.tensors.values())

"""A Functional model's own code runs once, on tensors of unknown open sizes, and holds no weights.

Its steps that need an open size or a bare tensor, or that have a region, are therefore
wrapped in small layers.
"""

import dataclasses
from collections.abc import Iterator

from ports.codegen.cuts import Cutter
from ports.codegen.loops import stacked
from ports.codegen.names import class_name
from ports.codegen.plan import Plan
from ports.codegen.program import Member, Role, Step, members_of
from ports.codegen.spans import Span
from ports.codegen.tree import SELF, Length, Variable, has_suite, reads_values
from ports.graph.core import SIZE, Node

MIN_TELLING_NAME = 4  # characters; `x` and `out` say nothing


def wrapped(plan: Plan, steps: list[Step]) -> list[Step]:
    dataless = _dataless(steps)
    cutter = Cutter(plan, _just_in_time(steps, dataless))
    names = plan.names_in(plan.graph.model_call)
    calls = {}
    for start, stop in _merged(cutter.steps, _ranges(cutter.steps, dataless)):
        name = _name(cutter.steps[start:stop], names)
        if any(name == value.name for value in plan.graph.inputs):
            name += "_step"  # the input keeps its name, by which exports know it
        cut = cutter.cut(Span(start, stop, name, class_name(name, "Step")))
        first_input = plan.inputs[0].code
        assert isinstance(first_input, Variable)
        # A layer needs an input, to give it a place in the model.
        inputs = cut.block.inputs or [first_input]
        block = dataclasses.replace(cut.block, inputs=inputs, is_class=True, names=names)
        block.settings = plan.graph.model_call.settings
        cut.block = stacked(plan, block)
        calls[cut.span] = [cut.call()]
    return cutter.replaced(calls)


def _calls_a_layer(step: Step) -> bool:
    return step.member is not None and step.role is not Role.BARE and not step.member.is_bare


def _dataless(steps: list[Step]) -> set[Variable]:
    """The variables that are made from bare tensors and sizes alone."""
    found: set[Variable] = set()
    for step in steps:
        if not _calls_a_layer(step) and found.issuperset(reads_values(step.value)):
            found.update(step.outputs)
    return found


def _just_in_time(steps: list[Step], dataless: set[Variable]) -> list[Step]:
    """The steps, with each dataless one just before the first that needs it."""
    waiting = {v: step for step in steps for v in step.outputs if v in dataless}
    ordered: dict[Step, None] = {}

    def add(step: Step) -> None:
        for variable in step.inputs:
            if variable in waiting and waiting[variable] not in ordered:
                add(waiting[variable])
        ordered[step] = None

    for step in sorted(steps, key=lambda step: dataless.issuperset(step.outputs)):
        add(step)
    return list(ordered)


def _ranges(steps: list[Step], dataless: set[Variable]) -> Iterator[tuple[int, int]]:
    """Each run of dataless steps, with the step that joins them to the data."""
    start = None
    for index, step in enumerate(steps):
        if dataless.issuperset(step.outputs):
            start = index if start is None else start
            continue
        has_sizes = any(isinstance(node, Length) for node in step.value.walk())
        has_sizes |= _takes_size_from_values(step.node)
        joins = start is not None and not _calls_a_layer(step)
        needs_a_layer = step.role is Role.HELPER or SELF in step.value.walk()
        if joins or has_sizes or needs_a_layer or has_suite(step.value):
            yield index if start is None else start, index + 1
        elif start is not None:
            yield start, index
        start = None
    if start is not None:
        yield start, len(steps)


def _takes_size_from_values(node: Node | None) -> bool:
    """As `x[: lengths.max()]` does."""
    makers = [size.node for size in (node.uses if node else ()) if size.dtype == SIZE and size.node]
    return any(each.op.sizes_follow_values or _takes_size_from_values(each) for each in makers)


def _merged(steps: list[Step], ranges: Iterator[tuple[int, int]]) -> list[tuple[int, int]]:
    """Ranges that share a weight are one layer, and so are neighbours that have none."""
    uses: dict[Member, list[int]] = {}
    for index, step in enumerate(steps):
        if step.member:
            uses.setdefault(step.member, []).append(index)
    merged: list[tuple[int, int]] = []
    for start, stop in ranges:
        if merged and merged[-1][1] == start and not members_of(steps[merged[-1][0] : stop]):
            start = merged.pop()[0]
        before = None
        while (start, stop) != before:  # it grows until it has every use of its members
            before = start, stop
            places = [place for member in members_of(steps[start:stop]) for place in uses[member]]
            start, stop = min([start, *places]), max([stop - 1, *places]) + 1
            while merged and merged[-1][1] > start:
                first, last = merged.pop()
                start, stop = min(first, start), max(last, stop)
        merged.append((start, stop))
    return merged


def _name(steps: list[Step], names: dict[Variable, str]) -> str:
    """After its tensor, else after its result, else after what it does."""
    if any(step.role is Role.STORE for step in steps):
        return "stateful_step"
    if steps[-1].node and has_suite(steps[-1].value):
        return steps[-1].node.op.title
    tensors = [member for member in members_of(steps) if member.is_bare]
    wanted = [member.name for member in tensors if member.part != "constant"]
    wanted += (names.get(variable, "") for variable in steps[-1].outputs)
    telling = (name for name in wanted if len(name) >= MIN_TELLING_NAME)
    return next(telling, steps[-1].node.op.title if steps[-1].node else "step")

"""Alike calls that follow one another become a loop over a stack of members."""

import dataclasses
import itertools
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

from ports.codegen.names import counts_up, list_item
from ports.codegen.plan import Plan
from ports.codegen.program import (
    Block,
    Member,
    Role,
    Stack,
    Step,
    form_of,
)
from ports.codegen.progressions import has_formula
from ports.codegen.skips import with_skip_loops
from ports.codegen.tree import Code, Literal, Variable


def stacked(plan: Plan, block: Block) -> Block:
    """The block, with a loop in place of each row of alike calls."""
    calls = Counter(step.member for step in block.steps)

    def is_row(row: list[Step]) -> bool:
        are_alike = all(_are_alike(plan, *pair) for pair in itertools.pairwise(row))
        return all(_is_own_call(step, calls) for step in row) and are_alike and _has_formulas(row)

    if plan.depth_varies:
        block = with_skip_loops(block, is_row)
    uses = Counter(variable for step in block.steps for variable in step.inputs)
    uses.update(block.outputs)
    steps: list[Step] = []
    for chain in _chains(plan, block.steps, calls, uses):
        if not _can_loop(chain[0], calls):
            steps += chain
            continue
        for row in [chain] if plan.depth_varies and is_row(chain) else _even_rows(chain):
            steps += [_loop(row)] if _is_worth_a_loop(row) else row
    return dataclasses.replace(block, steps=steps)


def _chains(
    plan: Plan, steps: list[Step], calls: Counter[Member | None], uses: Counter[Variable]
) -> Iterator[list[Step]]:
    """The steps in runs of alike calls, each on the results of the one before."""
    waiting = deque(steps)
    while waiting:
        chain = [waiting.popleft()]
        while waiting and _can_loop(chain[-1], calls) and _can_loop(waiting[0], calls):
            if not (
                _are_alike(plan, chain[-1], waiting[0]) and _continues(chain, waiting[0], uses)
            ):
                break
            chain.append(waiting.popleft())
        yield chain


def _even_rows(chain: list[Step]) -> Iterator[list[Step]]:
    """Its parts in which each number stays, or grows by the same from one item to the next."""
    strides = [*itertools.starmap(_strides, itertools.pairwise(_members(chain))), None]
    start = 0
    while start < len(chain):
        stop = start + 1
        while strides[start] is not None and strides[stop - 1] == strides[start]:
            stop += 1
        if stop - start == 2 and any(strides[start] or ()):  # two make no progression
            stop -= 1
        yield chain[start:stop]
        start = stop


def _is_own_call(step: Step, calls: Counter[Member | None]) -> bool:
    return (
        step.role is Role.BLOCK and calls[step.member] == 1 and not isinstance(step.member, Stack)
    )


def _can_loop(step: Step, calls: Counter[Member | None]) -> bool:
    return _is_own_call(step, calls) and len(step.outputs) <= len(step.inputs)


def _members(row: list[Step]) -> list[Member]:
    return [step.member for step in row if step.member]


def _carried(first: Step, second: Step) -> tuple[int, ...] | None:
    """Where the second takes each result of the first, if its other inputs are the first's."""
    if not set(first.outputs) <= set(second.inputs):
        return None
    places = tuple(map(second.inputs.index, first.outputs))
    pairs = enumerate(zip(first.inputs, second.inputs, strict=True))
    return places if all(a is b for place, (a, b) in pairs if place not in places) else None


def _continues(chain: list[Step], step: Step, uses: Counter[Variable]) -> bool:
    carried = _carried(chain[-1], step)
    if carried is None or any(uses[result] > 1 for result in chain[-1].outputs):
        return False
    return len(chain) == 1 or carried == _carried(*chain[:2])


def _are_alike(plan: Plan, last: Step, step: Step) -> bool:
    if not (last.member and step.member and last.member.form == step.member.form):
        return False
    names = last.member.name, step.member.name
    if any(map(list_item, names)) and not counts_up(*names):
        return False
    # A layer's `build` gives all items of a stack the same shapes.
    states_shapes = plan.is_functional and plan.uses_classes and plan.graph.has_open_axes
    shapes = [[*map(plan.specs.get, each.inputs)] for each in (last, step)]
    return not states_shapes or shapes[0] == shapes[1]


def data_of(member: Member) -> list[Code]:
    """Everything in it that its form leaves open."""
    found: list[Code] = []
    for part in member.walk():
        found += [part.construction, *part.epilogue] if type(part) is Member else []
        if isinstance(part, Stack):
            found.append(Literal(len(part.items)))
        if isinstance(part, Block):
            found += map(Literal, part.settings.values())
            nodes = (node for step in part.steps for node in step.value.walk())
            found += (node for node in nodes if isinstance(node, Literal))
    return found


def _columns(members: list[Member]) -> list[list[Any]] | None:
    """Each number, as it is in each of them. None where more than their numbers differs."""
    data = [*map(data_of, members)]
    if len({tuple(map(form_of, codes)) for codes in data}) > 1:
        return None
    nodes = ([node for code in codes for node in code.walk()] for codes in data)
    numbers = ([n.value for n in row if isinstance(n, Literal) and n.is_number] for row in nodes)
    return [*map(list, zip(*numbers, strict=True))]


def _has_formulas(row: list[Step]) -> bool:
    columns = _columns(_members(row))
    return columns is not None and all(has_formula(c) for c in columns if len({*c}) > 1)


def _strides(a: Member, b: Member) -> list[int] | None:
    """How much each number grows from one to the next. None unless only integers differ."""
    columns = _columns([a, b])
    if columns is None or any(x != y and isinstance(y - x, float) for x, y in columns):
        return None
    return [after - before for before, after in columns]


def _is_worth_a_loop(row: list[Step]) -> bool:
    """One item of a list is a loop too, since there may be more at another depth."""
    first = _members(row)[0]
    return len(row) > 1 or first.turn is not None or list_item(first.name) is not None


def _loop(row: list[Step]) -> Step:
    carried = _carried(*row[:2]) if row[1:] else None
    stack = Stack.of(_members(row), carried or tuple(range(len(row[0].outputs))))
    return dataclasses.replace(row[0], target=row[-1].target, member=stack)

"""Steps that repeat one after another become a loop over a stack of members."""

import dataclasses
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterator

from ports.codegen import spans
from ports.codegen.cuts import Cut, Cutter
from ports.codegen.names import list_item
from ports.codegen.plan import Plan
from ports.codegen.program import (
    MEMBER,
    Block,
    Member,
    Role,
    Stack,
    Step,
    Turn,
    form_of,
    members_of,
)
from ports.codegen.spans import Span
from ports.codegen.tree import Code, Literal, Variable, call, one_or_tuple

MAX_PERIOD = 64  # steps
MIN_REPEATED_STEPS = 12  # that an unasked loop must save

# The turns that become a loop even where that saves nothing. With None, all that repeat do.
Looped = frozenset[Turn] | None


def fold_periods(plan: Plan, steps: list[Step], depth: int, looped: Looped) -> list[Step]:
    """Make a block of each turn of a loop that the source had, so that `stacked` finds it."""
    cutter, calls = Cutter(plan, steps), dict[Span, list[Step]]()
    for cut in itertools.chain.from_iterable(_runs(cutter, depth, looped)):
        step, *others = cut.block.steps
        if others or not _is_plain_call(step):
            step = cut.call()
        assert step.member
        step.member.turn = _turn(cut)
        calls[cut.span] = [dataclasses.replace(step, role=Role.BLOCK)]
    return cutter.replaced(calls)


def _turn(cut: Cut) -> Turn:
    return Turn(cut.block.form, len(cut.block.steps))


def _runs(cutter: Cutter, depth: int, looped: Looped) -> Iterator[list[Cut]]:
    steps, start = cutter.steps, 0
    while start < len(steps):
        found: list[Cut] = []
        if _can_begin_a_turn(steps[start], depth):
            runs = (_turns(cutter, start, period) for period in _periods(steps, start, looped))
            found = next((turns for turns in runs if _is_wanted(turns, looped)), [])
        if found:
            yield found
        start = found[-1].span.stop if found else start + 1


def _can_begin_a_turn(step: Step, depth: int) -> bool:
    return len(step.origin.scopes) == depth and bool(step.member and step.member.has_weights)


def _periods(steps: list[Step], start: int, looped: Looped) -> Iterator[int]:
    """Lengths after which the steps begin again, or of a loop that may have just one turn."""
    asked = {turn.length for turn in looped or ()}
    for period in range(1, min(MAX_PERIOD, len(steps) - start) + 1):
        pairs = ((steps[i], steps[i + period]) for i in range(start, start + period))
        fits = start + 2 * period <= len(steps)
        if period in asked or (fits and all(itertools.starmap(_is_alike, pairs))):
            yield period


def _is_alike(a: Step, b: Step) -> bool:
    return a.form == b.form and (a.member and a.member.form) == (b.member and b.member.form)


def _turns(cutter: Cutter, start: int, period: int) -> list[Cut]:
    steps, turns = cutter.steps, list[Cut]()
    for first in range(start, len(steps) - period + 1, period):
        inside = steps[first : first + period]
        if any(step.origin.scopes != steps[start].origin.scopes for step in inside):
            break
        prefix = _name_of_turn(inside)
        cut = cutter.cut(
            Span(first, first + period, prefix or "block", "Block", prefix, bool(prefix))
        )
        block = cut.block
        if len(block.outputs) != 1 or not block.inputs or cutter.shared_members([cut]):
            break
        if turns:
            before = turns[-1].block
            (result,) = before.outputs
            is_chained = result in block.inputs and cutter.last_use[result] < cut.span.stop
            if block.form != before.form or not is_chained:
                break
        turns.append(cut)
    return turns


def _name_of_turn(steps: list[Step]) -> str:
    weighted = [step for step in steps if step.member and step.member.has_weights]
    (first, *_) = members_of(weighted) or [Member("")]
    return spans.common_prefix(weighted) or (first.name if first.named else "")


def _is_wanted(turns: list[Cut], looped: Looped) -> bool:
    if not turns or looped is None:
        return len(turns) > 1
    if _turn(turns[0]) in looped:
        return True
    block = turns[0].block
    has_branches = len(block.steps) > 1 and any(len({*step.inputs}) > 1 for step in block.steps)
    are_equal = all(_data(cut.block) == _data(block) for cut in turns)
    is_long = (len(turns) - 1) * len(block.steps) >= MIN_REPEATED_STEPS
    is_list = len(turns) > 1 and list_item(block.prefix) is not None
    return has_branches and are_equal and (is_long or is_list)


def stacked(plan: Plan, block: Block) -> Block:
    """The block, with a loop in place of each row of alike calls."""
    uses = Counter(variable for step in block.steps for variable in step.inputs)
    uses.update(block.outputs)
    calls = Counter(step.member for step in block.steps)
    steps: list[Step] = []
    for can_loop, group in itertools.groupby(block.steps, lambda step: _can_loop(step, calls)):
        waiting = deque(group)
        while waiting:
            row = [waiting.popleft()]
            while can_loop and waiting and _continues(plan, row, waiting[0], uses):
                row.append(waiting.popleft())
            if len(row) == 2 and any(_strides(*_members(row)) or ()):  # two make no progression
                waiting.appendleft(row.pop())
            steps += [_loop(row)] if can_loop and _is_worth_a_loop(row) else row
    return dataclasses.replace(block, steps=steps)


def _is_plain_call(step: Step) -> bool:
    variables = [*dict.fromkeys(step.inputs)]
    return step.value == call(MEMBER, *variables) and step.target == one_or_tuple(step.outputs)


def _can_loop(step: Step, calls: Counter[Member | None]) -> bool:
    is_own = step.role is Role.BLOCK and calls[step.member] == 1
    return is_own and not isinstance(step.member, Stack) and len(step.outputs) <= len(step.inputs)


def _members(row: list[Step]) -> list[Member]:
    return [step.member for step in row if step.member]


def _carried(first: Step, second: Step) -> tuple[int, ...] | None:
    """Where the second takes each result of the first, if its other inputs are the first's."""
    if not set(first.outputs) <= set(second.inputs):
        return None
    places = tuple(map(second.inputs.index, first.outputs))
    pairs = enumerate(zip(first.inputs, second.inputs, strict=True))
    return places if all(a is b for place, (a, b) in pairs if place not in places) else None


def _continues(plan: Plan, row: list[Step], step: Step, uses: Counter[Variable]) -> bool:
    last, members = row[-1], _members([*row[:2], *row[2:][-1:], step])
    if members[0].form != members[-1].form or any(uses[result] > 1 for result in last.outputs):
        return False
    carried = _carried(last, step)
    if carried is None or (row[1:] and carried != _carried(*row[:2])):
        return False
    is_list = any(list_item(member.name) for member in members)
    if is_list and not _counts_up(members[-2], members[-1]):
        return False
    strides = _strides(members[-2], members[-1])
    if strides is None or strides != _strides(*members[:2]):
        return False
    # A layer's `build` gives all items of a stack the same shapes.
    states_shapes = plan.is_functional and plan.uses_classes and plan.graph.has_open_axes
    return not states_shapes or [*map(plan.specs.get, last.inputs)] == [
        *map(plan.specs.get, step.inputs)
    ]


def _numbered(name: str) -> tuple[str, int] | None:
    match = re.fullmatch(r"(.*?)(\d{1,9})", name)
    return (match[1], int(match[2])) if match else None


def _counts_up(a: Member, b: Member) -> bool:
    first = _numbered(a.name)
    return first is not None and _numbered(b.name) == (first[0], first[1] + 1)


def _data(member: Member) -> list[Code]:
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


def _strides(a: Member, b: Member) -> list[int] | None:
    """How much each number grows from one to the next. None unless only integers differ."""
    ours, theirs = _data(a), _data(b)
    if [*map(form_of, ours)] != [*map(form_of, theirs)]:
        return None
    strides = []
    nodes = (itertools.chain.from_iterable(code.walk() for code in side) for side in (ours, theirs))
    for x, y in zip(*nodes, strict=True):
        match x, y:
            case Literal(int(before)), Literal(int(after)):
                strides.append(after - before)
            case Literal(), Literal() if x != y:
                return None
    return strides


def _is_worth_a_loop(row: list[Step]) -> bool:
    """One item of a list is a loop too, since there may be more at another depth."""
    first = _members(row)[0]
    return len(row) > 1 or first.turn is not None or list_item(first.name) is not None


def _loop(row: list[Step]) -> Step:
    members, first = _members(row), row[0]
    carried = _carried(*row[:2]) if row[1:] else None
    stack = Stack("", items=members, carried=carried or tuple(range(len(first.outputs))))
    numbered = _numbered(members[0].name)
    if numbered and all(itertools.starmap(_counts_up, itertools.pairwise(members))):
        stack.first_index = numbered[1]
    stack.name, stack.named = members[0].name, members[0].named
    return dataclasses.replace(first, target=row[-1].target, member=stack)

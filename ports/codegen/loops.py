"""Steps that repeat one after another become a loop over a stack of members."""

import dataclasses
import itertools
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

from ports.codegen import spans
from ports.codegen.cuts import Cut, Cutter
from ports.codegen.names import counts_up, list_item
from ports.codegen.plan import Plan
from ports.codegen.program import (
    MEMBER,
    Block,
    Member,
    Role,
    Stack,
    Step,
    Turn,
    digest,
    form_of,
    members_of,
)
from ports.codegen.progressions import has_formula
from ports.codegen.skips import with_skip_loops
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
    """It is the same however the modules that it calls were folded."""
    steps = cut.block.steps
    outline = digest([(step.form, step.member and step.member.kind) for step in steps])
    scopes = steps[0].origin.scopes
    return Turn(outline, len(steps), scopes[-1].kind if scopes else "")


def turns_that_vary(models: list[Block]) -> frozenset[Turn]:
    """Those that some module repeats more often in one of the models than in another."""
    first, *others = map(_repeats, models)
    return frozenset(turn for other in others for turn, _ in first ^ other)


def _repeats(model: Block) -> set[tuple[Turn, int]]:
    found: set[tuple[Turn, int]] = set()
    for block in model.walk():
        if isinstance(block, Block):
            rows = (each.items if isinstance(each, Stack) else [each] for each in block.members)
            found.update(Counter(item.turn for row in rows for item in row if item.turn).items())
    return found


def _runs(cutter: Cutter, depth: int, looped: Looped) -> Iterator[list[Cut]]:
    steps, start = cutter.steps, 0
    while start < len(steps):
        found: list[Cut] = []
        if _can_begin_a_turn(steps[start], depth):
            runs = (_turns(cutter, start, period) for period in _periods(steps, start, looped))
            if cutter.plan.depth_varies:  # the source's loop is the outer one
                runs = (_from_the_merge(cutter, turns) for turns in runs)
                wanted = (turns for turns in runs if _is_wanted(turns, looped))
                found = max(wanted, key=lambda turns: turns[-1].span.stop, default=[])
            else:
                found = next((turns for turns in runs if _is_wanted(turns, looped)), [])
        if found:
            yield found
        start = found[-1].span.stop if found else start + 1


def _from_the_merge(cutter: Cutter, turns: list[Cut]) -> list[Cut]:
    """A decoder's turn begins with the layer before its skip, though a bottleneck looks alike."""
    steps = turns[0].block.steps if turns[1:] else []
    skips = {
        v for cut in turns[:1] for v in cut.block.inputs[1:] if v not in turns[-1].block.inputs
    }
    merge = next((place for place, step in enumerate(steps) if skips & {*step.inputs}), 0)
    layers = [s.origin for s in steps[:merge] if s.role not in (Role.NORM, Role.ACTIVATION)]
    if not layers:
        return turns
    shift = [step.origin for step in steps].index(layers[-1])
    shifted = _turns(cutter, turns[0].span.start + shift, len(steps))
    return shifted if len(shifted) == len(turns) else turns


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
    may_skip = cutter.plan.depth_varies  # and so to keep a tensor for a later loop
    results = 2 if may_skip else 1
    for first in range(start, len(steps) - period + 1, period):
        inside = steps[first : first + period]
        if any(step.origin.scopes != steps[start].origin.scopes for step in inside):
            break
        prefix = _name_of_turn(inside)
        cut = cutter.cut(
            Span(first, first + period, prefix or "block", "Block", prefix, bool(prefix))
        )
        block = cut.block
        if (
            not 0 < len(block.outputs) <= results
            or not block.inputs
            or cutter.shared_members([cut])
        ):
            break
        if turns:
            before = turns[-1].block
            taken = [result for result in before.outputs if result in block.inputs]
            is_kept = any(cutter.last_use[result] >= cut.span.stop for result in taken)
            if block.form != before.form or not taken or (is_kept and not may_skip):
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


def _is_plain_call(step: Step) -> bool:
    variables = [*dict.fromkeys(step.inputs)]
    return step.value == call(MEMBER, *variables) and step.target == one_or_tuple(step.outputs)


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


def _columns(members: list[Member]) -> list[list[Any]] | None:
    """Each number, as it is in each of them. None where more than their numbers differs."""
    data = [*map(_data, members)]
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

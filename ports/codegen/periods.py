"""Finding the turns of a loop that the source had, where its steps repeat one after another."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator

from ports.codegen import spans
from ports.codegen.cuts import Cut, Cutter
from ports.codegen.loops import data_of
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
    digest,
    members_of,
)
from ports.codegen.spans import Span
from ports.codegen.tree import call, one_or_tuple

MAX_PERIOD = 64  # steps
MIN_REPEATED_STEPS = 12  # that an unasked loop must save

# The turns that become a loop even where that saves nothing. With None, all that repeat do.
Looped = frozenset[Turn] | None


def fold_periods(plan: Plan, steps: list[Step], depth: int, looped: Looped) -> list[Step]:
    """Make a block of each turn of a loop that the source had, so that `loops.stacked` finds it."""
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
    if len(turns) < 2:
        return turns
    first, steps = turns[0], turns[0].block.steps
    skips = {*first.block.inputs[1:]} - {*turns[-1].block.inputs}
    merge = next((place for place, step in enumerate(steps) if skips & {*step.inputs}), 0)
    layers = [step for step in steps[:merge] if step.role not in (Role.NORM, Role.ACTIVATION)]
    if not layers:
        return turns
    shift = [step.origin for step in steps].index(layers[-1].origin)
    shifted = _turns(cutter, first.span.start + shift, len(steps))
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
        hands_on = block.inputs and 0 < len(block.outputs) <= results
        if not hands_on or cutter.shared_members([cut]):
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
    are_equal = all(data_of(cut.block) == data_of(block) for cut in turns)
    is_long = (len(turns) - 1) * len(block.steps) >= MIN_REPEATED_STEPS
    is_list = len(turns) > 1 and list_item(block.prefix) is not None
    return has_branches and are_equal and (is_long or is_list)


def _is_plain_call(step: Step) -> bool:
    variables = [*dict.fromkeys(step.inputs)]
    return step.value == call(MEMBER, *variables) and step.target == one_or_tuple(step.outputs)

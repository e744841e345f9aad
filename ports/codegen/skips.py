"""The two loops of a U-Net: one adds a tensor to a list in each turn, and the other pops them."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterator

from ports.codegen import tree
from ports.codegen.program import Block, Skip, Stack, Step, members_of
from ports.codegen.tree import Variable, one_or_tuple

Row = list[Step]


def with_skip_loops(block: Block, is_row: Callable[[Row], bool]) -> Block:
    """`is_row` says whether steps call members that one loop can make."""
    uses = Counter(variable for step in block.steps for variable in step.inputs)
    uses.update(block.outputs)
    for decoder, place in _decoders(block.steps, is_row, uses):
        kept = [step.inputs[place] for step in reversed(decoder)]
        before = block.steps[: block.steps.index(decoder[0])]
        for encoder, skip in _encoders(before, kept):
            if is_row(encoder) and _is_chained(encoder, uses - Counter(kept), skip):
                skips = Variable()
                loops = {
                    encoder[0]: _collecting(encoder, skip, skips),
                    decoder[0]: _popping(decoder, place, skips),
                }
                rest = {*encoder[1:], *decoder[1:]}
                steps = [loops.get(step, step) for step in block.steps if step not in rest]
                return with_skip_loops(dataclasses.replace(block, steps=steps), is_row)
    return block


def _decoders(
    steps: Row, is_row: Callable[[Row], bool], uses: Counter[Variable]
) -> Iterator[tuple[Row, int]]:
    """Rows in which each step takes the last one's result and, at that place, another tensor."""
    for _, group in itertools.groupby(steps, lambda step: step.member and step.member.form):
        row = list(group)
        if len(row) < 2 or not is_row(row) or len(row[0].outputs) != 1:
            continue
        carried = _carried_place(row, row[0].outputs[0])
        varying = [place for place in _varying_places(row) if place != carried]
        if carried is not None and len(varying) == 1 and _hands_on(row, 0, carried, uses):
            yield row, varying[0]


def _encoders(steps: Row, kept: list[Variable]) -> Iterator[tuple[Row, Skip]]:
    """Rows whose steps take, or give, the kept tensors one after another."""
    for start, step in enumerate(steps):
        row = steps[start : start + len(kept)]
        for is_input, variables in ((True, step.inputs), (False, step.outputs)):
            if kept[0] in variables:
                place = variables.index(kept[0])
                sides = (each.inputs if is_input else each.outputs for each in row)
                if [side[place] for side in sides if side[place:]] == kept:
                    yield row, Skip(place, is_input, len(step.outputs) > 1)


def _is_chained(row: Row, uses: Counter[Variable], skip: Skip) -> bool:
    """Whether each step hands one result to the next, and nothing else needs a turn's results."""
    if len(row[0].outputs) > 2 or (skip.is_input and skip.is_extra):
        return False
    if skip.is_extra and any(uses[step.outputs[skip.place]] for step in row):
        return False
    result = _result_place(skip)
    carried = _carried_place(row, row[0].outputs[result])
    return carried is not None and (
        _varying_places(row) == [carried] and _hands_on(row, result, carried, uses)
    )


def _result_place(skip: Skip) -> int:
    return 1 - skip.place if skip.is_extra else 0


def _carried_place(row: Row, first_result: Variable) -> int | None:
    return row[1].inputs.index(first_result) if first_result in row[1].inputs else None


def _varying_places(row: Row) -> list[int]:
    columns = zip(*(step.inputs for step in row), strict=True)
    return [place for place, column in enumerate(columns) if len({*column}) > 1]


def _hands_on(row: Row, result: int, carried: int, uses: Counter[Variable]) -> bool:
    return all(
        step.outputs[result] is following.inputs[carried] and uses[step.outputs[result]] == 1
        for step, following in itertools.pairwise(row)
    )


def _stack(row: Row, result: int, title: str, skip: Skip | None = None) -> Stack:
    """What has no name from the source is called by the `title`."""
    carried = row[1].inputs.index(row[0].outputs[result])
    stack = Stack.of(members_of(row), (carried,), skip)
    if not stack.named:
        stack.name, stack.named, stack.first_index = f"{title.lower()}.0", True, 0
    for item in stack.items:
        if isinstance(item, Block) and item.kind == "Block" and not item.is_module:
            item.kind = f"{title}Block"
    return stack


def _collecting(row: Row, skip: Skip, skips: Variable) -> Step:
    result = _result_place(skip)
    target = one_or_tuple([row[-1].outputs[result], skips])
    return dataclasses.replace(row[0], target=target, member=_stack(row, result, "Encoder", skip))


def _popping(row: Row, place: int, skips: Variable) -> Step:
    assert isinstance(row[0].value, tree.Call)
    given: list[tree.Expression] = [*row[0].inputs]
    given[place] = skips.method("pop")
    value = tree.call(row[0].value.function, *given)
    stack = _stack(row, 0, "Decoder")
    if isinstance(first := stack.items[0], Block):
        first.names.setdefault(first.inputs[place], "skip")
    return dataclasses.replace(row[0], target=row[-1].target, value=value, member=stack)

"""Rows of alike blocks, which a loop can make."""

from collections import Counter

from ports.codegen.program import Argument, Block, Step


def runs(block: Block) -> list[list[int]]:
    """Steps, with consecutive calls of one class together where a loop can make them."""
    uses = Counter(variable for step in block.steps for variable in step.inputs)
    uses.update(block.outputs)
    calls = Counter(step.member for step in block.steps)
    places = {member: place for place, member in enumerate(block.members)}

    def arguments(index: int) -> list[Argument]:
        return block.arguments[places[block.steps[index].member]]  # type: ignore[index]

    def is_link(step: Step) -> bool:
        return (
            step.role == "block"
            and len(step.inputs) == len(step.outputs) == calls[step.member] == 1
        )

    found: list[list[int]] = []
    for index, step in enumerate(block.steps):
        before = block.steps[index - 1]
        joins = index and is_link(step) and is_link(before) and step.inputs == before.outputs
        if joins and uses[step.inputs[0]] == 1 and step.member.kind is before.member.kind:  # type: ignore[union-attr]
            # A loop has either equal arguments, or one that counts up.
            rows = [arguments(other) for other in (*found[-1][:2], *found[-1][-1:], index)]
            first, second, last, new = (
                rows if len(rows) == 4 else (rows[0], rows[2], rows[0], rows[2])
            )
            if stride(first, second) is not None and stride(first, second) == stride(last, new):
                found[-1].append(index)
                continue
        found.append([index])
    return found


def stride(a: list[Argument], b: list[Argument]) -> tuple[int, int] | None:
    """Which argument grows from one call to the next, and by how much. (0, 0) if none does."""
    differing = [
        (place, x.code, y.code) for place, (x, y) in enumerate(zip(a, b, strict=True)) if x != y
    ]
    match differing:
        case []:
            return 0, 0
        case [(place, x, y)] if x.isdigit() and y.isdigit():
            return place, int(y) - int(x)
    return None

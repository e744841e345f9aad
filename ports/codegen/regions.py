"""Lowering a region. It becomes part of one step, so folding never cuts through it.

A loop's body stays open at first, between two marks, until the modules in it have been folded.
"""

import dataclasses
from collections.abc import Sequence

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.plan import Orders
from ports.codegen.program import MEMBER, Role, Step
from ports.graph.core import Node, Origin, Region


class Opening(Step):
    """Stands before the steps of an open region. Its target is the region's parameters."""


class Closing(Step):
    """Follows them, and has an `OpenSuite` that they will go into."""


class OpenSuite(tree.Suite):
    pass


def lowered(
    outside: Emitter, region: Region, orders: Orders | None = None
) -> tuple[tree.Suite, Orders]:
    """Its code, and the orders of its results: those asked for, or else as they come."""
    plan, start = outside.plan, len(outside.plan.steps)
    moves_before = {value: dict(moves) for value, moves in plan.moves.items()}
    _emit(outside, region)
    orders = orders or tuple(map(outside.order, region.results))
    results = [*map(outside.get, region.results, orders)]
    plan.moves = moves_before  # code after the region cannot use what was moved inside it

    inside = closed(plan.steps[start:], 0)
    plan.steps[start:], body = _statements(inside, outside.origin, outside.node)
    return tree.Suite(body, tree.one_or_tuple(results)), orders


def begin(outside: Emitter, region: Region, parameters: Sequence[tree.Variable]) -> None:
    """Lower a region that stays open. More steps may be added to it before `end`."""
    target = tree.Tuple(tuple(parameters))
    outside.plan.steps.append(Opening(target, tree.NONE, outside.origin, node=outside.node))
    _emit(outside, region)


def end(outside: Emitter, code: tree.Expression, count: int) -> list[tree.Variable]:
    """The results of `code`, which has an `OpenSuite` for the region."""
    plan, results = outside.plan, [tree.Variable() for _ in range(count)]
    inside = set(_since_begin(outside))
    for value, moves in plan.moves.items():
        plan.moves[value] = {order: step for order, step in moves.items() if step not in inside}
    target = tree.one_or_tuple(results)
    plan.steps.append(Closing(target, code, outside.origin, None, Role.LAYER, outside.node))
    return results


def _since_begin(outside: Emitter) -> list[Step]:
    steps = outside.plan.steps
    openings = (place for place, step in enumerate(steps) if isinstance(step, Opening))
    return steps[next(place for place in openings if steps[place].node is outside.node) + 1 :]


def closed(steps: list[Step], depth: int) -> list[Step]:
    """With one step for each open region that lies in `depth` modules or more."""
    found, starts = list[Step](), list[int]()
    for step in steps:
        is_due = len(step.origin.scopes) >= depth
        if is_due and isinstance(step, Opening):
            starts.append(len(found))
        elif is_due and isinstance(step, Closing):
            start = starts.pop()
            found[start:], body = _statements(found[start:], step.origin, step.node)
            value = _with_body(step.value, body)
            found.append(Step(step.target, value, step.origin, None, step.role, step.node))
        else:
            found.append(step)
    return found


def _emit(outside: Emitter, region: Region) -> None:
    for node in region.nodes:
        if node not in outside.plan.fused:
            type(outside)(outside.plan, node.origin, node).emit()


def _with_body(code: tree.Expression, body: tuple[tree.Assign, ...]) -> tree.Expression:
    return tree.rewritten(
        code, lambda node: tree.Suite(body, node.result) if isinstance(node, OpenSuite) else None
    )


def _statements(
    steps: list[Step], origin: Origin, node: Node | None
) -> tuple[list[Step], tuple[tree.Assign, ...]]:
    """A step has only one member, so each of the region's is named by a step before the region."""
    before, body = list[Step](), list[tree.Assign]()
    for step in steps:
        if step.role is Role.BARE:
            before.append(dataclasses.replace(step, origin=origin, node=node))
        elif step.member:
            member = tree.Variable()
            before.append(Step(member, MEMBER, origin, step.member, Role.BARE, node, step.value))
            body.append(tree.Assign(step.target, tree.substituted(step.value, {MEMBER: member})))
        else:
            body.append(tree.Assign(step.target, step.value))
    return before, tuple(body)

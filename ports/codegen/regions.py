"""Lowering a region. It becomes part of one step, so folding never cuts through it."""

import dataclasses

from ports.codegen import tree
from ports.codegen.emitter import Emitter
from ports.codegen.plan import Orders
from ports.codegen.program import MEMBER, Role, Step
from ports.graph.core import Region


def lowered(
    outside: Emitter, region: Region, orders: Orders | None = None
) -> tuple[tree.Suite, Orders]:
    """Its code, and the orders of its results: those asked for, or else as they come."""
    plan, start = outside.plan, len(outside.plan.steps)
    moves_before = {value: dict(moves) for value, moves in plan.moves.items()}
    for node in region.nodes:
        if node not in plan.fused:
            type(outside)(plan, node.origin, node).emit()
    orders = orders or tuple(map(outside.order, region.results))
    results = [*map(outside.get, region.results, orders)]
    plan.moves = moves_before  # code after the region cannot use what was moved inside it

    steps = plan.steps[start:]
    del plan.steps[start:]
    body = [statement for step in steps if (statement := _statement(outside, step))]
    return tree.Suite(tuple(body), tree.one_or_tuple(results)), orders


def _statement(outside: Emitter, step: Step) -> tree.Assign | None:
    """A step has only one member, so each of the region's is named by a step before the region."""
    if step.role is Role.BARE:
        outside.plan.steps.append(
            dataclasses.replace(step, origin=outside.origin, node=outside.node)
        )
        return None
    if not step.member:
        return tree.Assign(step.target, step.value)
    member = outside.step(MEMBER, step.member, Role.BARE)
    outside.plan.steps[-1].region_call = step.value
    return tree.Assign(step.target, tree.substituted(step.value, {MEMBER: member}))

"""The source's modules, and structure that repeats, become blocks."""

import bisect
import dataclasses
from collections.abc import Callable, Iterable

from ports.codegen import loops, periods, regions, spans, wrapping
from ports.codegen.aliases import unaliased
from ports.codegen.cuts import Cut, Cutter, identity
from ports.codegen.idle_noise import with_idle_noise
from ports.codegen.plan import Plan
from ports.codegen.program import MEMBER, Block, Member, Role, Step
from ports.codegen.spans import Span
from ports.codegen.tree import has_suite, variables_in

CLASS_LINES = 8  # what a class costs beside its members and steps
MAX_INLINED_STEPS = 4  # in place of a function that would be called once
MIN_CHAINS = 12  # fewer read better flat, under their own names

Finder = Callable[[Cutter], Iterable[Span]]


def fold(plan: Plan, looped: periods.Looped = frozenset()) -> Block:
    """The whole model, from the innermost modules outwards."""
    steps = plan.steps
    has_training_step = any(step.role is Role.ENTRY for step in steps)
    for depth in range(max((len(step.origin.scopes) for step in steps), default=0), -1, -1):
        steps = regions.closed(steps, depth)
        if depth == 0 and plan.is_functional:
            steps = wrapping.wrapped(plan, steps)
        if depth == 0 and has_training_step:  # which calls the model's members by their names
            break
        steps = _fold_repeats(plan, steps, depth, lambda c: spans.parts(c.steps), MIN_CHAINS)
        steps = _fold_repeats(plan, steps, depth, lambda c: spans.prefixes(c.steps))
        steps = periods.fold_periods(plan, steps, depth, looped)
        steps = _fold_repeats(plan, steps, depth, lambda c: spans.chains(c.steps), MIN_CHAINS)
        steps = _fold_repeats(plan, steps, depth, lambda c: spans.diamonds(c.steps, c.last_use))
        steps = _fold_repeats(
            plan, steps, depth, lambda c: spans.diamonds(c.steps, c.last_use, True)
        )
        if depth:
            steps = _lifted(_fold_modules(plan, steps, depth), depth - 1)
    model = Block(
        plan.graph.name,
        steps=steps,
        inputs=[variable for end in plan.inputs for variable in variables_in(end.code)],
        outputs=[variable for end in plan.outputs for variable in variables_in(end.code)],
        is_class=not plan.is_functional,
        names=plan.names_in(plan.graph.model_call),
        settings=plan.graph.model_call.settings,
        specs=plan.specs,
    )
    return model if has_training_step else loops.stacked(plan, model)


def _by_form(cuts: Iterable[Cut]) -> list[list[Cut]]:
    groups: dict[str, list[Cut]] = {}
    for cut in cuts:
        if cut.block.outputs:
            groups.setdefault(cut.block.form, []).append(cut)
    return list(groups.values())


def _self_contained(cutter: Cutter, cuts: list[Cut]) -> list[Cut]:
    shared = cutter.shared_members(cuts)
    return [cut for cut in cuts if shared.isdisjoint(cut.block.members)]


def _saving(cuts: list[Cut]) -> float:
    """In lines."""
    if len(cuts) < 2:
        return 0
    lines = len(cuts[0].block.members) + len(cuts[0].block.steps) / 2
    return (len(cuts) - 1) * lines - 1.5 * len(cuts) - CLASS_LINES


def _calls(plan: Plan, cuts: list[Cut]) -> dict[Span, list[Step]]:
    instances: dict[object, Block] = {}
    for cut in cuts:
        if identity(cut) not in instances:
            instances[identity(cut)] = loops.stacked(plan, cut.block)
    return {cut.span: [cut.call(instances[identity(cut)])] for cut in cuts}


def _fold_repeats(
    plan: Plan, steps: list[Step], depth: int, finder: Finder, least: int = 2
) -> list[Step]:
    """Fold the spans that repeat often enough to save lines, the best first, until none is left."""
    while True:
        cutter = Cutter(plan, steps)
        cuts = (cutter.cut(span) for span in finder(cutter) if _is_ours_to_cut(steps, span, depth))
        waiting = sorted(_by_form(cuts), key=_saving)
        taken, calls = set[int](), dict[Span, list[Step]]()
        while waiting:
            group = waiting.pop()
            free = [cut for cut in group if taken.isdisjoint(range(cut.span.start, cut.span.stop))]
            if len(free) < len(group):  # it saves less now, so it takes its turn anew
                bisect.insort(waiting, free, key=_saving)
                continue
            group = _self_contained(cutter, group)
            if _saving(group) > 0 and len(group) >= least:
                calls |= _calls(plan, group)
                taken.update(index for c in group for index in range(c.span.start, c.span.stop))
        if not calls:
            return steps
        steps = cutter.replaced(calls)


def _is_ours_to_cut(steps: list[Step], span: Span, depth: int) -> bool:
    """Inside a module with code of its own, its author has made the cuts already."""
    around, *others = {step.origin.scopes for step in steps[span.start : span.stop]}
    return (
        not others and len(around) == depth and (not depth or around[-1].kind in spans.CONTAINERS)
    )


def _fold_modules(plan: Plan, steps: list[Step], depth: int) -> list[Step]:
    cutter = Cutter(plan, _hoisted(Cutter(plan, steps), depth))
    calls: dict[Span, list[Step]] = {}
    modules = [*map(cutter.cut, spans.scopes(cutter.steps, depth))]
    for group in _by_form(unaliased(with_idle_noise(modules))):
        cuts = _self_contained(cutter, group)
        if cuts and _stays_a_unit(cuts):
            calls |= _calls(plan, cuts)
    return cutter.replaced(calls)


def _stays_a_unit(cuts: list[Cut]) -> bool:
    """What the source's author made a unit stays one, unless it is trivial."""
    block = cuts[0].block
    is_trivial = len(block.steps) == 1 and not has_suite(block.steps[0].value)
    if is_trivial or not block.inputs:
        return False
    *outer, own = block.steps[0].origin.scopes
    if own.kind == "Sequential" and outer and outer[-1].kind not in spans.CONTAINERS:
        return len(block.members) > MAX_INLINED_STEPS  # a few layers join the class around them
    if block.is_class:
        return True
    return bool(block.members) and (len(cuts) > 1 or len(block.steps) > MAX_INLINED_STEPS)


def _hoisted(cutter: Cutter, depth: int) -> list[Step]:
    """The steps, such that a parameter which several modules use is passed to each."""
    cuts = [*map(cutter.cut, spans.scopes(cutter.steps, depth))]
    shared, changes = cutter.shared_members(cuts), dict[Span, list[Step]]()
    for cut in cuts:
        out = [step for step in cut.block.steps if _names_a_tensor(step) and step.member in shared]
        inside = [step for step in cut.block.steps if step not in out]
        changes[cut.span] = [*(_in_scope(step, depth - 1) for step in out), *inside]
    return cutter.replaced(changes)


def _names_a_tensor(step: Step) -> bool:
    """And not a layer, for a region to call."""
    is_layer = step.value == MEMBER and step.member is not None and not step.member.is_bare
    return step.role is Role.BARE and not is_layer


def _in_scope(step: Step, depth: int) -> Step:
    origin = dataclasses.replace(step.origin, scopes=step.origin.scopes[:depth])
    return dataclasses.replace(step, origin=origin)


def _lifted(steps: list[Step], depth: int) -> list[Step]:
    """The steps of modules that did not become blocks join the module around them."""
    lifted, renamed = [], set[Member]()
    for step in steps:
        if len(step.origin.scopes) > depth:
            scope, member = step.origin.scopes[depth], step.member
            prefix = scope.name if scope.named or not scope.attribute else scope.attribute
            local = step.origin.layer == scope.layer or (scope.attribute and not scope.named)
            if member and local and member not in renamed and not member.name.startswith(prefix):
                member.name = f"{prefix}_{member.name}"
                renamed.add(member)
            step = _in_scope(step, depth)
        lifted.append(step)
    return lifted

"""Where a list of steps might be cut into blocks.

To find repeats, we first split the steps into candidate blocks: at module borders, or, in a flat
Keras model, where layer names change prefix and where branches meet.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ports.codegen.names import shared_words, unnumbered
from ports.codegen.program import Role, Step
from ports.codegen.tree import Variable
from ports.graph.core import Origin

MAX_DIAMOND_STEPS = 200
MAX_TAIL_STEPS = 4
CONTAINERS = ("Functional", "Sequential", "Model")  # which have no code of their own


@dataclass(frozen=True)
class Span:
    start: int
    stop: int
    name: str  # for the instance
    title: str  # for the class
    prefix: str = ""  # what its members' names start with
    named: bool = True
    scope: Origin | None = None  # the call of a module that it is


def scopes(steps: list[Step], depth: int) -> Iterator[Span]:
    """Each call of a module, a nested model or a custom layer."""

    def scope_of(index: int) -> Origin | None:
        around = steps[index].origin.scopes
        return around[-1] if len(around) == depth else None

    for scope, run in itertools.groupby(range(len(steps)), scope_of):
        if scope:
            indices = list(run)
            name = scope.name if scope.named or not scope.attribute else scope.attribute
            named = scope.named or bool(scope.attribute)
            title = scope.kind
            if scope.kind in CONTAINERS:
                title = unnumbered(name) if named else ""
            yield Span(indices[0], indices[-1] + 1, name, title, scope.name, named, scope)


def parts(steps: list[Step]) -> Iterator[Span]:
    """The modules that one layer became: the two halves of a separable convolution."""
    for index, (first, second) in enumerate(itertools.pairwise(steps)):
        origin = first.origin
        halves = all(step.member and step.member.part for step in (first, second))
        if origin is second.origin and halves and first.role is Role.LAYER and not origin.is_scope:
            yield Span(index, index + 2, origin.name, origin.kind, origin.name, origin.named)


def _is_named(step: Step) -> bool:
    return step.origin.named and not step.origin.is_scope


def prefixes(steps: list[Step]) -> Iterator[Span]:
    """Runs of layers whose names start alike, up to a number: block2a_conv, block2a_bn."""
    found: dict[tuple[object, str], list[int]] = {}
    for index, step in enumerate(steps):
        if _is_named(step):
            for match in re.finditer(r"\d[a-z]?(?=[_/.-]|$)", step.origin.name):
                key = step.origin.scopes, step.origin.name[: match.end()]
                found.setdefault(key, []).append(index)
    named_before = [0, *itertools.accumulate(map(_is_named, steps))]
    for (_, prefix), indices in found.items():
        start, stop = indices[0], indices[-1] + 1
        several = steps[start].origin.name != steps[stop - 1].origin.name
        if several and named_before[stop] - named_before[start] == len(indices):
            if steps[start].role is Role.MOVE:  # which only the first of a row of blocks has
                start += 1
            title = re.sub(r"(?<![a-z])\d+[a-z]?\b|\d+[a-z]?(?=_|$)", "", prefix)
            yield Span(start, _with_unnamed_tail(steps, start, stop), prefix, title, prefix)


def _with_unnamed_tail(steps: list[Step], start: int, stop: int) -> int:
    """Blocks often end in an `x + y` or an activation that nobody named."""
    known = {variable for step in steps[start:stop] for variable in step.inputs + step.outputs}
    for step in steps[stop : stop + MAX_TAIL_STEPS]:
        is_small = step.role in (Role.ARITHMETIC, Role.ACTIVATION, Role.MOVE)
        follows = step.inputs and known.issuperset(step.inputs)
        beside = step.origin.scopes == steps[start].origin.scopes
        if _is_named(step) or not (is_small and follows and beside):
            break
        known.update(step.outputs)
        stop += 1
    return stop - 1 if steps[stop - 1].role is Role.MOVE else stop


def chains(steps: list[Step]) -> Iterator[Span]:
    """A layer, its normalisation and its activation, where nobody named them."""

    def continues(index: int, role: Role) -> bool:
        if index >= len(steps):
            return False
        return steps[index].role is role and steps[index].inputs == steps[index - 1].outputs

    for start, step in enumerate(steps):
        layer = step.member if step.role is Role.LAYER else None
        if layer and not layer.named and continues(start + 1, Role.NORM):
            kind = re.sub(r"nn\.|\dd", "", layer.kind)
            if continues(start + 2, Role.ACTIVATION):
                yield Span(start, start + 3, layer.name, f"{kind}NormAct", named=False)
            else:
                yield Span(start, start + 2, layer.name, f"{kind}Norm", named=False)


def diamonds(
    steps: list[Step], last_use: dict[Variable, int], rungs: bool = False
) -> Iterator[Span]:
    """Branches that part from one tensor and meet again: residual and inception blocks.

    With `rungs`, each block's input is also handed on to the next, as in NASNet.
    """
    live: set[Variable] = set()
    start = 0
    for index, step in enumerate(steps):
        live.update(step.inputs, step.outputs)
        live.difference_update(v for v in step.inputs + step.outputs if last_use.get(v, 0) <= index)
        handed_on = steps[start - 1].outputs if rungs and len({*step.inputs}) > 2 else []
        if len(live) > 1 + len(handed_on) or not live <= {*step.outputs, *handed_on}:
            continue
        stop = index + 1
        if 2 < stop - start <= MAX_DIAMOND_STEPS and len({*step.inputs}) > 1:
            if not handed_on and stop < len(steps) and steps[stop].role is Role.ACTIVATION:
                stop += 1
            prefix = common_prefix(steps[start:stop])
            name = prefix or (step.origin.name if step.origin.named else "")
            yield Span(start, stop, name or "block", "Block", prefix, bool(name))
        start = max(start, stop)


def common_prefix(steps: list[Step]) -> str:
    """The words that the names of all their members start with."""
    names = [step.member.name for step in steps if step.member and step.member.named]
    return shared_words(names)

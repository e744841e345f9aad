"""Where a list of steps might be cut into blocks. `folding` keeps the cuts that repeat."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ports.codegen.names import unnumbered
from ports.codegen.program import Step

MAX_DIAMOND_STEPS = 200
GENERIC = ("Functional", "Sequential", "Model")


@dataclass(frozen=True)
class Span:
    start: int
    stop: int
    name: str  # for the instance
    title: str  # for the class
    prefix: str = ""  # what its members' names start with
    named: bool = True


def scopes(steps: list[Step], depth: int) -> Iterator[Span]:
    """Each call of a nested model or a custom layer."""

    def scope_of(index: int) -> object:
        around = steps[index].origin.scopes
        return around[-1] if len(around) == depth else None

    for scope, run in itertools.groupby(range(len(steps)), scope_of):
        if scope:
            indices = list(run)
            origin = steps[indices[0]].origin.scopes[-1]
            generic = origin.kind in GENERIC
            name = origin.name if origin.named or not origin.attribute else origin.attribute
            title = (name if origin.named or origin.attribute else "") if generic else origin.kind
            named = origin.named or bool(origin.attribute)
            title = unnumbered(title)
            yield Span(indices[0], indices[-1] + 1, name, title, origin.name, named)


def parts(steps: list[Step]) -> Iterator[Span]:
    """The modules that one layer became: the two halves of a separable convolution."""
    for index, (first, second) in enumerate(itertools.pairwise(steps)):
        origin = first.origin
        halves = all(step.member and step.member.part for step in (first, second))
        if origin is second.origin and halves and first.role == "layer" and not origin.is_scope:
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
            start += steps[start].role == "move"  # which only the first of a row of blocks has
            stop = _with_unnamed_tail(steps, start, stop)
            title = re.sub(r"(?<![a-z])\d+[a-z]?\b|\d+[a-z]?(?=_|$)", "", prefix)
            yield Span(start, stop, prefix, title, prefix)


def _with_unnamed_tail(steps: list[Step], start: int, stop: int) -> int:
    """Blocks often end in an `x + y` or an activation that nobody named."""
    known = {variable for step in steps[start:stop] for variable in step.inputs + step.outputs}
    for step in steps[stop : stop + 4]:
        if (
            _is_named(step)
            or step.role not in ("", "activation", "move")
            or not known >= {*step.inputs}
        ):
            break
        if step.origin.scopes != steps[start].origin.scopes or not step.inputs:
            break
        known.update(step.outputs)
        stop += 1
    return stop - (steps[stop - 1].role == "move")


def chains(steps: list[Step]) -> Iterator[Span]:
    """A layer, its normalisation and its activation, where nobody named them."""
    for start, step in enumerate(steps):
        if step.role == "layer" and step.member and not step.member.named:
            stop = start + 1
            for role in ("norm", "activation"):
                if stop < len(steps) and steps[stop].role == role:
                    stop += steps[stop].inputs == steps[stop - 1].outputs
            if stop > start + 1 and steps[start + 1].role == "norm":
                kind = re.sub(r"nn\.|\dd", "", str(step.member.kind))
                title = f"{kind}Norm{'Act' * (stop - start == 3)}"
                yield Span(start, stop, step.member.name, title, named=False)


def diamonds(steps: list[Step], last_use: dict[str, int], rungs: bool = False) -> Iterator[Span]:
    """Branches that part from one tensor and meet again: residual and inception blocks.

    With `rungs`, each block's input is also handed on to the next, as in NASNet.
    """
    live: set[str] = set()
    start = 0
    for index, step in enumerate(steps):
        live.update(step.inputs, step.outputs)
        live.difference_update(v for v in step.inputs + step.outputs if last_use.get(v, 0) <= index)
        handed_on = steps[start - 1].outputs if rungs and len({*step.inputs}) > 2 else []
        if len(live) > 1 + len(handed_on) or not live <= {*step.outputs, *handed_on}:
            continue
        stop = index + 1
        if 2 < stop - start <= MAX_DIAMOND_STEPS and len({*step.inputs}) > 1:
            stop += not handed_on and stop < len(steps) and steps[stop].role == "activation"
            members = [s.member for s in steps[start:stop] if s.member]
            names = [member.name for member in members if member.named]
            prefix = _common_words(names) if len(names) > 1 else ""
            merge = step.origin.name if step.origin.named else ""
            yield Span(
                start, stop, prefix or merge or "block", "Block", prefix, bool(prefix or merge)
            )
        start = max(start, stop)


def _common_words(names: list[str]) -> str:
    columns = zip(*(name.split("_")[:-1] for name in names), strict=False)
    return "_".join(words[0] for words in itertools.takewhile(lambda w: len({*w}) == 1, columns))

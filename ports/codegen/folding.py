"""Repeated structure becomes one class, with the numbers that differ as its parameters."""

import bisect
import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ports.codegen import spans
from ports.codegen.names import Namespace, identifier, unnumbered
from ports.codegen.program import MEMBER, VARIABLE, Argument, Block, Member, Step, invoke
from ports.graph.core import Origin

CLASS_LINES = 8  # what a class costs beside its members and steps
MAX_INLINED_STEPS = 4  # in place of a function that would be called once
MIN_CHAINS = 12  # fewer read better flat, under their own names
# These parameters come first, and are passed by position.
SIZE_NAME = re.compile(r"^(?!kernel|pool).*(channels|features|filters|units|size|dim|shape)")
RESERVED = ("self", "name", "x", "y", "z")


@dataclass
class Cut:
    """A span, with what enters and leaves it."""

    span: spans.Span
    steps: list[Step]
    inputs: list[str]
    outputs: list[str]
    members: list[Member]

    @property
    def signature(self) -> tuple[object, ...]:
        """Equal for cuts that differ only in their members' arguments."""
        numbers: dict[str, str] = {}
        places = {member: place for place, member in enumerate(self.members)}

        def renumbered(code: str) -> str:
            return VARIABLE.sub(lambda m: numbers.setdefault(m[0], f"${len(numbers)}"), code)

        code = [
            (renumbered(f"{s.code} {s.targets}"), s.member and places[s.member]) for s in self.steps
        ]
        kinds = [(m.kind, m.epilogue, *(a.name for a in m.arguments)) for m in self.members]
        return *code, *kinds, renumbered(" ".join(self.outputs))

    @property
    def lines(self) -> float:
        return len(self.members) + len(self.steps) / 2


def fold(
    name: str, steps: list[Step], inputs: list[str], outputs: list[str], reusable: bool = True
) -> Member:
    """The whole model, as the only instance of its class.

    A class's instance is `reusable`; a function makes new layers each time that it is called.
    """
    for depth in range(max((len(step.origin.scopes) for step in steps), default=0), -1, -1):
        for finder in ("parts", "prefixes", "chains", "diamonds", "ladders"):
            while folded := _fold_once(steps, outputs, depth, finder, reusable):
                steps = folded
        if depth:
            steps = _fold_once(steps, outputs, depth, "scopes", reusable) or steps
            steps = _lifted(steps, depth - 1)
    whole = Cut(spans.Span(0, len(steps), name, name), steps, inputs, outputs, _members(steps))
    return _instances([whole])[0]


def _lifted(steps: list[Step], depth: int) -> list[Step]:
    """The steps of scopes that did not become classes join the scope around them."""
    lifted, renamed = [], set()
    for step in steps:
        if len(step.origin.scopes) > depth:
            scope, member = step.origin.scopes[depth], step.member
            prefix = scope.name if scope.named or not scope.attribute else scope.attribute
            local = step.origin.layer == scope.layer or (scope.attribute and not scope.named)
            if member and local and member not in renamed and not member.name.startswith(prefix):
                member.name = f"{prefix}_{member.name}"
                renamed.add(member)
            origin = dataclasses.replace(step.origin, scopes=scope.scopes[:depth])
            step = dataclasses.replace(step, origin=origin)
        lifted.append(step)
    return lifted


def _members(steps: Iterable[Step]) -> list[Member]:
    return list(dict.fromkeys(step.member for step in steps if step.member))


def _fold_once(
    steps: list[Step], outputs: list[str], depth: int, finder: str, reusable: bool
) -> list[Step] | None:
    last_use = {variable: index for index, step in enumerate(steps) for variable in step.inputs}
    last_use.update(dict.fromkeys(outputs, len(steps)))
    found = {
        "scopes": spans.scopes(steps, depth),
        "prefixes": spans.prefixes(steps),
        "parts": spans.parts(steps),
        "ladders": spans.diamonds(steps, last_use, rungs=True),
        "chains": spans.chains(steps),
        "diamonds": spans.diamonds(steps, last_use),
    }[finder]
    groups: dict[object, list[Cut]] = {}
    for span in found:
        inside = steps[span.start : span.stop]
        scopes = {step.origin.scopes for step in inside}
        if len(scopes) == 1 and len(around := scopes.pop()) == depth:
            if finder != "scopes" and depth and around[-1].kind not in spans.GENERIC:
                continue  # its author has cut it already
            made = [variable for step in inside for variable in step.outputs]
            used = dict.fromkeys(variable for step in inside for variable in step.inputs)
            entering = list(itertools.filterfalse(set(made).__contains__, used))
            leaving = [variable for variable in made if last_use.get(variable, 0) >= span.stop]
            cut = Cut(span, inside, entering, leaving, _members(inside))
            kind = inside[0].origin.scopes[-1].kind if finder == "scopes" else None
            groups.setdefault((kind, cut.signature), []).append(cut)

    uses = Counter(step.member for step in steps)
    taken, calls = set[int](), dict[int, Step]()
    waiting = sorted(groups.values(), key=_saving)
    while waiting:
        group = waiting.pop()
        free = [cut for cut in group if taken.isdisjoint(range(cut.span.start, cut.span.stop))]
        if len(free) < len(group):  # it saves less now, so it takes its turn anew
            bisect.insort(waiting, free, key=_saving)
            continue
        cuts = [cut for cut in _self_contained(free, uses, reusable) if cut.outputs]
        # What the source's author made a unit stays one, unless it is trivial.
        unit = finder == "scopes" and cuts and cuts[0].members and len(cuts[0].steps) > 1
        unit = unit and (reusable or len(cuts) > 1 or len(cuts[0].steps) > MAX_INLINED_STEPS)
        if unit or (
            _saving(cuts) > 0 and (finder not in ("parts", "chains") or len(cuts) >= MIN_CHAINS)
        ):
            for cut, instance in zip(cuts, _instances(cuts), strict=True):
                taken.update(range(cut.span.start, cut.span.stop))
                calls[cut.span.start] = _call(cut, instance, depth - (finder == "scopes"))
    if not calls:
        return None
    kept = (index for index in range(len(steps)) if index in calls or index not in taken)
    return [calls.get(index, steps[index]) for index in kept]


def _saving(cuts: list[Cut]) -> float:
    if len(cuts) < 2:
        return 0
    return (len(cuts) - 1) * cuts[0].lines - 1.5 * len(cuts) - CLASS_LINES


def _self_contained(cuts: list[Cut], uses: Counter[Member | None], reusable: bool) -> list[Cut]:
    """The cuts whose members are used nowhere but in them, or in other calls of the same ones."""
    inside = Counter((tuple(cut.members), s.member) for cut in cuts for s in cut.steps if reusable)
    kept = []
    for cut in cuts:
        key, own = tuple(cut.members), Counter(step.member for step in cut.steps)
        if all(uses[m] == own[m] or uses[m] == inside[key, m] for m in cut.members):
            kept.append(cut)
    return kept


def _call(cut: Cut, instance: Member, depth: int) -> Step:
    scopes = cut.steps[0].origin.scopes[:depth]
    origin = Origin(cut.span.name, "", -1, scopes, cut.span.named)
    return Step(", ".join(cut.outputs), invoke(MEMBER, *cut.inputs), origin, instance, "block")


def _instances(cuts: list[Cut]) -> list[Member]:
    """Make the class, and an instance for each cut. Cuts with the same members share theirs."""
    first = cuts[0]
    block = Block(first.span.title, first.steps, first.inputs, first.outputs, first.members, [])
    alike = list({tuple(cut.members) or cut.span.start: cut for cut in cuts}.values())
    for place in range(len(first.members)):
        names = [_relative(cut.members[place], cut.span.prefix, len(alike)) for cut in alike]
        block.attributes.append(names[0] if len(set(names)) == 1 else unnumbered(names[0]))
    parameters = _parameters(cuts, block)

    made: dict[object, Member] = {}
    for number, cut in enumerate(cuts):
        arguments = [dataclasses.replace(p, code=codes[number]) for codes, p in parameters.items()]
        span = cut.span
        instance = Member(block, arguments, {}, cut.members, name=span.name, named=span.named)
        instance.source = span.prefix
        made.setdefault(tuple(cut.members) or span.start, instance)
    return [made[tuple(cut.members) or cut.span.start] for cut in cuts]


def _parameters(cuts: list[Cut], block: Block) -> dict[tuple[str, ...], Argument]:
    """Arguments that change together, from instance to instance, are one parameter of `block`."""
    rows = [
        list(zip(*(cut.members[place].arguments for cut in cuts), strict=True))
        for place in range(len(block.members))
    ]
    varying: dict[tuple[str, ...], list[Argument]] = {}
    for column in itertools.chain(*rows):
        if len({argument.code for argument in column}) > 1:
            varying.setdefault(tuple(a.code for a in column), []).extend(column)
    names = {codes: identifier(unnumbered(uses[0].name), "n") for codes, uses in varying.items()}
    for codes in [codes for codes, name in names.items() if name.startswith("out_")][:-1]:
        names[codes] = names[codes].replace("out_", "mid_", 1)

    parameters, namespace = {}, Namespace(RESERVED)
    for codes in sorted(names, key=lambda codes: not SIZE_NAME.search(names[codes])):
        kinds = sorted({kind for argument in varying[codes] for kind in argument.kind.split(" | ")})
        is_size = bool(SIZE_NAME.search(names[codes]))
        parameters[codes] = Argument(
            namespace.claim(names[codes]), "", is_size, kind=" | ".join(kinds)
        )
    for row in rows:
        block.arguments.append([])
        for column in row:
            argument = column[0]
            if parameter := parameters.get(tuple(a.code for a in column)):
                argument = dataclasses.replace(argument, code=parameter.name, kind=parameter.kind)
            block.arguments[-1].append(argument)
    block.parameters = [parameter.name for parameter in parameters.values()]
    return parameters


def _relative(member: Member, prefix: str, instances: int) -> str:
    """A member's name inside its class."""
    name = member.name
    if prefix and re.match(re.escape(prefix) + r"[_/.-].", name):
        return name[len(prefix) + 1 :]
    if instances > 1 and (name == prefix or not member.named):
        kind = member.kind.name if isinstance(member.kind, Block) else member.kind
        kind = re.sub(r"nn\.|layers\.|Frozen|\dd$|(Batch|Layer|Group|RMS)(?=Norm)", "", kind)
        return member.part or re.sub("(?<=[a-z])(?=[A-Z])", "_", kind).lower()
    return name

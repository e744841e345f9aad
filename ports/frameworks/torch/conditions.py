"""From the guards of a trace to the conditions under which it holds.

A comparison needs no condition if its other branch raises, as after an `assert`, or takes the very
same steps. To find out, the model runs again with the comparison giving the other answer.
"""

import itertools
import math
import traceback
from collections.abc import Callable, Iterator

from ports.errors import ModelError
from ports.frameworks.raising import is_deliberate
from ports.frameworks.torch.events import Trace
from ports.frameworks.torch.guards import Guards
from ports.frameworks.torch.trace import Diverged
from ports.graph.formulas import BATCH, Axis, Formula, Unknown, Values
from ports.graph.signature import Condition, Signature

MAX_RERUNS = 64  # past these, a comparison is taken to matter
SCALES = (2, 4, 16, 64, 256, 1024)
MAX_MODEST_LENGTH = 600
MAX_TRACED_VALUES = 1 << 22
MAX_TELLING, MAX_OTHERS = 8, 48  # second sizes to try
Rerun = Callable[[Guards], object]  # raises `Diverged` at the first step that is not the trace's


class Branches:
    def __init__(self, trace: Trace, rerun: Rerun) -> None:
        self.guards, self.rerun, self.reruns = trace.guards, rerun, 0

    def that_matter(self, among: list[Condition]) -> list[Condition]:
        return [branch for branch in among if self._matters(branch, self.guards)]

    def _matters(self, branch: Condition, run: Guards) -> bool:
        self.reruns += 1
        if self.reruns > MAX_RERUNS:
            return True
        earlier = run.branches[: run.branches.index(branch)]
        lengths: dict[Axis | Unknown, int]
        lengths = {axis: n for axis, n in run.lengths.items() if isinstance(axis, Axis)}
        other = Guards(lengths, assumed=(*run.assumed, *earlier, branch.negated()))
        failure = None
        try:
            self.rerun(other)
        except Diverged:
            return True
        except ModelError as error:
            failure = error.__cause__
            if not (failure and is_deliberate(failure, ("numpy", "ports"))):
                return True
        for number in other.numbers:
            if number not in self.guards.numbers and not (failure and _in_message(number, failure)):
                return True
        return any(self._matters(later, other) for later in other.branches)


def _in_message(number: Condition, failure: BaseException) -> bool:
    """Whether the size became a number only in the statement that raised."""
    statement = traceback.extract_tb(failure.__traceback__)[-1]
    lines = range(statement.lineno or 0, (statement.end_lineno or 0) + 1)
    return number.place in [f"{statement.filename}:{line}" for line in lines]


def other_lengths(signature: Signature, first: Values) -> Iterator[Values]:
    """Lengths that differ from the first along every open axis, the cheapest first."""
    inner = [axis for axis in signature.axes if axis != BATCH]
    rows = []
    for scale in SCALES:  # unlike scales come first, to tell equal axes apart
        rows.append([first[axis] * (scale + place) for place, axis in enumerate(inner)])
        rows.append([first[axis] * (scale + max(axis.axis - 1, 0)) for axis in inner])
        rows.append([first[axis] * scale for axis in inner])
    rows += [[first[axis] // divisor for axis in inner] for divisor in (2, 4)]
    steps = [sign * step for step in range(1, 65) for sign in (1, -1)]
    rows += [[first[axis] + step for axis in inner] for step in steps]
    rows += [
        [first[axis] + (-1) ** (n + start) for n, axis in enumerate(inner)] for start in (0, 1)
    ]
    batches = [batch for batch in (3, 4, 5, 6, 1) if batch != first[BATCH]]
    batches = [signature.batch] if signature.batch else batches
    for batch, row in itertools.product(batches, dict.fromkeys(map(tuple, rows))):
        if min(row, default=1) > 0:
            yield {BATCH: batch, **dict(zip(inner, row, strict=True))}


def most_telling(
    signature: Signature, first: Values, formulas: set[Formula], choices: list[Values]
) -> list[Values]:
    """First those that tell most sizes apart, from each other and from fixed ones."""
    before = {formula: formula.at(first) for formula in formulas if formula.is_known}

    def told_apart(lengths: Values) -> int:
        pairs = {(old, formula.at(lengths)) for formula, old in before.items()}
        if any(old > 0 >= new for old, new in pairs):
            return -1
        return sum(old != new for old, new in pairs)

    def values(lengths: Values) -> int:
        return max(math.prod(shape[1:]) for shape in signature.shapes(lengths))

    def is_modest(lengths: Values) -> bool:
        return all(n <= max(MAX_MODEST_LENGTH, 3 * first[axis]) for axis, n in lengths.items())

    limit = max(MAX_TRACED_VALUES, 4 * values(first))
    scored = [(told_apart(choice), choice) for choice in choices if values(choice) <= limit]
    best = max((score for score, choice in scored if is_modest(choice)), default=-1)
    kept = [(score, choice) for score, choice in scored if score > best or is_modest(choice)]
    telling = [choice for _, choice in sorted(kept, key=lambda pair: -pair[0])[:MAX_TELLING]]
    return telling + [choice for _, choice in kept if choice not in telling][:MAX_OTHERS]

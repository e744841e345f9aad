"""Finding inputs that take each side of a port's branches.

A condition is one value for the whole batch, so each candidate is a batch of its own.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ports.checking.cases import MAX_ROWS, Case, Cases, is_usable
from ports.checking.coverage import Side
from ports.checking.lengths import Lengths
from ports.checking.worker import PortRaisedError
from ports.errors import ModelError

CASES_OF_A_SIDE = 3  # where one input saturates a side, another may not

Arrays = list[np.ndarray]


@dataclass
class Coverage:
    cases: list[Case] = field(default_factory=list)
    missed: list[Side] = field(default_factory=list)  # that none of the cases takes
    paths: list[list[Side]] = field(default_factory=list)  # that each of the cases takes
    failure: str = ""  # of the port, on the first candidate on which it raised


def cover(cases: Cases, sides_of: Callable[[Arrays], list[Side]]) -> Coverage:
    """`sides_of` runs the port."""
    found, counts = Coverage(), Counter[Side]()
    for about, arrays in _candidates(cases):
        if not cases.graph.signature.admits([array.shape for array in arrays]):
            continue
        try:
            if cases.may_not_end:
                cases.source.run(arrays)
            sides = sides_of(arrays)
            if all(counts[side] >= CASES_OF_A_SIDE for side in sides):
                continue
            with cases.source.watching(cases.thresholds):  # each side has its own
                case = cases.run(arrays)
        except PortRaisedError as error:
            found.failure = found.failure or str(error)
            continue
        except ModelError:
            continue
        if all(map(is_usable, case.outputs)):
            case.groups = {about: slice(None)}
            found.cases.append(case)
            found.paths.append(sides)
            counts.update(set(sides))
            if all(counts[side.opposite] >= CASES_OF_A_SIDE for side in counts):
                break
    found.missed = sorted(side.opposite for side in counts if not counts[side.opposite])
    return found


def _candidates(cases: Cases) -> Iterator[tuple[str, Arrays]]:
    """Each after words that complete "on inputs ...". The least extreme come first."""
    usual, random = cases[1], np.random.default_rng(2)
    yield "of the usual size", usual.arrays
    if cases.examples:
        yield "of the example", [array[:MAX_ROWS] for array in cases.examples]
    variations = cases.variations(random)
    for shapes in cases.graph.signature.examples:  # one takes each side of a branch on a size
        yield f"of the shapes {' and '.join(map(str, shapes))}", cases.like_ordinary(shapes, random)
    for variation in (*variations.shifts(), *variations):
        ordinary = cases.like_ordinary(usual.shapes, random)
        yield variation.about, [*map(variation.change, ordinary, cases.domains)]
    yield "of the smallest batch", cases[0].arrays
    for about, shapes in Lengths(cases.graph, usual.shapes, cases.row_cost, cases.thresholds):
        yield about, cases.like_ordinary(shapes, random)
    for shapes in cases.graph.signature.examples[2:]:  # for a branch on values within such a side
        for variation in (*variations.shifts(), *variations):
            ordinary = cases.like_ordinary(shapes, random)
            yield variation.about, [*map(variation.change, ordinary, cases.domains)]
    for row in range(min([MAX_ROWS, *map(len, cases.examples)]) if cases.examples else 0):
        rows = [row] * len(usual.arrays[0])
        yield f"like row {row} of the example", [array[rows] for array in cases.examples]

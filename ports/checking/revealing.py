"""The cases that reveal what ordinary ones hide: other values, and other sizes."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from ports.checking.cases import BATCH_COST, Case, Cases, Kind
from ports.checking.inputs import Domain
from ports.checking.lengths import Lengths
from ports.errors import ModelError
from ports.sources.sizes import first_length

ROWS_OF_A_VARIATION = 16
BATCHES_OF_TOKENS = 8
LARGEST_ID = 1 << 30

Groups = dict[str, list[np.ndarray]]  # rows of inputs, by words that complete "on inputs ..."


class Revealing:
    """Both models' thresholds must be known by the time that this is gone through."""

    def __init__(self, cases: Cases) -> None:
        self.cases, self.random = cases, np.random.default_rng(0)
        self.out_of_reach: list[int] = []
        self.share_of_tokens = 1.0  # of the vocabularies, that there was time for

    def __iter__(self) -> Iterator[Case]:
        cases, domains = self.cases, self._domains()
        yield from self._accepted(self._varied(domains))
        if any(domain.binned and domain.ids for domain in domains):
            quantities = [dataclasses.replace(d, ids=None) if d.binned else d for d in domains]
            yield from self._accepted(self._varied(quantities))
        yield from self._every_token(domains)
        for sign, about in ((1, "of ids past the table's end"), (-1, "of negative ids")):
            yield from self._accepted(self._outside_the_table(domains, sign, about))
        usual = cases[1].arrays
        for about, arrays in (
            *cases.sequence_lengths.others(usual),
            *cases.indices.revealing(usual),
        ):
            yield from self._accepted({about: arrays})
        lengths = Lengths(cases.graph, cases[0].shapes, cases.row_cost, cases.thresholds)
        for about, shapes in lengths:
            yield from self._accepted({about: cases.like_ordinary(shapes, self.random)})
        self.out_of_reach = lengths.out_of_reach

    def apart(self, case: Case) -> Iterator[Case]:
        """A case for each group of its rows."""
        for about, rows in case.groups.items():
            yield from self._accepted({about: [array[rows] for array in case.arrays]})

    def _varied(self, domains: list[Domain]) -> Groups:
        """Some rows for each variation that changes anything: the fewer, the slower the model."""
        cases, random = self.cases, self.random
        variations = [*cases.variations(random)]
        rows = min(BATCH_COST // (cases.row_cost * len(variations)), ROWS_OF_A_VARIATION)
        if not rows:
            rows, variations = 1, [variation for variation in variations if variation.essential]
        pairs = zip(cases.graph.inputs, cases[0].inner_shapes, strict=True)
        shapes = [(first_length(value, rows), *shape) for value, shape in pairs]
        found = {"of the usual size": cases.like_ordinary(shapes, random)} if rows > 1 else {}
        for variation in variations:
            ordinary = cases.like_ordinary(shapes, random)
            varied = cases.sequence_lengths.valid([*map(variation.change, ordinary, domains)])
            varied = cases.indices.kept(varied, ordinary)
            if not all(map(np.array_equal, varied, ordinary)):
                found[variation.about] = varied
        if not cases.examples and any(
            a.ids and a != b for a, b in zip(domains, cases.domains, strict=True)
        ):
            found["of any id"] = [d.draw(s, random) for d, s in zip(domains, shapes, strict=True)]
        return found

    def _every_token(self, domains: list[Domain]) -> Iterator[Case]:
        """The whole of each vocabulary, as far as a few batches hold it."""
        columns = {place: d.column for place, d in enumerate(domains) if d.column and not d.ids}
        tokens = {place: each.every_token() for place, each in columns.items() if each.known}
        if not tokens:
            return
        shapes = self.cases[0].inner_shapes
        needed = max(math.ceil(len(x) / math.prod(shapes[place])) for place, x in tokens.items())
        rows = min(needed, max(BATCH_COST // (BATCHES_OF_TOKENS * self.cases.row_cost), 1))
        rows = self.cases.graph.signature.batch or rows
        self.share_of_tokens = min(1.0, BATCHES_OF_TOKENS * rows / needed)
        for start in range(0, needed, rows)[:BATCHES_OF_TOKENS]:
            arrays = self.cases.like_ordinary([(rows, *shape) for shape in shapes], self.random)
            for place, values in tokens.items():
                places = start * math.prod(shapes[place]) + np.arange(arrays[place].size)
                arrays[place] = values[places % len(values)].reshape(arrays[place].shape)
            yield from self._accepted({"from the vocabulary": arrays})

    def _outside_the_table(self, domains: list[Domain], sign: int, about: str) -> Groups:
        """Where a model wraps ids round its table or clips them to it, it takes any."""
        limits, arrays = self.cases.thresholds.whole_limits, list(self.cases[1].arrays)
        for place, domain in enumerate(domains):
            if domain.ids and limits & {domain.ids, domain.ids - 1} - {0, 1}:
                array = arrays[place]
                ends = np.finfo if array.dtype.kind == "f" else np.iinfo
                ids = np.geomspace(domain.ids, min(LARGEST_ID, ends(array.dtype).max), array.size)
                arrays[place] = (
                    (sign * ids.round()).astype(int).reshape(array.shape).astype(array.dtype)
                )
        is_changed = not all(map(np.array_equal, arrays, self.cases[1].arrays))
        return {about: arrays} if is_changed else {}

    def _domains(self) -> list[Domain]:
        """Where the graph shows no ids but rows were looked up, the first whole input has them."""
        domains, sizes = list(self.cases.domains), self.cases.thresholds.table_sizes
        if sizes and not any(domain.ids for domain in domains):
            for place, array in enumerate(self.cases[0].arrays):
                if array.dtype.kind in "iuf" and np.array_equal(array, array.round()):
                    ids = min((size for size in sizes if size > array.max()), default=None)
                    domains[place] = dataclasses.replace(domains[place], ids=ids)
                    break
        return domains

    def _accepted(self, groups: Groups) -> Iterator[Case]:
        """One case of all these rows or, if the source rejects that, one of each that it takes."""
        # In one batch, the most extreme rows would choose the side of a branch for all.
        may_join = self.cases.indices.rows_are_samples and not self.cases.has_branches
        keeps_apart = not may_join and len(groups) > 1
        if groups and not keeps_apart and (case := self._joined(groups)):
            yield case
        elif len(groups) > 1:
            for about, arrays in groups.items():
                yield from self._accepted({about: arrays})

    def _joined(self, groups: Groups) -> Case | None:
        arrays = [np.concatenate(parts) for parts in zip(*groups.values(), strict=True)]
        # A size that the graph does not hold for is tried by itself, to see that the port raises.
        if len(groups) > 1 and not self.cases.graph.signature.admits([x.shape for x in arrays]):
            return None
        try:
            outputs = self.cases.outputs(arrays)
        except ModelError:
            return None
        ends = [0, *itertools.accumulate(len(group[0]) for group in groups.values())]
        rows = itertools.starmap(slice, itertools.pairwise(ends))
        return Case(arrays, outputs, Kind.REVEALING, dict(zip(groups, rows, strict=True)))
